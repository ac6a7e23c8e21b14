"""What each deployment target can run. Quantization and export both follow it."""

from dataclasses import dataclass
from typing import Literal

TargetName = Literal["portable", "vnni", "arm", "openvino", "tensorrt"]
GROUP_SIZES = (16, 32, 64, 128, 256)
_SAFE_WITHOUT_VNNI = 64
"""The largest safe weight magnitude on x86 without VNNI. Such a CPU sums two uint8 × int8 products in a signed 16-bit
integer, and 2·255·64 is the most that fits."""


@dataclass(frozen=True)
class Target:
    """The quantization features that a deployment runtime supports."""

    signed_activations: bool = False
    symmetric_only: bool = False
    weight_limit: int = 127
    packs: bool = True
    """Whether the runtime constant-folds the operators that unpack sparse weights."""
    four_bits: bool = True
    """Whether it reads 4-bit weights, two to a byte, and still runs their layers in integers."""
    integer_bias: bool = True
    is_onnx_runtime: bool = True
    """Whether it has kernels for dynamic quantization, and constant-folds the dequantization of weights."""
    fuses_sums: bool = False
    """Whether it fuses a convolution with the residual addition after it, if no quantizer is between them."""
    group_sizes: tuple[int, ...] = GROUP_SIZES
    """The supported group sizes: how many of a linear layer's weights may share a scale."""
    group_bits: int = 8
    """The most bits that weights in such groups may have."""
    opset: int = 18

    @property
    def full_range(self) -> bool:
        """Whether weights may exceed the magnitude that is safe without VNNI."""
        return self.weight_limit > _SAFE_WITHOUT_VNNI


TARGETS: dict[str, Target] = {
    "portable": Target(weight_limit=_SAFE_WITHOUT_VNNI),
    "vnni": Target(),
    "arm": Target(signed_activations=True),
    "openvino": Target(weight_limit=_SAFE_WITHOUT_VNNI, packs=False, is_onnx_runtime=False),
    "tensorrt": Target(
        signed_activations=True,
        symmetric_only=True,
        packs=False,
        four_bits=False,
        integer_bias=False,
        is_onnx_runtime=False,
        fuses_sums=True,
        group_sizes=(64, 128),
        group_bits=4,
    ),
}
