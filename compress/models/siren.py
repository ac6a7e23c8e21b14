"""SIREN, from "Implicit Neural Representations with Periodic Activation Functions" (Sitzmann 2020)."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from compress.core.internals import forward_hooks, forward_pre_hooks, own_parameters
from compress.models.sine_stack import sine_stack

_FREQUENCY_RATIO = 1.4


class Siren(nn.Module):
    """From (row, column) in -1..1 to a pixel's channels in -1..1, through `depth` sine layers and a linear one."""

    bands: Tensor

    def __init__(
        self, width: int = 64, depth: int = 4, omega: float = 30.0, frequencies: int = 0, out_channels: int = 3
    ) -> None:
        super().__init__()
        if min(width, depth) < 1 or omega <= 0 or frequencies < 0:
            raise ValueError("width, depth and omega must be positive, and frequencies at least 0")
        self.omega, self.frequencies = float(omega), frequencies
        self.register_buffer("bands", math.pi * _FREQUENCY_RATIO ** torch.arange(frequencies), persistent=False)
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise([2 + 4 * frequencies, *[width] * depth]))
        self.output = nn.Linear(width, out_channels)
        for index, layer in enumerate(self._linears()):
            bound = math.sqrt(6 / layer.in_features) / omega if index else 1 / layer.in_features
            nn.init.uniform_(layer.weight, -bound, bound)
            nn.init.uniform_(layer.bias, -bound, bound)

    def _linears(self) -> list[Any]:
        return [*self.layers, self.output]

    def forward(self, x: Tensor) -> Tensor:
        if self.frequencies:
            angles = (x.unsqueeze(-1) * self.bands).flatten(-2)
            x = torch.cat([x, angles.sin(), angles.cos()], dim=-1)
        linears = self._linears()
        if torch.is_grad_enabled() and _can_fuse(x, linears):
            tensors = [own_parameters(layer)[name] for layer in linears for name in ("weight", "bias")]
            return sine_stack(x, self.omega, tensors)
        for layer in self.layers:
            x = torch.sin(self.omega * layer(x))
        pixels: Tensor = self.output(x)
        return pixels


def _can_fuse(x: Any, linears: list[nn.Linear]) -> bool:
    """Only where nobody could tell: no tracing, autocast, hooks or gradients for the coordinates."""
    if type(x) is not Tensor or x.requires_grad or x.ndim != 2 or torch.compiler.is_compiling():
        return False
    watched = any(forward_hooks(layer) or forward_pre_hooks(layer) or type(layer) is not nn.Linear for layer in linears)
    return not watched and not torch.is_autocast_enabled(x.device.type)
