"""The least harmful allocation at each latency, and which of them to try next."""

import numpy as np

from compress.optimizing.allotment import descent
from compress.optimizing.goal import Candidate
from compress.optimizing.landscape import Allocation, Landscape

_WORTHWHILE = 0.97
"""Of a candidate's latency, what another must promise."""
_OF_THE_ROOM = 0.85
_LONGEST_STRIDE = 0.6


class Frontier:
    """Latencies are shares of the unpruned model's, which has already spent `floor` of the `bound` on the drop."""

    def __init__(self, landscape: Landscape, floor: float, bound: float) -> None:
        steps = descent(landscape, landscape.latency_ms, False, landscape.untouched())
        self.allocations, self.harms = zip(*steps, strict=True)
        latencies = np.array(list(map(landscape.latency_ms, self.allocations)))
        self.shares, self.floor, self.bound = latencies / latencies[0], floor, bound

    def reach(self, tried: Candidate, remains: float = 1) -> float:
        """The share at which the bound is nearly spent, if the drop grows in proportion to the harm, and so much of
        it `remains` after a recovery that the candidate did not have.
        """
        factor = _OF_THE_ROOM / max(remains * self.spent_by(tried), 1e-9)
        harm = np.interp(-tried.share, -self.shares, self.harms) * np.clip(factor, 0.15, 4)
        return max(float(np.interp(harm, self.harms, self.shares)), _LONGEST_STRIDE * tried.share)

    def spent_by(self, tried: Candidate) -> float:
        """The share of what the unpruned model had left of the bound."""
        return (tried.risk - self.floor) / max(self.bound - self.floor, 1e-9)

    def nearest(self, share: float, bad: float, good: float) -> tuple[Allocation, float] | None:
        """Of those that differ enough from a share that lost too much, and from one that did not."""
        between = np.flatnonzero((bad / _WORTHWHILE < self.shares) & (self.shares < good * _WORTHWHILE))
        if not len(between):
            return None
        index = between[np.abs(self.shares[between] - share).argmin()]
        return self.allocations[index], float(self.shares[index])
