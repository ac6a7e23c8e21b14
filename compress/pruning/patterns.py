"""Sparsity patterns, which say which weights of a tensor are kept or pruned together."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor, nn

from compress.config.pruning import PatternSettings
from compress.core.globs import select_parameters
from compress.core.layers import Layer, layer_name, layers_of
from compress.core.modules import tensor_at
from compress.errors import InputError
from compress.pruning.criteria import WEIGHT_CRITERIA

_TILES = {"element": (1, 1, 1), "filter": (1, 0, 0), "channel": (0, 1, 0), "kernel": (1, 1, 0), "tensor": (0, 0, 0)}


@dataclass(frozen=True)
class Tiling:
    """A division into tiles of a weight seen as (outputs, inputs, kernel positions). A size of 0 spans the axis."""

    tile: tuple[int, int, int] = (1, 1, 1)
    layer: Layer | None = None
    """The layer, which tells which axis holds the outputs. If it is None, the first axis does."""
    wraps: bool = False
    """Whether a tile may run on from one filter's inputs into the next one's."""

    @classmethod
    def of(cls, pattern: str, block: Sequence[int] = (1, 1)) -> Self:
        if ":" in pattern:
            return cls((1, int(pattern.partition(":")[2]), 1))
        return cls((block[0], block[1], 1) if pattern == "block" else _TILES[pattern])

    def _oriented(self, tensor: Tensor) -> Tensor:
        return self.layer.outputs_first(tensor) if self.layer else tensor

    def _extents(self, shape: Sequence[int]) -> tuple[int, int, int]:
        outputs, inputs, *kernel = (*shape, 1, 1)
        return (1, outputs * inputs, math.prod(kernel)) if self.wraps else (outputs, inputs, math.prod(kernel))

    def _grid(self, shape: Sequence[int]) -> list[int]:
        """Return the number of tiles and then their size, for each of the three axes."""
        axes = zip(self._extents(shape), self.tile, strict=True)
        return [part for extent, size in axes for part in ((extent // size, size) if size else (1, extent))]

    def misfit(self, weight: Tensor) -> str | None:
        """Return the reason why the tiles don't fit this weight, or None if they do."""
        if self.tile == _TILES["kernel"] and weight.ndim < 3:
            return "it has no kernels"
        extents = self._extents(self._oriented(weight).shape)
        for what, extent, size in zip(("outputs", "inputs"), extents, self.tile, strict=False):
            if size and extent % size:
                return f"its {extent} {what} are not a multiple of {size}"
        return None

    def count(self, weight: Tensor) -> int:
        return math.prod(self._grid(self._oriented(weight).shape)[::2])

    def rows(self, weight: Tensor) -> Tensor:
        """Return the weight as a matrix with one tile in each row."""
        weight = self._oriented(weight)
        return weight.reshape(self._grid(weight.shape)).permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(0, 2)

    def scores(self, weight: Tensor, criterion: str) -> Tensor:
        return WEIGHT_CRITERIA[criterion](self.rows(weight))

    def spread(self, values: Tensor, weight: Tensor) -> Tensor:
        """Undo `rows`. If `values` has a single value per tile, it is repeated over the tile."""
        grid = self._grid(shape := self._oriented(weight).shape)
        rows = values.reshape(len(values), -1).expand(-1, math.prod(grid[1::2]))
        return self._oriented(rows.reshape(*grid[::2], *grid[1::2]).permute(0, 3, 1, 4, 2, 5).reshape(shape))


def tile_layers(
    model: nn.Module, settings: PatternSettings, names: Iterable[str]
) -> tuple[dict[str, Tiling], dict[str, str]]:
    """Return the tiling of each weight that the pattern fits, and for each other layer the reason why it doesn't."""
    # An embedding is looked up, not multiplied, so it is tiled as it is stored, like an output layer tied to it.
    layers = {name: layer for name, layer in layers_of(model).items() if layer.type.kind != "embedding"}
    tilings, misfits = {}, {}
    for name in names:
        tiling = replace(Tiling.of(settings.pattern, settings.block), layer=layers.get(name))
        if reason := tiling.misfit(tensor_at(model, name)):
            misfits[layer_name(name)] = reason
        else:
            tilings[name] = tiling
    return tilings, misfits


def tileable_targets(model: nn.Module, settings: PatternSettings) -> tuple[list[str], dict[str, str]]:
    tilings, misfits = tile_layers(model, settings, select_parameters(model, settings.targets, settings.exclude))
    if not tilings:
        layer, reason = next(iter(misfits.items()))
        raise InputError(f"{settings.pattern} fits no target: in {layer}, {reason}.", ("pattern",))
    return list(tilings), misfits
