"""A stand-in that exports a layer with grouped weights as ONNX Runtime's MatMulNBits, in that operator's own layout.

The runtime would turn standard operators into the same kernel. But it would hold several copies of the weights while it
loads the file, and an embedding could not share its bytes with the output layer.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compress.quantization.quantizers import QuantizedLayer, in_groups

RUNTIME_DOMAIN = "com.microsoft"
INT8_INPUTS, FLOAT_INPUTS = 4, 1
"""These are values of MatMulNBits' `accuracy_level`."""


def _two_to_a_byte(values: Tensor) -> Tensor:
    """Pack 4-bit values two to a byte, with the first in the low half."""
    values = F.pad(values, (0, values.shape[-1] % 2))
    return values[..., ::2] | (values[..., 1::2] << 4)


def _one_to_a_value(packed: Tensor) -> Tensor:
    high = (packed / 16).floor()
    return torch.stack([packed - 16 * high, high], -1).flatten(-2)


class PackedLayer(nn.Module):
    weight: Tensor
    """Unsigned integers, as (outputs, groups, bytes of a group)."""
    scale: Tensor
    zero_point: Tensor | None
    bias: Tensor | None

    def __init__(self, layer: QuantizedLayer) -> None:
        super().__init__()
        assert layer.group_size
        form, self.group_size = layer.integer_form(), layer.group_size
        self.is_table, self.bits = layer.operation.kind == "embedding", 4 if layer.grid.bits <= 4 else 8
        self.outputs, self.inputs = form.weight.shape
        zero_point = form.zero_point + 2 ** (self.bits - 1)
        weight = in_groups(form.weight, self.group_size).add_(zero_point[..., None]).to(torch.uint8)
        pack = _two_to_a_byte if self.bits == 4 else Tensor.clone
        self.register_buffer("weight", pack(weight).contiguous())
        self.register_buffer("scale", form.scale.detach().clone())
        self.register_buffer("zero_point", pack(zero_point.to(torch.uint8)) if form.zero_point.any() else None)
        self.register_buffer("bias", form.bias.detach().clone() if form.bias.any() and not self.is_table else None)

    def forward(self, x: Tensor) -> Tensor:
        if self.is_table:
            return self._look_up(x)
        operands = [x, self.weight, self.scale, self.zero_point, None, self.bias]
        while operands[-1] is None:
            operands.pop()
        sizes = {"K": self.inputs, "N": self.outputs, "bits": self.bits, "block_size": self.group_size}
        return torch.onnx.ops.symbolic(
            f"{RUNTIME_DOMAIN}::MatMulNBits",
            operands,
            sizes | {"accuracy_level": INT8_INPUTS},
            dtype=torch.float32,
            shape=(*x.shape[:-1], self.outputs),
            version=1,
        )

    def _look_up(self, tokens: Tensor) -> Tensor:
        """Look up the tokens' embeddings, and unpack only those rows."""

        def rows_of(table: Tensor) -> Tensor:
            rows = table.index_select(0, tokens.flatten()).float()
            return _one_to_a_value(rows) if self.bits == 4 and table.dtype == torch.uint8 else rows

        groups = self.scale.shape[1]
        zero_point = 2 ** (self.bits - 1) if self.zero_point is None else rows_of(self.zero_point)[:, :groups, None]
        rows = (rows_of(self.weight) - zero_point) * rows_of(self.scale)[..., None]
        return rows.flatten(1)[:, : self.inputs].reshape(*tokens.shape, self.inputs)
