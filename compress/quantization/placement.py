"""Deciding where the quantizers go, for PTQ and QAT alike. The result is plain data, which checkpoints store."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Literal

from torch import fx, nn

from compress.config.quantization import QuantizeSettings
from compress.config.targets import TARGETS
from compress.core.generators import generates
from compress.core.layers import layer_name, layers_of
from compress.core.modules import tensor_at
from compress.core.placement import ActivationPlacement, LayerPlacement, Placement, StoredGrid
from compress.errors import InputError
from compress.graph.folding import by_key, foldable_norms, is_identity, readers, through_relu, weight_uses
from compress.graph.node_facts import facts_of, key_of
from compress.graph.operators import operator_name, operator_of, shape_of, source_of, weight_name
from compress.graph.rewritten import Graphs
from compress.quantization.options import Options, WeightOptions

_KINDS = ("conv", "transposed_conv", "linear", "embedding")
_GATES = ("hardswish", "hardsigmoid", "silu")
_GATED_KEYS: dict[str, Literal["hardswishes", "silus"]] = {"hardswish": "hardswishes", "silu": "silus"}
_ANYTHING = (-math.inf, math.inf)
_USEFUL_INPUTS = {
    "hardswish": (-3.0, math.inf),
    "hardsigmoid": (-3.0, 3.0),
    "sigmoid": (-8.0, 8.0),
    "silu": (-7.0, math.inf),
    "gelu": (-4.0, math.inf),
    "tanh": (-4.0, 4.0),
}
"""Outside these input ranges each function is constant, or nearly so. A quantizer before it need not cover more."""


def place(
    model: nn.Module, graphs: Graphs, options: Options, target: str, unrounded: Collection[str] = ()
) -> Placement:
    """Decide which layers and activations are quantized, and to which grids.

    `unrounded` has the keys of activations that must stay in float.
    """
    layers, weights_only = _layers(model, graphs, options, target)
    recurrent = [
        name
        for name, layer in layers_of(model).items()
        if layer.type.kind == "recurrent" and options.covers(layer.weight)
    ]
    if not (layers or recurrent):
        raise InputError(
            "none of the targets is a layer of the traced graph. `summary` lists the layers.", ("targets",)
        )
    placement: Placement = {
        "target": target,
        "layers": layers,
        "activations": {},
        "repeats": {},
        "hardswishes": [],
        "silus": [],
        "recurrent": recurrent,
    }
    static = _choose_ranges(model, graphs["eval"], layers, weights_only, options.settings, target)
    _ActivationPlacer(model, graphs["eval"], placement, static, options, unrounded).run()
    return placement


def left_in_float(model: nn.Module, placement: Placement, options: Options) -> dict[str, str]:
    """Return the reason why each targeted layer that the placement lacks stays in float, by the layer's name."""
    names = [*(layer["weight"] for layer in placement["layers"].values()), *placement["recurrent"]]
    done = {id(tensor_at(model, name)) for name in names}
    return {
        layer_name(name): options.why_in_float for name in options.targets if id(tensor_at(model, name)) not in done
    }


def _layers(
    model: nn.Module, graphs: Graphs, options: Options, target: str
) -> tuple[dict[str, LayerPlacement], set[str]]:
    """Return each quantized layer's entry, and the keys of those whose inputs stay in float."""
    names = {
        node: name
        for node in by_key(graphs["eval"]).values()
        if (name := weight_name(node, model, _KINDS))
        and (node.op != "call_module" or len(node.all_input_nodes) == len(node.args) + len(node.kwargs) == 1)
    }
    kinds: dict[int, list[str]] = defaultdict(list)
    for node, name in names.items():
        kinds[id(tensor_at(model, name))].append(operator_of(node, model).kind)
    norms, uses = foldable_norms(graphs, model), weight_uses(graphs["eval"], model)
    layers: dict[str, LayerPlacement] = {}
    weights_only = set()
    for node, name in names.items():
        weight, key = tensor_at(model, name), key_of(node)
        chosen, calls = options.of_weight(weight, node), kinds[id(weight)]
        # An embedding's weight that is also read in other ways would be stored in float as well.
        if chosen is None or ("embedding" in calls and uses[id(weight)] > len(calls)):
            continue
        if not set(calls) <= {"linear", "embedding"}:
            chosen = replace(chosen, group_size=None)
        layers[key] = {
            "weight": name,
            "norm": norms.get(key),
            "grid": _weight_grid(chosen, set(calls), target),
            "source": None,
            "tied": len(calls) > 1,
            "per_channel": chosen.per_channel or bool(chosen.group_size),
            "group_size": chosen.group_size,
        }
        if len(calls) > 1 and len(set(calls)) == 1:
            layers[key]["shares_scales"] = True
        if chosen.weights_only:
            weights_only.add(key)
    return layers, weights_only


