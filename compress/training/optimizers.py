"""Optimizers by name, and the learning rate at each step."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from compress.config.training import OptimizerSettings
from compress.core.modules import device_of
from compress.errors import InputError, first_line, suggest
from compress.training.muon import Muon

_OPTIMIZERS: dict[str, Any] = {
    name.lower(): kind for name, kind in vars(torch.optim).items() if isinstance(kind, type)
} | {"muon": Muon}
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


def align_state(optimizer: torch.optim.Optimizer) -> None:
    """Fused kernels walk raw memory, so a parameter and its state must be laid out alike."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and value.stride() != parameter.stride():
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
