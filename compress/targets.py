"""What each deployment target can run. Quantization and export both follow it."""

from dataclasses import dataclass
from typing import Literal

TargetName = Literal["portable", "vnni", "arm", "openvino", "tensorrt"]


@dataclass(frozen=True)
class Target:
    signed_activations: bool = False
    symmetric_only: bool = False
    weight_limit: int = 127
    packs: bool = True
    """Whether the runtime folds the operators that unpack sparse and 4-bit weights."""
    integer_bias: bool = True
    opset: int = 18


# Without VNNI, x86 adds two uint8 × int8 products in 16 bits, and 2·255·64 is the most that fits.
TARGETS: dict[str, Target] = {
    "portable": Target(weight_limit=64),
    "vnni": Target(),
    "arm": Target(signed_activations=True),
    "openvino": Target(weight_limit=64, packs=False),
    "tensorrt": Target(signed_activations=True, symmetric_only=True, packs=False, integer_bias=False),
}
