"""When to log, validate, save and stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from compress.config.times import Timeline, split_time

_POINTS_PER_RUN = 200


class Cadence:
    """An interval in steps or seconds. `due` checks the steps, and `elapsed` checks the seconds."""

    def __init__(self, interval: float | str | None, timeline: Timeline) -> None:
        interval = -(-timeline.epochs // _POINTS_PER_RUN) or 1 if interval is None else interval
        amount, unit = split_time(interval)
        self.steps, self.seconds = (0, amount) if unit == "s" else (timeline.interval(interval), 0.0)
        self._next = time.monotonic() + self.seconds

    def due(self, steps_done: int) -> bool:
        return self.steps > 0 and steps_done % self.steps == 0

    def elapsed(self) -> bool:
        if self.steps or (now := time.monotonic()) < self._next:
            return False
        self._next = now + self.seconds
        return True


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Defer Ctrl-C and SIGTERM, and yield the list of signals received. A Ctrl-C after either raises at once."""
    pending: list[int] = []

    def handle(number: int, frame: object) -> None:
        if pending and number == signal.SIGINT:
            raise KeyboardInterrupt
        pending.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield pending
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
