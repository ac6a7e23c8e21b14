"""The second moments of a layer's inputs, by which rounding and pruning make up for their errors."""

import torch
from torch import Tensor

from compress.graph.operation import Operation

WIDEST = 4608
"""Wider layers are treated in slices, which bounds the memory of each at 85 MB."""
_SAMPLE_ROWS = 512
_PANEL = 512


class PatchStatistics:
    """The mean of the patches that a weight is multiplied by, and a few of them. It looks at `share` of them."""

    def __init__(self, operation: Operation, share: float = 1.0) -> None:
        self.operation, self.share = operation, share
        self.rows, self.total, self.sample = 0, torch.zeros(()), torch.zeros(0)

    def see(self, x: Tensor) -> None:
        self.add(self.operation.patches(x, self.share, seed=self.rows))

    def add(self, patches: Tensor) -> None:
        if (held := self.sample.shape[1] if self.rows else 0) < _SAMPLE_ROWS:
            more = patches[:, :: -(-patches.shape[1] // (_SAMPLE_ROWS - held))]
            self.sample = torch.cat([self.sample, more], 1) if held else more.clone()
        self.rows, self.total = self.rows + patches.shape[1], self.total + patches.sum(1)

    @property
    def mean(self) -> Tensor:
        return self.total / self.rows


class Hessian(PatchStatistics):
    """Also Σ x·xᵀ, which is the Hessian of the layer's squared error."""

    def __init__(self, operation: Operation, share: float = 1.0) -> None:
        super().__init__(operation, share)
        self.widest, self._lower = WIDEST, list[Tensor]()

    def add(self, patches: Tensor) -> None:
        super().add(patches)
        parts = patches.tensor_split(-(-patches.shape[2] // self.widest), dim=2)
        self._lower = self._lower or [part.new_zeros(len(part), part.shape[2], part.shape[2]) for part in parts]
        for lower, part in zip(self._lower, parts, strict=True):
            for start in range(0, part.shape[2], _PANEL):  # it is symmetric, so half of the products will do
                stop = start + _PANEL
                lower[:, start:stop, :stop] += part[:, :, start:stop].mT @ part[:, :, :stop]

    def matrices(self) -> list[Tensor]:
        """For each slice, (groups, width, width)."""
        return [lower.tril().add_(lower.tril(-1).mT) for lower in self._lower]
