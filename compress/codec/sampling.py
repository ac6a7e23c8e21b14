"""The encoder's batches and loss. The pixels that the network fits worst are drawn most often."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from compress.codec.model import CodecSiren
from compress.codec.rendering import Features
from compress.core.devices import seeded
from compress.core.samples import Batch
from compress.tasks.task import Parts

_MOST_CELLS = 1 << 19
_SLOTS_PER_CELL = 4
_STEPS_PER_POOL = 200
_SMALLEST_MSE = 1e-6


class Targets(NamedTuple):
    colours: Tensor
    cells: Tensor
    weights: Tensor
    """The importance weights, which undo the sampling bias so that the loss estimates that of the whole picture."""


class ErrorMap:
    """The latest squared error in each square cell. A large picture gets larger cells, so memory stays bounded."""

    def __init__(self, height: int, width: int) -> None:
        self.side = next(side for side in count(1) if -(-height // side) * -(-width // side) <= _MOST_CELLS)
        self.shape = (-(-height // self.side), -(-width // self.side))
        self.errors = torch.zeros(self.shape).flatten()
        self.pool, self.weights = torch.arange(len(self.errors)), torch.ones_like(self.errors)

    def refresh(self) -> None:
        """Rebuild the sampling pool, in which cells with a larger smoothed error are repeated more often.

        Drawing a cell is then a single look-up.
        """
        shares = F.avg_pool2d(F.pad(self.errors.view(1, *self.shape), [1] * 4, "replicate"), 3, 1).flatten()
        shares = (shares + 1e-12) ** 0.7
        slots = ((shares / shares.mean() * 0.85 + 0.15) * _SLOTS_PER_CELL).round_().clamp_(min=1)
        self.pool, self.weights = torch.repeat_interleave(slots.long()), slots.mean() / slots


class PixelSampling:
    """Draws batches of pixels by importance sampling on their error, and computes their loss."""

    def __init__(self, picture: Tensor, model: CodecSiren, batch_size: int, dtype: torch.dtype, seed: int) -> None:
        self.layout, self.batch_size = model.layout, batch_size
        self.levels = picture.permute(1, 2, 0).reshape(-1, len(picture))
        self.features, self.offset = Features(self.layout, dtype=dtype), torch.tensor(model.offset)
        self.map = ErrorMap(self.layout.height, self.layout.width)
        self.generator = seeded(seed, "pixels")
        self.mse = 0.05
        """The exponential moving average of the batches' MSE."""

    def _draw(self) -> Batch:
        errors, layout, size = self.map, self.layout, (self.batch_size,)
        cells = errors.pool.index_select(0, torch.randint(len(errors.pool), size, generator=self.generator))
        rows, columns = cells // errors.shape[1], cells % errors.shape[1]
        if errors.side > 1:
            down, across = torch.randint(errors.side, (2, *size), generator=self.generator)
            rows = (rows * errors.side + down).clamp_(max=layout.height - 1)
            columns = (columns * errors.side + across).clamp_(max=layout.width - 1)
        colours = self.levels.index_select(0, rows * layout.width + columns) / 255 - self.offset
        return Batch(self.features.at(rows, columns), Targets(colours, cells, errors.weights.index_select(0, cells)))

    def batches(self, first: int) -> Iterator[Parts]:
        for step in count(first):
            if step and step % _STEPS_PER_POOL == 0:
                self.map.refresh()
            yield [(self._draw(), 1.0)]

    def loss(self, outputs: Tensor, targets: Targets) -> Tensor:
        """Return the weighted MSE divided by its moving average, and record the errors in the error map.

        The gradient is then that of log MSE, so that one penalty strength suits any picture.
        """
        errors = (outputs.float() - targets.colours).square().mean(1)
        self.map.errors.numpy()[targets.cells.numpy()] = errors.detach().numpy()  # torch would race on repeated cells
        mse = (errors * targets.weights).mean()
        self.mse += 0.03 * (mse.item() - self.mse)
        return mse / max(self.mse, _SMALLEST_MSE)
