"""Allocation of a total amount of pruning among layers, by its estimated effect on the model's output."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
_STEPS = 200


@dataclass(frozen=True)
class Curve:
    """The harm to the model's output as a function of how many units a layer loses. Both arrays rise from zero.

    Harm is the estimated imitation loss against the dense model, such as the KL divergence of the logits.
    """

    removed: Vector
    harm: Vector

    def at(self, removed: Vector) -> Vector:
        """Interpolate the harm. It grows like a power of the amount, so its cube root is interpolated linearly."""
        harm: Vector = np.interp(removed, self.removed, np.cbrt(self.harm)) ** 3
        return harm


def isotonic_regression(costs: Vector) -> Vector:
    """Make the costs of steps that must be taken in order non-decreasing, by isotonic regression.

    Wherever a cheap step follows an expensive one, their costs are averaged.
    """
    runs: list[tuple[float, int]] = []
    for cost in costs:
        total, count = float(cost), 1
        while runs and runs[-1][0] * count > total * runs[-1][1]:
            total, count = total + runs[-1][0], count + runs.pop()[1]
        runs.append((total, count))
    return np.repeat([total / count for total, count in runs], [count for _, count in runs])


def allocate(curves: Mapping[str, Curve], limits: Mapping[str, int], total: int) -> dict[str, int]:
    """Return how many units each layer loses, up to its limit, greedily taking the least added harm per unit."""
    steps = []
    for name, curve in curves.items():
        ends = np.unique(np.linspace(0, limits[name], _STEPS + 1).round())
        prices = isotonic_regression(np.diff(curve.at(ends)) / np.diff(ends))
        steps += [
            (price, index, name, int(size))
            for index, (price, size) in enumerate(zip(prices, np.diff(ends), strict=True))
        ]
    counts = dict.fromkeys(curves, 0)
    for *_, name, size in sorted(steps):
        counts[name] += min(size, max(total, 0))
        total -= size
    return counts
