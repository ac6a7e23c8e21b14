"""What each deployment target can run. Quantization and export both follow it."""

from dataclasses import dataclass
from typing import Literal

TargetName = Literal["portable", "vnni", "arm", "openvino", "tensorrt"]
GROUP_SIZES = (16, 32, 64, 128, 256)
_SAFE_WITHOUT_VNNI = 64  # x86 then adds two uint8 × int8 products in 16 bits, and 2·255·64 is the most that fits


@dataclass(frozen=True)
class Target:
    signed_activations: bool = False
    symmetric_only: bool = False
    weight_limit: int = 127
    packs: bool = True
    """Whether the runtime folds the operators that unpack sparse weights."""
    four_bits: bool = True
    """Whether it reads 4-bit weights, two to a byte, and still runs their layers in integers."""
    integer_bias: bool = True
    is_onnx_runtime: bool = True
    """Whether it has kernels for ranges taken at run time, and folds what turns integer weights into floats."""
    fuses_sums: bool = False
    """Whether a convolution absorbs the residual sum after it, unless a quantizer stands between them."""
    group_sizes: tuple[int, ...] = GROUP_SIZES
    """The numbers of a linear layer's weights that may share a scale."""
    group_bits: int = 8
    """The most bits that weights in such groups may have."""
    opset: int = 18

    @property
    def full_range(self) -> bool:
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
