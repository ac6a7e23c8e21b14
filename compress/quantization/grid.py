"""Integer grids: choosing the scale and zero point for a range, and fake quantization with gradients."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compress.core.internals import fake_quantize_with_mask

SMALLEST_SCALE = 1e-12


@dataclass(frozen=True)
class Grid:
    """The integers that a quantizer rounds to. A symmetric grid has its zero point in the middle."""

    lowest: int
    highest: int
    symmetric: bool

    @property
    def bits(self) -> int:
        return (self.highest - self.lowest - 1).bit_length() if self.highest > 1 else 2

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale and zero point that cover a range. Zero is always exact, so pruned weights stay pruned."""
        low, high = low.clamp(max=0), high.clamp(min=0)
        if self.symmetric:
            middle = (self.lowest + self.highest + 1) // 2
            scale = torch.maximum(low / (self.lowest - middle), high / (self.highest - middle))
            return scale.clamp_min(SMALLEST_SCALE), torch.full_like(scale, middle)
        scale = ((high - low) / (self.highest - self.lowest)).clamp_min(SMALLEST_SCALE)
        return scale, (self.lowest - low / scale).round().clamp(self.lowest, self.highest)

    def steps(self, values: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        """Return the nearest integers on the grid, minus the zero point."""
        return (values / scale).round_().clamp_(self.lowest - zero_point, self.highest - zero_point)

    def round(self, values: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        """Fake-quantize the values: round them to the grid, and return them as floats."""
        if not (torch.is_grad_enabled() and (values.requires_grad or scale.requires_grad)):
            return self.steps(values.float(), scale, zero_point).mul_(scale)
        rounded: Tensor = FakeQuantize.apply(scale, self.lowest - zero_point, self.highest - zero_point, values.float())
        return rounded


class FakeQuantize(torch.autograd.Function):
    """Fake quantization, with a straight-through gradient for the values and an LSQ gradient for the scale.

    LSQ is "Learned Step Size Quantization" (Esser 2020).
    """

    @staticmethod
    def forward(ctx: Any, scale: Tensor, lowest: Tensor, highest: Tensor, values: Tensor) -> Tensor:
        exact = values / scale
        nearest = exact.round()
        steps = nearest.clamp(lowest, highest)
        inside = nearest.eq_(steps)
        ctx.save_for_backward(
            inside, torch.addcmul(steps, exact, inside, value=-1) if ctx.needs_input_grad[0] else None
        )
        ctx.scale_shape = scale.shape
        return steps * scale

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None, Tensor]:
        inside, slope = ctx.saved_tensors
        return None if slope is None else (gradient * slope).sum_to_size(ctx.scale_shape), None, None, gradient * inside


class FusedFakeQuantize(torch.autograd.Function):
    """`FakeQuantize` for a per-tensor scale, which rounds in a single kernel.

    torch's own learnable fake quantization would read the scale on the host.
    """

    @staticmethod
    def forward(
        ctx: Any, log_scale: Tensor, operands: tuple[Tensor, Tensor, Tensor], grid: Grid, values: Tensor
    ) -> Tensor:
        rounded, inside = fake_quantize_with_mask(values, *operands, grid.lowest, grid.highest)
        ctx.save_for_backward(
            inside, torch.addcmul(rounded, values, inside, value=-1) if ctx.needs_input_grad[0] else None
        )
        return rounded

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None, Tensor]:
        inside, slope = ctx.saved_tensors
        return None if slope is None else (gradient * slope).sum(), None, None, gradient * inside
