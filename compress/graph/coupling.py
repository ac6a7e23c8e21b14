"""The record of which channels must be removed together.

Every output channel of a layer gets an integer *label*. Operators propagate labels, *join* those that must be removed
together, and *pin* those that can't be removed. A *unit* is a set of joined labels.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Labels = NDArray[np.int64]
Flags = NDArray[np.bool_]
ChannelScores = NDArray[np.float64]
Role = Literal["filter", "input", "affine", "follower"]
PINNED = 0
"""The label of channels that no layer controls, such as the model's input."""


@dataclass
class Slot:
    """One axis of a stored tensor, and the label of each of its positions.

    A layer's rows are its "filter" slot and its columns its "input" slot. Biases and norm weights are "affine":
    they are masked with their channel. A "follower", such as a running mean, is never masked, only cut by thinning.
    """

    tensor: str
    dim: int
    role: Role
    labels: Labels
    parts: int = 1
    """The number of groups of a grouped convolution, where a column reads a different channel in each group."""

    def rows(self, tensor: Tensor) -> Tensor:
        """Return the tensor as a matrix with a row for each label."""
        if self.parts > 1:
            return torch.unflatten(tensor, 0, (self.parts, -1)).transpose(1, 2).reshape(len(self.labels), -1)
        return tensor.movedim(self.dim, 0).reshape(len(self.labels), -1)

    def spread(self, values: Tensor, like: Tensor) -> Tensor:
        """Expand one value per label to the shape of `like`."""
        if self.parts > 1:
            values = values.view(self.parts, -1).repeat_interleave(len(like) // self.parts, 0)
            return values.view(*values.shape, *[1] * (like.ndim - 2)).expand_as(like)
        return values.view([-1 if dim == self.dim else 1 for dim in range(like.ndim)]).expand_as(like)

    def take(self, tensor: Tensor, keep: Tensor) -> Tensor:
        """Return the tensor with only the positions along this axis where `keep` is True."""
        shape = list(tensor.shape)
        shape[self.dim] = int(keep.sum()) // self.parts
        return tensor[self.spread(keep.to(tensor.device), tensor)].view(shape)


@dataclass
class WrittenSize:
    """A size that is hard-coded in the model. `patch` computes its new value from the flags of the kept labels."""

    mode: str
    key: str
    labels: Labels
    patch: Callable[[Flags], list[Any]]


@dataclass
class Coupling:
    """The channel labels of a model, the tensor axes that carry them, and the constraints on removing them."""

    count: int = 1
    slots: dict[tuple[str, int], Slot] = field(default_factory=dict)
    literals: list[WrittenSize] = field(default_factory=list)
    balances: list[Labels] = field(default_factory=list)
    """Matrices of labels. All rows of a matrix must lose the same number of channels."""
    pieces: list[Labels] = field(default_factory=list)
    """Parts of a split tensor, none of which may become empty."""
    noisy: list[Labels] = field(default_factory=list)
    """Labels whose channels can be nonzero at a layer's input even when their filters are all zero."""
    activations: dict[str, tuple[int, Labels]] = field(default_factory=dict)
    """The channel axis and the labels of each value in the evaluation graph, by node key."""
    pins: list[tuple[Labels, str]] = field(default_factory=list)
    _joins: list[tuple[Labels, Labels]] = field(default_factory=list)

    def fresh(self, size: int) -> Labels:
        """Allocate `size` new labels."""
        self.count += size
        return np.arange(self.count - size, self.count)

    def join(self, first: Labels, second: Labels) -> None:
        first, second = np.broadcast_arrays(first, second)
        self._joins.append((first.ravel(), second.ravel()))

    def pin(self, labels: Labels, reason: str) -> None:
        self.pins.append((labels, reason))

    def attach(self, tensor: str, dim: int, role: Role, labels: Labels, parts: int = 1) -> None:
        """Record the labels of a tensor's axis. A tensor used twice, as in a shared module, couples both uses."""
        slot = self.slots.setdefault((tensor, dim), Slot(tensor, dim, role, labels, parts))
        if slot.parts != parts:
            self.pin(np.concatenate([slot.labels, labels]), f"{tensor} is used with different groups")
        elif slot.labels is not labels:
            self.join(slot.labels, labels)

    def with_role(self, role: Role) -> list[Slot]:
        return [slot for slot in self.slots.values() if slot.role == role]

    def units(self) -> Labels:
        """Return the unit of each label, identified by the unit's lowest label."""
        return components(self.count, self._joins)

    def pin_reasons(self) -> dict[int, str]:
        units = self.units()
        reasons: dict[int, str] = {}
        for labels, reason in reversed(self.pins):
            reasons.update(dict.fromkeys(units[labels].tolist(), reason))
        return reasons | {PINNED: "its channels are tied to ones that no layer controls, such as the model's input"}

    def pinned(self) -> Flags:
        return np.isin(self.units(), list(self.pin_reasons()))

    def bundles(self, scores: ChannelScores) -> Labels:
        """Return each label's bundle: a set of units that can be removed without violating any of `balances`.

        In each balance, the lowest-scoring channels of all rows form one bundle, the second lowest the next, and so on.
        """
        bundles = self.units()
        for balance in sorted(self.balances, key=len, reverse=True):
            worst = np.full(self.count, -np.inf)
            np.maximum.at(worst, bundles, scores)
            members = bundles[balance]
            ranked = np.take_along_axis(members, np.lexsort((members, worst[members])), axis=1)
            bundles = components(self.count, [(row, ranked[0]) for row in ranked[1:]])[bundles]
        return bundles

    def groups(self) -> list[list[str]]:
        """Return the names of the weights, grouped so that those with coupled filters are together."""
        filters, units = self.with_role("filter"), self.units()
        free = ~self.pinned()
        links = [units[slot.labels[free[slot.labels]]] for slot in filters]
        group_of = components(self.count, [(link, np.full_like(link, link[0])) for link in links if len(link)])
        groups: dict[int, list[str]] = {}
        for slot, link in zip(filters, links, strict=True):
            if len(link):
                groups.setdefault(int(group_of[link[0]]), []).append(slot.tensor)
        return list(groups.values())


def components(count: int, edges: Iterable[tuple[Labels, Labels]]) -> Labels:
    """Find connected components: return, for each of `count` vertices, the lowest vertex connected to it."""
    roots = np.arange(count)
    pairs = [np.stack(edge) for edge in edges]
    ends = np.concatenate(pairs, axis=1) if pairs else np.zeros((2, 0), np.int64)
    while (roots[ends[0]] != roots[ends[1]]).any():
        np.minimum.at(roots, roots[ends].max(axis=0), roots[ends].min(axis=0))
        while (roots[roots] != roots).any():
            roots = roots[roots]
    return roots
