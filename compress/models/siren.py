"""SIREN, from "Implicit Neural Representations with Periodic Activation Functions" (Sitzmann 2020)."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from compress.core import devices
from compress.core.internals import forward_hooks, forward_pre_hooks, own_parameters

_FREQUENCY_RATIO = 1.4
_TOO_SMALL_FOR_THREADS = 1 << 16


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
            return _fused(x, self.omega, tensors)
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


def _fused(x: Tensor, omega: float, tensors: Sequence[Tensor]) -> Tensor:
    """All layers as one autograd node, with a hand-written backward pass and ω folded into the products.

    `tensors` has each layer's weight and bias in turn. The last layer is linear.
    """
    on_host = devices.reads_are_free(x.device) and x.dtype == torch.float32
    is_small = on_host and len(x) * len(tensors[0]) <= _TOO_SMALL_FOR_THREADS
    outputs: Tensor = (_InNumPy if is_small else _InTorch).apply(x, omega, *tensors)
    return outputs


class _InTorch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, omega: float, *tensors: Tensor) -> Tensor:
        weights, biases = tensors[::2], tensors[1::2]
        features, angles = [x], []
        for weight, bias in zip(weights[:-1], biases, strict=False):
            angles.append(torch.addmm(bias, features[-1], weight.t(), beta=omega, alpha=omega))
            features.append(angles[-1].sin())
        ctx.omega = omega
        ctx.save_for_backward(*weights, *features, *angles)
        return torch.addmm(biases[-1], features[-1], weights[-1].t())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, gradients = ctx.saved_tensors, []
        count = (len(saved) + 1) // 3
        weights, features, angles = saved[:count], saved[count : 2 * count], saved[2 * count :]
        for index in reversed(range(count)):
            gradients += [gradient.sum(0), gradient.t() @ features[index]]
            if index:
                gradient = (gradient @ (ctx.omega * weights[index])).mul_(angles[index - 1].cos())
        return None, None, *reversed(gradients)


class _InNumPy(torch.autograd.Function):
    """On a small network the calls cost more than the arithmetic, and NumPy's cost less than torch's.

    Features are rows here, so that each operation runs along the many coordinates.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, omega: float, *tensors: Tensor) -> Tensor:
        arrays = [tensor.numpy(force=True) for tensor in tensors]
        weights, biases = arrays[::2], arrays[1::2]
        features, angles = [x.numpy().T], []
        with np.errstate(all="ignore"):
            for weight, bias in zip(weights[:-1], biases, strict=False):
                angle = (omega * weight) @ features[-1]
                angle += (omega * bias)[:, None]
                angles.append(angle)
                features.append(np.sin(angle))
            ctx.state = omega, weights, features, angles
            return torch.from_numpy(features[-1].T @ weights[-1].T + biases[-1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        omega, weights, features, angles = ctx.state
        gradient, gradients = upstream.numpy().T, []
        ones = np.ones(len(upstream), np.float32)
        with np.errstate(all="ignore"):
            for index in reversed(range(len(weights))):
                gradients += [gradient @ ones, gradient @ features[index].T]
                if index:
                    gradient = (omega * weights[index].T) @ gradient
                    gradient *= np.cos(angles[index - 1])
        return None, None, *map(torch.from_numpy, reversed(gradients))
