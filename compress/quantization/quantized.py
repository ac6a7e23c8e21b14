"""Turning a model into its quantized form, in place, as a placement says."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from compress.config.targets import TARGETS
from compress.core.generators import generates
from compress.core.layers import layer_name, type_of, type_of_function
from compress.core.modules import device_of, owner_of, tensor_at
from compress.core.placement import AnyPlacement, ModulePlacement, Placement
from compress.core.state import QUANTIZERS, is_quantized, state_of
from compress.errors import InputError
from compress.graph.attention import is_inside_torch_attention
from compress.graph.folding import by_key
from compress.graph.node_facts import facts_of
from compress.graph.operation import Operation
from compress.graph.operators import argument, operator_of, source_of, tensor_names
from compress.graph.rewritten import Graphs, Rewritten
from compress.quantization.grid import Grid
from compress.quantization.quantizers import (
    ActivationQuantizer,
    IntegerHardSwish,
    IntegerSiLU,
    Norm,
    QuantizedLayer,
    Quantizer,
)
from compress.quantization.rounders import INPUT, ActivationRounder, WeightRounder

_MOST_FROZEN_WEIGHTS = 1 << 28
"""`frozen` caches rounded copies of at most this many weights, which take a gigabyte."""


class Quantizers(nn.Module):
    """The child module that holds all of a model's quantizers, and their placement."""

    def __init__(self, placement: AnyPlacement) -> None:
        super().__init__()
        self.placement = cast(Placement, placement)
        """After `fake_quantize`, this has only the keys that a `ModulePlacement` shares with a `Placement`."""
        self.activations: Any = nn.ModuleList()
        self.layers: Any = nn.ModuleList()
        self.hardswish = IntegerHardSwish()
        self.silu: Any = IntegerSiLU()
        self.runs_within_own_code = False
        """Whether some layer is reached by a redirected call, which a further trace of the model would not see."""

    def __iter__(self) -> Iterator[Quantizer]:
        return iter([*self.activations, *self.layers])

    def forward(self, x: Any) -> Any:
        """Return the input unchanged. A model that is an nn.Sequential calls this child too."""
        return x

    def run_layer(self, index: int, x: Tensor) -> Any:
        return self.layers[index](x)

    @contextmanager
    def only(self, *enabled: Quantizer | None) -> Iterator[None]:
        """Enable only these quantizers within the block, and run everything else in float."""
        before = [quantizer.enabled for quantizer in self]
        for quantizer in self:
            quantizer.enabled = quantizer in enabled
        self.hardswish.enabled = self.silu.enabled = False
        try:
            yield
        finally:
            self.hardswish.enabled = self.silu.enabled = True
            for quantizer, was in zip(self, before, strict=True):
                quantizer.enabled = was

    @contextmanager
    def weights_alone(self) -> Iterator[None]:
        """Round only the weights and biases, to the file's integers. Activations are still clipped to their ranges."""
        static = [each for each in self.activations if isinstance(each, ActivationQuantizer)]
        dynamic = [layer for layer in self.layers if layer.dynamic]
        for quantizer in (*static, *dynamic):
            quantizer.rounds_inputs = False
        try:
            with self.only(*static, *self.layers):
                yield
        finally:
            for quantizer in (*static, *dynamic):
                quantizer.rounds_inputs = True

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Cache the rounded weights within the block, which must not change them. Rounding costs more than a pass."""
        layers = [layer for layer in self.layers if isinstance(layer, QuantizedLayer)]
        room = _MOST_FROZEN_WEIGHTS
        for layer in layers:
            room -= layer.stored_weight.numel()
            layer.rounded_forms = {} if room >= 0 else None
        try:
            yield
        finally:
            for layer in layers:
                layer.rounded_forms = None

    @contextmanager
    def as_original(self) -> Iterator[None]:
        """Compute what the model's own code would with the stored weights: in float, and without bias correction."""
        shifts = {layer: layer.shift for layer in self.layers if isinstance(layer, QuantizedLayer)}
        for layer, shift in shifts.items():
            layer.shift = torch.zeros_like(shift)
        try:
            with self.only():
                yield
        finally:
            for layer, shift in shifts.items():
                layer.shift = shift


