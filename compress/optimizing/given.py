"""A model and data that were passed in Python, under names by which a recipe can refer to them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset, IterableDataset

from compress.core.inputs import batch_size, map_tensors, moved, take, tensors_in, with_tensors
from compress.core.modules import copy_model, predict
from compress.core.samples import Samples
from compress.errors import InputError

MODEL, DATA = f"{__name__}:model", f"{__name__}:data"
_given = ContextVar[dict[str, Any]]("given")


@contextmanager
def offering(**objects: Any) -> Iterator[None]:
    token = _given.set(objects)
    try:
        yield
    finally:
        _given.reset(token)


def model() -> nn.Module:
    """A copy in which all can learn, also where the user's own was frozen for inference."""
    copy = copy_model(_offered("model", "Open its checkpoint with compress.load(path, model=a_new_instance)"))
    for parameter in copy.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    return copy


def data() -> dict[str, Any]:
    splits: dict[str, Any] = _offered("data", "Give a recipe that names data")
    return splits


def _offered(name: str, fix: str) -> Any:
    if name not in (objects := _given.get({})):
        raise InputError(f"this run's {name} was passed to compress.optimize in Python. {fix}, or optimize again.")
    return objects[name]


def as_data_set(given: Any) -> Any:
    if isinstance(given, Dataset) and not isinstance(given, IterableDataset):
        return given
    is_pair = isinstance(given, tuple) and len(given) == 2 and len({getattr(each, "ndim", 0) for each in given}) == 2
    return _Examples([given] if is_pair or isinstance(given, Tensor | Mapping) else given)


def describe(splits: Mapping[str, Any], own_model: nn.Module | None) -> tuple[str, dict[str, Any]]:
    """The task that the targets suggest, and the `data` block."""
    item, block = splits["train"][0], dict[str, Any](name=DATA)
    target = item[1] if isinstance(item, tuple | list) and len(item) > 1 else None
    if isinstance(target, float) or (isinstance(target, Tensor) and target.is_floating_point()):
        return "regression", block
    if own_model and target is not None and isinstance(examples := splits["train"], _Examples):
        shape = predict(own_model, Samples(own_model, examples.example).example())[0].shape
        if len(shape) < 2 or shape[1] < 2:
            raise InputError("whole-number targets are classes, but the model has one output. Leave the targets out.")
        block["classes"] = shape[1]
    return "segmentation" if isinstance(target, Tensor) and target.ndim == 2 else "classification", block


class _Examples(Dataset[Any]):
    """Batches taken apart. Token inputs of different lengths are padded with zeros, which their mask then hides."""

    repeats_exactly = True

    def __init__(self, batches: Iterable[Any]) -> None:
        self.items: list[tuple[Any, ...]] = []
        for inputs, targets, _ in Samples(nn.Identity(), data=lambda: batches).batches():
            if isinstance(inputs, Mapping) and targets is None:
                targets = (inputs := dict(inputs)).pop("labels", None)
            self.example = take(inputs, 0, 2)
            for index in range(batch_size(inputs)):
                parts = (inputs,) if targets is None else (inputs, torch.as_tensor(targets))
                self.items.append(tuple(_row(moved(part, "cpu"), index) for part in parts))
        self._pad()

    def _pad(self) -> None:
        shapes = {tuple(tensor.shape for tensor in tensors_in(item[0])) for item in self.items}
        if len(shapes) == 1:
            return
        if not (isinstance(self.example, Mapping) and "attention_mask" in self.example):
            raise InputError("the inputs differ in shape. Give them one size or, for tokens, an attention_mask.")
        longest = max(len(item[0]["attention_mask"]) for item in self.items)
        for index, (inputs, *target) in enumerate(self.items):
            padded = [F.pad(each, (0, longest - len(each))) if each.ndim == 1 else each for each in tensors_in(inputs)]
            self.items[index] = with_tensors(inputs, padded), *target

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return self.items[index]


def _row(tree: Any, index: int) -> Any:
    return map_tensors(lambda tensor: tensor[index], tree)
