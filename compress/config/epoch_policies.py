"""The keys of the `mask`, `penalize`, `shrink` and `learning_rate` policies, which count in whole epochs."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from compress.config.schema import Count, NonNegative, OneOrMany, PositiveCount, Settings, Share
from compress.errors import InputError

Group = Literal["element", "filter", "channel", "kernel", "block", "tensor"]
Amounts = Annotated[dict[str, NonNegative], Field(min_length=1)]
FILTER_CRITERIA = ("apoz", "activation", "gradient", "random", "bernoulli")
_OWN_KEYS = {
    "level": ("initial_sparsity", "random_up_to", "leader", "noise", "round_to"),
    "splice": ("band", "growth"),
    "two_slope": ("knee", "slope"),
}


class MaskSettings(Settings):
    tensors: Amounts
    """Parameter names, each with its amount. `"*"` stands for every other parameter."""
    method: Literal["level", "threshold", "deviation", "splice", "two_slope"] = "level"
    """What the amount is: a sparsity of the current tensor; a magnitude; a multiple of the initial standard deviation;
    the same above the mean magnitude, for splicing; or the final threshold of a two-slope ramp."""
    name: str | None = None
    """Policies with the same name share their frozen statistics."""
    group: Group = "element"
    """The unit that is masked. A `filter` lies along the first axis, and a `channel` along the second."""
    block: Annotated[list[PositiveCount], Field(min_length=2, max_length=2)] = [1, 1]
    """[r, d]: r·d consecutive inputs at one kernel position or, where d is 1, r consecutive filters."""
    criterion: Literal["l1", "l2", "max", "apoz", "activation", "gradient", "random", "bernoulli"] = "l1"
    """How groups are scored. `l1` is the mean magnitude, and `bernoulli` drops by chance and scales the rest up."""
    initial_sparsity: Share | None = None
    """Ramp cubically (AGP) from this share to the amount, which the window's last epoch reaches."""
    random_up_to: Share | None = None
    """Draw each share uniformly between the amount and this."""
    leader: bool = False
    """Rank the first tensor alone, and remove the same groups from all."""
    noise: Share = 0.0
    """The probability that a ranking's scores are multiplied by normal noise."""
    round_to: PositiveCount = 1
    """Round the number of removed groups down to a multiple of this."""
    band: Annotated[list[NonNegative], Field(min_length=2, max_length=2)] = [0.9, 1.1]
    """`splice`: a weight is masked below the first multiple of the threshold, and unmasked from the second up."""
    growth: float = 0.0
    """`splice`: the share by which the amount grows each epoch."""
    knee: Count = 0
    """`two_slope`: the epochs after which the second slope begins."""
    slope: NonNegative = 1.5
    """`two_slope`: the second slope, as a multiple of the first."""
    fold_norms: bool = False
    """Score a convolution's weights as they are with its batch norm folded in."""
    refresh_steps: Count = 0
    """Also recompute within an epoch, at each multiple of this many steps of the run."""
    skip_first: bool = False
    """Skip the first computation, and do one at the run's second step."""
    forward_only: bool = False
    """Mask before each forward pass but not after the update, so weights can grow back."""
    dense_copy: bool = False
    """Apply the optimizer's update to the weights as they were before masking."""
    mask_gradients: bool = False
    """With `forward_only`: masked weights get no gradient."""
    keep: bool = False
    """With `forward_only`: the masks become permanent when the epoch before `end` is over."""
    discard: bool = False
    """Drop the masks after each step, so that only the steps that compute them are masked."""

    @property
    def ramps(self) -> bool:
        return self.initial_sparsity is not None or self.method == "two_slope"

    @property
    def needs_gradients(self) -> bool:
        return self.dense_copy or self.mask_gradients

    @model_validator(mode="after")
    def _meaningful(self) -> Self:
        for method, keys in _OWN_KEYS.items():
            if method != self.method:
                self.refuse(f"without method: {method}", *keys)
        if self.method not in ("level", "threshold"):
            self.refuse(f"with method: {self.method}, which looks at single weights", "group")
        if self.group == "element":
            self.refuse("for single weights", "criterion", "leader", "noise", "round_to")
        if self.group != "block":
            self.refuse("without group: block", "block")
        if self.criterion in FILTER_CRITERIA and (self.group, self.method) != ("filter", "level"):
            raise InputError(f"{self.criterion} ranks whole filters only. Use l1 or l2 here.", ("criterion",))
        if self.mask_gradients and not self.forward_only:
            raise InputError("needs masks that act on the forward pass only. Turn that on too.", ("mask_gradients",))
        for name, amount in self.tensors.items():
            if self.method == "level" and amount > 1:
                raise InputError(f"a sparsity lies between 0 and 1, but this is {amount:g}.", ("tensors", name))
            if self.initial_sparsity is not None and amount <= self.initial_sparsity:
                raise InputError(f"must be below the final sparsity, {amount:g}.", ("initial_sparsity",))
            if self.random_up_to is not None and self.random_up_to < amount:
                raise InputError(f"must not be below the range's start, {amount:g}.", ("random_up_to",))
        return self


