"""The schema of a schedule: which policies there are, and in which orders they make sense."""

import logging
from collections.abc import Sequence
from typing import Any, Self

from pydantic import model_validator

from compress.config.schema import Settings
from compress.config.times import Interval, Time, Timeline, Window
from compress.distillation.settings import DistillSettings
from compress.errors import InputError, under
from compress.pruning.settings import PruneSettings, RegularizeSettings, ThinSettings
from compress.quantization.settings import QuantizeSettings

log = logging.getLogger(__name__)
_TIMING = ("start", "end", "every")


class Entry(Settings):
    prune: PruneSettings | None = None
    """Mask weights, or groups of them."""
    thin: ThinSettings | None = None
    """Physically remove pruned channels. It has no keys: `thin: {}`."""
    regularize: RegularizeSettings | None = None
    """Add a sparsity penalty to the loss."""
    distill: DistillSettings | None = None
    """Learn from a teacher."""
    quantize: QuantizeSettings | None = None
    """Turn weights and activations into integers."""
    start: Time = 0
    """When the policy begins: epochs (`2.5`), steps (`200 steps`) or a share of the run (`70%`)."""
    end: Time | None = None
    """When it ends, exclusive. Default: with the run. Masks stay in force afterwards."""
    every: Interval | None = None
    """The time between updates. Default: about 100 a window for a ramp, and a single one otherwise."""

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
        return self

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

    def window(self, timeline: Timeline) -> Window:
        if self.is_ptq:
            if (self.start, self.end) != (0, None):
                log.warning("PTQ acts once, after training, so its start and end have no effect.")
            return Window()
        ramps = self.prune is not None and self.prune.ramp != "one_shot"
        if timeline.total == 0 and (ramps or not (self.prune or self.thin)):
            raise InputError("this needs training, but train.epochs is 0. Raise it.", (self.kind,))
        window = timeline.window(self.start, self.end, self.every)
        return (
            window if ramps or self.every is not None else Window(window.start, window.end, window.end - window.start)
        )


class Schedule(Settings):
    policies: list[Entry]
    """The policies. Those that act at the same step do so in this order."""

    def windows(self, timeline: Timeline, starts_pruned: bool = False) -> list[Window]:
        windows = []
        for index, entry in enumerate(self.policies):
            with under("policies", index):
                windows.append(entry.window(timeline))
        _check_order(self.policies, windows, starts_pruned)
        return windows


def _check_order(entries: Sequence[Entry], windows: Sequence[Window], starts_pruned: bool) -> None:
    first = [(window.start, index) for index, window in enumerate(windows)]
    last = [(window.last_update, index) for index, window in enumerate(windows)]
    quantizers = [index for index, entry in enumerate(entries) if entry.quantize]
    if len(quantizers) > 1:
        message = "a model is quantized once. Merge the two; `overrides` gives layers their own settings."
        raise InputError(message, ("policies", quantizers[1], "quantize"))
    for index, entry in enumerate(entries):
        changes_widths = entry.thin or (entry.prune and entry.prune.removes_channels)
        if changes_widths and quantizers and not entries[quantizers[0]].is_ptq and last[index] > first[quantizers[0]]:
            message = f"channels can't be removed once QAT has begun. End this before policy {quantizers[0]} starts."
            raise InputError(message, ("policies", index, entry.kind))
        pruned = any(other.prune and first[earlier] < last[index] for earlier, other in enumerate(entries))
        if entry.thin and not pruned and not starts_pruned:
            message = "nothing has been pruned by then, so there is nothing to remove. Put it after a prune policy."
            raise InputError(message, ("policies", index, "thin"))
