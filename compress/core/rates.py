"""The learning rate at each step."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from compress.config.times import Timeline
from compress.config.training import LrScheduleSettings
from compress.errors import InputError


class LearningRate:
    """A closed form of the step, so it keeps its place through thinning and resuming."""

    def __init__(self, settings: LrScheduleSettings, base: float, timeline: Timeline) -> None:
        self.settings, self.base, self.timeline = settings, base, timeline
        warmup = "30%" if settings.warmup is None and settings.name == "one_cycle" else settings.warmup or 0
        self.warmup = timeline.steps(warmup)
        self.milestones = [timeline.steps(time) for time in settings.milestones]
        self.period = timeline.interval(settings.step_size or settings.patience or 1)
        for key, step in (("warmup", self.warmup), ("milestones", max(self.milestones, default=0))):
            if step > timeline.total > 0:
                raise InputError(f"is past the run's end, at {timeline.epochs} epochs.", (key,))
        self.gamma = settings.gamma or (0.9 if settings.name == "exponential" else 0.1)
        self.varies = settings.name != "constant" or self.warmup > 0
        self.plateau = {"best": -math.inf, "since": 0, "drops": 0}

    def at(self, step: int) -> float:
        name = self.settings.name
        if step < self.warmup:
            rise = (
                (1 + 24 * _half_cosine(1 - step / self.warmup)) / 25
                if name == "one_cycle"
                else (step + 1) / self.warmup
            )
            return self.base * rise
        if name in ("linear", "cosine", "one_cycle"):
            progress = (step - self.warmup) / max(1, self.timeline.total - self.warmup)
            left = 1 - progress if name == "linear" else _half_cosine(progress)
            return self.base * (self.settings.final + (1 - self.settings.final) * left)
        if name in ("step", "exponential"):
            return self.base * self.gamma ** (step // self.period)
        return self.base * self.gamma ** int(
            self.plateau["drops"] + sum(step >= milestone for milestone in self.milestones)
        )

    def observe(self, step: int, merit: Tensor) -> None:
        """Take note of a validation metric, signed so that higher is better."""
        if self.settings.name == "plateau":
            if float(merit) > self.plateau["best"]:
                self.plateau.update(best=float(merit), since=step)
            elif step - self.plateau["since"] >= self.period:
                self.plateau.update(since=step, drops=self.plateau["drops"] + 1)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.plateau)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.plateau = dict(state)


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
