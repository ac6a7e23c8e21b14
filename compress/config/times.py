"""Times, written as epochs, steps or a share of the run, and the windows that they bound."""

import math
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator

from compress.errors import InputError

UPDATES_PER_WINDOW = 100
_UNITS = {"": "epochs", "epoch": "epochs", "step": "steps", "%": "%", "s": "s", "sec": "s", "second": "s"}


def split_time(time: Any) -> tuple[float, str]:
    """Parse a time into its amount and its unit: `epochs`, `steps`, `%` or `s`."""
    found = re.fullmatch(r"(\d[\d_]*\.?\d*(?:e[-+]?\d+)?|\.\d+)\s*(%|[a-z]*)", str(time).strip().lower())
    unit = found and _UNITS.get(found[2], _UNITS.get(found[2].removesuffix("s")))
    if not found or not unit or not math.isfinite(float(found[1])):
        raise ValueError(f"{time!r} is not a time. Write epochs (2.5), steps (200 steps) or a share of the run (70%).")
    if unit == "steps" and not float(found[1]).is_integer():
        raise ValueError(f"{time!r} is not a whole number of steps.")
    return float(found[1]), unit


def _reproducible(time: Any) -> Any:
    if split_time(time)[1] == "s":
        raise ValueError(
            "a time in seconds would make the result depend on the machine's speed. Use epochs, steps or a percentage."
        )
    return time


def _positive(time: Any) -> Any:
    if split_time(time)[0] == 0:
        raise ValueError("an interval must be above zero.")
    return time


Time = Annotated[int | float | str, BeforeValidator(_reproducible)]
Interval = Annotated[Time, BeforeValidator(_positive)]
ClockInterval = Annotated[int | float | str, BeforeValidator(_positive)]


@dataclass(frozen=True)
class Window:
    """The optimizer steps in [start, end) in which a policy is active. It updates every `every` steps from `start`."""

    start: int = 0
    end: int = 1
    every: int = 1

    @property
    def last_update(self) -> int:
        return self.start + (self.end - 1 - self.start) // self.every * self.every

    def covers(self, step: int) -> bool:
        return self.start <= step < self.end

    def updates_at(self, step: int) -> bool:
        return self.start <= step < self.end and (step - self.start) % self.every == 0

    def progress(self, step: int) -> float:
        """Return the progress through the window: 0 at the first update and exactly 1 at the last."""
        span = self.last_update - self.start
        return min(1.0, (step - self.start) / span) if span else 1.0


@dataclass(frozen=True)
class EpochWindow(Window):
    """A window that covers only the epochs in `epochs`, and updates at the first step of each.

    `end` is clipped to the run, but `epochs` and `stop` may go past it.
    """

    epochs: Sequence[int] = (0,)
    stop: int = 1
    """The exclusive end epoch as the schedule gives it, before clipping."""
    length: int = 1
    """The number of steps per epoch."""
    offset: int = 0
    """The number of the run's first epoch."""

    def epoch_of(self, step: int) -> int:
        return step // self.length + self.offset

    @property
    def last_update(self) -> int:
        reached = bisect_left(self.epochs, self.end / self.length + self.offset)
        return max(self.start, (self.epochs[max(reached - 1, 0)] - self.offset) * self.length)

    def covers(self, step: int) -> bool:
        return self.start <= step < self.end and self.epoch_of(step) in self.epochs

    def updates_at(self, step: int) -> bool:
        return step % self.length == 0 and self.covers(step)


@dataclass(frozen=True)
class Timeline:
    """The length of a run, which converts times into optimizer steps."""

    epochs: float
    steps_per_epoch: int

    @property
    def total(self) -> int:
        return max(round(self.epochs * self.steps_per_epoch), int(self.epochs > 0))

    def steps(self, time: float | str) -> int:
        amount, unit = split_time(time)
        return round(amount * {"epochs": self.steps_per_epoch, "steps": 1, "%": self.total / 100}[unit])

    def interval(self, time: float | str) -> int:
        return max(1, self.steps(time))

    def epoch(self, step: int) -> float:
        whole, rest = divmod(step, self.steps_per_epoch)
        return round(step / self.steps_per_epoch, 4) if rest else whole

    def whole_epochs(self, epochs: Sequence[int], stop: int, offset: int = 0) -> EpochWindow:
        length, past = self.steps_per_epoch, bisect_left(epochs, offset)
        first = epochs[past] if past < len(epochs) else max(stop, offset)
        end = min(max(stop - offset, 0) * length, max(self.total, 1))
        every = epochs.step if isinstance(epochs, range) else 1
        return EpochWindow((first - offset) * length, end, every * length, epochs, stop, length, offset)

    def window(self, start: float | str, end: float | str | None, every: float | str | None) -> Window:
        first, stop = self.steps(start), self.total if end is None else self.steps(end)
        last_step = max(self.total - 1, 0)  # a run without training still has step 0 for policies to act at
        if split_time(start)[1] == "%" and split_time(start)[0] < 100:
            first = min(first, last_step)
        length = f"the run has {self.epochs} epochs ({self.total} steps). Move it earlier, or raise train.epochs."
        if first > last_step:
            raise InputError(f"{start} is at or past the run's end: {length}", ("start",))
        if stop > self.total:
            raise InputError(f"{end} is past the run's end: {length}", ("end",))
        if end is not None and stop <= first and not _later_share(start, end):
            raise InputError(f"{end} (step {stop}) must come after start, {start} (step {first}).", ("end",))
        stop = max(stop, first + 1)
        return Window(
            first, stop, self.interval(every) if every else max(1, round((stop - first) / UPDATES_PER_WINDOW))
        )


def _later_share(start: float | str, end: float | str) -> bool:
    """Tell whether `end` is a later percentage than `start`, which may also be 0.

    In a very short run both may round to the same step, and that is not an error in the schedule.
    """
    (first, first_unit), (last, last_unit) = split_time(start), split_time(end)
    return last_unit == "%" and (first_unit == "%" or first == 0) and last > first
