"""A cooperative time limit. Long loops check it, and nothing interrupts them from outside."""

import math
import time
from dataclasses import dataclass


class OutOfTime(Exception):
    """A deadline has passed. Whoever set it catches this, so users never see it."""


@dataclass
class Deadline:
    at: float = math.inf
    """The moment on the clock of `time.monotonic`. By default there is no limit."""

    def seconds_left(self) -> float:
        return self.at - time.monotonic()

    def check(self) -> None:
        if self.seconds_left() < 0:
            raise OutOfTime