def quantizers_of(model: nn.Module) -> Quantizers:
    quantizers: Quantizers = getattr(model, QUANTIZERS)
    return quantizers


def without_rounding(model: nn.Module) -> AbstractContextManager[None]:
    """Switch any quantizers off for a pass that only looks at the model's structure, as rounding takes seconds."""
    return quantizers_of(model).only() if is_quantized(model) else nullcontext()


def insert_quantizers(model: nn.Module, placement: AnyPlacement, graphs: Graphs | None = None) -> Quantizers:
    """Insert the placement's quantizers into the model, and return them.

    A placement with a `method` names modules, and needs no graphs. Any other names nodes of the graphs.
    """
    quantizers, state = Quantizers(placement), state_of(model)
    known = by_key(graphs["eval"]) if graphs else [INPUT, *dict(model.named_modules())]
    if missing := [key for key in (*placement["layers"], *placement["activations"]) if key not in known]:
        raise InputError(f"the model's code has changed since it was quantized: it no longer has '{missing[0]}'.")
    if graphs:
        _insert_into_graphs(model, quantizers, graphs)
    else:
        _insert_into_modules(model, quantizers)
    state.attach_quantizers(quantizers.to(device_of(model)), placement)
    return quantizers


def _insert_into_modules(model: nn.Module, quantizers: Quantizers) -> None:
    placement, state = cast(ModulePlacement, quantizers.placement), state_of(model)
    for index, (name, entry) in enumerate(placement["layers"].items()):
        quantizers.layers.append(WeightRounder(model, name, entry, placement["method"]))
        state.replace_forward(model.get_submodule(name), partial(quantizers.run_layer, index))
    for name, bits in placement["activations"].items():
        quantizers.activations.append(rounder := ActivationRounder(name, bits, placement["method"]))
        state.hooks.append(
            model.register_forward_pre_hook(rounder.before)
            if name == INPUT
            else model.get_submodule(name).register_forward_hook(rounder.after)
        )


def _insert_into_graphs(model: nn.Module, quantizers: Quantizers, graphs: Graphs) -> None:
    nodes, placement = by_key(graphs["eval"]), quantizers.placement
    activations = {
        key: ActivationQuantizer(
            key, Grid(*entry["grid"]), (entry["useful"][0], entry["useful"][1]), entry.get("smoothed", 0)
        )
        for key, entry in placement["activations"].items()
    }
    quantizers.activations.extend(activations.values())
    for key, entry in placement["layers"].items():
        quantizers.layers.append(
            QuantizedLayer(
                layer_name(entry["weight"]),
                entry,
                Operation.of_node(nodes[key], model),
                _references(nodes[key], model),
                _norm(nodes[entry["norm"]], model) if entry["norm"] else None,
                activations[entry["source"]] if entry["source"] else None,
                TARGETS[placement["target"]].integer_bias,
            )
        )
    first: dict[int, QuantizedLayer] = {}
    # Layers that read one weight share its scales, so that the file needs its integers only once.
    for layer, entry in zip(quantizers.layers, placement["layers"].values(), strict=True):
        other = first.setdefault(id(layer.stored_weight), layer)
        if other.operation.kind == "embedding" or entry.get("shares_scales"):
            layer.log_scale = other.log_scale
    # A layer without an input quantizer or a batch norm needs no graph, and replaces its module's `forward`.
    calls = Counter(node.target for node in graphs["eval"].nodes if node.op == "call_module")
    alone = [
        key
        for key, entry in placement["layers"].items()
        if calls[key] == 1 and not (entry["source"] or entry["norm"] or is_inside_torch_attention(model, key))
    ]
    for index, key in enumerate(placement["layers"]):
        if key in alone:
            state_of(model).replace_forward(model.get_submodule(key), partial(quantizers.run_layer, index))
        elif generates(model) and (owner := _sole_caller(model, key, graphs["eval"], placement)) is not None:
            run_layer = partial(quantizers.run_layer, index)
            state_of(model).replace_forward(owner, partial(_run_own_code, owner, run_layer))
            quantizers.runs_within_own_code = True
            alone.append(key)
    for graph in graphs.values():
        _rewrite(model, graph, placement, alone)
    Rewritten.install(model, graphs)


