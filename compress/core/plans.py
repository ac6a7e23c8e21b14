"""What the host's half of a step hands to the device's half."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from compress.core.devices import send
from compress.core.samples import Batch

Numbers = dict[str, Any]
"""What changes from one step to the next, by name. A replayed step finds a tensor in the place of each float, int and
array, so the device's half may compute with those but not branch on them. It may branch on a bool."""
Stage = Callable[[Numbers, Batch], Batch]


class PendingBatch(NamedTuple):
    """A batch of which the host has done its part. On the device, `stages` make the rest from what was `fetched`."""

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
        """A number called `ids` is what a stage makes `Batch.ids` of."""
        return PendingBatch(self.fetched, (*self.stages, stage), self.numbers | numbers, numbers.get("ids", self.ids))

    def ready(self, device: torch.device) -> Batch:
        batch, numbers = self.fetched, dict(self.numbers)
        for name, value in numbers.items():
            if isinstance(value, np.ndarray):
                numbers[name] = send(torch.from_numpy(value), device)
        for stage in self.stages:
            batch = stage(numbers, batch)
        return batch
