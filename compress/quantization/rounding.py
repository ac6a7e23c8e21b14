"""Error-compensated rounding, from "GPTQ" (Frantar 2023): the weights not yet rounded absorb each error."""

import torch
from torch import Tensor, nn

from compress.core.devices import seeded
from compress.quantization.calibration import Batches, watch
from compress.quantization.quantized import quantizers_of
from compress.quantization.quantizers import QuantizedLayer

_WIDEST = 4608  # wider layers are treated in slices, which bounds the memory of a Hessian at 85 MB
_ROWS_PER_BATCH = 4096
_BLOCK = 128


class _InputMoments:
    """Σ x·xᵀ over the patches that a weight is multiplied by: the Hessian of the layer's squared error."""

    def __init__(self, layer: QuantizedLayer) -> None:
        self.layer, self.rows = layer, 0
        self.generator = seeded("patches")
        width = layer.weight[0].numel()
        self.slices = -(-width // _WIDEST)
        self.hessians: list[Tensor] = []

    def see(self, x: Tensor, _: Tensor) -> None:
        patches = self._patches(x)
        self.rows += patches.shape[1]
        parts = patches.tensor_split(self.slices, dim=2)
        self.hessians = self.hessians or [part.new_zeros(len(part), part.shape[2], part.shape[2]) for part in parts]
        for hessian, part in zip(self.hessians, parts, strict=True):
            hessian.baddbmm_(part.mT, part)

    def _patches(self, x: Tensor) -> Tensor:
        """A sample of them, as (groups, patches, weights of one filter)."""
        operation, kernel = self.layer.operation, self.layer.weight.shape[2:]
        if kernel:
            x = operation.pad(x)
            for axis, (size, stride, spacing) in enumerate(
                zip(kernel, operation.stride, operation.dilation, strict=True)
            ):
                x = x.unfold(2 + axis, spacing * (size - 1) + 1, stride)[..., ::spacing]
            x = x.movedim(1, 1 + len(kernel))
        positions = x.shape[: x.ndim - 1 - len(kernel)]
        picked = torch.randperm(positions.numel(), generator=self.generator)[:_ROWS_PER_BATCH].to(x.device)
        return x[torch.unravel_index(picked, positions)].reshape(len(picked), operation.groups, -1).transpose(0, 1)


def round_weights(model: nn.Module, samples: Batches) -> None:
    """Move each weight onto its grid point, so that plain rounding gives the compensated result from then on."""
    quantizers = quantizers_of(model)
    moments: dict[int, _InputMoments] = {}
    for layer in quantizers.layers:
        moments.setdefault(id(layer.weight), _InputMoments(layer))
    with quantizers.only():
        watch(model, samples(), {layer: moments[id(layer.weight)].see for layer in quantizers.layers})
    while moments:
        _round_layer(moments.popitem()[1])


@torch.no_grad()
def _round_layer(moments: _InputMoments) -> None:
    layer = moments.layer
    step = layer.scale / layer.gain()
    exact = (layer.weight / step).reshape(layer.operation.groups, -1, layer.weight[0].numel())
    zero_point = layer.zero_point.flatten().expand(len(layer.weight)).reshape(*exact.shape[:2], 1)
    # A pruned weight has nowhere to go but zero.
    lowest, highest = ((end - zero_point) * exact.ne(0) for end in (layer.grid.lowest, layer.grid.highest))
    slices = [tensor.tensor_split(moments.slices, dim=2) for tensor in (exact, lowest, highest)]
    parts = zip(*slices, moments.hessians, strict=True)
    rounded = torch.cat(
        [_compensated(part, low, high, hessian, moments.rows) for part, low, high, hessian in parts], dim=2
    )
    layer.weight.copy_(rounded.reshape(layer.weight.shape) * step)


def _compensated(exact: Tensor, lowest: Tensor, highest: Tensor, hessian: Tensor, rows: int) -> Tensor:
    width, diagonal = exact.shape[2], hessian.diagonal(dim1=1, dim2=2)
    # The fewer patches per column, the less the Hessian is to be trusted.
    diagonal += diagonal.mean(1, keepdim=True) * (0.01 + 0.05 * width / rows) + 1e-20
    hessian /= diagonal.mean(1)[:, None, None]
    nearest = exact.round().clamp(lowest, highest)
    order = diagonal.mean(0).argsort(descending=True, stable=True)
    reverse = order.flip(0)
    factor, failed = torch.linalg.cholesky_ex(hessian[:, reverse][:, :, reverse])
    if failed.any():
        return nearest
    # With H = U·Uᵀ and U upper triangular, column j's best value follows from the errors of the columns before it.
    upper = factor.flip(1, 2)
    feedback = upper / upper.diagonal(dim1=1, dim2=2)[:, None, :]
    columns, lowest, highest = (tensor[:, :, order].mT.contiguous() for tensor in (exact, lowest, highest))
    errors = torch.zeros_like(columns)
    for start in range(0, width, _BLOCK):
        wanted = columns[:, start : start + _BLOCK] + feedback[:, :start, start : start + _BLOCK].mT @ errors[:, :start]
        for offset, column in enumerate(range(start, min(start + _BLOCK, width))):
            chosen = wanted[:, offset].round().clamp_(lowest[:, column], highest[:, column])
            errors[:, column] = columns[:, column] - chosen
            wanted.addcmul_(feedback[:, column, start : start + _BLOCK, None], errors[:, column, None])
    result = (columns - errors).round().mT[:, :, order.argsort()]

    def cost(candidate: Tensor) -> Tensor:
        return (((candidate - exact) @ hessian) * (candidate - exact)).sum(2, keepdim=True)

    # In a very sparse filter there may be too few weights left to absorb anything.
    return torch.where(cost(result) < cost(nearest), result, nearest)
