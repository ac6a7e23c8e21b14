"""SIREN, from "Implicit Neural Representations with Periodic Activation Functions" (Sitzmann 2020)."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from compress.core.internals import forward_hooks, forward_pre_hooks, own_parameters

_FREQUENCY_RATIO = 1.4
_MOST_STACKED = 1 << 16


class Siren(nn.Module):
    """An MLP that maps (row, column) in -1..1 to a pixel's channels in -1..1.

    It has `depth` sine layers and a linear one.
    """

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
            widths = [weight.shape[0] for weight in tensors[:-2:2]]
            is_narrow = len(x) * widths[0] <= _MOST_STACKED and widths[1:] and len(set(widths)) == 1
            fused: Tensor = (_StackedLayers if is_narrow else _SineLayers).apply(x, self.omega, *tensors)
            return fused
        for layer in self.layers:
            x = torch.sin(self.omega * layer(x))
        pixels: Tensor = self.output(x)
        return pixels


def _can_fuse(x: Any, linears: list[nn.Linear]) -> bool:
    """Tell whether the layers can run as one autograd node without any visible difference.

    That needs plain linear layers, and no tracing, autocast, hooks or gradients for the coordinates.
    """
    if type(x) is not Tensor or x.requires_grad or x.ndim != 2 or torch.compiler.is_compiling():
        return False
    watched = any(forward_hooks(layer) or forward_pre_hooks(layer) or type(layer) is not nn.Linear for layer in linears)
    return not watched and not torch.is_autocast_enabled(x.device.type)


class _SineLayers(torch.autograd.Function):
    """All layers as one autograd node, with a hand-written backward pass and ω folded into the products.

    `tensors` has each layer's weight and bias in turn. The last layer is linear.
    """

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


class _StackedLayers(torch.autograd.Function):
    """A variant of `_SineLayers` for small layers of equal width, where call overhead outweighs the arithmetic.

    All layers share one tensor, so their cosines and their weights' gradients take one call each. An extra unit that
    is always sin(π/2) = 1 carries the biases.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, omega: float, *tensors: Tensor) -> Tensor:
        weights, biases = tensors[::2], tensors[1::2]
        hidden = F.pad(torch.cat([torch.stack(weights[1:-1]), torch.stack(biases[1:-1])[..., None]], 2), (0, 0, 0, 1))
        hidden.mul_(omega)[:, -1, -1].fill_(math.pi / 2)
        angles, features = (x.new_empty(len(weights) - 1, len(x), hidden.shape[1]) for _ in range(2))
        first, last = F.pad(weights[0].t(), (0, 1)), F.pad(weights[-1], (0, 1))
        each_angle, each_feature = angles.unbind(), features.unbind()
        offsets = F.pad(biases[0], (0, 1), value=math.pi / 2 / omega)
        y = torch.sin(torch.addmm(offsets, x, first, beta=omega, alpha=omega, out=each_angle[0]), out=each_feature[0])
        for matrix, angle, feature in zip(hidden.mT.unbind(), each_angle[1:], each_feature[1:], strict=True):
            y = torch.sin(torch.mm(y, matrix, out=angle), out=feature)
        ctx.save_for_backward(x, hidden, last * omega, angles, features)
        return torch.addmm(biases[-1], y, last.t())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, hidden, last, angles, features = ctx.saved_tensors
        gradient, slopes = upstream, angles.cos()
        for matrix, slope in zip((last, *hidden.unbind()[::-1]), slopes.unbind()[::-1], strict=True):
            gradient = slope.mul_(gradient.mm(matrix))
        both, gradient = torch.bmm(slopes[1:].mT, features[:-1])[:, :-1], gradient[:, :-1]
        weights = gradient.t().mm(x), *both[..., :-1].contiguous().unbind(), upstream.t().mm(features[-1, :, :-1])
        biases = gradient.sum(0), *both[..., -1].contiguous().unbind(), upstream.sum(0)
        return None, None, *(tensor for pair in zip(weights, biases, strict=True) for tensor in pair)
