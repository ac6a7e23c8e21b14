"""Rendering a network's picture, one tile of pixels at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from compress.answers.picture import psnr
from compress.codec.network import Bands, Layout, LimitError, Network
from compress.errors import InputError
from compress.tasks.siren import centres, in_tiles

TILE = 4096
_VALUES_PER_COMPARISON = 1 << 20


class Features:
    """The network's inputs. Each depends on the row or on the column alone, so two small tables hold them all."""

    def __init__(self, layout: Layout, shown: Layout | None = None, dtype: torch.dtype = torch.float32) -> None:
        shown = shown or layout
        self.rows = _axis(layout, layout.height, shown.height).to(dtype)
        self.columns = _axis(layout, layout.width, shown.width).to(dtype)

    def at(self, rows: Tensor, columns: Tensor) -> Tensor:
        return torch.cat([self.rows.index_select(0, rows), self.columns.index_select(0, columns)], 1)

    def of(self, numbers: Tensor) -> Tensor:
        """Return the inputs for the pixels with these row-major indices."""
        return self.at(numbers // len(self.columns), numbers % len(self.columns))


def _axis(layout: Layout, extent: int, samples: int) -> Tensor:
    encoding, indices = layout.encoding, torch.arange(samples)[:, None]
    if isinstance(encoding, Bands):
        # Use float32, as in training: at high frequencies, the model has been fitted to float32's rounding errors.
        positions = centres(indices, samples)
        angles = positions * torch.tensor(encoding.values, dtype=torch.float32)
        return torch.cat([positions, angles.sin(), angles.cos()], 1)
    cycles = 0.5 * (2 * encoding.top) ** torch.linspace(0, 1, encoding.count, dtype=torch.float64)
    angles = centres(indices.double(), samples) * (extent / max(layout.height, layout.width)) * math.pi * cycles
    return torch.cat([angles.sin(), angles.cos()], 1)


def evaluate(tensors: Sequence[Tensor], x: Tensor) -> Tensor:
    """Run the network on `x`, without adding the output offset. `tensors` are in the order of `Layout.shapes`."""
    *matrices, last, biases = tensors
    for matrix, bias in zip(matrices, biases.flatten().split([len(matrix) for matrix in matrices]), strict=True):
        x = torch.addmm(bias, x, matrix.t()).sin()
    return x @ last.t()


def tensors_of(network: Network) -> list[Tensor]:
    return [torch.from_numpy(matrix.values) for matrix in network.matrices]


def _scaled(layout: Layout, scale: float) -> Layout:
    if not 0 < scale < math.inf:
        raise InputError(f"the scale must be above 0, but is {scale}.")
    height, width = (max(1, round(min(side * scale, 1e15))) for side in (layout.height, layout.width))
    shown = replace(layout, height=height, width=width)
    try:
        shown.check_limits()
    except LimitError as error:
        raise InputError(f"a scale of {scale:g} asks for {error}. Use a smaller --scale.") from None
    return shown


def render(network: Network, scale: float = 1.0) -> Tensor:
    """Render the picture as uint8 (channels, height, width)."""
    return render_tensors(network.layout, tensors_of(network), network.offset, scale)


def render_tensors(layout: Layout, tensors: Sequence[Tensor], offset: Sequence[float], scale: float = 1.0) -> Tensor:
    shown = _scaled(layout, scale)
    features, shift = Features(layout, shown), torch.tensor(offset)

    def levels_of(numbers: Tensor) -> Tensor:
        return evaluate(tensors, features.of(numbers)).add_(shift).mul_(255).round_().clamp_(0, 255)

    return in_tiles(levels_of, shown.height, shown.width, TILE)


def picture_psnr(first: Tensor, second: Tensor) -> float:
    """Return the PSNR between two uint8 (channels, height, width) pictures.

    It works in strips, so that neither picture is ever held as floats.
    """
    rows = max(1, _VALUES_PER_COMPARISON // first[:, 0].numel())
    strips = zip(first.split(rows, 1), second.split(rows, 1), strict=True)
    total = sum(int((one.int() - other).square_().sum()) for one, other in strips)
    return float(psnr(torch.tensor(total / first.numel() / 255**2, dtype=torch.float64)))
