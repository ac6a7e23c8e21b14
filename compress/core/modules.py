"""Looking at an nn.Module without changing it: its tensors, their names, and its outputs."""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from compress.core.devices import random_state, set_random_state
from compress.errors import InputError, suggest

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_LAYERS = (*CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS, nn.Linear, nn.MultiheadAttention)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DataParallel, DDP and torch.compile."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrap(inner)


def copy_model(model: nn.Module) -> nn.Module:
    """A deep copy, also of a model that keeps results of its last forward pass as attributes."""
    computed = [t for module in model.modules() for t in tensors_in(vars(module)) if t.grad_fn is not None]
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in computed})


def load_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Some modules insist on the version numbers that a plain dict doesn't carry."""
    versioned = OrderedDict(state)
    vars(versioned).update(vars(model.state_dict()))
    model.load_state_dict(versioned)


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def owner_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def tensor_at(model: nn.Module, name: str) -> Tensor:
    tensor: Tensor = getattr(*owner_of(model, name))
    return tensor


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The live parameters and buffers of the state dict. A tied one appears under each of its names."""
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}


def layer_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """The weights of convolutions and linear layers. A tied one appears once."""
    layers = [module for module in model.modules() if isinstance(module, _LAYERS)]
    held = {id(parameter) for layer in layers for parameter in layer.parameters(recurse=False)}
    for layer in layers:
        if parametrize.is_parametrized(layer, "weight"):  # under weight or spectral norm, the tensor behind the weight
            held.add(id(max(layer.get_submodule("parametrizations.weight").parameters(), key=Tensor.numel)))
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if id(parameter) in held and parameter.ndim > 1 and not name.endswith(("bias_k", "bias_v", "weight_g"))
    }


def layer_name(weight: str) -> str:
    return weight.removesuffix(".weight")


def match_parameters(model: nn.Module, globs: Sequence[str], key: str, usual: Sequence[str] | None = None) -> list[str]:
    """The parameters that globs name, directly or through a module around them.

    A glob picks among the `usual` ones (conv and linear weights). Only if it finds none there does it reach
    other matrices, such as recurrent and embedding weights, or any parameter by its exact name.
    """
    parameters = dict(model.named_parameters())
    spellings: dict[int, set[str]] = {}
    for alias, parameter in model.named_parameters(remove_duplicate=False):
        parts = [part for part in alias.split(".") if part != "_orig_mod"]
        spellings.setdefault(id(parameter), set()).update(".".join(parts[: end + 1]) for end in range(len(parts)))
    usual = list(layer_weights(model)) if usual is None else usual
    chosen: set[str] = set()
    for index, glob in enumerate(globs):
        hits = {
            name
            for name, parameter in parameters.items()
            if any(fnmatchcase(spelling, glob) for spelling in spellings[id(parameter)])
        }
        hits = hits.intersection(usual) or {name for name in hits if parameters[name].ndim > 1 or name == glob}
        if not hits:
            raise InputError(f"'{glob}' matches no weight. {suggest(glob, map(layer_name, usual))}", (key, index))
        chosen |= hits
    return [name for name in parameters if name in chosen]


def select_parameters(
    model: nn.Module, targets: Sequence[str], exclude: Sequence[str], usual: Sequence[str] | None = None
) -> list[str]:
    usual = list(layer_weights(model)) if usual is None else usual
    excluded = match_parameters(model, exclude, "exclude", usual)
    names = match_parameters(model, targets, "targets", usual) if targets else usual
    if not (chosen := [name for name in names if name not in excluded]):
        reason = "`exclude` removes every target" if exclude else "the model has no such layer"
        raise InputError(f"nothing is left to act on: {reason}.")
    return chosen


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def preserve_state(model: nn.Module, training: bool = False) -> Iterator[None]:
    """Run the model in one mode, then put back its modes, its buffers and the random state."""
    device = device_of(model)
    buffers = {name: (buffer, buffer.clone()) for name, buffer in model.named_buffers()} if training else {}
    state = random_state(device)
    try:
        with in_mode(model, training):
            yield
    finally:
        set_random_state(state, device)
        for name, (buffer, saved) in buffers.items():
            buffer.data.copy_(saved)
            setattr(*owner_of(model, name), buffer)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def predict(model: nn.Module, inputs: Tensor, training: bool = False) -> list[Tensor]:
    with preserve_state(model, training), torch.no_grad():
        return tensors_in(model(inputs.clone()))


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest difference, as a share of the largest expected value. Infinite where shapes differ or NaN occurs."""
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return float("inf")
    errors = [
        (got.float() - want.float()).abs().max() / want.float().abs().max().clamp_min(1e-20)
        for got, want in zip(actual, expected, strict=True)
    ]
    return float(torch.stack(errors).detach().max().nan_to_num(nan=float("inf"), posinf=float("inf")))


def resize_batch(example: Tensor, size: int) -> Tensor:
    """A batch of `size` inputs. Where the example has too few, it is repeated with its values moved about."""
    copies = [example.roll(shift, -1) if example.ndim > 1 else example for shift in range(-(-size // len(example)))]
    return torch.cat(copies)[:size].detach()
