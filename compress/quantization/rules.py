"""Settings chosen by regular expressions over module names."""

import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

from torch import fx, nn

from compress.config.quantization import ActivationRule, LayerRule, Rule
from compress.errors import InputError, suggest
from compress.graph.folding import by_key, is_identity
from compress.graph.operators import operator_name, operator_of, source_of

AnyRule = TypeVar("AnyRule", bound=Rule)
_USUAL_NAMES = {"iadd": ("add", "residual_eltwiseadd"), "add": ("add", "residual_eltwiseadd"), "imul": ("mul",)}


def rule_for(rules: Sequence[AnyRule], names: Sequence[str]) -> AnyRule | None:
    """Return the first rule that equals one of the names, or else the first whose regular expression matches one."""
    exact = (rule for rule in rules if rule.match in names)
    matching = (rule for rule in rules if any(re.fullmatch(rule.match, name) for name in names))
    return next(exact, None) or next(matching, None)


def require_matches(rules: Sequence[Rule], names: Iterable[str]) -> None:
    known = list(names)
    for index, rule in enumerate(rules):
        if rule_for([rule], known) is None:
            raise InputError(f"'{rule.match}' matches no module. {suggest(rule.match, known)}", ("rules", index))


def node_names(graph: fx.Graph) -> dict[fx.Node, list[str]]:
    """Return the names that each node would have if it were a module of its own, the most specific first.

    A `relu` that a block runs twice is also `relu1` and `relu2`, and the block's sum is `add`.
    """
    nodes, names = by_key(graph), {}
    for key, node in nodes.items():
        base, _, repeat = key.partition("#")
        scope, colon, operator = base.partition(":")
        plain = [f"{scope}.{name}".lstrip(".") for name in _USUAL_NAMES.get(operator, (operator,))] if colon else [base]
        names[node] = [f"{name}{int(repeat or 0) + 1}" for name in plain if f"{base}#1" in nodes] + plain
    return names


def is_relu(node: fx.Node, model: nn.Module) -> bool:
    return operator_of(node, model).kind == "pointwise" and operator_name(node, model) in ("relu", "relu6")


class GraphRules:
    """Finds the rule that applies to each node of a graph."""

    def __init__(self, model: nn.Module, graph: fx.Graph, rules: Sequence[LayerRule]) -> None:
        self.model, self.rules, self.names = model, rules, node_names(graph)
        require_matches(
            rules, [*(name for names in self.names.values() for name in names), *dict(model.named_modules())]
        )

    def of_layer(self, layer: fx.Node) -> LayerRule | None:
        return rule_for(self.rules, self.names[layer])

    def of_output(self, node: fx.Node) -> ActivationRule | None:
        """Return the rule for a node's output. A batch norm, ReLU or identity uses that of the operator before it."""
        model = self.model
        while is_relu(node, model) or is_identity(node, model) or operator_of(node, model).kind == "batch_norm":
            node = source_of(node)
        rule = self.of_layer(node)
        return rule.output if rule else None

    def of_input(self, layer: fx.Node) -> ActivationRule | None:
        rule = self.of_layer(layer)
        return rule.input or rule.output if rule else None
