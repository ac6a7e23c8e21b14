"""What a search is after, and how its candidates rank."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

from compress.answers.evaluation import Drop

FIGURES = ("bytes", "macs", "latency_ms")
_SAME_SPEED = 1.03


@dataclass
class Candidate:
    """A real file, as it was measured on the validation split."""

    name: str
    file: str
    """Relative to the search's folder."""
    figures: dict[str, float]
    drop: Drop
    checks: list[dict[str, Any]]
    seconds: float
    """That it took to make and to judge."""
    share: float = 1.0
    """Of the unpruned model's estimated latency or, under a limit, of its MACs."""
    epochs: float = 0

    @property
    def risk(self) -> float:
        """The drop to reckon with. A few hundred answers measure it poorly, and among many candidates one is lucky. So
        it is drawn up towards what the changed outputs suggest, as far as it is uncertain.
        """
        drop = self.drop
        prior = drop.suspected
        if drop.high is None or drop.high <= drop.points or prior <= 0:
            return drop.points
        variance = ((drop.high - drop.points) / 2) ** 2
        return max(drop.points, (drop.points * prior**2 + prior * variance) / (prior**2 + variance))


@dataclass(frozen=True)
class Goal:
    """Without limits, the fastest file within `max_drop`. With any, the most accurate file that meets them."""

    max_drop: float | None = None
    limits: dict[str, float] = field(default_factory=dict)
    speedup: float | None = None

    @property
    def is_timed(self) -> bool:
        return "latency_ms" in self.limits or not self.limits

    def given(self, baseline: Candidate, default_bound: float) -> Self:
        """Return the goal with all filled in that was relative to the baseline."""
        if self.speedup:
            return replace(self, limits=self.limits | {"latency_ms": baseline.figures["latency_ms"] / self.speedup})
        if self.limits or self.max_drop is not None:
            return self
        return replace(self, max_drop=default_bound)

    def exceeded(self, figures: dict[str, float]) -> list[str]:
        return [key for key, limit in self.limits.items() if figures[key] > limit]

    def is_accurate(self, candidate: Candidate) -> bool:
        return candidate.risk <= (math.inf if self.max_drop is None else self.max_drop)

    def is_met_by(self, candidate: Candidate) -> bool:
        return self.is_accurate(candidate) and not self.exceeded(candidate.figures)

    def prefers(self, new: Candidate, held: Candidate | None) -> bool:
        if held is None or not self.is_met_by(new):
            return self.is_met_by(new)
        if self.limits:
            return (new.risk, new.drop.divergence) < (held.risk, held.drop.divergence)
        gain = held.figures["latency_ms"] / new.figures["latency_ms"]
        return gain > _SAME_SPEED or (gain > 1 / _SAME_SPEED and new.figures["bytes"] < held.figures["bytes"])
