"""A model's inputs and outputs as trees of tensors: calling with them, moving, slicing and describing them."""

import dataclasses
import functools
import inspect
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compress.errors import InputError

Inputs = Any
"""A tensor, a tuple of positional arguments, or a dict of keyword arguments. Arguments may be trees themselves."""


def call(model: Callable[..., Any], inputs: Inputs) -> Any:
    if isinstance(inputs, Tensor):
        return model(inputs)
    return model(**inputs) if isinstance(inputs, Mapping) else model(*inputs)


def as_inputs(given: Any) -> Inputs:
    """Convert a user's inputs to `Inputs`. They may be any mapping, list or tuple, and may hold arrays for tensors."""
    if isinstance(given, Mapping):
        inputs: Inputs = {name: _as_argument(value) for name, value in given.items()}
    else:
        inputs = tuple(map(_as_argument, given)) if isinstance(given, list | tuple) else _as_argument(given)
    if not any(tensor.ndim for tensor in tensors_in(inputs)):
        raise InputError(
            f"inputs must hold a batch, but this {type(given).__name__} doesn't. Give a tensor such as "
            "torch.randn(1, 3, 32, 32), a tuple of arguments, or a mapping such as a tokenizer's with "
            "return_tensors='pt'."
        )
    return inputs


def _as_argument(value: Any) -> Any:
    return torch.as_tensor(value) if hasattr(value, "__array__") else value


def tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    return [tensor for _, item in _children(tree) for tensor in tensors_in(item)]


def _children(tree: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(tree, Mapping) or (dataclasses.is_dataclass(tree) and not isinstance(tree, type)):
        return (tree if isinstance(tree, Mapping) else vars(tree)).items()
    return enumerate(tree) if isinstance(tree, list | tuple) else ()


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, Mapping):
        return {key: map_tensors(function, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return getattr(type(tree), "_make", type(tree))(map_tensors(function, item) for item in tree)
    return tree


def moved(tree: Any, device: torch.device | str) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), tree)


def cloned(tree: Any) -> Any:
    """Clone every tensor in the tree, to protect it from a model that overwrites its input."""
    return map_tensors(Tensor.clone, tree)


def as_float32(tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, tree)


def batch_size(inputs: Inputs) -> int:
    return next(len(tensor) for tensor in tensors_in(inputs) if tensor.ndim)


def values_per_input(inputs: Inputs) -> int:
    return max(1, sum(tensor.numel() for tensor in tensors_in(inputs)) // batch_size(inputs))


def _map_batched(function: Callable[[Tensor], Tensor], inputs: Inputs) -> Inputs:
    """Apply a function to the batched tensors. Those of another length, such as a shared mask, stay as they are."""
    size = batch_size(inputs)
    return map_tensors(lambda tensor: function(tensor) if tensor.shape[:1] == (size,) else tensor, inputs)


def take(inputs: Inputs, start: int, stop: int) -> Inputs:
    return _map_batched(lambda tensor: tensor[start:stop], inputs)


def split_batch(inputs: Inputs, size: int) -> list[Inputs]:
    return [take(inputs, start, start + size) for start in range(0, batch_size(inputs), size)]


def resize_batch(example: Inputs, size: int) -> Inputs:
    """Return a batch of `size` inputs, cutting or repeating the example.

    If all its tensors are floating point, each repeat is rolled along the last axis so that the rows differ.
    """
    may_move = all(tensor.is_floating_point() for tensor in tensors_in(example))

    def resized(tensor: Tensor) -> Tensor:
        shifts = range(-(-size // len(tensor)))
        return torch.cat([tensor.roll(n, -1) if may_move and tensor.ndim > 1 else tensor for n in shifts])[
            :size
        ].detach()

    return _map_batched(resized, example)


def shapes_of(inputs: Inputs) -> str:
    """Format the shapes of the inputs for a message."""
    return str(map_tensors(lambda tensor: list(tensor.shape), inputs))


def arguments_of(inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Tensor):
        return (inputs,), {}
    return ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})


def by_name(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by name, in the order of `forward`, without those that are at their default."""
    positional, defaults = _parameters_of(type(module).forward)
    positional = positional or vars(module).get("input_names", [])  # An imported ONNX file names its inputs so.
    names = [*positional, *(f"input_{index}" for index in range(len(positional), len(args)))]
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    ordered = [*(name for name in names if name in given), *sorted(given.keys() - set(names))]
    return {name: given[name] for name in ordered if given[name] is not defaults.get(name, inspect.Parameter.empty)}


@functools.cache
def _parameters_of(forward: Callable[..., Any]) -> tuple[list[str], dict[str, Any]]:
    found = list(inspect.signature(forward).parameters.values())[1:]
    positional = [each.name for each in found if each.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
    return positional, {each.name: each.default for each in found}


def named_tensors(tree: Any, name: str = "") -> dict[str, Tensor]:
    """Return a tree's tensors in the order of `tensors_in`, each named by the keys and positions that lead to it."""
    if isinstance(tree, Tensor):
        return {name: tree}
    items = [(f"{name}_{key}" if name else str(key), item) for key, item in _children(tree)]
    return {inner: tensor for key, item in items for inner, tensor in named_tensors(item, key).items()}


def named_outputs(outputs: Any) -> dict[str, Tensor]:
    """Name a model's output tensors as its ONNX file does: by their keys, or else `output`, `output_1` and so on."""
    if isinstance(outputs, Mapping) or dataclasses.is_dataclass(outputs):
        return named_tensors(outputs)
    return {f"output_{index}" if index else "output": tensor for index, tensor in enumerate(tensors_in(outputs))}


def named_inputs(model: nn.Module, inputs: Inputs) -> dict[str, Tensor]:
    """Name the input tensors by the mapping's keys or the parameters of `forward`. A lone tensor is called `input`."""
    if isinstance(inputs, Tensor):
        return {"input": inputs}
    return named_tensors(inputs if isinstance(inputs, Mapping) else by_name(model, inputs, {}))


def with_tensors(tree: Any, tensors: Iterable[Any]) -> Any:
    """Return the tree with its tensors replaced by these, in order."""
    others = iter(tensors)
    return map_tensors(lambda _: next(others), tree)


def checksum(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        total = zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, total)
    return total
