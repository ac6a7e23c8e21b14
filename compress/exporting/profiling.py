"""Measuring the time that ONNX Runtime spends on each layer of a file, including the operators that follow it."""

import json
import re
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import onnx
import onnxruntime

from compress.core.inputs import Inputs
from compress.exporting.runtime import OnnxModel, session_options

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger")
_LABEL = re.compile(r"layer(\d+)_")
_RUNS = 25
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "Transpose", "ReorderInput", "ReorderOutput")


def layer_times_ms(path: Path, inputs: Inputs, threads: int) -> list[float]:
    """Return a time for each layer, in the file's order. Conversions before the first layer are left out."""
    file, plain = onnx.load(path), OnnxModel(path, threads=1, as_is=True)
    times = [0.0] * _label_by_layer(file.graph)
    feed = plain.feed(inputs)
    with tempfile.TemporaryDirectory() as folder:
        options = session_options(threads)
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        session = onnxruntime.InferenceSession(file.SerializeToString(), options, providers=["CPUExecutionProvider"])
        for _ in range(_RUNS):
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    durations: dict[tuple[str, str], list[int]] = defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            durations[event["name"], event["args"]["op_name"]].append(event["dur"])
    layer = None
    for (name, operator), microseconds in durations.items():
        # The runtime names a fused operator after one of its parts. One that it has added belongs to the latest layer.
        if operator not in _CONVERSIONS and (label := _LABEL.search(name)):
            layer = int(label[1])
        if layer is not None:
            times[layer] += statistics.median(microseconds) / 1000
    return times


def _label_by_layer(graph: onnx.GraphProto) -> int:
    """Put the number of the latest layer into the names of the nodes and of their results. Return the layers' count."""
    constants, count = {tensor.name for tensor in graph.initializer}, 0
    kept, renamed = {value.name for value in graph.output}, dict[str, str]()
    has_subgraphs = any(attribute.HasField("g") for node in graph.node for attribute in node.attribute)
    for position, node in enumerate(graph.node):
        if all(name in constants for name in node.input if name):
            constants.update(node.output)
            continue
        if node.op_type in _LAYERS and node.input[1] in constants:
            count += 1
        label = f"layer{count - 1}_" if count else ""
        node.name = f"{label}{position}"
        if not has_subgraphs:  # Those may read any value by its name.
            renamed |= {name: f"{label}{position}_{name}" for name in node.output if name and name not in kept}
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
    return count
