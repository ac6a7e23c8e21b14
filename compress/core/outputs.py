"""What a model's outputs mean: which of them is its answer, and along which axis the classes lie."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from compress.core.inputs import tensors_in
from compress.core.layers import layers_of


def main_output(outputs: Any) -> Tensor:
    """The first, but for a model that names its logits, which may come after a loss."""
    return tensors_in(outputs.get("logits", outputs) if isinstance(outputs, Mapping) else outputs)[0]


def class_axis(model: nn.Module, shape: Sequence[int]) -> int:
    """Of three axes, tokens have the classes last, and a convolution over time has them second."""
    if len(shape) != 3:
        return 1
    for layer in reversed(layers_of(model).values()):
        width = len(layer.outputs_first(layer.weight)) if layer.type.kind != "embedding" else len(layer.weight)
        if axes := [axis for axis in ((1, 2) if layer.type.kind.endswith("conv") else (2, 1)) if shape[axis] == width]:
            return axes[0]
    return 2
