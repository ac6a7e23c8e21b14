"""Nodes without a translation. They run in ONNX Runtime, and the export writes them back as they were."""

import base64
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from compress.errors import InputError, first_line
from compress.exporting.original_nodes import original_nodes, with_input_types
from compress.exporting.passes import constant_of
from compress.exporting.runtime import open_session

_SMALLEST_WEIGHT = 1024
"""A float constant needs this many elements to count as a weight, which quantization stores in int8."""
_SHORTEST_ROW = 32
"""A weight's last axis forms its rows only if it is at least this long, because each row needs its own scale."""


class RuntimeNodes(nn.Module):
    """A module that runs ONNX nodes in ONNX Runtime. No gradient passes through it, and its channels are not pruned."""

    def __init__(self, model: str, weights: list[list[int]], shapes: list[Any]) -> None:
        """Wrap `model`, an ONNX model in Base64 whose last inputs are weights of the shapes in `weights`.

        `shapes` has an entry for each axis of each output: its size, the (input, axis) that it equals, or None if it is
        known only at run time.
        """
        super().__init__()
        self.model, self.shapes, self.weight_names = model, shapes, [f"weight_{n}" for n in range(len(weights))]
        for name, shape in zip(self.weight_names, weights, strict=True):
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))
        self._latest: list[tuple[torch.dtype, int]] = []

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        tensors = [*inputs, *(getattr(self, name) for name in self.weight_names)]
        tensors = [each.float() if each.is_floating_point() else each for each in tensors]
        types = tuple(str(each.dtype).removeprefix("torch.") for each in tensors)
        if torch.compiler.is_exporting():
            return self._placeholder(tensors, types)
        session = _session(self.model, types)
        feed = {
            port.name: each.detach().cpu().numpy() for port, each in zip(session.get_inputs(), tensors, strict=True)
        }
        try:
            results = session.run(None, feed)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise RuntimeError(first_line(error)) from None
        if not all(isinstance(each, np.ndarray) and each.dtype != object for each in results):
            raise InputError("the file passes a sequence or a string between its layers, which can't be translated.")
        outputs = tuple(torch.from_numpy(each).to(tensors[0].device) for each in results)
        self._latest = [(each.dtype, each.ndim) for each in outputs]
        return outputs

    def _placeholder(self, tensors: list[Tensor], types: tuple[str, ...]) -> tuple[Tensor, ...]:
        """Return the outputs of a placeholder that stands for these nodes during export.

        The export has just run the model, so the outputs' types and ranks are known.
        """
        shapes = [
            [tensors[size[0]].shape[size[1]] if isinstance(size, list) else size for size in known or [None] * rank]
            for known, (_, rank) in zip(self.shapes, self._latest, strict=True)
        ]
        model = with_input_types(base64.b64decode(self.model), types)
        return original_nodes(model, tensors, [dtype for dtype, _ in self._latest], shapes)


@functools.lru_cache(maxsize=64)
def _session(model: str, types: tuple[str, ...]) -> Any:
    try:
        return open_session(with_input_types(base64.b64decode(model), types), torch.get_num_threads())
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise InputError(
            f"the file has an operator that neither nncompress nor ONNX Runtime can run: {first_line(error)}. Export "
            "the model with standard operators."
        ) from None


def values_read_by(node: ir.Node) -> list[ir.Value]:
    """Return the node's inputs, and the values of the main graph that its branches or its loop body read."""
    inner = [each for option in node.attributes.values() for each in _nodes_in(option)]
    read = [value for each in (node, *inner) for value in each.inputs if value is not None]
    return [value for value in dict.fromkeys(read) if value.graph is node.graph]


def _nodes_in(option: ir.Attr) -> list[ir.Node]:
    return list(option.value.all_nodes()) if option.type == ir.AttributeType.GRAPH else []


def package(
    nodes: Sequence[ir.Node], opsets: dict[str, int]
) -> tuple[list[ir.Value], list[ir.Value], dict[str, Any], dict[str, NDArray[Any]]]:
    """Extract these nodes as an ONNX model. Return its inputs, outputs, and `RuntimeNodes` arguments and weights."""
    made = [value for node in nodes for value in node.outputs]
    read = [value for value in dict.fromkeys(v for node in nodes for v in values_read_by(node)) if value not in made]
    inputs = [value for value in read if constant_of(value) is None]
    inside = {*nodes, *(each for node in nodes for option in node.attributes.values() for each in _nodes_in(option))}
    outputs = [value for value in made if value.is_graph_output() or not inside.issuperset(value.consumers())]

    graph, weights = onnx.GraphProto(name="original"), dict[str, NDArray[Any]]()
    graph.input.extend(onnx.ValueInfoProto(name=value.name) for value in inputs)
    for value in read:
        if (constant := constant_of(value)) is None:
            continue
        if constant.dtype != np.float32 or constant.ndim < 2 or constant.size < _SMALLEST_WEIGHT:
            graph.initializer.append(onnx.numpy_helper.from_array(constant, value.name))
            continue
        rows = constant.size // constant.shape[-1] if constant.shape[-1] >= _SHORTEST_ROW else len(constant)
        weights[f"weight_{len(weights)}"] = constant.reshape(rows, -1)
        graph.input.append(onnx.ValueInfoProto(name=f"{value.name}/rows"))
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(constant.shape), f"{value.name}/shape"))
        graph.node.append(
            onnx.helper.make_node("Reshape", [f"{value.name}/rows", f"{value.name}/shape"], [str(value.name)])
        )
    graph.node.extend(map(ir.serde.serialize_node, nodes))
    graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in outputs)

    imports = [onnx.helper.make_opsetid(*item) for item in opsets.items()]
    version = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
    model = onnx.helper.make_model(graph, opset_imports=imports, ir_version=version)
    arguments = {
        "model": base64.b64encode(model.SerializeToString()).decode(),
        "weights": [list(each.shape) for each in weights.values()],
        "shapes": [_known_shape(value, inputs) for value in outputs],
    }
    return inputs, outputs, arguments, weights


def _known_shape(output: ir.Value, inputs: list[ir.Value]) -> list[Any] | None:
    places = {
        size.value: [number, axis]
        for number, value in enumerate(inputs)
        for axis, size in enumerate(value.shape or ())
        if not isinstance(size, int) and size.value
    }
    if output.shape is None:
        return None
    return [size if isinstance(size, int) else places.get(size.value or "") for size in output.shape]
