"""The keys of a recipe's `distributed` block."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from compress.config.schema import Positive, PositiveCount, Settings, Share
from compress.config.times import Interval, Time
from compress.config.training import Named, TrainSettings
from compress.errors import InputError


class CompressionSettings(Named):
    own_keys = {
        "dgc": ("ratio", "warmup", "clip"),
        "topk": ("ratio", "warmup"),
        "randomk": ("ratio", "warmup", "feedback"),
        "qsgd": ("levels",),
        "powersgd": ("rank",),
    }

    name: Literal["dgc", "topk", "randomk", "sign", "qsgd", "fp16", "bf16", "powersgd"]
    """How gradients are compressed before they are exchanged."""
    ratio: Annotated[Share, Field(gt=0)] = 0.001
    """`dgc`, `topk`, `randomk`: the share of the gradient that is sent. Default for `randomk`: 0.1."""
    warmup: Time = "20%"
    """`dgc`, `topk`, `randomk`: for this long, send 25%, 6.25%, 1.6% and 0.4% in turn."""
    feedback: Share = 0.7
    """`randomk`: the share of the unsent gradient that is kept at each step. Near 1, stale gradients pile up."""
    clip: Positive | None = None
    """`dgc`: clip each worker's gradient, bucket by bucket, as if the sum were clipped to this norm."""
    levels: Annotated[PositiveCount, Field(le=127)] = 127
    """`qsgd`: the number of nonzero magnitudes. With 7 or fewer, a value takes half a byte."""
    rank: PositiveCount = 2
    """`powersgd`: the rank of the approximation."""

    @model_validator(mode="after")
    def _own_ratio(self) -> Self:
        if self.name == "randomk" and "ratio" not in self.model_fields_set:
            self.ratio = 0.1
        return self


class SyncSettings(Named):
    own_keys = {"local": ("period",), "easgd": ("period", "elasticity"), "downpour": ("period", "averaged")}

    name: Literal["average", "local", "easgd", "downpour"] = "average"
    """`average` exchanges gradients at every step. The others train apart, and exchange weights now and then."""
    period: Interval = "4 steps"
    """The time between exchanges of weights."""
    elasticity: Annotated[Share, Field(gt=0)] = 0.9
    """`easgd`: how far the centre moves towards the workers' mean. Each worker moves by this / worker count."""
    averaged: bool = True
    """`downpour`: add the mean of the workers' updates to the centre, not their sum."""


class DistributedSettings(Settings):
    compression: CompressionSettings | None = None
    sync: SyncSettings = Field(default_factory=SyncSettings)
    timeout: Positive = 300
    """Seconds to wait for another worker before the job ends."""

    def check_against(self, train: TrainSettings) -> None:
        """Raise if the gradient compression conflicts with `sync` or with these training settings."""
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
