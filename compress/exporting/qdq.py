"""Stand-ins for the quantizers that export as QuantizeLinear and DequantizeLinear, with integers on disk."""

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
    bias: Tensor
    bias_scale: Tensor | None

    def __init__(self, layer: QuantizedLayer, source: _Activation | None) -> None:
        super().__init__()
        self.operation, self.source = layer.operation, source
        form, shape = layer.integer_form(), (-1,) if layer.per_channel else ()
        self.register_buffer("weight", (form.weight + form.zero_point).to(torch.int8).contiguous())
        self.register_buffer("scale", form.scale.reshape(shape))
        self.register_buffer("zero_point", form.zero_point.reshape(shape).to(torch.int8))
        self.register_buffer("bias", form.bias.clone() if form.bias_scale is None else form.bias.to(torch.int32))
        self.register_buffer("bias_scale", None if form.bias_scale is None else form.bias_scale.reshape(shape))

    def forward(self, x: Tensor) -> Tensor:
        weight = _onnx("DequantizeLinear", [self.weight, self.scale, self.zero_point], torch.float32)
        bias = (
            self.bias
            if self.bias_scale is None
            else _onnx("DequantizeLinear", [self.bias, self.bias_scale], torch.float32)
        )
        if self.operation.stride or x.ndim == 2:
            return self.operation(x, weight, bias, self.source)
        # As a two-dimensional Gemm, the product and its bias fuse into one integer operator.
        rows = x.reshape(-1, x.shape[-1])
        return self.operation(self.source(rows) if self.source else rows, weight, bias).reshape(
            *x.shape[:-1], len(weight)
        )


class _RoundedWeight(nn.Module):
    """Bytes where the steps fit into them, and otherwise the rounded floats."""

    values: Tensor
    scale: Tensor
    zero_point: Tensor

    def __init__(self, rounder: WeightRounder) -> None:
        super().__init__()
        steps, unit = rounder.steps()
        rows = steps.reshape(unit.numel(), -1)
        low, high = rows.amin(1).clamp(max=0), rows.amax(1).clamp(min=0)
        zero_point = (-128 - low).clamp(min=0) + (127 - high).clamp(max=0)
        self.fits, shape = bool((high - low).max() <= 255), (-1,) if unit.numel() > 1 else ()
        values = (rows + zero_point[:, None]).view_as(steps).to(torch.int8) if self.fits else steps * unit
        self.register_buffer("values", values.contiguous())
        self.register_buffer("scale", unit.reshape(shape).clone())
        self.register_buffer("zero_point", zero_point.reshape(shape).to(torch.int8))

    def forward(self) -> Tensor:
        if not self.fits:
            return self.values
        return _onnx("DequantizeLinear", [self.values, self.scale, self.zero_point], torch.float32)


@torch.no_grad()
def use_onnx_operators(model: nn.Module) -> None:
    """In place. The stand-ins compute nothing outside the exporter, so give this a copy."""
    quantizers = quantizers_of(model)
    if "method" in quantizers.placement:
        for rounder in quantizers.layers:
            rounder.stand_in = _RoundedWeight(rounder) if rounder.grid.bits < 32 else None
        return
    activations = {quantizer: _Activation(quantizer) for quantizer in quantizers.activations}
    quantizers.layers = nn.ModuleList(_Layer(layer, activations.get(layer.source)) for layer in quantizers.layers)
    quantizers.activations = nn.ModuleList(activations.values())
