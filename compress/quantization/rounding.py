"""Error-compensated rounding, from "GPTQ" (Frantar 2023): the weights not yet rounded absorb each error."""

import torch
from torch import Tensor

from compress.calibration.hessian import Hessian
from compress.quantization.quantizers import QuantizedLayer

_BLOCK = 128


@torch.no_grad()
def round_compensated(layer: QuantizedLayer, hessian: Hessian) -> None:
    """Move each weight onto its grid point, so that plain rounding gives the compensated result from then on."""
    step, matrices = layer.scale / layer.gain(), hessian.matrices()
    exact, zero_point = (
        layer.operation.matrix(t.expand_as(layer.weight)) for t in (layer.weight / step, layer.zero_point)
    )
    # A pruned weight has nowhere to go but zero.
    lowest, highest = ((end - zero_point) * exact.ne(0) for end in (layer.grid.lowest, layer.grid.highest))
    slices = zip(
        *(tensor.tensor_split(len(matrices), dim=2) for tensor in (exact, lowest, highest)), matrices, strict=True
    )
    rounded = torch.cat([_compensated(part, low, high, matrix, hessian.rows) for part, low, high, matrix in slices], 2)
    layer.stored_weight.copy_(layer.operation.outputs_first(rounded.reshape(layer.weight.shape) * step))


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
