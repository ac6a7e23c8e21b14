"""Stand-ins for the quantizers that export as QuantizeLinear and DequantizeLinear, with integers on disk."""

from typing import Any

import torch
from torch import Tensor, nn

from compress.quantization.quantized import quantizers_of
from compress.quantization.quantizers import ActivationQuantizer, QuantizedLayer
from compress.quantization.rounders import WeightRounder


def _onnx(operator: str, inputs: list[Tensor], dtype: torch.dtype) -> Tensor:
    attributes: dict[str, int] = {"axis": 0} if inputs[1].ndim else {}
    return torch.onnx.ops.symbolic(operator, inputs, dict(attributes), dtype=dtype, shape=inputs[0].shape)


class _Activation(nn.Module):
    scale: Tensor
    zero_point: Tensor

    def __init__(self, quantizer: ActivationQuantizer) -> None:
        super().__init__()
        self.register_buffer("scale", quantizer.scale.detach())
        grid = quantizer.grid
        self.register_buffer("zero_point", quantizer.zero_point.to(torch.int8 if grid.lowest < 0 else torch.uint8))
        # QuantizeLinear saturates at the ends of a byte only.
        ends = [float((end - quantizer.zero_point) * self.scale) for end in (grid.lowest, grid.highest)]
        self.clip = ends if grid.highest - grid.lowest < 255 else None

    def forward(self, x: Tensor, again: bool = False) -> Tensor:
        x = x.clamp(*self.clip) if self.clip and not again else x
        integers = _onnx("QuantizeLinear", [x, self.scale, self.zero_point], self.zero_point.dtype)
        return _onnx("DequantizeLinear", [integers, self.scale, self.zero_point], torch.float32)


class _Layer(nn.Module):
    weight: Tensor
    scale: Tensor
    zero_point: Tensor
    bias: Tensor | None
    bias_scale: Tensor | None

    def __init__(self, layer: QuantizedLayer | WeightRounder, source: _Activation | None) -> None:
        super().__init__()
        self.operation, self.source, form = layer.operation, source, layer.integer_form()
        rows, shape = form.weight.reshape(form.scale.numel(), -1), (-1,) if form.scale.ndim else ()
        low, high = rows.amin(1).clamp(max=0), rows.amax(1).clamp(min=0)
        zero_point = form.zero_point.flatten().clamp(-128 - low, 127 - high)
        fits = layer.grid.bits < 32 and (high - low).max() <= 255  # otherwise the rounded floats are stored
        weight = (rows + zero_point[:, None]).view_as(form.weight).to(torch.int8) if fits else form.dequantized()[0]
        self.register_buffer("weight", weight.contiguous())
        self.register_buffer("scale", form.scale.reshape(shape).clone())
        self.register_buffer("zero_point", zero_point.reshape(shape).to(torch.int8))
        bias_type = torch.float32 if form.bias_scale is None else torch.int32
        self.register_buffer("bias", None if form.bias is None else form.bias.to(bias_type, copy=True))
        self.register_buffer("bias_scale", None if form.bias_scale is None else form.bias_scale.reshape(shape))

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = _dequantized(self.weight, self.scale, self.zero_point), _dequantized(self.bias, self.bias_scale)
        if self.operation.kind != "linear" or x.ndim == 2:
            return self.operation(x, weight, bias, self.source)
        # As a two-dimensional Gemm, the product and its bias fuse into one integer operator.
        rows = x.reshape(-1, x.shape[-1])
        return self.operation(self.source(rows) if self.source else rows, weight, bias).reshape(
            *x.shape[:-1], len(weight)
        )


def _dequantized(stored: Any, *grid: Any) -> Any:
    return (
        stored
        if stored is None or stored.is_floating_point()
        else _onnx("DequantizeLinear", [stored, *grid], torch.float32)
    )


@torch.no_grad()
def use_onnx_operators(model: nn.Module) -> None:
    """In place. The stand-ins compute nothing outside the exporter, so give this a copy."""
    quantizers = quantizers_of(model)
    activations = {q: _Activation(q) for q in quantizers.activations if isinstance(q, ActivationQuantizer)}
    quantizers.layers = nn.ModuleList(_Layer(layer, activations.get(layer.source)) for layer in quantizers.layers)
    quantizers.activations = nn.ModuleList(
        activations.get(quantizer, quantizer) for quantizer in quantizers.activations
    )
