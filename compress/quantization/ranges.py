"""Choosing the ranges that quantizers cover."""

import torch
from torch import Tensor
from torch.nn import functional as F

from compress.config.quantization import QuantizeSettings
from compress.core.devices import seeded
from compress.quantization.grid import Grid
from compress.quantization.quantizers import ActivationQuantizer, QuantizedLayer, in_groups

_BINS = 8192
_MOST_VALUES = 1 << 20


class Histogram:
    """A histogram of an activation over all batches, from which its range is chosen.

    It needs only one pass, since its bins double in width whenever a value lies beyond them.
    """

    def __init__(self, quantizer: ActivationQuantizer) -> None:
        self.quantizer, self.low, self.high, self.reach = quantizer, 0.0, 0.0, 0.0
        self.counts = torch.zeros(_BINS, dtype=torch.float64)

    def see(self, x: Tensor) -> None:
        x = x if self.quantizer.smoothing is None else x / self.quantizer.smoothing
        low, high = torch.stack(x.aminmax()).clamp(*self.quantizer.useful).tolist()
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.reach = self.reach or max(-self.low, self.high)
        while self.reach < max(-self.low, self.high):
            self.counts, self.reach = F.pad(self.counts.view(-1, 2).sum(1), [_BINS // 4] * 2), 2 * self.reach
        if self.reach:
            values = x.flatten()
            if x.numel() > _MOST_VALUES:
                values = values[
                    torch.randint(x.numel(), (_MOST_VALUES // 4,), generator=seeded(x.numel())).to(x.device)
                ]
            self.counts += self._counted(values.float()) * (x.numel() / len(values))

    def _counted(self, values: Tensor) -> Tensor:
        """Return the count of non-zero values in each bin. `bincount` takes a quarter of the time of `histc`."""
        places = values.clamp(self.low, self.high).div_(2 * self.reach / _BINS).add_(_BINS // 2).clamp_(0, _BINS - 1)
        counts = places.short().bincount(minlength=_BINS).cpu()
        # Zero is exact on every grid, so zeros must not influence the range.
        counts[_BINS // 2] -= len(values) - int(values.count_nonzero())
        return counts

    def chosen_range(self, settings: QuantizeSettings) -> Tensor:
        extremes = torch.tensor([self.low, self.high], dtype=torch.float64)
        if settings.observer == "minmax" or not self.counts.any():
            return extremes
        edges, used = torch.linspace(-self.reach, self.reach, _BINS + 1, dtype=torch.float64), self.counts > 0
        if settings.observer == "mse":
            return _least_squares_range(
                self.quantizer.grid, (edges[1:] + edges[:-1])[used] / 2, self.counts[used], extremes
            )
        below, share = self.counts.cumsum(0) / self.counts.sum(), settings.percentile / 100
        first, last = torch.searchsorted(below, torch.tensor([1 - share, share])).clamp(max=_BINS - 1)
        return torch.stack([edges[first], edges[last + 1]]).clamp(self.low, self.high)


def _least_squares_range(grid: Grid, centres: Tensor, counts: Tensor, extremes: Tensor) -> Tensor:
    shrink, best = torch.logspace(0, -1.5, 64, dtype=torch.float64), extremes
    for side in ([0, 1], [0], [1]):
        candidates = best.repeat(len(shrink), 1)
        candidates[:, side] = shrink[:, None] * extremes[side]
        scale, zero_point = grid.fit(candidates[:, :1], candidates[:, 1:])
        errors = (grid.steps(centres, scale, zero_point) * scale - centres).square() @ counts
        best = candidates[errors.argmin()]
    return best


@torch.no_grad()
def calibrate_weights(layer: QuantizedLayer, may_clip: bool = True, importance: Tensor | None = None) -> None:
    """Choose the range of each weight scale. With few bits, clipping can lower the error, so several are tried.

    The range with the least squared error is taken. `importance` weighs each input's error within its group.
    """
    rows = layer.rows()
    low, high = rows.amin(1, keepdim=True), rows.amax(1, keepdim=True)
    levels = layer.grid.highest - layer.grid.lowest
    shrinks = torch.linspace(1, 0.2, 17, device=rows.device) if levels < 64 and may_clip else rows.new_ones(1)
    shrinks = shrinks[:7] if layer.group_size else shrinks  # A small group has no long tail to clip.

    def error(shrink: Tensor) -> Tensor:
        errors = layer.grid.round(rows, *layer.grid.fit(low * shrink, high * shrink)).sub_(rows).square_()
        if importance is not None and layer.group_size:
            factors = in_groups(importance + importance.median(), layer.group_size)
            errors.view(-1, *factors.shape).mul_(factors)
        return errors.sum(1)

    best = shrinks[torch.stack(list(map(error, shrinks))).argmin(0)][:, None] if len(shrinks) > 1 else 1
    layer.set_range((low * best).view_as(layer.log_scale), (high * best).view_as(layer.log_scale))
