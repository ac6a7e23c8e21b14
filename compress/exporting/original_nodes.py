"""Writing back the nodes of an imported file that were never translated.

torch's exporter sees one placeholder for each group of them, which carries the group as a small ONNX model.
"""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor

from compress.exporting.errors import Unexportable

DOMAIN, _PLACEHOLDER = "nncompress", "OriginalNodes"


def with_input_types(model: bytes, types: Sequence[str]) -> bytes:
    proto = onnx.load_from_string(model)
    for port, name in zip(proto.graph.input, types, strict=True):
        port.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name))
    return bytes(proto.SerializeToString())


def original_nodes(
    model: bytes, inputs: list[Tensor], dtypes: list[torch.dtype], shapes: list[list[Any]]
) -> tuple[Tensor, ...]:
    """Return the placeholder's outputs during an export. A size of None is read from the result at run time."""
    stand_ins = [[2 if size is None else size for size in shape] for shape in shapes]
    options: dict[str, Any] = {"model": base64.b64encode(model).decode()}
    outputs = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{_PLACEHOLDER}", inputs, options, dtypes=dtypes, shapes=stand_ins
    )
    return tuple(_with_sizes_from_data(output, shape) for output, shape in zip(outputs, shapes, strict=True))


def _with_sizes_from_data(output: Tensor, shape: list[Any]) -> Tensor:
    if not any(size is None for size in shape):
        return output
    measured = torch.onnx.ops.symbolic("Shape", [output], dtype=torch.int64, shape=[len(shape)])
    sizes: list[Any] = [measured[axis].item() if size is None else size for axis, size in enumerate(shape)]
    return torch.onnx.ops.symbolic("Identity", [output], dtype=output.dtype, shape=sizes)


def _placeholders(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if (node.domain, node.op_type) == (DOMAIN, _PLACEHOLDER)]


def forget_stand_in_sizes(model: ir.Model) -> None:
    """Mark the placeholders' output sizes as unknown. Call this before simplifying, which would take them for real."""
    for node in _placeholders(model):
        for value in node.outputs:
            value.shape = ir.Shape([None] * len(value.shape or ()))


def write_back(model: ir.Model) -> None:
    """Put the original nodes in the place of each placeholder."""
    for number, node in enumerate(_placeholders(model)):
        original = _in_opset(onnx.load_from_string(base64.b64decode(node.attributes["model"].value)), model)
        graph = original.graph
        _prefix_names(original, f"original_{number}/")
        for inner, outer in zip(graph.inputs, node.inputs, strict=True):
            assert outer is not None
            inner.replace_all_uses_with(outer)
        results, nodes = list(graph.outputs), list(graph)
        graph.outputs.clear()
        for name in list(graph.initializers):
            model.graph.register_initializer(graph.initializers.pop(name))
        graph.remove(nodes)
        ir.convenience.replace_nodes_and_values(model.graph, node, [node], nodes, node.outputs, results)
        for domain, version in original.opset_imports.items():
            model.opset_imports.setdefault(domain, version)
    common.RemoveUnusedOpsetsPass()(model)


def _prefix_names(model: ir.Model, prefix: str) -> None:
    for graph in model.graphs():
        for value in (*graph.inputs, *graph.initializers.values(), *(each for node in graph for each in node.outputs)):
            if value.name:
                value.name = prefix + value.name
        for node in graph:
            node.name = None


def _in_opset(original: onnx.ModelProto, model: ir.Model) -> ir.Model:
    """Bring the nodes and the model to one opset. The model's can be raised, as its own operators have not changed."""
    own = next(each.version for each in original.opset_import if not each.domain)
    if own >= (wanted := model.opset_imports[""]):
        model.opset_imports[""] = own
        model.ir_version = max(model.ir_version, original.ir_version)
        return ir.from_proto(original)
    try:
        return ir.from_proto(onnx.version_converter.convert_version(original, wanted))
    except RuntimeError as error:
        raise Unexportable(f"ONNX cannot convert the file's own operators to opset {wanted}: {error}") from error


def sink_constants(graph: ir.Graph) -> None:
    """Move each constant that only one branch or loop body reads into it, with the nodes that unpack it.

    ONNX Runtime hands a subgraph all outer values on every call, which costs a small model several percent of its time.
    """
    subgraphs = [
        each.value for node in graph for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH
    ]
    home = {node: subgraph for subgraph in subgraphs for node in subgraph.all_nodes()}

    def sole_reader(values: Sequence[ir.Value]) -> ir.Graph | None:
        homes = {home.get(node) for value in values for node in value.consumers()}
        return homes.pop() if len(homes) == 1 and not any(value.is_graph_output() for value in values) else None

    constants, unpacking = set(graph.initializers.values()), []
    if subgraphs:
        for node in graph:
            if (
                node.inputs
                and constants.issuperset(filter(None, node.inputs))
                and not node.op_type.startswith(("If", "Loop"))
            ):
                constants.update(node.outputs)
                unpacking.append(node)
    for node in reversed(unpacking):
        if (subgraph := sole_reader(node.outputs)) is not None:
            graph.remove(node)
            subgraph.insert_before(subgraph[0], node)
            home[node] = subgraph
    for name, value in list(graph.initializers.items()):
        if (subgraph := sole_reader([value])) is not None:
            subgraph.register_initializer(graph.initializers.pop(name))
    for subgraph in subgraphs:
        sink_constants(subgraph)
