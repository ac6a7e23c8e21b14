"""Which weights of a tensor stand and fall together."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from compress.config.pruning import PatternSettings


@dataclass(frozen=True)
class Tiling:
    """Tiles over a weight seen as (outputs, inputs, kernel positions). A size of 0 spans the whole axis."""

    outputs: int = 1
    inputs: int = 1
    positions: int = 1

    @classmethod
    def of(cls, settings: PatternSettings) -> Self:
        if ratio := settings.n_of_m:
            return cls(inputs=ratio[1])
        sizes = {
            "element": (1, 1, 1),
            "filter": (1, 0, 0),
            "channel": (0, 1, 0),
            "kernel": (1, 1, 0),
            "block": (*settings.block, 1),
        }
        return cls(*sizes[settings.pattern])

    def _sizes(self, weight: Tensor) -> tuple[list[int], list[int]]:
        extents = [len(weight), weight.shape[1] if weight.ndim > 1 else 1, weight.shape[2:].numel()]
        tile = (self.outputs, self.inputs, self.positions)
        return extents, [size or extent for size, extent in zip(tile, extents, strict=True)]

    def misfit(self, weight: Tensor) -> str | None:
        """Why the tiles don't cover this weight, if they don't."""
        extents, tile = self._sizes(weight)
        if (self.inputs, self.positions) == (1, 0) and self.outputs == 1 and weight.ndim < 3:
            return "it has no kernels"
        for what, extent, size in zip(("outputs", "inputs"), extents, tile, strict=False):
            if extent % size:
                return f"its {extent} {what} are not a multiple of {size}"
        return None

    def rows(self, weight: Tensor) -> Tensor:
        """The weight as a matrix with one tile in each row."""
        extents, tile = self._sizes(weight)
        grid = [part for extent, size in zip(extents, tile, strict=True) for part in (extent // size, size)]
        return weight.reshape(grid).permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(0, 2)

    def restore(self, rows: Tensor, weight: Tensor) -> Tensor:
        """The inverse of `rows`. A single column is repeated over its tile."""
        extents, tile = self._sizes(weight)
        counts = [extent // size for extent, size in zip(extents, tile, strict=True)]
        full = rows.expand(-1, tile[0] * tile[1] * tile[2])
        return full.reshape(*counts, *tile).permute(0, 3, 1, 4, 2, 5).reshape(weight.shape)


def beyond_n_of_m(rows: Tensor, kept: int) -> Tensor:
    """Flags the entries of each row that are not among its `kept` highest."""
    order = rows.argsort(dim=1, stable=True)
    return torch.zeros_like(rows, dtype=torch.bool).scatter_(1, order[:, : rows.shape[1] - kept], True)