def _weight_grid(chosen: WeightOptions, kinds: set[str], target: str) -> StoredGrid:
    """Return the grid of a weight that layers of these kinds read, or raise if the target can't run it."""
    if TARGETS[target].symmetric_only and not chosen.symmetric_weights:
        raise InputError(f"the {target} target runs symmetric weights only.", ("symmetric_weights",))
    if chosen.group_size and "linear" in kinds:
        _require_group_kernel(target, chosen.group_size, chosen.weight_bits)
    # The target's weight limit prevents saturation, which only products of 8-bit integers can cause.
    limit = 128 if chosen.group_size or kinds == {"embedding"} else TARGETS[target].weight_limit
    limit = max(limit, 127) if chosen.weights_only else limit
    half = 2 ** (chosen.weight_bits - 1)
    return [max(-half + chosen.is_restricted, -limit), min(half - 1, limit), chosen.symmetric_weights]


def _require_group_kernel(target: str, group_size: int, bits: int) -> None:
    rules = TARGETS[target]
    if group_size not in rules.group_sizes or bits > rules.group_bits:
        raise InputError(
            f"the {target} target runs groups of {' or '.join(map(str, rules.group_sizes))} weights with at most "
            f"{rules.group_bits} bits, but these are groups of {group_size} with {bits} bits. Change group_size and "
            "weight_bits to fit, or leave group_size out.",
            ("group_size",),
        )


def _choose_ranges(
    model: nn.Module,
    graph: fx.Graph,
    layers: dict[str, LayerPlacement],
    weights_only: set[str],
    settings: QuantizeSettings,
    target: str,
) -> set[str]:
    """Mark the layers whose inputs are quantized dynamically, and return the keys of those that need static ranges."""
    rules, static = TARGETS[target], set()
    if settings.activations == "dynamic" and not rules.is_onnx_runtime:
        raise InputError(f"the {target} target has no kernels for that. Use static.", ("activations",))
    is_auto = settings.activations == "auto" and rules.is_onnx_runtime
    on_tokens: set[fx.Node] = set()
    for node in graph.nodes:
        kind, entry = operator_of(node, model).kind, layers.get(key_of(node))
        if (
            kind == "layer_norm"
            or (kind == "linear" and len(shape_of(node) or ()) > 2)
            or (kind != "conv" and on_tokens.intersection(node.all_input_nodes))
        ):
            on_tokens.add(node)
        if entry is None or kind == "embedding":
            continue
        if entry["group_size"]:  # ONNX Runtime rounds these inputs itself, group by group
            entry["dynamic"] = rules.is_onnx_runtime
        elif key_of(node) in weights_only or (kind == "transposed_conv" and rules.is_onnx_runtime):
            continue
        elif kind == "linear" and (settings.activations == "dynamic" or (is_auto and node in on_tokens)):
            entry["dynamic"] = True
        else:
            static.add(key_of(node))
    # A single static layer among dynamic ones, such as a patch embedding, does little work, and its noise would reach
    # all later layers.
    is_lone = len(static) == 1 and is_auto and any(entry.get("dynamic") for entry in layers.values())
    # Static ranges replace the model's code with a graph, and a graph has no KV cache.
    return set() if is_lone or (is_auto and generates(model)) else static


