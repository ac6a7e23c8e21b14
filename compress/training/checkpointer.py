"""Keeping the weights of the tracker's best entries, in buffers that are reused."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compress.core import devices
from compress.core.internals import foreach_copy_
from compress.core.modules import device_of, stored_tensors
from compress.core.plans import Numbers
from compress.core.state import state_of
from compress.training.tracker import Entry, Tracker

Snapshot = dict[str, Any]
"""A snapshot has `structure`, `state` and `masks`. The last holds only the names of the masked tensors."""
_MOST_WAITING = 4096


class Checkpointer:
    """Keeps a CPU snapshot of the weights for each of the tracker's entries.

    An offer submits the current weights and their metric to the tracker. On an accelerator, frequent offers are
    buffered in `TrackedWeights`, which avoids synchronizing with the host.
    """

    def __init__(self, tracker: Tracker, model: nn.Module, offers_are_frequent: bool) -> None:
        self.tracker, self.model, self.masks = tracker, model, state_of(model).masks
        self.snapshots: dict[int, Snapshot] = {}
        self.latest: Entry | None = None
        self._defers = offers_are_frequent and not devices.reads_are_free(device_of(model))
        self._tracked: TrackedWeights | None = None
        self.restructured()

    def restructured(self) -> None:
        self.settle()
        self._structure = state_of(self.model).structure()
        self._live = {name: tensor.detach() for name, tensor in stored_tensors(self.model).items()}
        self._spare: Snapshot | None = None
        if self._defers:
            self._tracked = TrackedWeights(list(self._live.values()), self.tracker.settings.keep + 1)

    def plan_offer(self, step: int, meets_targets: bool) -> Numbers:
        """Prepare an offer on the host, and return the numbers for the call of `offer` that must follow."""
        self._step = step
        if self._tracked and len(self._tracked.offers) == _MOST_WAITING:
            self.settle()
        number = self._tracked.announce(step, meets_targets) if self._tracked else 0
        return {"number": number, "meets_targets": meets_targets}

    def offer(self, numbers: Numbers, metric: Tensor) -> None:
        """Submit the model's current weights, with their metric, to the tracker."""
        sparsity, meets_targets = self.masks.sparsity, numbers["meets_targets"]
        if self._tracked:
            rank = self.tracker.rank(sparsity, metric, meets_targets)
            self._tracked.offer(numbers["number"], sparsity, metric.float(), rank)
        else:
            self._push(Entry(self._step, float(sparsity), float(metric), meets_targets), list(self._live.values()))

    def settle(self) -> None:
        """Pass the offers that are buffered on the device to the tracker."""
        if self._tracked:
            for entry, values in self._tracked.drain():
                self._push(entry, values)

    def _push(self, entry: Entry, values: Sequence[Tensor] | None) -> None:
        self.latest = entry
        if not math.isfinite(entry.metric) or (dropped := self.tracker.push(entry)) is entry:
            return
        freed = self.snapshots.pop(dropped.step, None) if dropped else None
        self._spare = freed if freed and freed["structure"] is self._structure else self._spare
        if values is None:
            return  # better offers have overwritten it, and will push it out of the tracker in a moment
        snapshot, self._spare = self._spare or self._allocate(), None
        foreach_copy_(list(snapshot["state"].values()), list(values))
        snapshot["masks"] = self.masks.outline()
        self.snapshots[entry.step] = snapshot

    def best(self) -> Snapshot:
        assert self.tracker.best
        return self.snapshots[self.tracker.best.step] | {"entry": self.tracker.best._asdict()}

    def _allocate(self) -> Snapshot:
        state = {name: torch.empty(tensor.shape, dtype=tensor.dtype) for name, tensor in self._live.items()}
        return {"structure": self._structure, "state": state}

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        return {
            "entries": [entry._asdict() | {"snapshot": self.snapshots[entry.step]} for entry in self.tracker.ranked()],
            "front": [entry._asdict() for entry in self.tracker.front],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for saved in state["entries"]:
            self.tracker.push(Entry(*(saved[field] for field in Entry._fields)))
            self.snapshots[saved["step"]] = saved["snapshot"]
        self.tracker.front = [Entry(**saved) for saved in state["front"]]


class TrackedWeights:
    """Buffers the best recent weights on an accelerator.

    Each offer overwrites the lowest-ranked slot, which is found on the device. There is one slot more than the tracker
    keeps, so no entry that it would keep is lost before the next `drain`.
    """

    def __init__(self, tensors: Sequence[Tensor], slots: int) -> None:
        self.tensors, device = list(tensors), tensors[0].device
        self.sizes = [tensor.numel() for tensor in tensors]
        self.weights = torch.empty(slots, sum(self.sizes), device=device)
        self.offers: list[tuple[int, bool]] = []
        self.figures = torch.empty(_MOST_WAITING, 2, device=device)
        self.ranks: Tensor | None = None

    def announce(self, step: int, meets_targets: bool) -> int:
        """Returns the number of the coming offer."""
        self.offers.append((step, meets_targets))
        return len(self.offers) - 1

    def offer(self, number: Tensor | int, sparsity: Tensor, metric: Tensor, rank: Sequence[Any]) -> None:
        # If two ranks are equal, the later offer ranks lower, as in the tracker.
        parts = [part.float() if isinstance(part, Tensor) else metric.new_full((), part) for part in (*rank, -number)]
        row = torch.stack(parts).nan_to_num(-math.inf)[None]
        if self.ranks is None:
            self.ranks = row.new_full((len(self.weights), len(parts)), -math.inf)  # an empty slot is the lowest
        slot = self._lowest(self.ranks)
        self.ranks.index_copy_(0, slot, row)
        self.weights.index_copy_(0, slot, torch.cat([tensor.reshape(-1) for tensor in self.tensors]).float()[None])
        self.figures.index_copy_(0, row[:, -1].neg().long(), torch.stack([sparsity, metric])[None])

    @staticmethod
    def _lowest(ranks: Tensor) -> Tensor:
        contending = torch.ones_like(ranks[:, 0], dtype=torch.bool)
        for column in ranks.unbind(1):
            contending &= column == column.where(contending, math.inf).min()
        return contending.int().argmax(0, keepdim=True)

    def drain(self) -> Iterator[tuple[Entry, list[Tensor] | None]]:
        """Yield each offer's entry, with its weights unless they were overwritten. This synchronizes the device."""
        if self.ranks is None or not self.offers:
            return
        offers, figures, self.offers = self.offers, self.figures[: len(self.offers)].tolist(), []
        slot_of = {round(-number): slot for slot, number in enumerate(self.ranks[: len(offers), -1].tolist())}
        self.ranks.fill_(-math.inf)
        for number, ((step, meets_targets), (sparsity, metric)) in enumerate(zip(offers, figures, strict=True)):
            pieces = self.weights[slot_of[number]].split(self.sizes) if number in slot_of else None
            values = pieces and [piece.view(tensor.shape) for piece, tensor in zip(pieces, self.tensors, strict=True)]
            yield Entry(step, sparsity, metric, meets_targets), values or None
