"""Finding the layers that run faster in float than in int8, including the cost of converting between the two."""

import math
from collections.abc import Sequence
from pathlib import Path

import onnx
import torch
from torch import nn

from compress.core.inputs import batch_size
from compress.exporting.latency import latencies_ms, timing_runtime
from compress.exporting.profiling import layer_times_ms
from compress.graph.capture import capture
from compress.graph.folding import by_key
from compress.graph.operators import shape_of, source_of
from compress.pipeline.experiment import Experiment
from compress.pipeline.latency import latency_inputs
from compress.quantization.quantized import quantizers_of

_WORTHWHILE = 0.95
"""A mixed-precision file must be predicted to take at most this fraction of the all-int8 time."""
_TRACED_BATCH = 2
_CONVERSION = """<ir_version: 8, opset_import: ["": 18]>
convert (float[1, 64, 28, 28] x) => (uint8[1, 28, 28, 64] y) <float scale = {0.1}> {
    integers = QuantizeLinear(x, scale)
    y = Transpose<perm = [0, 2, 3, 1]>(integers)
}"""


def slow_layers(experiment: Experiment, quantized: nn.Module, float_file: Path, int8_file: Path) -> list[str]:
    """Return the weight names of the layers that should compute in float, based on profiles of both files.

    Only statically quantized models are considered. A dynamically quantized layer converts its own input, and is a
    large matrix product that gains from int8.
    """
    settings, quantizers = experiment.recipe.export, quantizers_of(quantized)
    pairs = zip(quantizers.placement["layers"].items(), quantizers.layers, strict=True)
    entries = {key: entry for (key, entry), layer in pairs if layer.operation.kind != "embedding"}
    is_dynamic = any(each.get("dynamic") for each in entries.values())
    if timing_runtime(settings.target) != "ONNX Runtime" or is_dynamic or not entries:
        return []
    inputs = latency_inputs(experiment)
    in_float, in_int8 = (layer_times_ms(file, inputs, settings.latency_threads) for file in (float_file, int8_file))
    if not len(in_float) == len(in_int8) == len(entries):
        return []  # The files' layers can't be matched with the model's.
    nodes = by_key(capture(quantized, experiment.example)["eval"])
    per_value = _conversion_ms_per_value() * batch_size(inputs) / _TRACED_BATCH
    conversions = [per_value * math.prod(shape_of(source_of(nodes[key])) or ()) for key in entries]
    uses_int8, total = fastest_mix(in_float, in_int8, conversions)
    if total > _WORTHWHILE * (conversions[0] + sum(in_int8)):
        return []
    return list(
        dict.fromkeys(entry["weight"] for entry, flag in zip(entries.values(), uses_int8, strict=True) if not flag)
    )


def fastest_mix(
    in_float: Sequence[float], in_int8: Sequence[float], conversions: Sequence[float]
) -> tuple[list[bool], float]:
    """Return whether each layer of a chain should run in int8, and the total time.

    A layer's conversion time is added if its precision differs from the previous layer's. The input is in float.
    """
    best: dict[bool, tuple[float, list[bool]]] = {False: (0.0, []), True: (math.inf, [])}
    for *own, conversion in zip(in_float, in_int8, conversions, strict=True):
        best = {
            is_int8: min(
                (total + own[is_int8] + (0 if was_int8 == is_int8 else conversion), [*flags, is_int8])
                for was_int8, (total, flags) in best.items()
            )
            for is_int8 in (False, True)
        }
    total, flags = min(best.values())
    return flags, total


def _conversion_ms_per_value() -> float:
    values = torch.ones(1, 64, 28, 28)
    return latencies_ms([onnx.parser.parse_model(_CONVERSION).SerializeToString()], values, 0.05)[0] / values.numel()