class PenalizeSettings(Settings):
    tensors: Amounts
    """Parameter names, each with its strength."""
    method: Literal["l1", "group_lasso", "group_variance"] = "l1"
    """Σ|w|; the sum of the groups' L2 norms; or one over the variance of those norms."""
    name: str | None = None
    """The name of the loss term."""
    groups: Annotated[list[Literal["filter", "channel", "kernel", "tensor"]], OneOrMany] = []
    """The groupings, whose penalties add up."""
    zero_by: Literal["l1", "max"] | None = None
    """After each step, zero the groups whose mean (`l1`) or largest magnitude is at most the strength."""
    keep: bool = False
    """What is zeroed at the last step of the epoch before `end` stays masked."""

    @model_validator(mode="after")
    def _meaningful(self) -> Self:
        if self.method == "l1":
            self.refuse("with method l1", "groups")
        elif not self.groups:
            raise InputError(f"{self.method} needs groups, such as filter.", ("groups",))
        if self.zero_by is None:
            self.refuse("without zero_by", "keep")
        return self


class ShrinkSettings(Settings):
    remove: Annotated[list[Literal["filters", "channels"]], Field(min_length=1), OneOrMany] = ["filters", "channels"]
    """In this order: `filters` that output only zeros, and input `channels` with zero weights in every consumer."""
    input_shape: list[PositiveCount] | None = None
    """The shape of one input, for tracing where the scheduler has no example."""


_CURVE_KEYS = {
    "step": ("step_size", "gamma"),
    "exponential": ("gamma",),
    "multistep": ("milestones", "gammas"),
    "polynomial": ("span", "power"),
    "torch": ("scheduler", "args"),
}


class RateSettings(Settings):
    curve: Literal["step", "exponential", "multistep", "polynomial", "torch"]
    """The rate as a function of the epoch, counted from the run's start whenever the policy begins."""
    gamma: NonNegative | None = None
    """`step`, `exponential`: the factor of each drop."""
    step_size: PositiveCount | None = None
    """`step`: the epochs between drops."""
    milestones: list[Count] | None = None
    """`multistep`: the epochs of the drops."""
    gammas: list[NonNegative] | None = None
    """`multistep`: the factor at each milestone."""
    span: PositiveCount | None = None
    """`polynomial`: the epoch at which the rate reaches zero."""
    power: NonNegative | None = None
    """`polynomial`: the exponent."""
    scheduler: str | None = None
    """`torch`: a class of `torch.optim.lr_scheduler`, which takes one step an epoch."""
    args: dict[str, Any] = {}
    """`torch`: its keyword arguments."""

    @model_validator(mode="after")
    def _keys_of_this_curve(self) -> Self:
        own = _CURVE_KEYS[self.curve]
        self.refuse(f"for {self.curve}", *(key for key in type(self).model_fields if key not in (*own, "curve")))
        for key in own:
            if getattr(self, key) is None:
                raise InputError(f"the {self.curve} curve needs this key.", (key,))
        if len(self.gammas or ()) != len(self.milestones or ()):
            raise InputError("give one factor for each milestone.", ("gammas",))
        return self
