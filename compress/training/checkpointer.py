"""The tracker's entries together with their weights, which are kept in memory that is used again and again."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compress.core import devices
from compress.core.internals import foreach_copy_
from compress.core.modules import device_of, stored_tensors
from compress.core.state import state_of
from compress.training.tracked_weights import TrackedWeights
from compress.training.tracker import Entry, Tracker

Snapshot = dict[str, Any]
"""`structure`, `state`, and `masks` with the names of the masked tensors only."""


class Checkpointer:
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

    def offer(self, step: int, metric: Tensor, meets_targets: bool) -> None:
        """The metric belongs to the weights that the model has now."""
        sparsity = self.masks.sparsity
        if self._tracked:
            self._tracked.offer(
                step, meets_targets, sparsity, metric.float(), self.tracker.rank(sparsity, metric, meets_targets)
            )
        else:
            self._push(Entry(step, float(sparsity), float(metric), meets_targets), list(self._live.values()))

    def settle(self) -> None:
        """Bring the tracker up to date with what the device has been holding."""
        for *figures, values in self._tracked.drain() if self._tracked else ():
            self._push(Entry(*figures), values)  # type: ignore[arg-type]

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
