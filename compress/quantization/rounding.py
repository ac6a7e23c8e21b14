"""Error-compensated rounding, from "GPTQ" (Frantar 2023): the weights not yet rounded absorb each error."""

import torch
from torch import Tensor, nn

from compress.calibration.hessian import Hessian
from compress.core.modules import tensor_at
from compress.quantization.quantized import quantizers_of
from compress.quantization.quantizers import QuantizedLayer

_BLOCK = 128
_WEIGHTS_AT_ONCE = 1 << 23
"""Rounding holds about ten copies of what it works on, so a large layer's outputs are taken in parts."""


@torch.no_grad()
def round_compensated(layer: QuantizedLayer, hessian: Hessian, damping: float = 0) -> None:
    """Move each weight onto its grid point, so that plain rounding gives the compensated result from then on.

    `damping` keeps the weights nearer to their own values, as a share of the Hessian's mean diagonal.
    """
    scale, zero_point = layer.grid_of_weights()
    whole = [
        layer.operation.matrix(t.expand_as(layer.weight)) for t in (layer.weight, scale / layer.gain(), zero_point)
    ]
    rounded = torch.empty_like(whole[0])
    for outputs in torch.arange(rounded.shape[1]).tensor_split(-(-rounded.numel() // _WEIGHTS_AT_ONCE)):
        exact, step, zero_point = (each[:, outputs].float() for each in whole)
        # A pruned weight has nowhere to go but zero.
        lowest, highest = ((end - zero_point) * exact.ne(0) for end in (layer.grid.lowest, layer.grid.highest))
        matrices = hessian.matrices()
        for diagonal in (matrix.diagonal(dim1=1, dim2=2) for matrix in matrices):
            diagonal += damping * diagonal.mean()
        parts = (each.tensor_split(len(matrices), dim=2) for each in (exact, step, lowest, highest))
        slices = zip(*parts, matrices, strict=True)
        results = [_compensated(part, grid, matrix, hessian.rows) for part, *grid, matrix in slices]
        rounded[:, outputs] = torch.cat(results, 2).to(rounded)
    layer.stored_weight.copy_(layer.operation.outputs_first(rounded.reshape(layer.weight.shape)))


def _compensated(exact: Tensor, grid: list[Tensor], hessian: Tensor, rows: int) -> Tensor:
    """`grid` has each weight's step, and its lowest and highest number of steps."""
    width, diagonal = exact.shape[2], hessian.diagonal(dim1=1, dim2=2)
    # The columns whose errors would cost the most go first, while many others can still make up for them.
    order = (diagonal * grid[0].square().mean(1)).mean(0).argsort(descending=True, stable=True)
    # The fewer patches per column, the less the Hessian is to be trusted.
    diagonal += (diagonal + diagonal.median(1, keepdim=True).values) * (0.005 + 0.025 * width / rows) + 1e-20
    hessian /= diagonal.mean(1)[:, None, None]
    nearest, reverse = (exact / grid[0]).round_().clamp_(grid[1], grid[2]).mul_(grid[0]), order.flip(0)
    factor, failed = torch.linalg.cholesky_ex(hessian.index_select(1, reverse).index_select(2, reverse))
    if failed.any():
        return nearest
    # With H = U·Uᵀ and U upper triangular, column j's best value follows from the errors of the columns before it.
    upper = factor.flip(1, 2)
    feedback = upper / upper.diagonal(dim1=1, dim2=2)[:, None, :]
    columns, steps, lowest, highest = (tensor.mT.index_select(1, order) for tensor in (exact, *grid))
    errors = torch.zeros_like(columns)
    for start in range(0, width, _BLOCK):
        stop = min(start + _BLOCK, width)
        wanted = columns[:, start:stop] + feedback[:, :start, start:stop].mT @ errors[:, :start]
        for column in range(start, stop):
            chosen = (
                (wanted[:, column - start] / steps[:, column]).round_().clamp_(lowest[:, column], highest[:, column])
            )
            torch.addcmul(columns[:, column], chosen, steps[:, column], value=-1, out=errors[:, column])
            wanted[:, column - start :].addcmul_(feedback[:, column, column:stop, None], errors[:, column, None])
    result = ((columns - errors) / steps).round_().mul_(steps).index_select(1, order.argsort()).mT

    def cost(candidate: Tensor) -> Tensor:
        return (((candidate - exact) @ hessian) * (candidate - exact)).sum(2, keepdim=True)

    # In a very sparse filter there may be too few weights left to absorb anything.
    return result if exact.all() else torch.where(cost(result) < cost(nearest), result, nearest)


@torch.no_grad()
def round_recurrent_weights(model: nn.Module) -> None:
    """Onto bytes, with a scale for each row that bfloat16 holds. The packer finds that grid again."""
    for name in quantizers_of(model).placement.get("recurrent", ()):
        weight = tensor_at(model, name)
        weight.copy_(rounded_by_row(weight))


def rounded_by_row(weight: Tensor) -> Tensor:
    scale = (weight.abs().amax(1, keepdim=True).float() / 127.5).clamp_min(2**-100).bfloat16().float()
    return (weight / scale).round().clamp(-127, 127) * scale
