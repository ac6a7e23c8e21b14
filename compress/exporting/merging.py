"""Giving an encoder-decoder's decoder a second branch, which reads the cross-attention's keys and values as inputs.

Optimum and transformers.js call this a merged decoder. Both branches share the weights.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from compress.exporting import cache_ports as ports
from compress.exporting.passes import producer


def merge_branches(model: ir.Model) -> None:
    """Turn the graph, in place, into an If between itself and its form for the steps after the first."""
    graph, outputs = model.graph, {str(value.name): value for value in model.graph.outputs}
    layers = (len(outputs) - 1) // 4
    crossing = {name: outputs[name] for name in ports.cache_names(ports.PRESENT, layers, "encoder")}
    cached = {}
    for name, value in crossing.items():
        cached[_origin(value)] = ir.val(name.replace(ports.PRESENT, ports.PAST), ir.DataType.FLOAT, value.shape)
    varying = _nodes_reading(graph, graph.inputs)
    results = sorted(outputs.values(), key=_place)
    # Loaders keep the first step's keys and values, so later steps return empty ones instead of copies.
    empty = {value: _empty_like(value.shape) for value in crossing.values()}
    branches = {
        "then_branch": _branch("step", varying, results, cached, empty),
        "else_branch": _branch("prompt", varying, results, {}, {}),
    }
    choice = ir.val(ports.USES_CACHE, ir.DataType.BOOL, [1])
    chosen = [ir.val(value.name, value.dtype, value.shape) for value in results]
    graph.outputs.clear()
    graph.remove(varying, safe=True)
    inputs = sorted([*graph.inputs, *cached.values()], key=_place)
    graph.inputs.clear()
    graph.inputs.extend([*inputs, choice])
    graph.append(ir.node("If", [choice], branches, outputs=chosen))
    graph.outputs.extend(chosen)


def _empty_like(shape: Any) -> np.ndarray:
    return np.zeros((0, shape[1], 1, shape[3]), np.float32)


def _place(value: ir.Value) -> int:
    """Return a sort key that puts a layer's four tensors together, as Optimum expects, and after all other ports."""
    side, *rest = str(value.name).split(".")
    return int(rest[0]) if side in (ports.PAST, ports.PRESENT) else -1


def _origin(value: ir.Value) -> ir.Value:
    """Return the value that attention reads, of which an output may be a copy."""
    while (copy := producer(value, "Identity", "Concat")) and len(copy.inputs) == 1:
        value = copy.inputs[0]
    return value


def _nodes_reading(graph: ir.Graph, inputs: Iterable[ir.Value]) -> list[ir.Node]:
    """Return the nodes that depend on the inputs. The others unpack weights, and stay outside the branches."""
    known, nodes = set(inputs), []
    for node in graph:
        if not known.isdisjoint(node.inputs):
            known.update(node.outputs)
            nodes.append(node)
    return nodes


def _branch(
    name: str,
    nodes: list[ir.Node],
    results: list[ir.Value],
    given: Mapping[ir.Value, ir.Value],
    constants: Mapping[ir.Value, np.ndarray],
) -> ir.Graph:
    """Copy the nodes that the results need, with the `given` values and `constants` in the place of computed ones."""
    needed, kept = set(results) - constants.keys(), []
    for node in reversed(nodes):
        if any(value in needed and value not in given for value in node.outputs):
            needed.update(filter(None, node.inputs))
            kept.append(node)
    copies, body = dict(given), []
    for node in reversed(kept):
        inputs = [None if value is None else copies.get(value, value) for value in node.inputs]
        made = [ir.Value(name=f"{name[0]}.{value.name}") for value in node.outputs]
        body.append(ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=made))
        copies = dict(zip(node.outputs, made, strict=True)) | copies
    outputs = []
    for value in results:
        if value in constants:
            made = [ir.Value(name=f"{name[0]}.empty.{value.name}")]
            body.append(ir.node("Constant", [], {"value": ir.tensor(constants[value])}, outputs=made))
        outputs.append(body[-1].outputs[0] if value in constants else copies[value])
        outputs[-1].type = value.type
    return ir.Graph([], outputs, nodes=body, name=name)
