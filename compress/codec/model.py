"""The SIREN that the encoder trains."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from compress.codec.network import Layout, Network, rounded, step_codes, step_values
from compress.codec.rendering import evaluate
from compress.core.internals import foreach_copy_

LEARNING_RATE = 0.02
_MATRIX_RATE, _OUTPUT_RATE = 0.04, 0.002
_FIRST_STEP, _DEEPEST_STEP, _OUTPUT_STEP, _BIAS_STEP = 0.018, 0.11, 0.0015, 0.027


class CodecSiren(nn.Module):
    """A SIREN whose weights are its parameters times a gain per tensor, so that one learning rate suits them all.

    Policies see the weights as one flat vector, in the order of `Layout.shapes`, which saves a loop at every step.
    """

    def __init__(self, layout: Layout, offset: Sequence[float], generator: torch.Generator) -> None:
        super().__init__()
        self.layout, self.offset, self.shapes = layout, tuple(offset), layout.shapes
        self.sizes = [rows * columns for rows, columns in self.shapes]
        sines = self.shapes[:-2]
        # Muon scales a matrix's update by 0.2·√max(rows, columns). These gains cancel that factor.
        rates = [*(_MATRIX_RATE / (0.2 * math.sqrt(max(shape))) for shape in sines), _OUTPUT_RATE, LEARNING_RATE]
        self.gains = self.spread([rate / LEARNING_RATE for rate in rates])
        bounds = [math.sqrt((3 if index else 0.75) / inputs) for index, (_, inputs) in enumerate(sines)]
        weights = (2 * torch.rand(layout.parameters, generator=generator) - 1) * self.spread([*bounds, 0.01, 0.5])
        *matrices, biases = self.split(weights / self.gains)
        self.tensors = nn.ParameterList([tensor.clone() for tensor in (*matrices, biases.flatten())])
        self.trained: list[Tensor] = list(self.tensors)
        # Early layers are the most sensitive, so the quantization step grows with depth.
        depths = [min(1, index / max(len(sines) - 2, 1)) ** 0.8 for index in range(len(sines))]
        self.steps = [*(_FIRST_STEP * (_DEEPEST_STEP / _FIRST_STEP) ** d for d in depths), _OUTPUT_STEP, _BIAS_STEP]

    def spread(self, values: Sequence[float]) -> Tensor:
        """Expand one value per tensor into a flat vector with one value per weight."""
        return torch.tensor(values).repeat_interleave(torch.tensor(self.sizes))

    def split(self, vector: Tensor) -> list[Tensor]:
        return [piece.view(shape) for piece, shape in zip(vector.split(self.sizes), self.shapes, strict=True)]

    def weights(self) -> Tensor:
        return torch.cat([tensor.view(-1) for tensor in self.trained]) * self.gains

    @torch.no_grad()
    def assign(self, weights: Tensor) -> None:
        foreach_copy_([tensor.view(-1) for tensor in self.trained], list((weights / self.gains).split(self.sizes)))

    def forward(self, features: Tensor) -> Tensor:
        return evaluate(self.split(self.weights().to(features.dtype)), features)

    def scale_steps(self, factor: float) -> None:
        """Multiply the quantization steps by `factor`, and round them to values that a file can store."""
        self.steps = step_values(step_codes([step * factor for step in self.steps])).tolist()

    def coded(self, weights: Tensor, coarseness: float = 1.0, shrink: float = 0.0) -> Network:
        """Quantize a flat weight vector, with the steps multiplied by `coarseness`. See `rounded` for `shrink`."""
        pieces = zip(self.split(weights.detach()), self.steps, strict=True)
        matrices = [rounded(piece.numpy(), step * coarseness, shrink) for piece, step in pieces]
        return Network(self.layout, matrices, self.offset)
