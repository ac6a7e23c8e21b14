"""Muon (Jordan 2024) for the hidden matrices, and Adam for everything else."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from compress.core.internals import foreach_add_, foreach_lerp, foreach_lerp_, foreach_mul_

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def orthogonalize(matrices: Tensor, iterations: int = 5) -> Tensor:
    """Push the singular values of each matrix in a stack towards 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp_min(1e-20)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """The Muon optimizer. Unlike torch's, it takes a whole model, works in float32, and batches same-shape matrices.

    Updates are scaled to the size of Adam's, so one learning rate serves both. `include_first` counts the first matrix
    as hidden, which suits a model whose inputs are many features of one scale.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.99),
        include_first: bool = False,
    ) -> None:
        parameters = list(params)
        matrices = [parameter for parameter in parameters if parameter.ndim > 1]
        hidden = {id(matrix) for matrix in matrices[0 if include_first else 1 : -1]}
        groups = [
            {"params": [p for p in parameters if (id(p) in hidden) == is_hidden], "hidden": is_hidden}
            for is_hidden in (False, True)
        ]
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "betas": betas})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state, and move the step counters to the parameters' device, as the fused kernel requires."""
        super().load_state_dict(state_dict)
        for parameter, state in self.state.items():
            if "step" in state:
                state["step"] = state["step"].to(parameter.device)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                if group["weight_decay"]:
                    foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
                (self._step_hidden if group["hidden"] else self._step_rest)(parameters, group)

    def _states(self, parameters: list[Tensor], key: str) -> list[Tensor]:
        for parameter in parameters:
            if key not in self.state[parameter]:
                self.state[parameter][key] = parameter.new_zeros(()) if key == "step" else torch.zeros_like(parameter)
        return [self.state[parameter][key] for parameter in parameters]

    def _step_hidden(self, parameters: list[Any], group: dict[str, Any]) -> None:
        gradients, momenta = [parameter.grad for parameter in parameters], self._states(parameters, "momentum")
        foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        ahead = foreach_lerp(gradients, momenta, group["momentum"])  # Nesterov
        for shape in dict.fromkeys(parameter.shape for parameter in parameters):
            same = [index for index, parameter in enumerate(parameters) if parameter.shape == shape]
            updates = orthogonalize(torch.stack([ahead[index] for index in same]).flatten(2))
            rate = -group["lr"] * (0.2 * max(updates.shape[1:]) ** 0.5)
            if isinstance(rate, Tensor):  # as alpha, it would be read on the host
                updates, rate = updates * rate, 1
            foreach_add_([parameters[index] for index in same], updates.reshape(-1, *shape).unbind(), alpha=rate)

    def _step_rest(self, parameters: list[Any], group: dict[str, Any]) -> None:
        means, squares, steps = (self._states(parameters, key) for key in ("exp_avg", "exp_avg_sq", "step"))
        gradients = [parameter.grad for parameter in parameters]
        options: dict[str, Any] = dict(zip(("beta1", "beta2"), group["betas"], strict=True))
        options |= {"lr": group["lr"], "eps": 1e-12, "weight_decay": 0.0, "amsgrad": False, "maximize": False}
        adam(parameters, gradients, means, squares, [], steps, fused=True, **options)
