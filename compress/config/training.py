"""The keys of a recipe's `train` and `track` blocks."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from compress.config.schema import (
    Count,
    Globs,
    NonNegative,
    OneOrMany,
    Positive,
    PositiveCount,
    Settings,
    Share,
    Sparsity,
)
from compress.config.times import ClockInterval, Interval, Time
from compress.errors import InputError


class Named(Settings):
    """A block that may be written as its name alone."""

    own_keys: ClassVar[dict[str, tuple[str, ...]]] = {}
    """Maps a name to the keys that it accepts, out of those that only some names accept."""

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, data: Any) -> Any:
        return cls._check_names({"name": data}) if isinstance(data, str) else data  # type: ignore[operator]

    @model_validator(mode="after")
    def _keys_of_this_name(self) -> Self:
        name = vars(self)["name"]
        foreign = set().union(*self.own_keys.values()) - set(self.own_keys.get(name, ()))
        self.refuse(f"for {name}", *sorted(foreign))
        return self


class OptimizerSettings(Named):
    """Further keys, such as `momentum`, `weight_decay` or `betas`, go to the optimizer."""

    model_config = ConfigDict(extra="allow")

    name: Literal[
        "sgd",
        "adam",
        "adamw",
        "muon",
        "adadelta",
        "adafactor",
        "adagrad",
        "adamax",
        "asgd",
        "nadam",
        "radam",
        "rmsprop",
        "rprop",
    ] = "adam"
    """One of torch's. `muon` steps the hidden matrices with Muon and the rest with Adam."""
    lr: Positive = 1e-3
    """The learning rate, which `lr_schedule` multiplies."""


class LrScheduleSettings(Named):
    own_keys = {
        "linear": ("final",),
        "cosine": ("final",),
        "step": ("step_size", "gamma"),
        "multistep": ("milestones", "gamma"),
        "exponential": ("gamma",),
        "plateau": ("patience", "gamma"),
    }

    name: Literal["constant", "linear", "cosine", "one_cycle", "step", "multistep", "exponential", "plateau"] = (
        "constant"
    )
    """The shape of the schedule."""
    warmup: Time | None = None
    """Rise linearly from zero for this long. Default: none, but 30% for `one_cycle`."""
    final: Share = 0.0
    """`linear`, `cosine`: the share of the rate that is left at the end."""
    gamma: Annotated[float, Field(gt=0, le=1)] | None = None
    """The factor of each drop. Default: 0.1, but 0.9 an epoch for `exponential`."""
    step_size: Interval | None = None
    """`step`: the time between drops."""
    milestones: Annotated[list[Time], OneOrMany] = []
    """`multistep`: the times of the drops."""
    patience: Interval | None = None
    """`plateau`: drop after this long without a better validation metric."""

    @model_validator(mode="after")
    def _has_its_times(self) -> Self:
        for key in {"step_size", "milestones", "patience"}.intersection(self.own_keys.get(self.name, ())):
            if not getattr(self, key):
                raise InputError(f"the {self.name} schedule needs this key.", (key,))
        return self


class EarlyStopping(Settings):
    patience: Interval
    """Stop after this long without a new best entry, once the schedule's targets are met. A bare number is epochs."""


class TrainSettings(Settings):
    epochs: Count | NonNegative = 1
    """Passes over the training data, or a part of one such as 0.25. 0 for a post-training recipe."""
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    lr_schedule: LrScheduleSettings = Field(default_factory=LrScheduleSettings)
    log_every: ClockInterval | None = None
    """A time, or seconds as `30 s`. Default: each epoch, but at most 200 times a run."""
    validate_every: Interval | None = None
    """Default: as for logging, or each epoch where a step already covers the whole image."""
    checkpoint_every: ClockInterval = "30 s"
    """A time, or seconds."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """Mixed precision. Weights stay in float32."""
    accumulate: PositiveCount = 1
    """Accumulate gradients over this many parts of each batch, to save memory."""
    activation_checkpointing: PositiveCount | Globs | None = None
    """Recompute activations in the backward pass: in this many segments, or in the modules that globs name."""
    dropout: bool = True
    """`false` turns off dropout, as a layer or a function, and stochastic depth layers. It suits close imitation."""
    clip_grad_norm: Positive | None = None
    """Scale gradients down to this total norm."""
    ema: Annotated[Sparsity, Field(gt=0)] | None = None
    """Validate and export a moving average of the weights, with this decay for each step."""
    early_stopping: EarlyStopping | None = None
    channels_last: bool = True
    """The faster memory format for convolutions, wherever the model works in it."""
    compile: bool = False
    """Train through `torch.compile`."""
    cuda_graph: Literal["auto"] | bool = False
    """`auto` replays the whole step as one CUDA graph wherever that gives the eager result. `true` does the same, but
    requires a CUDA device, skips the check for free GPU memory, and warns about steps that can't be replayed. Neither
    has been tested on a GPU."""
    tensorboard: bool = False
    """Also log to TensorBoard, in the run's folder."""


class TrackSettings(Settings):
    keep: Annotated[PositiveCount, Field(le=1000)] = 5
    """How many of the best entries are kept, with their weights."""
    order: Literal["targets", "metric", "sparsity"] = "targets"
    """What ranks first: meeting the schedule's targets and then the metric; the metric alone; or sparsity."""
    floor: float | None = None
    """Entries with a worse metric than this rank last."""
