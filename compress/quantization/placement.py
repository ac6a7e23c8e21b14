"""Where the quantizers go, for PTQ and QAT alike. The result is plain data, which checkpoints store."""

import math
from collections.abc import Collection
from typing import Any

from torch import fx, nn

from compress.config.quantization import ActivationRule, QuantizeSettings
from compress.config.targets import TARGETS
from compress.core.globs import match_parameters, select_parameters
from compress.core.layers import layer_name
from compress.core.modules import tensor_at
from compress.core.state import Placement
from compress.errors import InputError, under
from compress.graph.folding import by_key, foldable_norms, is_identity, readers, through_relu
from compress.graph.operators import operator_name, operator_of, shape_of, source_of, weight_name
from compress.graph.rewritten import Graphs
from compress.quantization.rules import GraphRules

_ANYTHING = (-math.inf, math.inf)
_USEFUL_INPUTS = {
    "hardswish": (-3.0, math.inf),
    "hardsigmoid": (-3.0, 3.0),
    "sigmoid": (-8.0, 8.0),
    "silu": (-10.0, math.inf),
    "gelu": (-4.0, math.inf),
    "tanh": (-4.0, 4.0),
}


def place(
    model: nn.Module, graphs: Graphs, settings: QuantizeSettings, target: str, in_float: Collection[str] = ()
) -> Placement:
    """The placement has, by node key: `layers`; `activations`, each for all readers or for those listed; and
    `repeats`, the values that stay on an earlier quantizer's grid.
    """
    by_rule = GraphRules(model, graphs["eval"], settings.rules) if settings.rules else None
    layers = _layers(model, graphs, settings, target, in_float, by_rule)
    placement: Placement = {"target": target, "layers": layers, "activations": {}, "repeats": {}}
    if not settings.weights_only:
        rules = TARGETS[target]
        lowest = -128 if rules.signed_activations else 0
        grid = [lowest, lowest + 255, settings.symmetric_activations or rules.symmetric_only]
        _ActivationPlacer(model, graphs["eval"], placement, grid, by_rule).run()
    return placement


def left_in_float(model: nn.Module, placement: Placement, settings: QuantizeSettings) -> dict[str, str]:
    done = {id(tensor_at(model, layer["weight"])) for layer in placement["layers"].values()}
    names = select_parameters(model, settings.targets, settings.exclude)
    reason = "the graph has no convolution or linear operator that reads this weight directly"
    reason = f"its rule says so, or {reason}" if settings.rules else reason
    return {layer_name(name): reason for name in names if id(tensor_at(model, name)) not in done}


def _layers(
    model: nn.Module,
    graphs: Graphs,
    settings: QuantizeSettings,
    target: str,
    in_float: Collection[str],
    by_rule: GraphRules | None,
) -> dict[str, Any]:
    options = {
        id(tensor_at(model, name)): settings.model_dump(include={"weight_bits", "per_channel", "symmetric_weights"})
        for name in select_parameters(model, settings.targets, settings.exclude)
    }
    for index, override in enumerate(settings.overrides):
        with under("overrides", index):
            matched = [id(tensor_at(model, name)) for name in match_parameters(model, override.targets, "targets")]
            if not options.keys() & matched:
                raise InputError("these layers are all kept in float, so the override would do nothing.", ("targets",))
        for weight in options.keys() & matched:
            options[weight] |= override.model_dump(exclude={"targets"}, exclude_none=True)
    norms, layers = foldable_norms(graphs, model), {}
    for key, node in by_key(graphs["eval"]).items():
        if (
            (name := weight_name(node, model))
            and name not in in_float
            and (chosen := options.get(id(tensor_at(model, name))))
        ):
            if by_rule and not (chosen := by_rule.weight_options(node)):
                continue
            if TARGETS[target].symmetric_only and not chosen["symmetric_weights"]:
                raise InputError(f"the {target} target runs symmetric weights only.", ("symmetric_weights",))
            half, limit = 2 ** (chosen["weight_bits"] - 1), TARGETS[target].weight_limit
            grid = [max(-half + chosen.get("restricted", 0), -limit), min(half - 1, limit), chosen["symmetric_weights"]]
            layers[key] = {"weight": name, "norm": norms.get(key), "grid": grid, "source": None}
            layers[key]["per_channel"] = chosen["per_channel"]
    if not layers:
        raise InputError("no target is a convolution or linear layer that the graph can see.", ("targets",))
    return layers


