"""Solvers that remove weights from a least-squares problem and refit the remaining ones."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from compress.core.devices import solve_positive_definite

_PENALTY = 1.5
_GRADIENT_STEPS = 8
_COMPACTED_SHARE = 0.85
_LAZY_SHARE = 24


@dataclass
class LeastSquares:
    """The problem of minimizing tr(W·H·Wᵀ) - 2·tr(W·Tᵀ) over W for each group, with Hessian H and target T.

    The inputs are divided by `norms`, so that H has a diagonal of ones.
    """

    weight: Tensor
    """The dense weight for the scaled inputs, as (groups, outputs, inputs)."""
    hessian: Tensor
    target: Tensor
    norms: Tensor

    @classmethod
    def of(cls, weight: Tensor, moments: Tensor, residual_moments: Tensor, mean: Tensor, rows: int) -> Self:
        """Build the damped and scaled problem from the inputs' second moments, which are overwritten.

        Damping pulls the solution towards the dense weights. It grows with the ratio of inputs to samples, and keeps
        the solution finite where inputs are dead or duplicated.
        """
        raw = moments.diagonal(dim1=1, dim2=2).clone()
        hessian = moments.baddbmm_(mean[..., None], mean[:, None], alpha=-1)
        diagonal = hessian.diagonal(dim1=1, dim2=2).clamp_(min=0)
        diagonal += (diagonal + 0.1 * diagonal.median(1, keepdim=True).values) * (0.002 + 0.1 * weight.shape[2] / rows)
        diagonal += 1e-5 * raw + 1e-8 * raw.mean() + 1e-20
        norms = diagonal.sqrt()[:, None]
        hessian.div_(norms).div_(norms.mT)
        return cls(weight * norms, hessian, (weight * norms) @ hessian + residual_moments / norms, norms)

    def unscaled(self, solution: Tensor) -> Tensor:
        return solution / self.norms

    def errors(self, solution: Tensor) -> Tensor:
        """Return each output's mean squared difference from what the dense weights give."""
        return (((solution - self.weight) @ self.hessian) * (solution - self.weight)).sum(2)

    def inverse(self, shift: Tensor | float = 0.0) -> Tensor:
        """Return (H + diag(shift))⁻¹."""
        shifted = self.hessian.clone()
        shifted.diagonal(dim1=1, dim2=2).add_(shift)
        return solve_positive_definite(shifted)

    def stiffness(self) -> Tensor:
        """Return 1 / [H⁻¹]_jj for a damped H: the cost of changing one weight by 1 while all others compensate."""
        return 1 / self.inverse(0.05).diagonal(dim1=1, dim2=2)[:, None]

    def solve_for_columns(self, kept: Tensor) -> Tensor:
        """Solve the problem exactly, for the case that all outputs of a group keep the same inputs."""
        solution = torch.zeros_like(self.weight)
        for group, flags in enumerate(kept):
            hessian, target = self.hessian[group][flags][:, flags], self.target[group][:, flags]
            solution[group][:, flags] = solve_positive_definite(hessian, target.t()).t()
        return solution

    def polish(self, solution: Tensor, kept: Tensor) -> Tensor:
        """Refine a solution by conjugate gradient steps on the weights that each output keeps."""
        solution = solution * kept
        direction = residual = (self.target - solution @ self.hessian) * kept
        size = residual.square().sum(2, keepdim=True)
        for _ in range(_GRADIENT_STEPS if self.hessian.shape[1] > 256 else 4 * _GRADIENT_STEPS):
            pushed = (direction @ self.hessian) * kept
            step = size / (direction * pushed).sum(2, keepdim=True).clamp_min(1e-37)
            solution, residual = solution + step * direction, residual - step * pushed
            size, before = residual.square().sum(2, keepdim=True), size
            direction = residual + size / before.clamp_min(1e-37) * direction
        return solution


Choice = Callable[[list[Tensor]], list[Tensor]]
"""A function that takes each slice's weights and returns flags of those to keep."""


