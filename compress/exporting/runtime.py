"""Running and inspecting ONNX files in ONNX Runtime."""

import functools
import json
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from compress.core.inputs import Inputs, named_outputs, named_tensors
from compress.core.signature import Port, Signature
from compress.errors import InputError, first_line
from compress.exporting.cache_ports import USES_CACHE

FULL_RANGE_KEY = "full_range_weights"
FLOAT_INPUTS_KEY = "float_group_inputs"
"""Marks a file whose layers with grouped weights take float inputs. ONNX Runtime needs a session option for that."""
_INTEGER = re.compile(r"QLinear|QGemm|.*Integer|DynamicQuantizeMatMul|MatMulNBits")
_NO_ARITHMETIC = {
    *(
        "QuantizeLinear",
        "DequantizeLinear",
        "DynamicQuantizeLinear",
        "Sum",
        "Reshape",
        "Transpose",
        "Flatten",
        "Squeeze",
        "Unsqueeze",
        "Identity",
    ),
    *("Shape", "Gather", "Slice", "Concat", "Split", "Expand", "Cast", "MaxPool", "NhwcMaxPool", "Pad"),
    *("ReorderInput", "ReorderOutput"),
}


def session_options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def open_session(
    source: Path | bytes, threads: int, optimized: Path | None = None, fused: bool = True, float_inputs: bool = False
) -> Any:
    options = session_options(threads)
    if not fused:  # session.x64quantprecision would keep the integers, but fails on shared zero points
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    if not fused and isinstance(source, Path):  # Folding would turn all of a large file's weights into floats at once.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if float_inputs:  # By default, MatMulNBits rounds its inputs to int8.
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    if optimized:
        options.optimized_model_filepath = str(optimized)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


@functools.cache
def full_range_overflows() -> bool:
    """Tell whether this CPU's integer kernels saturate on weights of ±127, as those of x86 without VNNI do."""
    graph = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 18]>
        probe (uint8[16, 16] x, int8[16, 16] w) => (int32[16, 16] y) { y = MatMulInteger(x, w) }"""
    )
    feed = {"x": np.full((16, 16), 255, np.uint8), "w": np.full((16, 16), 127, np.int8)}
    return bool((open_session(graph.SerializeToString(), 1).run(None, feed)[0] != 16 * 255 * 127).any())


def _metadata(session: Any, key: str) -> Any:
    """Return a metadata entry, parsed as JSON. An entry that is not JSON, as another exporter's may be, gives None."""
    try:
        return json.loads(session.get_modelmeta().custom_metadata_map.get(key, "null"))
    except ValueError:
        return None


def _ports(described: Sequence[Any]) -> list[Port]:
    """Copy ONNX Runtime's descriptions of inputs or outputs. The originals would keep the whole session alive."""
    types = (each.type.removeprefix("tensor(").removesuffix(")") for each in described)
    names = ({"float": "float32", "double": "float64"}.get(name, name) for name in types)
    return [Port(each.name, name, each.shape) for each, name in zip(described, names, strict=True)]


class OnnxModel:
    """An ONNX file that can be called like a torch model, with a batch of any size.

    A file that was made for another CPU or runtime gives the results that it would give there, unless `as_is`.
    """

    def __init__(self, source: Path | bytes, threads: int = 0, as_is: bool = False, fused: bool = True) -> None:
        self._source, self._threads, self._as_is, self._fused = source, threads or torch.get_num_threads(), as_is, fused
        self.ports = Signature(_ports(self.session.get_inputs()), _ports(self.session.get_outputs()))
        self.inputs, self.fixed_batch = self.ports.inputs, self.ports.fixed_batch
        self.output_names = [port.name for port in self.ports.outputs]

    @functools.cached_property
    def session(self) -> Any:
        try:
            session = open_session(self._source, self._threads, fused=self._fused)
            if not self._as_is and _metadata(session, FULL_RANGE_KEY) and full_range_overflows():
                return open_session(self._source, self._threads, fused=False)
            if not self._as_is and self._fused and _metadata(session, FLOAT_INPUTS_KEY):
                return open_session(self._source, self._threads, float_inputs=True)
        except Exception as error:  # ONNX Runtime's errors have no common base
            name = self._source if isinstance(self._source, Path) else "the exported model"
            raise InputError(f"ONNX Runtime cannot load {name}: {first_line(error)}") from None
        return session

    def unload(self) -> None:
        """Free the session, which holds about three times the file's size. The next call loads it again."""
        self.__dict__.pop("session", None)

    def metadata(self, key: str) -> Any:
        return _metadata(self.session, key)

    def _tensors(self, inputs: Inputs) -> list[Tensor]:
        return self.ports.ordered(named_tensors(inputs) if isinstance(inputs, Mapping) else inputs)

    def _arrays(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        pairs = zip(self.inputs, tensors, strict=True)
        return {port.name: each.detach().to("cpu", port.dtype).contiguous().numpy() for port, each in pairs}

    def feed(self, inputs: Inputs) -> dict[str, Any]:
        """Return the arrays for the first call that these inputs take."""
        return self._arrays(self.ports.calls(self._tensors(inputs))[0])

    def timed_run(self, inputs: Inputs) -> Callable[[], object]:
        """Return the function to time for this file's latency."""
        return functools.partial(self.session.run, None, self.feed(inputs))

    def outputs(self, inputs: Inputs) -> list[Tensor]:
        """Return all outputs, with float16 widened to float32."""
        tensors = self._tensors(inputs)

        def run(*call: Tensor) -> list[Tensor]:
            results = map(torch.from_numpy, self.session.run(None, self._arrays(call)))
            return [(each.float() if each.dtype == torch.float16 else each).to(tensors[0].device) for each in results]

        return self.ports.run_in_calls(run, tensors)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self.outputs(kwargs or args)
        if self.output_names != list(named_outputs(outputs)):
            return dict(zip(self.output_names, outputs, strict=True))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def operator_counts(*sources: Path | bytes) -> dict[str, dict[str, int]]:
    """Count the arithmetic operators that ONNX Runtime runs after its own fusions, in integers and in float."""
    counts: Counter[str] = Counter()
    for source in sources:
        with tempfile.TemporaryDirectory() as folder:
            open_session(source, 1, Path(folder) / "optimized.onnx")
            model = onnx.load(Path(folder) / "optimized.onnx", load_external_data=False)
        graphs = [model.graph]
        if any(port.name == USES_CACHE for port in model.graph.input):  # A merged decoder counts as its first call.
            graphs += [each.g for node in model.graph.node for each in node.attribute if each.name == "else_branch"]
        tensors = (tensor for graph in graphs for tensor in graph.initializer)
        about_shapes = {tensor.name for tensor in tensors if tensor.data_type == onnx.TensorProto.INT64}
        for node in (node for graph in graphs for node in graph.node if USES_CACHE not in node.input):
            if node.op_type == "Shape" or about_shapes.issuperset(node.input):
                about_shapes.update(node.output)
            elif node.op_type not in _NO_ARITHMETIC:
                counts[node.op_type] += 1
    return {
        "integer": {name: count for name, count in counts.items() if _INTEGER.match(name)},
        "float": {name: count for name, count in counts.items() if not _INTEGER.match(name)},
    }