class _ActivationPlacer:
    """Integers flow on from each convolution for as long as operators can take them."""

    def __init__(
        self, model: nn.Module, graph: fx.Graph, placement: Placement, grid: list[Any], by_rule: GraphRules | None
    ) -> None:
        self.model, self.placement, self.grid, self.by_rule = model, placement, grid, by_rule
        self.nodes = by_key(graph)
        self.on_grid: dict[fx.Node, str] = {}
        # What comes after the last layer stays in float, which keeps the logits exact.
        self.leads_to_layer: set[fx.Node] = set()
        for node in reversed(graph.nodes):
            if any(
                user.meta.get("key") in placement["layers"] or user in self.leads_to_layer
                for user in readers(node, model)
            ):
                self.leads_to_layer.add(node)

    def run(self) -> None:
        for key, node in self.nodes.items():
            operator = operator_of(node, self.model)
            if layer := self.placement["layers"].get(key):
                layer["source"] = self.on_grid.get(source_of(node)) or self._quantize(source_of(node), key)
                # An integer matrix product can give floats, but an integer convolution can't.
                if operator.kind == "conv":
                    layer["result"] = self._quantize_result(self.nodes[layer["norm"]] if layer["norm"] else node)
            elif node in self.on_grid or not self._reads_integers(node):
                continue
            elif operator.keeps_grid:
                self.on_grid[node] = self.on_grid[source_of(node)]
                if not is_identity(node, self.model):
                    self.placement["repeats"][key] = self.on_grid[node]
            elif operator.integer:
                self._quantize_result(node)

    def _reads_integers(self, node: fx.Node) -> bool:
        operands = [source for source in node.all_input_nodes if shape_of(source) is not None]
        binary = operator_of(node, self.model).kind in ("sum", "product")
        if not operands or shape_of(node) is None or (binary and any(shape_of(given) is None for given in node.args)):
            return False
        return all(source in self.on_grid for source in operands)

    def _quantize_result(self, node: fx.Node) -> str | None:
        if node not in self.leads_to_layer:
            return None
        result = through_relu(node, self.model)
        if key := self._quantize(result, None):
            self.on_grid[result] = key
        return key

    def _grid_of(self, rule: ActivationRule) -> list[Any]:
        target = TARGETS[self.placement["target"]]
        lowest = -(2 ** (rule.bits - 1)) if target.signed_activations else 0
        symmetric = rule.grid != "asymmetric" or target.symmetric_only
        return [lowest + (rule.grid == "restricted"), lowest + 2**rule.bits - 1, symmetric]

    def _quantize(self, node: fx.Node, reader: str | None) -> str | None:
        key: str = node.meta["key"]
        rule = None
        if self.by_rule:
            rule = self.by_rule.of_output(node) if reader is None else self.by_rule.of_input(self.nodes[reader])
            if rule is None:
                return None
        lowest, highest, symmetric = self._grid_of(rule) if rule else self.grid
        # A ReLU fuses only if its grid starts at zero, which also doubles the precision.
        if (
            operator_name(node, self.model) in ("relu", "relu6")
            and not TARGETS[self.placement["target"]].symmetric_only
        ):
            symmetric = False
        entry = {
            "grid": [lowest, highest, symmetric],
            "useful": list(self._useful_range(node)),
            "readers": None if reader is None else [],
            **({"rule": rule.model_dump()} if rule else {}),
        }
        entry = self.placement["activations"].setdefault(key, entry)
        if reader is not None:
            entry["readers"].append(reader)
        return key

    def _useful_range(self, node: fx.Node) -> tuple[float, float]:
        if operator_name(node, self.model) == "relu6":
            return 0.0, 6.0  # ONNX Runtime fuses the clip only if the grid lies within it
        ranges = [_USEFUL_INPUTS.get(operator_name(user, self.model), _ANYTHING) for user in readers(node, self.model)]
        return min(low for low, _ in ranges), max(high for _, high in ranges)
