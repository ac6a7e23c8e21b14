"""The least harmful allocation at each latency, and which of them to try next."""

from collections.abc import Sequence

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

    def reach(self, tried: Sequence[Candidate], remains: float = 1) -> float:
        """The share at which the bound is nearly spent, if so much of a drop `remains` after a recovery that these
        candidates did not have. Beyond them, the drop is taken to grow in proportion to the harm.
        """
        tried = sorted(tried, key=lambda each: -each.share)
        harms = np.interp([-each.share for each in tried], -self.shares, self.harms)
        spent = np.maximum.accumulate([max(remains * self.spent_by(each), 1e-9) for each in tried])
        if spent[0] < _OF_THE_ROOM < spent[-1]:
            harm = np.interp(_OF_THE_ROOM, spent, harms)
        else:
            nearest = 0 if spent[0] >= _OF_THE_ROOM else -1
            harm = harms[nearest] * np.clip(_OF_THE_ROOM / spent[nearest], 0.15, 4)
        return max(float(np.interp(harm, self.harms, self.shares)), _LONGEST_STRIDE * tried[-1].share)

    def at(self, share: float) -> Allocation:
        allocation: Allocation = self.allocations[np.abs(self.shares - share).argmin()]
        return allocation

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
