"""Resolving a `quantize` policy's keys into the options of each weight and each activation.

A policy chooses them either with its own keys and globs, or with Distiller's `rules`. Only this file tells the two
apart.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from torch import Tensor, fx, nn

from compress.config.quantization import ActivationRule, QuantizeSettings
from compress.core.globs import match_parameters, select_parameters
from compress.core.layers import layers_of
from compress.core.modules import tensor_at
from compress.errors import InputError, under
from compress.quantization.rules import GraphRules

_SMALL_TABLE = 0.1
"""An embedding below this share of the largest one keeps 8 bits: fewer would save little, and every input reads it."""


@dataclass(frozen=True)
class WeightOptions:
    weight_bits: int
    per_channel: bool
    symmetric_weights: bool
    group_size: int | None = None
    weights_only: bool = False
    is_restricted: bool = False
    """Whether a symmetric grid leaves out its lowest value."""


class Options:
    """The options that a policy's own keys and its overrides give."""

    sets_ranges = False
    """Whether the options say how each range is clipped. Otherwise the ranges with the least error are searched for."""
    why_in_float = "the graph has no layer that reads this weight directly, or it is read in other ways too"

    def __init__(self, model: nn.Module, settings: QuantizeSettings, in_float: Collection[str] = ()) -> None:
        """`in_float` names weights that stay in float, although the policy targets them."""
        self.settings = settings
        self.targets = _targets(model, settings)
        """The names of the weights that the policy is meant to quantize."""
        self._by_weight = _by_weight(model, settings, self.targets)
        for name in in_float:
            self._by_weight.pop(id(tensor_at(model, name)), None)

    def describe(self) -> str:
        activations = "" if self.settings.weights_only else " and 8-bit activations"
        return f"{self.settings.weight_bits}-bit weights{activations}"

    def covers(self, weight: Tensor) -> bool:
        return id(weight) in self._by_weight

    def of_weight(self, weight: Tensor, layer: fx.Node) -> WeightOptions | None:
        """Return the options of the weight that this layer reads, or None if it stays in float."""
        return self._by_weight.get(id(weight))

    def of_activation(self, node: fx.Node, reader: fx.Node | None) -> ActivationRule | None:
        """Return how a node's value is quantized for one layer or, without a reader, for all. None keeps it float."""
        return ActivationRule(bits=8, grid="symmetric" if self.settings.symmetric_activations else "asymmetric")


class _OptionsByRule(Options):
    """The options that `rules` give. They fix every grid and range, so nothing is smoothed or chosen at run time."""

    sets_ranges = True
    why_in_float = f"a rule keeps it in float, or {Options.why_in_float}"

    def __init__(
        self, model: nn.Module, graph: fx.Graph, settings: QuantizeSettings, in_float: Collection[str]
    ) -> None:
        self._rules = GraphRules(model, graph, settings.rules)
        implied = {"activations": "static", "embedding_bits": None, "smooth": False}
        super().__init__(model, settings.model_copy(update=implied), in_float)

    def describe(self) -> str:
        return "the bits that its rules give"

    def of_weight(self, weight: Tensor, layer: fx.Node) -> WeightOptions | None:
        rule = self._rules.of_layer(layer)
        if not self.covers(weight) or rule is None or rule.weight_bits is None:
            return None
        is_symmetric, is_restricted = rule.weight_grid != "asymmetric", rule.weight_grid == "restricted"
        return WeightOptions(rule.weight_bits, rule.per_channel, is_symmetric, is_restricted=is_restricted)

    def of_activation(self, node: fx.Node, reader: fx.Node | None) -> ActivationRule | None:
        return self._rules.of_output(node) if reader is None else self._rules.of_input(reader)


def options_for(
    model: nn.Module, graph: fx.Graph, settings: QuantizeSettings, in_float: Collection[str] = ()
) -> Options:
    return _OptionsByRule(model, graph, settings, in_float) if settings.rules else Options(model, settings, in_float)


def _targets(model: nn.Module, settings: QuantizeSettings) -> list[str]:
    layers = layers_of(model)
    chosen = select_parameters(model, settings.targets, settings.exclude, list(layers))
    if settings.embedding_bits:
        return list(chosen)
    return [name for name in chosen if name not in layers or layers[name].type.kind != "embedding"]


def _by_weight(model: nn.Module, settings: QuantizeSettings, targets: list[str]) -> dict[int, WeightOptions]:
    """Return the options of each targeted weight, by the weight's `id`."""
    own = settings.model_dump(include={"weight_bits", "per_channel", "symmetric_weights", "group_size", "weights_only"})
    options = {id(tensor_at(model, name)): WeightOptions(**own) for name in targets}
    embeddings = (layer.weight for layer in layers_of(model).values() if layer.type.kind == "embedding")
    tables = [table for table in embeddings if id(table) in options]
    for table in tables:
        if table.numel() < _SMALL_TABLE * max(map(Tensor.numel, tables)):
            options[id(table)] = replace(options[id(table)], weight_bits=8, group_size=None)
        elif settings.embedding_bits:
            options[id(table)] = replace(options[id(table)], weight_bits=settings.embedding_bits)
    for index, override in enumerate(settings.overrides):
        with under("overrides", index):
            matched = [id(tensor_at(model, name)) for name in match_parameters(model, override.targets, "targets")]
            if not options.keys() & matched:
                raise InputError("these layers are all kept in float, so the override would do nothing.", ("targets",))
        for weight in options.keys() & matched:
            options[weight] = replace(options[weight], **override.model_dump(exclude={"targets"}, exclude_none=True))
    return options
