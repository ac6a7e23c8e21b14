"""Checking that an ONNX file computes what its torch model does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from compress.config.exporting import ExportSettings
from compress.core.inputs import Inputs, batch_size, resize_batch, take
from compress.core.modules import predict
from compress.core.probes import probe, runs_on
from compress.core.state import is_quantized
from compress.errors import InputError, first_line
from compress.exporting.interface import free_axes, with_other_sizes
from compress.exporting.runtime import OnnxModel
from compress.exporting.unrounding import without_activation_rounding
from compress.exporting.writer import whole_model
from compress.quantization.quantized import quantizers_of
from compress.quantization.quantizers import ActivationQuantizer

FLOAT_TOLERANCE = 1e-3
_LOOSEST = 0.1
_MASKING = 1e30


@dataclass
class Check:
    name: str
    passed: bool
    detail: str


def verify(content: bytes, model: nn.Module, example: Inputs, settings: ExportSettings) -> list[Check]:
    """On the example, and on inputs with other values, padding and sizes than the file was traced with."""
    try:
        exported = OnnxModel(content)
    except InputError as refusal:
        return [Check("ONNX Runtime loads the file", False, str(refusal))]
    whole, batch = whole_model(model), settings.batch
    inputs = resize_batch(example, batch or min(max(batch_size(example), 3), 64))
    for given, labels in zip(exported.inputs, free_axes(whole, inputs, settings).values(), strict=True):
        for axis, label in labels.items():
            if isinstance(size := given.shape[axis], int):
                fix = f"set export.free_axes: {{{given.name}: []}}" if axis else "set export.batch"
                return [
                    Check(
                        f"the {label} axis is free",
                        False,
                        f"the model's code fixes it at {size}. Use x.size({axis}) there, or {fix}.",
                    )
                ]
    if not runs_on(model, inputs):
        return [
            Check(
                "the batch axis is free", False, "the model's code fixes it. Use x.size(0) there, or set export.batch."
            )
        ]
    others = probe(whole, example, batch or 5, lengths=any("length" in str(each.shape) for each in exported.inputs))
    trials = {
        f"at batch {batch_size(inputs)}": inputs,
        **({} if batch else {"at batch 1": take(inputs, 0, 1)}),
        "on other inputs": others,
    }
    if any(settings.free_axes.values()):
        trials["at other sizes"] = with_other_sizes(whole, others, settings.free_axes)
    # A single output may happen to be near zero, so the errors of all trials count against the largest of any.
    expected = {name: predict(model, each) for name, each in trials.items()}
    scales = [max(_largest(output) for output in outputs) for outputs in zip(*expected.values(), strict=True)]
    limit, measure = FLOAT_TOLERANCE, _largest_of
    is_dynamic = is_quantized(whole) and any(getattr(layer, "dynamic", False) for layer in quantizers_of(whole).layers)
    if is_quantized(whole):
        # A last-bit difference can flip a rounding, and flips spread until they amount to the rounding noise itself.
        with quantizers_of(whole).weights_alone():
            unrounded = {name: predict(model, each) for name, each in trials.items()}

        def noise() -> float:
            return max(_error(unrounded[name], expected[name], scales, measure) for name in trials)

        # A file that skips unread tokens finds other ranges at run time, so its noise comes on top of torch's.
        sources = 1.5 if is_dynamic else 1
        if 2.5 * sources * noise() > _LOOSEST:  # so loose a bound on the worst output would pass almost anything
            measure = _root_mean_square
        limit += (2.5 if measure is _largest_of else 1.5) * sources * noise()

    def compared(name: str, file: OnnxModel, inputs: Inputs, wanted: list[Tensor], limit: float, measure: Any) -> Check:
        try:
            error, kind = (
                _error(file.outputs(inputs), wanted, scales, measure),
                "" if measure is _largest_of else "RMS ",
            )
            passed, detail = error <= limit, f"{kind}error {error:.1e} of the largest output, limit {limit:.1e}"
        except Exception as failure:  # ONNX Runtime's errors have no common base
            passed, detail = False, first_line(failure)
        return Check(f"ONNX Runtime matches torch {name}", passed, detail)

    checks = [compared(name, exported, each, expected[name], limit, measure) for name, each in trials.items()]
    if (is_dynamic or measure is not _largest_of) and _rounds_to_bytes(whole):
        scales = [_largest(output) for output in unrounded["on other inputs"]]  # nothing clips these
        exact = OnnxModel(without_activation_rounding(content), fused=False)
        checks.append(
            compared(
                "with unrounded activations",
                exact,
                others,
                unrounded["on other inputs"],
                5 * FLOAT_TOLERANCE,
                _largest_of,
            )
        )
    return checks


def _rounds_to_bytes(model: nn.Module) -> bool:
    """Fewer bits are spelled out in other operators, which can't be told from the model's own."""
    activations = quantizers_of(model).activations
    return all(
        isinstance(each, ActivationQuantizer) and each.grid.highest - each.grid.lowest == 255 for each in activations
    )


def _largest_of(values: Tensor) -> Tensor:
    return values.max()


def _root_mean_square(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()


def _largest(output: Tensor) -> float:
    """Of the values that are not there to mask something, as -inf and the lowest float are."""
    magnitudes = output.double().abs()
    return max(1e-20, float(F.pad(magnitudes[magnitudes < _MASKING], (1, 0)).max()))


def _error(
    actual: list[Tensor], wanted: list[Tensor], scales: list[float], measure: Callable[[Tensor], Tensor]
) -> float:
    if [output.numel() for output in actual] != [output.numel() for output in wanted]:
        return float("inf")
    differences = [
        got.nan_to_num().flatten().double() - want.nan_to_num().flatten().double()
        for got, want in zip(actual, wanted, strict=True)
    ]
    return max(
        float(measure(F.pad(each.abs(), (1, 0)))) / scale for each, scale in zip(differences, scales, strict=True)
    )
