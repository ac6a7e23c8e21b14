"""Hessians and other statistics of a layer's inputs, with which rounding and pruning compensate their errors."""

import torch
from torch import Tensor

from compress.graph.operation import Operation

WIDEST = 4608
"""A layer with more inputs than this gets a block-diagonal Hessian. Each block, or slice, takes at most 85 MB."""
_SAMPLE_ROWS = 512
_PANEL = 512
_LARGEST_NORM = 4


class PatchStatistics:
    """Collects the mean of a layer's input patches, and a small sample of them.

    A patch is an input vector that the weight matrix multiplies. Only the fraction `share` of them is used.
    """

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
    """Collects H = Σ x·xᵀ, the Hessian of the layer's squared error, in addition to the patch statistics."""

    def __init__(self, operation: Operation, share: float = 1.0) -> None:
        super().__init__(operation, share)
        self.widest, self._lower = WIDEST, list[Tensor]()

    def add(self, patches: Tensor) -> None:
        super().add(patches)
        parts = patches.tensor_split(-(-patches.shape[2] // self.widest), dim=2)
        self._lower = self._lower or [part.new_zeros(len(part), part.shape[2], part.shape[2]) for part in parts]
        for lower, part in zip(self._lower, parts, strict=True):
            for start in range(0, part.shape[2], _PANEL):  # H is symmetric, so only its lower half is computed.
                stop = start + _PANEL
                lower[:, start:stop, :stop] += part[:, :, start:stop].mT @ part[:, :, :stop]

    def diagonal(self) -> Tensor:
        """Return the Hessian's diagonal, Σ x² for each input, summed over the groups."""
        return torch.cat([lower.diagonal(dim1=1, dim2=2).sum(0) for lower in self._lower])

    def matrices(self) -> list[Tensor]:
        """Return the full Hessian of each slice, with the shape (groups, width, width)."""
        return [lower.tril().add_(lower.tril(-1).mT) for lower in self._lower]


class Regression(Hessian):
    """Collects Σ r·xᵀ in addition to the Hessian. The residual r is the dense model's output minus the layer's."""

    def __init__(self, operation: Operation, share: float, weight: Tensor) -> None:
        super().__init__(operation, share)
        self.weights = weight.tensor_split(-(-weight.shape[2] // self.widest), dim=2)
        self.residual_sum = weight.new_zeros(weight.shape[:2])
        self._moments = [torch.zeros_like(part) for part in self.weights]
        self._drifts: dict[int, Tensor] = {}
        """For each slice, Σ (dense input - x)·xᵀ that has yet to be multiplied by the weight."""

    def compare(self, x: Tensor, dense: Tensor, shortcut_error: Tensor | None = None) -> None:
        """Add a batch, given the layer's input `x` and its input in the dense model.

        `shortcut_error` is added to the residual, so that the layer also compensates the error of its shortcut.
        """
        count, ones = len(self.weights), (1,) * len(self.operation.kernel)
        own, others = (self.operation.patches(each, self.share, self.rows) for each in (x, dense))
        pointwise = Operation("conv", groups=self.operation.groups, kernel=ones, stride=ones, dilation=ones)
        extra = 0 if shortcut_error is None else pointwise.patches(shortcut_error, self.share, self.rows) / count
        slices = zip(self.weights, own.tensor_split(count, 2), (others - own).tensor_split(count, 2), strict=True)
        for index, (weight, part, drift) in enumerate(slices):
            if shortcut_error is None and 2 * weight.shape[1] > weight.shape[2]:  # This order takes fewer products.
                self._drifts[index] = self._drifts.get(index, 0) + drift.mT @ part
                self.residual_sum += (weight @ drift.sum(1)[..., None])[..., 0]
            else:
                residuals = drift @ weight.mT + extra
                self._moments[index].baddbmm_(residuals.mT, part)
                self.residual_sum += residuals.sum(1)
        self.add(own)

    @property
    def moments(self) -> list[Tensor]:
        """Return Σ r·xᵀ for each slice."""
        while self._drifts:
            index, drift = self._drifts.popitem()
            self._moments[index].baddbmm_(self.weights[index], drift)
        return self._moments


def outlier_factors(x: Tensor) -> Tensor:
    """Return a factor for each token that limits its norm to a few times the median.

    A language model's first token has activations that are a thousand times as large as the others', and would dominate
    the statistics. It can't be left out, since every later token attends to it.
    """
    norms: Tensor = x.float().norm(dim=-1, keepdim=True).clamp_min(1e-20)
    return (_LARGEST_NORM * norms.median() / norms).clamp(1e-6, 1)
