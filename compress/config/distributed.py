"""The keys of a recipe's `distributed` block."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from compress.config.schema import Positive, PositiveCount, Settings, Share
from compress.config.times import Interval, Time
from compress.config.training import Named, TrainSettings
from compress.errors import InputError

_COMPRESSION_KEYS = {
    "dgc": ("ratio", "warmup", "clip"),
    "topk": ("ratio", "warmup"),
    "randomk": ("ratio", "warmup"),
    "qsgd": ("levels",),
    "powersgd": ("rank",),
}


class CompressionSettings(Named):
    name: Literal["dgc", "topk", "randomk", "sign", "qsgd", "fp16", "bf16", "powersgd"]
    """How gradients are compressed before they are exchanged."""
    ratio: Annotated[Share, Field(gt=0)] = 0.001
    """`dgc`, `topk`, `randomk`: the share of the gradient that is sent."""
    warmup: Time = "20%"
    """The same three: for this long, send 25%, 6.25%, 1.6% and 0.4% in turn."""
    clip: Positive | None = None
    """`dgc`: clip each worker's gradient, bucket by bucket, as if the sum were clipped to this norm."""
    levels: Annotated[PositiveCount, Field(le=127)] = 127
    """`qsgd`: the magnitudes besides zero. Up to 7, a value takes half a byte."""
    rank: PositiveCount = 2
    """`powersgd`: the rank of the approximation."""

    @model_validator(mode="after")
    def _keys_of_this_method(self) -> Self:
        others = {key for keys in _COMPRESSION_KEYS.values() for key in keys} - set(
            _COMPRESSION_KEYS.get(self.name, ())
        )
        self.refuse(f"for {self.name}", *sorted(others))
        return self


class SyncSettings(Named):
    name: Literal["average", "local", "easgd", "downpour"] = "average"
    """`average` exchanges gradients at every step. The others train apart, and exchange weights now and then."""
    period: Interval = "4 steps"
    """The time between exchanges of weights."""
    elasticity: Annotated[Share, Field(gt=0)] = 0.9
    """`easgd`: how far the centre moves towards the workers' mean. Each worker moves by this over their number."""
    averaged: bool = True
    """`downpour`: add the mean of the workers' updates to the centre, not their sum."""

    @model_validator(mode="after")
    def _keys_of_this_rule(self) -> Self:
        foreign = {
            "period": self.name == "average",
            "elasticity": self.name != "easgd",
            "averaged": self.name != "downpour",
        }
        self.refuse(f"for {self.name}", *(key for key, is_foreign in foreign.items() if is_foreign))
        return self


class DistributedSettings(Settings):
    compression: CompressionSettings | None = None
    sync: SyncSettings = Field(default_factory=SyncSettings)
    timeout: Positive = 300
    """Seconds to wait for another worker before the job ends."""

    def check_against(self, train: TrainSettings) -> None:
        name = self.compression and self.compression.name
        if name and self.sync.name != "average":
            raise InputError(
                f"sync: {self.sync.name} exchanges no gradients, so there are none to compress.", ("compression",)
            )
        extra = train.optimizer.model_extra or {}
        if name == "dgc" and (train.optimizer.name != "sgd" or extra.get("nesterov") or extra.get("dampening")):
            raise InputError(
                "dgc takes over the momentum of plain SGD. With other optimizers, use topk.", ("compression",)
            )
        if name == "dgc" and train.clip_grad_norm:
            raise InputError(
                "dgc clips before it accumulates. Use its `clip`, not train.clip_grad_norm.", ("compression",)
            )
        if name == "powersgd" and train.precision == "fp16":
            raise InputError("powersgd's residuals can't follow fp16's loss scale. Use bf16.", ("compression",))
