"""The base class and the helpers of the passes over an ONNX graph."""

from typing import Any

import numpy as np
import onnx_ir as ir


class Rewrite(ir.passes.InPlacePass):
    """A pass that looks at each node in turn."""

    in_subgraphs = True

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self.opset = model.opset_imports[""]
        for node in list(model.graph.all_nodes() if self.in_subgraphs else model.graph):
            if node.graph is not None and not node.domain:
                self.rewrite(node)
        return ir.passes.PassResult(model, modified=True)

    def rewrite(self, node: ir.Node) -> None:
        raise NotImplementedError


def constant_of(value: ir.Value | None) -> Any:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def producer(value: ir.Value | None, *operators: str) -> Any:
    """Return the node that produces this value if it is one of these operators, or else None."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in operators else None


def sole_reader(node: ir.Node, operator: str) -> Any:
    readers = node.outputs[0].consumers()
    return (
        readers[0]
        if len(readers) == 1 and readers[0].op_type == operator and not node.outputs[0].is_graph_output()
        else None
    )


def insert(before: ir.Node, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
    """Insert a node before another, and return its output. Arrays among its inputs become initializers."""
    graph, values = before.graph, list[Any]()
    assert graph is not None
    for given in inputs:
        if isinstance(given, np.ndarray | np.generic):
            given = ir.Value(name=f"{before.name}/{len(graph)}/{len(values)}", const_value=ir.tensor(np.asarray(given)))
            graph.register_initializer(given)
        values.append(given)
    graph.insert_before(before, node := ir.node(operator, values, attributes))
    return node.outputs[0]
