"""Sharing an amount of pruning out among layers, by what it does to the model's output."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
_STEPS = 200


@dataclass(frozen=True)
class Curve:
    """A layer's harm to the model's output, against how many of its units are removed. Both rise from zero."""

    removed: Vector
    harm: Vector

    def at(self, removed: Vector) -> Vector:
        """Harm grows like a power of the amount, so its cube root is what lies on a line between two points."""
        harm: Vector = np.interp(removed, self.removed, np.cbrt(self.harm)) ** 3
        return harm


def rising(costs: Vector) -> Vector:
    """The costs of steps that can only be taken in order, averaged wherever a cheap one waits behind a dear one."""
    runs: list[tuple[float, int]] = []
    for cost in costs:
        total, count = float(cost), 1
        while runs and runs[-1][0] * count > total * runs[-1][1]:
            total, count = total + runs[-1][0], count + runs.pop()[1]
        runs.append((total, count))
    return np.repeat([total / count for total, count in runs], [count for _, count in runs])


def allocate(curves: Mapping[str, Curve], limits: Mapping[str, int], total: int) -> dict[str, int]:
    """How many units each layer gives, up to its limit: always those that add the least harm for each."""
    steps = []
    for name, curve in curves.items():
        ends = np.unique(np.linspace(0, limits[name], _STEPS + 1).round())
        prices = rising(np.diff(curve.at(ends)) / np.diff(ends))
        steps += [
            (price, index, name, int(size))
            for index, (price, size) in enumerate(zip(prices, np.diff(ends), strict=True))
        ]
    counts = dict.fromkeys(curves, 0)
    for *_, name, size in sorted(steps):
        counts[name] += min(size, max(total, 0))
        total -= size
    return counts
