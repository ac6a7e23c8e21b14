"""Choosing the channels to remove, lowest score first, within each layer's quota."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from compress.graph.coupling import ChannelScores, Coupling, Flags, Labels

Quota = tuple[Labels, int]
"""A set of labels, and the largest number of them that may be removed."""


def weakest(coupling: Coupling, scores: ChannelScores, quotas: Sequence[Quota] = ()) -> Flags:
    """Return flags of the labels to remove. A label with an infinite score is kept, as are those coupled to it."""
    scores = np.where(coupling.pinned(), np.inf, scores)
    bundles = coupling.bundles(scores)
    is_unit = coupling.units() == np.arange(coupling.count)
    sizes = np.bincount(bundles[is_unit], minlength=coupling.count)
    totals = np.bincount(bundles[is_unit], weights=scores[is_unit], minlength=coupling.count)
    candidates = np.flatnonzero((sizes > 0) & np.isfinite(totals))
    candidates = candidates[np.argsort(totals[candidates] / sizes[candidates], kind="stable")]

    never_empty = [*(slot.labels for slot in coupling.slots.values()), *coupling.pieces]
    limits = [*quotas, *((labels, len(labels) - 1) for labels in never_empty)]
    room = [limit for _, limit in limits]
    demands: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for index, (labels, _) in enumerate(limits):
        members, counts = np.unique(bundles[labels], return_counts=True)
        for bundle, count in zip(members.tolist(), counts.tolist(), strict=True):
            demands[bundle].append((index, count))

    chosen = np.zeros(coupling.count, bool)
    for bundle in candidates.tolist():
        if all(count <= room[index] for index, count in demands[bundle]):
            chosen[bundle] = True
            for index, count in demands[bundle]:
                room[index] -= count
    return chosen[bundles]


def unit_totals(coupling: Coupling, parts: Sequence[tuple[Labels, ChannelScores]]) -> ChannelScores:
    """Return for each label the sum of the values that `parts` gives to the labels of its unit."""
    units, totals = coupling.units(), np.zeros(coupling.count)
    for labels, values in parts:
        np.add.at(totals, units[labels], values)
    return totals[units]


def unit_flags(coupling: Coupling, members: Sequence[Labels]) -> Flags:
    """Return for each label whether its unit contains any of `members`."""
    return unit_totals(coupling, [(labels, np.ones(len(labels))) for labels in members]) > 0
