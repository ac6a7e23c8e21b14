"""Tracking a run's best entries and its Pareto front of sparsity against metric. Both have a bounded size."""

from bisect import bisect_left, insort
from typing import Any, NamedTuple

from compress.config.training import TrackSettings

FRONT_SIZE = 64


class Entry(NamedTuple):
    step: int
    sparsity: float
    metric: float
    meets_targets: bool


class Tracker:
    def __init__(self, settings: TrackSettings, higher_is_better: bool = True) -> None:
        self.settings, self.sign = settings, 1 if higher_is_better else -1
        self.front: list[Entry] = []
        """The Pareto front, sorted by rising sparsity and so by worsening metric."""
        self._kept: list[tuple[tuple[Any, ...], Entry]] = []
        """The kept entries with their ranks, from worst to best."""

    @property
    def best(self) -> Entry | None:
        return self._kept[-1][1] if self._kept else None

    def rank(self, sparsity: Any, metric: Any, meets_targets: bool) -> tuple[Any, ...]:
        """Return an entry's sort key, where higher is better. It works on tensors as well as on numbers."""
        merit, order, floor = self.sign * metric, self.settings.order, self.settings.floor
        if floor is None:
            return {"targets": (meets_targets, merit), "metric": (merit,), "sparsity": (sparsity, merit)}[order]
        acceptable = merit >= self.sign * floor
        # Among entries that miss the targets, the sparsest one above the floor is closest to what was asked.
        by_sparsity = order == "sparsity" or (order == "targets" and not meets_targets)
        return acceptable, order == "targets" and meets_targets, acceptable * sparsity * by_sparsity, merit

    def push(self, entry: Entry) -> Entry | None:
        """Add an entry. Return the one that is dropped as a result, which may be the new one, or None."""
        self._extend_front(entry)
        insort(self._kept, ((*self.rank(entry.sparsity, entry.metric, entry.meets_targets), -entry.step), entry))
        return self._kept.pop(0)[1] if len(self._kept) > self.settings.keep else None

    def ranked(self) -> list[Entry]:
        return [entry for _, entry in reversed(self._kept)]

    def _extend_front(self, entry: Entry) -> None:
        front, merit = self.front, self.sign * entry.metric
        start = end = bisect_left(front, entry.sparsity, key=lambda point: point.sparsity)
        if end < len(front) and self.sign * front[end].metric >= merit:
            return
        end += end < len(front) and front[end].sparsity == entry.sparsity
        while start and self.sign * front[start - 1].metric <= merit:
            start -= 1
        front[start:end] = [entry]
        if len(front) > FRONT_SIZE:
            # The inner point that adds the least area under the front goes.
            areas = [
                (point.sparsity - before.sparsity) * abs(point.metric - after.metric)
                for before, point, after in zip(front, front[1:], front[2:], strict=False)
            ]
            del front[1 + areas.index(min(areas))]
