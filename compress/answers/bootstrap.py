"""A 95% confidence interval for the difference between two models, by a paired bootstrap of any metric."""

from collections.abc import Callable

import torch
from torch import Tensor

from compress.core.devices import seeded
from compress.core.statistics import Statistics

_Z = 1.96
_RESAMPLES = 1000
_UNSEEN_EVENTS = 12
"""The long tail of an interval allows for this many further large losses.

A sample that lacks the largest losses also underestimates their size. With this allowance, the coverage was 94% or more
for log-normal and for rare exponential losses, in simulated samples of 200.
"""
_MOST_ROWS = 10_000
"""A larger split is subsampled to this size, and the deviations are scaled by sqrt(_MOST_ROWS / split size)."""


def paired_interval(
    drop: Callable[[Statistics, Statistics], Tensor], before: Statistics, after: Statistics, unseen: float
) -> tuple[float, float]:
    """Return the 95% confidence interval of `drop`, resampling both models' rows together.

    A plain bootstrap interval is too narrow where a few large losses dominate, or where no example has changed. Two
    corrections make up for that. The interval is widened as if one more example had lost `unseen` points and one had
    gained them (Bonett and Price 2012). It is also extended on the side of the skew (Johnson 1978), with room for
    further losses of the size that causes the skew.
    """
    count, centre = len(after), float(drop(before, after))
    draws = drop(*resampled(before, after)).double()
    draws = draws[draws.isfinite()]
    deviations = (draws - draws.mean()) * (min(count, _MOST_ROWS) / count) ** 0.5
    variance = float(deviations.square().mean())
    # For a sum of rare events, the ratio of the third to the second moment is the size of one event.
    skew = float(deviations.pow(3).mean()) / variance if variance > 0 else 0.0
    half = _Z * (variance + 2 * (unseen / (count + 2)) ** 2) ** 0.5
    stretch = _Z * (variance + _UNSEEN_EVENTS * skew**2) ** 0.5 + abs(skew) * (2 * _Z**2 + 1) / 6
    long = max(half, stretch)
    return (centre - half, centre + long) if skew > 0 else (centre - long, centre + half)


def resampled(*tables: Statistics) -> list[Statistics]:
    """Return the tables with the same bootstrap weights. The weights are seeded, so intervals are reproducible."""
    generator = seeded("bootstrap")
    chosen = torch.randperm(len(tables[0]), generator=generator)[:_MOST_ROWS].sort().values
    draws = torch.randint(len(chosen), (_RESAMPLES, len(chosen)), generator=generator)
    weights = torch.zeros(draws.shape).scatter_add_(1, draws, torch.ones(draws.shape)).double()
    return [Statistics({name: column[chosen] for name, column in table.tensors().items()}, weights) for table in tables]


def spread_of_one_row(metric: Callable[[Statistics], Tensor], rows: Statistics) -> float:
    """Return the metric's per-example standard deviation: its bootstrap standard error × sqrt(number of rows)."""
    draws = metric(*resampled(rows))
    return float(draws[draws.isfinite()].std()) * float(min(len(rows), _MOST_ROWS) ** 0.5)
