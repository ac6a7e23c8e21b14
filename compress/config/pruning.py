"""The keys of the `prune`, `thin` and `regularize` policies."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from compress.config.schema import Globs, Positive, PositiveCount, Settings, Share, Sparsity
from compress.errors import InputError, suggest

_PATTERNS = ("element", "filter", "channel", "kernel", "block")
CHANNEL_CRITERIA = ("geometric_median", "bn_scale", "activation", "apoz")


def _pattern(value: Any) -> str:
    name = str(value).lower().replace(" ", "")
    if ratio := re.fullmatch(r"(\d+):(\d+)", name):
        if not 0 < int(ratio[1]) < int(ratio[2]):
            raise ValueError(f"{name} must keep N of every M weights with 0 < N < M, as in 2:4.")
    elif name not in _PATTERNS:
        raise ValueError(f"'{value}' is not a choice. {suggest(value, (*_PATTERNS, '2:4'))}")
    return name


class PatternSettings(Settings):
    pattern: Annotated[str, BeforeValidator(_pattern)] = "element"
    """The unit of pruning: `element`, `filter`, `channel`, `kernel`, `block`, or N:M such as `"2:4"`."""
    block: Annotated[list[PositiveCount], Field(min_length=2, max_length=2)] = [1, 4]
    """The outputs and inputs that one block spans."""
    targets: Globs = []
    """Globs over module or parameter names. Empty: every conv and linear weight that can be treated."""
    exclude: Globs = []
    """Globs of the layers to leave alone."""

    @property
    def n_of_m(self) -> tuple[int, int] | None:
        kept, colon, group = self.pattern.partition(":")
        return (int(kept), int(group)) if colon else None

    @property
    def removes_channels(self) -> bool:
        return self.pattern in ("filter", "channel")

    @model_validator(mode="after")
    def _block_needs_its_pattern(self) -> Self:
        if self.pattern != "block":
            self.refuse("without pattern: block", "block")
        return self


class SparsityOverride(Settings):
    targets: Annotated[Globs, Field(min_length=1)]
    """Globs of the layers that this entry changes. Later entries win, and coupled layers lose their smallest share."""
    sparsity: Sparsity
    """As in the policy."""


class PruneSettings(PatternSettings):
    sparsity: Sparsity | None = None
    """The share to remove, as 0.9 or 90%."""
    overrides: list[SparsityOverride] = []
    """Other shares of filters or channels for some layers, all scored and refitted in one pass."""
    threshold: Positive | None = None
    """Instead of a share: remove the weights up to this magnitude."""
    threshold_std: Positive | None = None
    """Instead of a share: remove the weights up to this multiple of their standard deviation at the first update."""
    initial_sparsity: Sparsity = 0.0
    """The sparsity at which a ramp starts."""
    ramp: Literal["one_shot", "linear", "cubic"] = "one_shot"
    """How the target is approached. `cubic` is AGP."""
    scope: Literal["layer", "global"] = "layer"
    """Whether each layer meets the target, or all of them are ranked together."""
    criterion: Literal[
        "l1", "l2", "geometric_median", "bn_scale", "activation", "apoz", "taylor", "reconstruction", "random"
    ] = "l1"
    """How importance is scored."""
    min_keep: Share | None = None
    """Under global scope, the share of each layer that survives. Default: a tenth of the share kept overall."""
    weigh_macs: bool = False
    """Under global scope, rank channels by importance per multiply-accumulate."""
    round_to: PositiveCount = 1
    """Round kept widths to a multiple of this."""
    refit: bool = False
    """Refit each layer to the dense model's outputs by least squares, to make up for the pruned weights."""
    score_batches: PositiveCount | None = None
    """The number of training batches that `taylor`, `activation`, `apoz`, `reconstruction` and `refit` use. The default
    is 8. `reconstruction` and `refit` then read more batches, if needed, until they have 1,024 inputs."""

    @property
    def batches(self) -> int:
        return self.score_batches or 8

    @property
    def reconstructs(self) -> bool:
        return self.refit or self.criterion == "reconstruction"

    @property
    def surviving_share(self) -> float:
        """The least fraction of each layer that global pruning keeps: `min_keep`, or its default."""
        return (1 - (self.sparsity or 0)) / 10 if self.min_keep is None else self.min_keep

    @model_validator(mode="after")
    def _one_amount(self) -> Self:
        amounts = [name for name in ("sparsity", "threshold", "threshold_std") if getattr(self, name) is not None]
        if ratio := self.n_of_m:
            self.refuse(f"with {self.pattern}, which fixes each group's share", "threshold", "threshold_std", "scope")
            implied = 1 - ratio[0] / ratio[1]
            if self.sparsity is not None and abs(self.sparsity - implied) > 1e-9:
                raise InputError(f"{self.pattern} means a sparsity of {implied:g}. Remove this key.", ("sparsity",))
        elif not amounts:
            raise InputError("say how much to prune: give sparsity, threshold or threshold_std.")
        elif len(amounts) > 1:
            raise InputError(f"give either {amounts[0]} or {amounts[1]}, not both.", (amounts[1],))
        elif self.sparsity is None:
            self.refuse(f"with {amounts[0]}, which looks at single weights' magnitudes", "pattern", "criterion")
            self.refuse(f"with {amounts[0]}", "initial_sparsity", "min_keep")
            if amounts == ["threshold"]:
                self.refuse("with threshold", "scope")
        if self.sparsity is not None and self.initial_sparsity > self.sparsity:
            raise InputError(f"must not exceed sparsity, {self.sparsity}.", ("initial_sparsity",))
        return self

    @model_validator(mode="after")
    def _meaningful(self) -> Self:
        if self.ramp == "one_shot":
            self.refuse("without a linear or cubic ramp", "initial_sparsity")
        if self.scope != "global":
            self.refuse("without scope: global", "min_keep", "weigh_macs")
        else:
            self.refuse("with scope: global, which chooses each layer's share", "overrides")
        if self.criterion not in ("taylor", "activation", "apoz") and not self.reconstructs and self.batches != 8:
            self.refuse(f"with criterion {self.criterion}, which needs no data", "score_batches")
        if not self.removes_channels:
            self.refuse("without pattern: filter or channel", "weigh_macs", "round_to", "overrides")
            if self.criterion in CHANNEL_CRITERIA:
                message = (
                    f"{self.criterion} scores whole channels. Use pattern filter or channel, or another criterion."
                )
                raise InputError(message, ("criterion",))
        return self


class BypassSettings(Settings):
    targets: Annotated[Globs, Field(min_length=1)]
    """Globs of the blocks: members of a `Sequential` or `ModuleList` whose output has the shape of their input."""


class ThinSettings(Settings):
    pass


class RegularizeSettings(PatternSettings):
    method: Literal["l1", "group_lasso", "bn_scale"] = "l1"
    """Σ|w|; the sum of the pattern's L2 norms; or Σ|γ| over batch-norm scales."""
    strength: Positive = 1e-4
    """The penalty's factor in the loss."""

    @model_validator(mode="after")
    def _meaningful(self) -> Self:
        if self.method == "bn_scale":
            self.refuse("with method bn_scale", "pattern")
        if self.method == "group_lasso" and self.pattern == "element":
            raise InputError("group_lasso needs groups. Give a pattern such as filter, or use l1.", ("pattern",))
        return self