def _sole_caller(model: nn.Module, key: str, graph: fx.Graph, placement: Placement) -> nn.Module | None:
    """Return the layer subclass whose own `forward` makes this call, or None.

    An example is Gemma's embedding, which scales the result of its look-up.
    """
    node, entry = by_key(graph)[key], placement["layers"][key]
    module = model.get_submodule(facts_of(node)["scopes"][-1])
    has_the_weight = getattr(module, "weight", None) is tensor_at(model, entry["weight"])
    is_own = type_of(module) and has_the_weight and node.op == "call_function"
    return module if is_own and not (entry["source"] or entry["norm"]) else None


class _Redirection(TorchFunctionMode):
    """Redirects a functional call with this weight, such as `F.embedding`, to the quantized layer."""

    def __init__(self, weight: Tensor, run_layer: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.weight, self.run_layer = weight, run_layer

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if type_of_function(getattr(func, "__name__", "")) and len(args) > 1 and args[1] is self.weight:
            return self.run_layer(args[0])
        return func(*args, **kwargs or {})


def _run_own_code(module: Any, run_layer: Callable[[Tensor], Tensor], /, *args: Any, **kwargs: Any) -> Any:
    with _Redirection(module.weight, run_layer):
        return type(module).forward(module, *args, **kwargs)


def _references(node: fx.Node, model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    return {role: owner_of(model, name) for role, name in (tensor_names(node, model) or {}).items()}


def _norm(node: fx.Node, model: nn.Module) -> Norm:
    references = _references(node, model)
    momentum = getattr(references["running_var"][0], "momentum", 0.1)
    return Norm(references, argument(node, model, 7, "eps", 1e-5), 0.1 if momentum is None else momentum)


def _rewrite(model: nn.Module, graph: fx.Graph, placement: Placement, alone: Collection[str]) -> None:
    nodes = by_key(graph)
    index_of = {key: index for index, key in enumerate(placement["activations"])}

    def quantize_after(node: fx.Node, source: str, users: list[fx.Node], *again: bool) -> None:
        with graph.inserting_before(node.next):
            added = graph.create_node("call_module", f"{QUANTIZERS}.activations.{index_of[source]}", (node, *again))
        facts_of(added).update({"scopes": facts_of(node)["scopes"], "edited": True, "kind": "pointwise"})
        for user in users:
            user.replace_input_with(node, added)

    for key, entry in placement["activations"].items():
        if key not in nodes:
            continue
        if entry["readers"] is None:
            quantize_after(nodes[key], key, list(nodes[key].users))
            continue
        # In training, dropout may stand between the value and its readers.
        listed = [nodes[reader] for reader in entry["readers"] if reader in nodes]
        for source in dict.fromkeys(source_of(reader) for reader in listed):
            quantize_after(source, key, [reader for reader in listed if source_of(reader) is source])
    for gate, keys in (("hardswish", placement.get("hardswishes", [])), ("silu", placement.get("silus", []))):
        for key in filter(nodes.__contains__, keys):
            _replace_layer(nodes[key], None, f"{QUANTIZERS}.{gate}", "pointwise")
    for key, source_key in placement["repeats"].items():
        if key in nodes:
            quantize_after(nodes[key], source_key, list(nodes[key].users), True)
    for index, (key, layer) in enumerate(placement["layers"].items()):
        if key in nodes and key not in alone:
            _replace_layer(
                nodes[key],
                nodes.get(layer["norm"] or ""),
                f"{QUANTIZERS}.layers.{index}",
                operator_of(nodes[key], model).kind,
            )


def _replace_layer(layer: fx.Node, norm: fx.Node | None, target: str, kind: str) -> None:
    ends = []
    for node in filter(None, (layer, norm)):
        if node.op == "call_module":
            ends.append(str(node.target))
        ends += facts_of(node).get("ends", [])
    if norm is not None:
        norm.replace_all_uses_with(layer)
        layer.graph.erase_node(norm)
    layer.op, layer.target, layer.args, layer.kwargs = "call_module", target, (source_of(layer),), {}
    facts_of(layer).update({"ends": ends, "edited": True, "kind": kind})
