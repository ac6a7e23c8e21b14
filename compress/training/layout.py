"""Options that change how a model computes but not what: its memory format, and activation checkpointing."""

import logging
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn

from compress.core.inputs import Inputs, tensors_in
from compress.core.modules import device_of, predict
from compress.core.state import state_of
from compress.errors import InputError, first_line, suggest
from compress.graph.capture import capture
from compress.graph.recompute import recompute
from compress.graph.rewritten import Rewritten

log = logging.getLogger(__name__)
_AVX2_LANES = 8


def use_channels_last(model: nn.Module, example: Inputs) -> bool:
    """Convert the model to channels_last, and return whether it works so. If not, it stays contiguous."""
    device = device_of(model).type
    if device == "mps" or all(tensor.ndim != 4 for tensor in tensors_in(example)):
        return False
    if device == "cpu" and any(map(_crashes_in_channels_last, model.modules())):
        _set_format(model, torch.contiguous_format)
        log.info("Training without channels_last, in which torch can't train a narrow 1×1 convolution with a stride.")
        return False
    _set_format(model, torch.channels_last)
    try:
        predict(model, example, training=True)
    except RuntimeError as error:
        _set_format(model, torch.contiguous_format)
        log.info(f"Training without channels_last, in which the model fails: {first_line(error)}")
        return False
    return True


def _crashes_in_channels_last(layer: nn.Module) -> bool:
    """Return whether the layer is a narrow, strided 1×1 convolution, as thinning makes of shortcuts.

    With AVX2, oneDNN's backward pass writes out of bounds for these (torch 2.14).
    """
    if not isinstance(layer, nn.Conv2d):
        return False
    return layer.kernel_size == (1, 1) and max(layer.stride) > 1 and layer.weight.shape[1] < _AVX2_LANES


def _set_format(model: nn.Module, memory_format: torch.memory_format) -> None:
    for parameter in model.parameters():
        if parameter.ndim == 4:
            strides = torch.empty_like(parameter, device="meta", memory_format=memory_format).stride()
            if strides != parameter.stride():
                parameter.data = torch.empty_like(parameter, memory_format=memory_format).copy_(parameter.data)


def _own_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    first = next(inner for inner in module.modules() if not any(inner.children()))
    if getattr(first, "inplace", False):  # it would overwrite the input that the second pass needs
        args = (args[0].clone(), *args[1:])
    return type(module).forward(module, *args, **kwargs)


def checkpoint_activations(model: nn.Module, example: Inputs, where: int | list[str]) -> None:
    """Turn on activation checkpointing. Call this again after each structural edit."""
    regions = where if isinstance(where, int) else _matching_modules(model, where)
    if isinstance(regions, int) or Rewritten.of(model):
        Rewritten.install(model, capture(model, example, to_run=True), everywhere=True)
    if rewritten := Rewritten.of(model):
        rewritten.recompute_in(regions)
    for path in [] if isinstance(regions, int) else regions:
        module = model.get_submodule(path)
        recomputed = partial(recompute, partial(_own_forward, module), module)
        state_of(model).replace_forward(module, None if rewritten else recomputed)


def _matching_modules(model: nn.Module, globs: list[str]) -> list[str]:
    """Return the outermost modules that match. A ModuleList or ModuleDict is never called, so its members count."""
    modules = {path: module for path, module in model.named_modules() if path}
    matched: set[str] = set()
    for index, glob in enumerate(globs):
        if not (hits := [path for path in modules if fnmatchcase(path, glob)]):
            raise InputError(f"'{glob}' matches no module. {suggest(glob, modules)}", (index,))
        matched.update(hits)
    chosen: list[str] = []
    for path, module in modules.items():
        if path in matched and isinstance(module, nn.ModuleList | nn.ModuleDict):
            matched.update(f"{path}.{name}" for name, _ in module.named_children())
        elif path in matched and not path.startswith(tuple(f"{outer}." for outer in chosen)):
            chosen.append(path)
    return chosen
