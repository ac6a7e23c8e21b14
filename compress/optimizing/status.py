"""The line that says what a search is doing, what it has found, and how much time is left."""

import logging
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Self

from tqdm import tqdm

from compress.core.deadline import Deadline
from compress.core.progress import shows_bars

log = logging.getLogger(__name__)


class Status:
    """Logs each step of the search. In a terminal, it also shows a status line with a countdown."""

    def __init__(self, deadline: Deadline, describe_best: Callable[[], str]) -> None:
        self.deadline, self.describe_best, self._step = deadline, describe_best, "Starting"
        self._has_ended = threading.Event()

    def begin(self, step: str) -> None:
        self._step = step
        log.info(self._line())

    def _line(self) -> str:
        return f"[{max(self.deadline.seconds_left(), 0):.0f} s left] {self._step}. Best so far: {self.describe_best()}."

    def _count_down(self) -> None:
        with tqdm(bar_format="{desc}", leave=False) as bar:
            while not self._has_ended.wait(1):
                bar.set_description_str(self._line())

    def __enter__(self) -> Self:
        self._thread = threading.Thread(target=self._count_down, daemon=True) if shows_bars() else None
        if self._thread:
            self._thread.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._has_ended.set()
        if self._thread:
            self._thread.join()
