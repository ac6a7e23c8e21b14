"""The goal of a search, and the ranking of its candidates."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

from compress.optimizing.trial import Candidate

FIGURES = ("bytes", "macs", "latency_ms")
_SAME_SPEED = 1.03
"""Two timings of one file differ by up to this factor."""


@dataclass(frozen=True)
class Goal:
    """The constraints and the objective of a search.

    Without limits, the goal is the fastest file within `max_drop`. With limits, it is the most accurate file that meets
    them.
    """

    max_drop: float | None = None
    limits: dict[str, float] = field(default_factory=dict)
    speedup: float | None = None
    trusts_timings: bool = True
    """Whether this machine runs files as their target will. If not, int8 is kept even where it is slower here."""

    @property
    def is_timed(self) -> bool:
        return "latency_ms" in self.limits or not self.limits

    @property
    def bound(self) -> float:
        return math.inf if self.max_drop is None else self.max_drop

    def given(self, baseline: Candidate, default_bound: float) -> Self:
        """Return the goal with `speedup` turned into a latency limit, or with the default bound if nothing is set."""
        if self.speedup:
            return replace(self, limits=self.limits | {"latency_ms": baseline.figures["latency_ms"] / self.speedup})
        if self.limits or self.max_drop is not None:
            return self
        return replace(self, max_drop=default_bound)

    def fits(self, candidate: Candidate) -> bool:
        """Return whether the candidate has a file within the limits."""
        return bool(candidate.file) and all(candidate.figures[key] <= limit for key, limit in self.limits.items())

    def is_accurate(self, candidate: Candidate) -> bool:
        return math.isfinite(candidate.adjusted_drop) and candidate.adjusted_drop <= self.bound

    def is_met_by(self, candidate: Candidate) -> bool:
        return self.fits(candidate) and self.is_accurate(candidate)

    def prefers(self, new: Candidate, held: Candidate | None) -> bool:
        """Return whether `new` should replace `held` as the best candidate."""
        if held is None or not self.is_met_by(new):
            return self.is_met_by(new)
        assert new.drop and held.drop
        if held.trial.precision == "quick" and new.trial == replace(held.trial, precision="careful"):
            return new.drop.divergence < held.drop.divergence  # Both have the same operators, and so the same speed.
        if self.limits:
            return (new.adjusted_drop, new.drop.divergence) < (held.adjusted_drop, held.drop.divergence)
        if not self.trusts_timings and held.trial.precision == "float" and new.trial.precision != "float":
            return True
        gain = held.figures["latency_ms"] / new.figures["latency_ms"]
        return gain > _SAME_SPEED or (gain > 1 / _SAME_SPEED and new.figures["bytes"] < held.figures["bytes"])
