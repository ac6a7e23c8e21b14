"""Curves over the course of a run: the learning rate's, and the ramps that lead to a sparsity."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from compress.config.times import Timeline
from compress.config.training import LrScheduleSettings
from compress.errors import InputError


def ramp_value(ramp: str, initial: float, final: float, progress: float) -> float:
    """Interpolate from `initial` to `final` as `progress` goes from 0 to 1. `one_shot` gives `final` at once.

    The cubic ramp is automated gradual pruning (AGP), from "To prune, or not to prune" (Zhu and Gupta 2017).
    """
    return (
        final if ramp == "one_shot" else final + (initial - final) * (1 - progress) ** {"linear": 1, "cubic": 3}[ramp]
    )


@dataclass(frozen=True)
class Decay:
    """A decay curve, which gives the fraction of the initial rate left at a time. Times are all steps or all epochs."""

    curve: str
    gamma: float = 1.0
    step_size: int = 1
    milestones: Sequence[int] = ()
    gammas: Sequence[float] = ()
    start: int = 0
    span: int = 1
    power: float = 1.0

    def at(self, time: int) -> float:
        return _CURVES[self.curve](self, time)


_CURVES: dict[str, Callable[[Decay, int], float]] = {
    **dict.fromkeys(("constant", "plateau"), lambda d, time: 1.0),
    **dict.fromkeys(("step", "exponential"), lambda d, time: d.gamma ** (time // d.step_size)),
    **dict.fromkeys(("linear", "polynomial"), lambda d, time: max(0, 1 - (time - d.start) / d.span) ** d.power),
    **dict.fromkeys(("cosine", "one_cycle"), lambda d, time: _half_cosine((time - d.start) / d.span)),
    "multistep": lambda d, time: math.prod(g for at, g in zip(d.milestones, d.gammas, strict=True) if at <= time),
}


class LearningRate:
    """A learning rate schedule. The rate is computed from the step number, so it survives thinning and resuming."""

    def __init__(self, settings: LrScheduleSettings, base: float, timeline: Timeline) -> None:
        self.settings, self.base = settings, base
        warmup = "30%" if settings.warmup is None and settings.name == "one_cycle" else settings.warmup or 0
        self.warmup = timeline.steps(warmup)
        milestones = [timeline.steps(time) for time in settings.milestones]
        for key, step in (("warmup", self.warmup), ("milestones", max(milestones, default=0))):
            if step > timeline.total > 0:
                raise InputError(f"is past the run's end, at {timeline.epochs} epochs.", (key,))
        gamma = settings.gamma or (0.9 if settings.name == "exponential" else 0.1)
        period, span = timeline.interval(settings.step_size or settings.patience or 1), timeline.total - self.warmup
        self.decay = Decay(
            settings.name, gamma, period, milestones, [gamma] * len(milestones), self.warmup, max(1, span)
        )
        self.varies = settings.name != "constant" or self.warmup > 0
        self.plateau = {"best": -math.inf, "since": 0, "drops": 0}

    def at(self, step: int) -> float:
        if step >= self.warmup:
            left = self.decay.at(step) * math.pow(self.decay.gamma, self.plateau["drops"])
            return self.base * (self.settings.final + (1 - self.settings.final) * left)
        if self.settings.name == "one_cycle":
            return self.base * ((1 + 24 * _half_cosine(1 - step / self.warmup)) / 25)
        return self.base * ((step + 1) / self.warmup)

    def observe(self, step: int, merit: Tensor) -> None:
        """Take note of a validation metric, signed so that higher is better."""
        if self.settings.name == "plateau":
            if float(merit) > self.plateau["best"]:
                self.plateau.update(best=float(merit), since=step)
            elif step - self.plateau["since"] >= self.decay.step_size:
                self.plateau.update(since=step, drops=self.plateau["drops"] + 1)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.plateau)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.plateau = dict(state)


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
