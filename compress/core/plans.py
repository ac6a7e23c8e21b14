"""The data that the host's part of a training step passes to the device's part, which a CUDA graph may replay."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from compress.core.devices import send
from compress.core.samples import Batch

Numbers = dict[str, Any]
"""The values that change from one step to the next, by name.

In a CUDA graph, each float, int and array is replaced by a tensor. So the device's part of a step may compute with
those but not branch on them. It may branch on a bool.
"""
Stage = Callable[[Numbers, Batch], Batch]


class PendingBatch(NamedTuple):
    """A batch whose work on the host is done. On the device, `stages` turn `fetched` into the final batch."""

    fetched: Batch
    stages: tuple[Stage, ...]
    numbers: Numbers
    ids: np.ndarray | None = None
    """The host's copy of `Batch.ids`."""

    @classmethod
    def of(cls, batch: "Batch | PendingBatch | None" = None) -> "PendingBatch":
        if isinstance(batch, PendingBatch):
            return batch
        batch = batch or Batch(None)
        return cls(batch, (), {}, None if batch.ids is None else batch.ids.numpy(force=True))

    def then(self, stage: Stage, **numbers: Any) -> "PendingBatch":
        """Return this batch with one more stage and its numbers. A stage makes `Batch.ids` from the number `ids`."""
        return PendingBatch(self.fetched, (*self.stages, stage), self.numbers | numbers, numbers.get("ids", self.ids))

    def ready(self, device: torch.device) -> Batch:
        """Send the arrays among `numbers` to the device, run the stages, and return the batch."""
        batch, numbers = self.fetched, dict(self.numbers)
        for name, value in numbers.items():
            if isinstance(value, np.ndarray):
                numbers[name] = send(torch.from_numpy(value), device)
        for stage in self.stages:
            batch = stage(numbers, batch)
        return batch