def admm_prune(slices: list[LeastSquares], choices: Iterable[Choice]) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Prune by ADMM, as in "Fast and Effective Weight Update for Pruned Large Language Models" (Boža 2024).

    Each of `choices` makes one iteration, which yields the sparse weights Z and their flags. Instead of one penalty for
    all columns, each column's is proportional to its `stiffness`. That leaves a fifth less error in ResNet-50's layers.
    """
    penalties = [_PENALTY * part.stiffness() for part in slices]
    inverses = [part.inverse(penalty[:, 0]) for part, penalty in zip(slices, penalties, strict=True)]
    sparse, duals = [part.weight for part in slices], [torch.zeros_like(part.weight) for part in slices]
    for choose in choices:
        steps = zip(slices, sparse, duals, penalties, inverses, strict=True)
        wanted = [
            ((part.target + penalty * (z - dual)) @ inverse).add_(dual) for part, z, dual, penalty, inverse in steps
        ]
        kept = choose([each * penalty.sqrt() for each, penalty in zip(wanted, penalties, strict=True)])
        sparse = [each * flags for each, flags in zip(wanted, kept, strict=True)]
        duals = [each - z for each, z in zip(wanted, sparse, strict=True)]
        yield sparse, kept


def removal_costs(weight: Tensor, inverse: Tensor, groups: Tensor) -> tuple[list[int], list[float]]:
    """Remove groups of columns greedily, cheapest first, and return their order and the error that each adds.

    This is "Optimal Brain Surgeon" (Hassibi 1993) for groups, as in "ZipLM" (Kurtic 2023). The remaining columns
    compensate after each removal, so only one of two duplicate groups is cheap.

    `groups` has a row of column indices for each group, padded with -1. `weight` and `inverse` are overwritten.
    """
    order, costs, left = list[int](), list[float](), torch.arange(len(groups), device=groups.device)
    remains = torch.ones(len(inverse), dtype=torch.bool, device=groups.device)
    while len(left):
        # Pick the next few groups among the cheapest, using only their columns. Then update the full matrices once.
        count = max(1, len(left) // _LAZY_SHARE)
        candidates = left[_group_costs(weight, inverse, groups[left]).argsort(stable=True)[: 2 * count]]
        columns = groups[candidates].flatten().clamp_min(0)
        local = (
            torch.arange(len(columns), device=columns.device)
            .view(len(candidates), -1)
            .where(groups[candidates] >= 0, -1)
        )
        few = weight[:, columns], inverse[columns][:, columns]
        for _ in range(count):
            current = _group_costs(*few, local)
            cheapest = int(current.argmin())
            order.append(int(candidates[cheapest]))
            costs.append(float(current[cheapest]))
            _remove(*few, local[cheapest])
            others = torch.arange(len(local), device=local.device) != cheapest
            candidates, local = candidates[others], local[others]
        _remove(weight, inverse, groups[order[-count:]].flatten())
        left = left[~torch.isin(left, left.new_tensor(order[-count:]))]
        gone = groups[order[-count:]]
        remains[gone[gone >= 0]] = False
        if remains.float().mean() < _COMPACTED_SHARE:  # Later updates then skip the columns that have gone.
            weight, inverse = weight[:, remains], inverse[remains][:, remains]
            groups = (remains.cumsum(0) - 1)[groups].where((groups >= 0) & remains[groups], -1)
            remains = remains[remains]
    return order, costs


def _group_costs(weight: Tensor, inverse: Tensor, groups: Tensor) -> Tensor:
    """Return the cost tr(W_G · ([H⁻¹]_GG)⁻¹ · W_Gᵀ) of removing each group G."""
    if groups.shape[1] == 1:
        return weight.square().sum(0)[groups[:, 0]] / inverse.diagonal()[groups[:, 0]].clamp_min(1e-12)
    real, columns = groups >= 0, weight.t()[groups]
    blocks = inverse[groups[:, :, None], groups[:, None]] * (real[:, :, None] & real[:, None]) + torch.diag_embed(~real)
    gram = columns @ columns.mT * (real[:, :, None] & real[:, None])
    costs: Tensor = torch.linalg.solve(blocks, gram).diagonal(dim1=1, dim2=2).sum(1)
    return costs.clamp_min(0)


def _remove(weight: Tensor, inverse: Tensor, columns: Tensor) -> None:
    columns = columns[columns >= 0]
    shares = torch.linalg.solve(inverse[columns][:, columns], inverse[columns])
    weight.addmm_(weight[:, columns], shares, alpha=-1)
    inverse.addmm_(inverse[:, columns], shares, alpha=-1)
