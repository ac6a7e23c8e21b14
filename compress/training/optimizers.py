"""Optimizers by name, and the learning rate at each step."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from compress.config.training import OptimizerSettings
from compress.core.internals import foreach_add_, fused_adam_
from compress.core.modules import device_of
from compress.errors import InputError, first_line, suggest
from compress.training.muon import Muon


class Adam(torch.optim.Adam):
    """torch's Adam, but on a CPU it calls the fused kernel directly. For a small model, the overhead dominates."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group, *others = self.param_groups
        parameters = group["params"]
        gradients, states = [p.grad for p in parameters], [self.state.get(p) for p in parameters]
        is_plain = group["fused"] and not (others or group["amsgrad"] or group["decoupled_weight_decay"])
        is_complete = all(states) and all(gradient is not None and gradient.is_cpu for gradient in gradients)
        if not (is_plain and is_complete) or hasattr(self, "found_inf"):  # the loss scaler sets `found_inf`
            super().step()
            return
        means, squares, steps = ([state[key] for state in states if state] for key in ("exp_avg", "exp_avg_sq", "step"))
        foreach_add_(steps, [torch.ones(())] * len(steps))
        options = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
        fused_adam_(
            parameters,
            gradients,
            means,
            squares,
            [],
            steps,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **options,
        )


_OPTIMIZERS: dict[str, Any] = {
    name.lower(): kind for name, kind in vars(torch.optim).items() if isinstance(kind, type)
} | {"adam": Adam, "muon": Muon}
_FUSED = ("sgd", "adam", "adamw")


def build_optimizer(model: nn.Module, settings: OptimizerSettings) -> torch.optim.Optimizer:
    kind: Callable[..., torch.optim.Optimizer] = _OPTIMIZERS[settings.name]
    accepted = [name for name in inspect.signature(kind).parameters if name != "params"]
    args = dict(settings.model_extra or {})
    for key, value in args.items():
        if key not in accepted:
            raise InputError(f"{settings.name} has no such argument. {suggest(key, accepted)}", (key,))
        if value is None and inspect.signature(kind).parameters[key].default is not None:
            raise InputError("has no value. Give one, or remove the key.", (key,))
        if isinstance(value, str | dict):
            raise InputError(f"should be a number or true or false, but is {value!r}.", (key,))
        args[key] = tuple(value) if isinstance(value, list) else value
    if settings.name in _FUSED and "foreach" not in args and device_of(model).type in ("cpu", "cuda"):
        args.setdefault("fused", True)
    try:
        return kind([p for p in model.parameters() if p.requires_grad], lr=settings.lr, **args)
    except (ValueError, TypeError) as error:
        raise InputError(f"{first_line(error)}.") from None


def with_own_kernels(saved: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return a saved state with this optimizer's `fused` setting, as the run may have begun on another device.

    Loading a state moves the step counters to the parameters' device only if its groups say `fused`.
    """
    if "fused" not in optimizer.defaults:
        return saved
    return saved | {"param_groups": [group | {"fused": optimizer.defaults["fused"]} for group in saved["param_groups"]]}


def align_state(optimizer: torch.optim.Optimizer) -> None:
    """Give each state tensor the strides of its parameter, since fused kernels assume the same memory layout."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and value.stride() != parameter.stride():
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