class _ActivationPlacer:
    """Places the activation quantizers. After a convolution, values stay integers as long as the operators allow it."""

    def __init__(
        self,
        model: nn.Module,
        graph: fx.Graph,
        placement: Placement,
        static: set[str],
        options: Options,
        unrounded: Collection[str],
    ) -> None:
        self.model, self.placement, self.options = model, placement, options
        self.unrounded = unrounded
        self.nodes, self.static, self.target = by_key(graph), static, TARGETS[placement["target"]]
        self.fused: set[fx.Node] = set()
        """The outputs of the convolutions that are fused with the residual sum that reads them."""
        self.on_grid: dict[fx.Node, str] = {}
        # What comes after the last layer stays in float, which keeps the logits exact.
        self.leads_to_layer: set[fx.Node] = set()
        last = graph.find_nodes(op="output")[-1]
        for node in reversed(graph.nodes):
            if (node.op == "output" and node is not last) or any(
                key_of(user) in placement["layers"] or user in self.leads_to_layer for user in readers(node, model)
            ):
                self.leads_to_layer.add(node)

    def run(self) -> None:
        for key, node in self.nodes.items():
            operator = operator_of(node, self.model)
            if key in self.static and not self._touches_unrounded(node):
                layer = self.placement["layers"][key]
                layer["source"] = self.on_grid.get(source_of(node)) or self._quantize(source_of(node), key)
                # An integer matrix product can give floats, but an integer convolution can't.
                result = self.nodes[layer["norm"]] if layer["norm"] else node
                if operator.kind.endswith("conv") and not self._fuses_with_sum(result):
                    layer["result"] = self._quantize_result(result)
            elif node in self.on_grid or not self._reads_integers(node):
                continue
            elif operator.keeps_grid:
                self.on_grid[node] = self.on_grid[source_of(node)]
                # In the file, a repeat makes a copy, so an in-place write to a view would not reach its base.
                if not (is_identity(node, self.model) or facts_of(node).get("is_written_through")):
                    self.placement["repeats"][key] = self.on_grid[node]
            elif operator.integer:
                self._quantize_result(node)
            elif self.target.is_onnx_runtime and (name := operator_name(node, self.model)) in _GATES:
                is_integer = self._quantize_result(node) is not None
                if is_integer and name in _GATED_KEYS:
                    self.placement[_GATED_KEYS[name]].append(key)

    def _touches_unrounded(self, layer: fx.Node) -> bool:
        """Tell whether the layer reads or writes a value that must stay in float, so that it computes in float."""
        norm = self.placement["layers"][key_of(layer)]["norm"]
        ends = source_of(layer), through_relu(self.nodes[norm] if norm else layer, self.model)
        is_convolution = operator_of(layer, self.model).kind.endswith("conv")
        return any(key_of(each) in self.unrounded for each in ends[: 1 + is_convolution])

    def _fuses_with_sum(self, result: fx.Node) -> bool:
        """Tell whether this output is fused into a residual sum, and note it if so.

        This is NVIDIA's rule: of a residual sum's two operands, only the shortcut is quantized.
        """
        users = readers(result, self.model)
        if (
            self.target.fuses_sums
            and len(users) == 1
            and operator_name(users[0], self.model) in ("add", "iadd")
            and self.fused.isdisjoint(users[0].all_input_nodes)
        ):
            self.fused.add(result)
        return result in self.fused

    def _reads_integers(self, node: fx.Node) -> bool:
        operands = [source for source in node.all_input_nodes if shape_of(source) is not None]
        binary = operator_of(node, self.model).kind in ("sum", "product")
        if not operands or shape_of(node) is None or (binary and any(shape_of(given) is None for given in node.args)):
            return False
        return all(source in self.on_grid or source in self.fused for source in operands)

    def _quantize_result(self, node: fx.Node) -> str | None:
        if node not in self.leads_to_layer:
            return None
        result = through_relu(node, self.model)
        if key := self._quantize(result, None):
            self.on_grid[result] = key
        return key

    def _quantize(self, node: fx.Node, reader: str | None) -> str | None:
        key = key_of(node)
        rule = self.options.of_activation(node, self.nodes[reader] if reader else None)
        if key in self.unrounded or rule is None:
            return None
        lowest = -(2 ** (rule.bits - 1)) if self.target.signed_activations else 0
        symmetric = rule.grid != "asymmetric" or self.target.symmetric_only
        # A ReLU fuses only if its grid starts at zero, which also doubles the precision.
        if operator_name(node, self.model) in ("relu", "relu6", "hardsigmoid") and not self.target.symmetric_only:
            symmetric = False
        entry: ActivationPlacement = {
            "grid": [lowest + (rule.grid == "restricted"), lowest + 2**rule.bits - 1, symmetric],
            "useful": list(self._useful_range(node)),
            "readers": None if reader is None else [],
        }
        if self.options.sets_ranges:
            entry["rule"] = rule.model_dump()
        entry = self.placement["activations"].setdefault(key, entry)
        if reader is not None and entry["readers"] is not None:
            entry["readers"].append(reader)
        return key

    def _useful_range(self, node: fx.Node) -> tuple[float, float]:
        if operator_name(node, self.model) == "relu6":
            return 0.0, 6.0  # ONNX Runtime fuses the clip only if the grid lies within it
        if operator_name(node, self.model) == "hardsigmoid":
            return 0.0, 1.0
        ranges = [_USEFUL_INPUTS.get(operator_name(user, self.model), _ANYTHING) for user in readers(node, self.model)]
        return min(low for low, _ in ranges), max(high for _, high in ranges)
