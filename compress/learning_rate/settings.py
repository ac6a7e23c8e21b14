"""The keys of the `learning_rate` policy."""

from typing import Any, Literal, Self

from pydantic import model_validator

from compress.config.schema import Count, NonNegative, PositiveCount, Settings
from compress.errors import InputError

_KEYS = {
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
        own = _KEYS[self.curve]
        self.refuse(f"for {self.curve}", *(key for key in type(self).model_fields if key not in (*own, "curve")))
        for key in own:
            if getattr(self, key) is None:
                raise InputError(f"the {self.curve} curve needs this key.", (key,))
        if len(self.gammas or ()) != len(self.milestones or ()):
            raise InputError("give one factor for each milestone.", ("gammas",))
        return self
