"""A SIREN's layers as one autograd node, with a hand-written backward pass and ω folded into the products."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from compress.core import devices

_TOO_SMALL_FOR_THREADS = 1 << 16


def sine_stack(x: Tensor, omega: float, tensors: Sequence[Tensor]) -> Tensor:
    """`tensors` has each layer's weight and bias in turn. The last layer is linear."""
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
