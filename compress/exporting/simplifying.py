"""Simplifying a graph with ONNX Script's optimizer, without changing what it computes."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import onnx_ir as ir
from onnxscript import rewriter
from onnxscript.optimizer import optimize_ir

_RULES = "_DEFAULT_REWRITE_RULES"


def simplify(model: ir.Model, should_fold: Callable[[ir.Node], bool | None] = lambda node: None) -> None:
    """Optimize the graph in place, but keep scalar constants that are nearly 0 or 1.

    The optimizer drops `+ 1e-8` and `* 1.00001` as if they did nothing, so a norm of zeros would give NaN. Such
    constants are hidden from it as inputs of the graph, and put back afterwards. `should_fold` overrides its own choice
    of the constant nodes to fold.
    """
    graph, hidden = model.graph, {}
    constants = [*graph.initializers.values(), *(node.outputs[0] for node in graph if node.op_type == "Constant")]
    for value in constants:
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is not None and _is_nearly_neutral(tensor) and not value.is_graph_output():
            stand_in = ir.val(f"exact_{value.name}", tensor.dtype, [])
            graph.inputs.append(stand_in)
            value.replace_all_uses_with(stand_in)
            hidden[stand_in] = tensor.numpy()
    with _without_slow_rule():
        optimize_ir(model, should_fold=should_fold)
        _release_last_graph()
    for stand_in, number in hidden.items():
        graph.inputs.remove(stand_in)
        if stand_in.uses():
            stand_in.const_value = ir.tensor(number, name=stand_in.name)
            graph.register_initializer(stand_in)


@contextmanager
def _without_slow_rule() -> Iterator[None]:
    """Leave out the rule that joins two slices into a split. Its time grows with the square of the graph's size.

    The optimizer has no argument for that, so its private list is replaced for the duration.
    """
    rules = vars(rewriter).get(_RULES, ())
    vars(rewriter)[_RULES] = tuple(rule for rule in rules if rule.name != "SlicesSplit")
    try:
        yield
    finally:
        vars(rewriter)[_RULES] = rules


def _release_last_graph() -> None:
    """Run the optimizer on a graph of one node. Its rules are global, and hold their last graph with its weights."""
    optimize_ir(ir.from_onnx_text('<ir_version: 8, opset_import: ["": 18]> tiny (float x) => (float y) { y = Neg(x) }'))


def _is_nearly_neutral(tensor: ir.TensorProtocol) -> bool:
    """Tell whether this is a float scalar near 0 or 1, but not equal. The tolerances are twice the optimizer's own."""
    if len(tensor.shape) or not tensor.dtype.is_floating_point():
        return False
    number = float(tensor.numpy())
    return any(number != each and math.isclose(number, each, rel_tol=2e-5, abs_tol=2e-8) for each in (0, 1))
