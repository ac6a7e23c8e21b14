"""A schedule that ends at a deadline, however many steps fit before it."""

import time
from collections.abc import Sequence

from compress.config.times import Timeline
from compress.core.policy import Policy
from compress.core.samples import Samples
from compress.scheduling.scheduler import PolicyScheduler

TIMELINE = Timeline(1, 10**9)
FEWEST_STEPS = 100


class PacedScheduler(PolicyScheduler):
    """Its timeline counts ticks, and an optimizer step advances it by the share of the time that the step took.

    So windows and the learning rate follow the clock. With `steps`, each step takes an equal share instead.
    """

    def __init__(self, policies: Sequence[Policy], samples: Samples, deadline: float, steps: int | None) -> None:
        super().__init__(policies, samples, TIMELINE)
        self.deadline, self.steps = deadline, steps
        self.steps_taken = 0
        self._step_began = 0.0

    def begin_step(self) -> None:
        if not self.steps_taken:
            self._step_began = time.monotonic()
        super().begin_step()

    def end_step(self) -> None:
        before, total = self.steps_done, TIMELINE.total
        super().end_step()
        self.steps_taken += 1
        if self.steps:
            self.steps_done = total * self.steps_taken // self.steps
            return
        now = time.monotonic()
        share = (now - self._step_began) / max(self.deadline - self._step_began, 1e-9)
        # Even when time has run out, no phase of the schedule may be skipped.
        ticks = min(max(1, round(share * (total - before))), total // FEWEST_STEPS)
        self.steps_done, self._step_began = min(total, before + ticks), now
