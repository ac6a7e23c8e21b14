"""The schema of a schedule: which policies there are, and in which orders they make sense."""

import logging
import math
from collections.abc import Sequence
from typing import Annotated, Any, Self
from weakref import WeakValueDictionary

from pydantic import Field, model_validator

from compress.config.distillation import DistillSettings
from compress.config.epoch_policies import MaskSettings, PenalizeSettings, RateSettings, ShrinkSettings
from compress.config.pruning import BypassSettings, PruneSettings, RegularizeSettings, ThinSettings
from compress.config.quantization import FakeQuantizeSettings, QuantizeSettings
from compress.config.schema import Count, Settings
from compress.config.times import EpochWindow, Interval, Time, Timeline, Window
from compress.errors import InputError, under

log = logging.getLogger(__name__)
_TIMING = ("start", "end", "every", "epochs")
_BY_EPOCH = ("mask", "penalize", "shrink", "fake_quantize", "learning_rate")
_warned: "WeakValueDictionary[int, Settings]" = WeakValueDictionary()


def _warn_once(about: Settings, message: str) -> None:
    """Log at most one warning per settings object, because a run sets up its schedule several times."""
    if id(about) not in _warned:
        _warned[id(about)] = about
        log.warning(message)


class PolicySpec(Settings):
    prune: PruneSettings | None = None
    """Mask weights, or groups of them."""
    thin: ThinSettings | None = None
    """Physically remove pruned channels. It has no keys: `thin: {}`."""
    bypass: BypassSettings | None = None
    """Remove whole residual blocks, before anything else happens. It comes first, and has no times."""
    regularize: RegularizeSettings | None = None
    """Add a sparsity penalty to the loss."""
    distill: DistillSettings | None = None
    """Learn from a teacher."""
    quantize: QuantizeSettings | None = None
    """Turn weights and activations into integers."""
    mask: MaskSettings | None = None
    """Mask the named tensors afresh each epoch, each on its own. Unlike `prune`, it lets weights return."""
    penalize: PenalizeSettings | None = None
    """Add a penalty with a strength for each tensor, and zero the groups that it has made small."""
    shrink: ShrinkSettings | None = None
    """Physically remove the channels whose filters, or whose weights in the consuming layers, are zero."""
    fake_quantize: FakeQuantizeSettings | None = None
    """Train with weights and ReLU outputs of few bits: DoReFa, PACT, WRPN or linear."""
    learning_rate: RateSettings | None = None
    """Set the optimizer's rate at the end of each epoch."""
    start: Time = 0
    """When the policy begins: epochs (`2.5`), steps (`200 steps`) or a share of the run (`70%`)."""
    end: Time | None = None
    """When it ends, exclusive. Default: with the run. Masks stay in force afterwards."""
    every: Interval | None = None
    """The time between updates. By default, pruning with a ramp updates its masks about 100 times between `start` and
    `end`, and any other policy updates once."""
    epochs: Annotated[list[Count], Field(min_length=1)] | None = None
    """Instead of `start`, `end` and `every`: the epochs to act in. For `mask`, `penalize`, `shrink`, `fake_quantize`
    and `learning_rate`, which count in whole epochs and are clipped to the run."""

    @property
    def removes_weights(self) -> bool:
        return self.kind in ("prune", "thin", "bypass", "mask", "penalize", "shrink")

    @model_validator(mode="before")
    @classmethod
    def _bare_kinds(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for kind, inner in data.items():
            if misplaced := isinstance(inner, dict) and [key for key in _TIMING if key in inner]:
                raise InputError(f"belongs beside `{kind}`, not inside it.", (kind, misplaced[0]))
        kinds = [key for key in data if key not in _TIMING]
        return data | {kinds[0]: {}} if len(kinds) == 1 and data[kinds[0]] is None else data

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if len(self._kinds()) != 1:
            choices = ", ".join(name for name in type(self).model_fields if name not in _TIMING)
            raise InputError(f"a policy is exactly one of {choices}. Start each with its own dash.")
        if self.distill or self.regularize or self.quantize:
            self.refuse(f"for {self.kind}, which has no repeated updates", "every")
        if self.bypass:
            self.refuse("for bypass, which acts before the first step", *_TIMING)
        if self.counts_epochs:
            self._check_whole_epochs()
        else:
            self.refuse(f"for {self.kind}, which takes start and end", "epochs")
        return self

    def _check_whole_epochs(self) -> None:
        for key in ("start", "end", "every"):
            if not isinstance(getattr(self, key), int | None):
                raise InputError(f"{self.kind} counts in whole epochs. Write a whole number.", (key,))
        if self.end is not None and int(self.end) <= int(self.start):
            raise InputError(f"{self.end} must come after start, {self.start}.", ("end",))
        if self.epochs:
            self.refuse("beside a list of epochs", "start", "end", "every")
            if self.mask and self.mask.ramps:
                raise InputError("a ramp needs a start, an end and an interval, not a list of epochs.", ("epochs",))

    def _epoch_window(self, timeline: Timeline, offset: int) -> EpochWindow:
        if self.epochs:
            return timeline.whole_epochs(sorted(set(self.epochs)), max(self.epochs) + 1, offset)
        stop = max(math.ceil(timeline.epochs) + offset, int(self.start) + 1) if self.end is None else int(self.end)
        return timeline.whole_epochs(range(int(self.start), stop, int(self.every or 1)), stop, offset)

    @property
    def counts_epochs(self) -> bool:
        return self.kind in _BY_EPOCH

    @property
    def changes_widths(self) -> bool:
        return bool(self.thin or self.shrink or (self.prune and self.prune.removes_channels))

    def _kinds(self) -> list[str]:
        return [name for name in type(self).model_fields if name not in _TIMING and getattr(self, name) is not None]

    @property
    def kind(self) -> str:
        return self._kinds()[0]

    @property
    def settings(self) -> Any:
        return getattr(self, self.kind)

    @property
    def is_ptq(self) -> bool:
        return self.quantize is not None and self.quantize.method == "ptq"

    def window(self, timeline: Timeline, first_epoch: int = 0) -> Window:
        """Convert this policy's times into a window of optimizer steps."""
        if self.counts_epochs:
            return self._epoch_window(timeline, first_epoch)
        if self.is_ptq:
            if (self.start, self.end) != (0, None):
                _warn_once(self, "PTQ acts once, after training, so its start and end have no effect.")
            return Window()
        ramps = self.prune is not None and self.prune.ramp != "one_shot"
        if timeline.total == 0 and (ramps or not (self.prune or self.thin or self.bypass)):
            raise InputError("this needs training, but train.epochs is 0. Raise it.", (self.kind,))
        window = timeline.window(self.start, self.end, self.every)
        repeats = ramps or self.every is not None
        return window if repeats else Window(window.start, window.end, window.end - window.start)


class Schedule(Settings):
    policies: list[PolicySpec]
    """The policies. Those that act at the same step do so in this order."""
    first_epoch: Count | None = None
    """The number of the run's first epoch, for the policies that count in whole epochs. It continues an earlier run."""

    def windows(self, timeline: Timeline, starts_pruned: bool = False) -> list[Window]:
        """Return each policy's window, after checking that the policies act in a valid order."""
        windows = []
        for index, entry in enumerate(self.policies):
            with under("policies", index):
                windows.append(entry.window(timeline, self.first_epoch or 0))
        _check_order(self.policies, windows, starts_pruned)
        self._warn_of_clipping(windows, timeline)
        return windows

    def _warn_of_clipping(self, windows: Sequence[Window], timeline: Timeline) -> None:
        clipped = [
            f"policy {index} ({entry.kind}) "
            + ("never starts" if window.end <= window.start else f"would go on to epoch {window.epochs[-1]}")
            for index, (entry, window) in enumerate(zip(self.policies, windows, strict=True))
            if isinstance(window, EpochWindow) and window.epochs[-1] - window.offset >= max(timeline.epochs, 1)
        ]
        if clipped:
            _warn_once(
                self,
                f"The schedule goes past the run's {timeline.epochs} epochs and is clipped: {'; '.join(clipped)}. "
                "Ramps keep their span, so they stop short of their targets.",
            )


def _check_order(entries: Sequence[PolicySpec], windows: Sequence[Window], starts_pruned: bool) -> None:
    first = [(window.start, index) for index, window in enumerate(windows)]
    last = [(window.last_update, index) for index, window in enumerate(windows)]
    quantizers = [index for index, entry in enumerate(entries) if entry.quantize or entry.fake_quantize]
    if len(quantizers) > 1:
        message = "a model is quantized once. Merge the two; `overrides` gives layers their own settings."
        raise InputError(message, ("policies", quantizers[1], entries[quantizers[1]].kind))
    for index, entry in enumerate(entries):
        if entry.bypass and index:
            message = "the other policies plan with the blocks that remain. Put it first, with all of its targets."
            raise InputError(message, ("policies", index, "bypass"))
        quantizer = entries[quantizers[0]] if quantizers and entry.changes_widths else None
        if quantizer and quantizer.fake_quantize:
            message = "channels can't be removed from a fake-quantized model. Remove them in an earlier run."
            raise InputError(message, ("policies", index, entry.kind))
        if quantizer and not quantizer.is_ptq and last[index] > first[quantizers[0]]:
            message = f"channels can't be removed once QAT has begun. End this before policy {quantizers[0]} starts."
            raise InputError(message, ("policies", index, entry.kind))
        pruned = any(
            (other.prune or other.mask) and first[earlier] < last[index] for earlier, other in enumerate(entries)
        )
        if entry.thin and not pruned and not starts_pruned:
            message = "nothing has been pruned by then, so there is nothing to remove. Put it after a prune policy."
            raise InputError(message, ("policies", index, "thin"))
