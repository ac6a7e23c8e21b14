"""What norm layers compute: a batch norm's gain, RMS norms, and norms in a rotated residual stream."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compress.core.devices import seeded


def batch_norm_gain(weight: Tensor | None, running_var: Tensor, eps: float) -> Tensor:
    """Return weight / sqrt(running_var + eps), the factor that a batch norm applies to each channel in evaluation."""
    inverse_deviation = (running_var + eps).rsqrt()
    return inverse_deviation if weight is None else inverse_deviation * weight


class RmsNorm(NamedTuple):
    gain: Tensor
    """The factor for each channel. Gemma's is its weight plus one."""
    eps: float


@torch.no_grad()
def as_rms_norm(module: nn.Module) -> RmsNorm | None:
    """Return the module's gain and epsilon if it computes gain · x / rms(x) over the last axis, and else None.

    It goes by what the module computes, since every transformers model defines a class of its own for this norm.
    """
    weight = getattr(module, "weight", None)
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not (isinstance(weight, Tensor) and weight.ndim == 1 and isinstance(eps, float)):
        return None
    if "Norm" not in type(module).__name__ or len(list(module.parameters())) > 1 or list(module.buffers()):
        return None
    x = (torch.randn(1, 3, len(weight), generator=seeded("norm")) + 1).to(weight)
    try:
        found = type(module).forward(module, x)
    except (RuntimeError, TypeError, ValueError):  # It normalizes another axis, or takes a gate too.
        return None
    for gain in (weight.detach(), weight.detach() + 1):
        if found.shape == x.shape and torch.allclose(found, F.rms_norm(x, x.shape[-1:], gain, eps), 1e-4, 1e-5):
            return RmsNorm(gain.clone(), eps)
    return None


class Rotation(nn.Module):
    """An orthogonal matrix over the last axis, held as the Kronecker product of two small ones.

    One factor is a Hadamard matrix, which spreads an outlier evenly. The other covers the rest of the width.
    """

    outer: Tensor
    inner: Tensor
    _LARGEST_HADAMARD = 64

    def __init__(self, width: int) -> None:
        super().__init__()
        generator, size = seeded("rotation"), min(width & -width, self._LARGEST_HADAMARD)
        hadamard = torch.ones(1, 1)
        while len(hadamard) < size:
            hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
        signs = 2.0 * torch.randint(2, (size, 1), generator=generator) - 1
        self.register_buffer("inner", signs * hadamard / size**0.5)
        outer = torch.linalg.qr(torch.randn(width // size, width // size, generator=generator)).Q
        self.register_buffer("outer", outer.contiguous())

    def forward(self, x: Tensor, inverse: bool = False) -> Tensor:
        outer, inner = (self.outer.t(), self.inner.t()) if inverse else (self.outer, self.inner)
        blocks = torch.unflatten(x, -1, (self.outer.shape[0], self.inner.shape[0]))
        return (outer @ blocks @ inner).flatten(-2)


class RotatedNorm(nn.Module):
    """Wraps a norm in a rotated residual stream: it undoes the rotation, applies the norm and rotates again.

    It is used where the norm's gain can't be folded into the next layer. That layer is the output layer, which may
    share its weight with the embedding.
    """

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        weight = norm.get_parameter("weight")
        self.norm, self.rotation = norm, Rotation(len(weight)).to(weight.device)

    def forward(self, x: Tensor) -> Tensor:
        rotated: Tensor = self.rotation(self.norm(self.rotation(x, inverse=True)))
        return rotated


def wrap_in_rotation(model: nn.Module, path: str) -> None:
    if not isinstance(norm := model.get_submodule(path), RotatedNorm):
        model.set_submodule(path, RotatedNorm(norm).train(norm.training))
