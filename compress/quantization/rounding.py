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
    """Round the layer's weights in place with GPTQ, so that rounding to nearest gives that result from then on.

    `damping` is added to the Hessian's diagonal, as a share of its mean. It keeps the weights nearer to their values.
    """
    scale, zero_point = layer.grid_of_weights()
    whole = [
        layer.operation.matrix(t.expand_as(layer.weight)) for t in (layer.weight, scale / layer.gain(), zero_point)
    ]
    rounded = torch.empty_like(whole[0])
    for outputs in torch.arange(rounded.shape[1]).tensor_split(-(-rounded.numel() // _WEIGHTS_AT_ONCE)):
        exact, step, zero_point = (each[:, outputs].float() for each in whole)
        # A pruned weight must stay zero, so both its limits are 0.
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
    """Return one slice's weights after GPTQ. `grid` has each weight's scale, and its lowest and highest step."""
    width, diagonal = exact.shape[2], hessian.diagonal(dim1=1, dim2=2)
    # The columns whose errors would cost the most go first, while many others can still make up for them.
    order = (diagonal * grid[0].square().mean(1)).mean(0).argsort(descending=True, stable=True)
    # Damp the Hessian more when it was estimated from few patches per column.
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
    """Round the recurrent weights to int8 in place, with a bfloat16 scale per row. `PackWeights` detects that grid."""
    for name in quantizers_of(model).placement.get("recurrent", ()):
        weight = tensor_at(model, name)
        weight.copy_(rounded_by_row(weight))


def rounded_by_row(weight: Tensor) -> Tensor:
    scale = (weight.abs().amax(1, keepdim=True).float() / 127.5).clamp_min(2**-100).bfloat16().float()
    return (weight / scale).round().clamp(-127, 127) * scale
