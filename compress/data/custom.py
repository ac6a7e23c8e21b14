"""Data from a user's factory, which returns torch data sets."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from compress.config import usercode
from compress.config.data import DataSettings
from compress.core.inputs import Inputs
from compress.data.batches import Batches
from compress.data.images import as_shown, fitted_pixels, white_of, with_usual_format
from compress.data.masks import mask_pixels
from compress.data.sources import SPLIT_NAMES, Collection, InMemory, Source, Streamed
from compress.errors import InputError, suggest

_SAMPLED = 32
_BY_COUNT = {1: ("train",), 2: ("train", "test"), 3: ("train", "validation", "test")}


def factory_data(settings: DataSettings) -> Collection:
    """Call the user's factory. It may return one data set, a tuple of up to three, or a mapping by split."""
    factory = usercode.resolve(str(settings.name))
    args = settings.args | ({"path": settings.path} if settings.path else {})
    usercode.check_arguments(str(settings.name), factory, args)
    made = factory(**args)
    if not isinstance(made, Mapping):
        parts = made if isinstance(made, tuple) and len(made) in _BY_COUNT else (made,)
        made = dict(zip(_BY_COUNT[len(parts)], parts, strict=True))
    return collection_of(made, settings)


def collection_of(made: Mapping[str, Any], settings: DataSettings) -> Collection:
    """Wrap torch data sets by split, or batches that were passed in Python."""
    if wrong := [key for key in made if key not in SPLIT_NAMES]:
        raise InputError(f"{settings.name} returns a split '{wrong[0]}'. {suggest(wrong[0], SPLIT_NAMES)}", ("name",))
    datasets = {
        SPLIT_NAMES[key]: value.dataset if isinstance(value, DataLoader) else value for key, value in made.items()
    }
    if "train" not in datasets:
        raise InputError(f"{settings.name} returns no 'train' split.", ("name",))
    if isinstance(train := datasets["train"], Batches):
        splits = {split: _source(each, settings) for split, each in datasets.items()}
        return Collection(splits, None, train.is_labelled)
    for dataset in (each for each in datasets.values() if not isinstance(each, Batches)):
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
            expected = "a data set of (input, target) pairs that has a length, or a dict of them by split"
            message = f"{settings.name} must return {expected}, not an empty or other {type(dataset).__name__}."
            raise InputError(message, ("name",))
    settings = _with_image_format(settings, datasets["train"])
    splits = {split: _source(dataset, settings) for split, dataset in datasets.items()}
    return Collection(splits, _class_names(datasets["train"]), _pair(datasets["train"][0])[1] is not None)


def as_split(given: Any, model: nn.Module | None) -> Any:
    """Return a torch data set as it is, and gather anything else that was passed in Python as batches."""
    if isinstance(given, Dataset) and not isinstance(given, IterableDataset):
        return given
    is_pair = isinstance(given, tuple) and len(given) == 2 and len({getattr(each, "ndim", 0) for each in given}) == 2
    return Batches([given] if is_pair or isinstance(given, Tensor | Mapping) else given, model)


def _pair(item: Any) -> tuple[Any, Any]:
    """Split an item into its inputs and its target, which may be None. transformers keeps it among the inputs."""
    if isinstance(item, Mapping):
        inputs = dict(item)
        return inputs, inputs.pop("labels", inputs.pop("label", None))
    return (item[0], (*item, None)[1]) if isinstance(item, tuple | list) else (item, None)


def _class_names(dataset: Any) -> list[str] | None:
    """Return the data set's `classes`, or else the numbers up to its highest target.

    Return None if that can't be known without reading every example.
    """
    if isinstance(dataset, Subset | ConcatDataset):
        parts = [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets
        return max((_class_names(part) or [] for part in parts), key=len) or None
    if (names := getattr(dataset, "classes", None)) is not None:
        return [str(name) for name in names]
    targets = dataset.tensors[-1] if isinstance(dataset, TensorDataset) else getattr(dataset, "targets", None)
    if isinstance(targets, list) and all(isinstance(target, int) for target in targets):
        targets = torch.tensor(targets)
    if isinstance(targets, Tensor) and targets.ndim == 1 and not targets.is_floating_point():
        return [str(number) for number in range(int(targets.max()) + 1)]
    return None


def _with_image_format(settings: DataSettings, dataset: Any) -> DataSettings:
    """Fill in the image size, channels and white level from a sample, since PIL images may differ in them."""
    items = [dataset[index] for index in range(0, len(dataset), -(-len(dataset) // _SAMPLED))]
    pictures = [_pair(item)[0] for item in items]
    if not isinstance(pictures[0], Image.Image):
        return settings
    settings = settings.with_defaults({"white": max(filter(None, map(white_of, pictures)), default=None)})
    return with_usual_format(settings, [picture.size for picture in pictures], [picture.mode for picture in pictures])


def _source(dataset: Any, settings: DataSettings) -> Source:
    if isinstance(dataset, Batches):
        return dataset
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
        return InMemory(*dataset.tensors)
    repeats_exactly = getattr(dataset, "repeats_exactly", False)  # A data set that doesn't say may augment.
    return Streamed(_AsTensors(usercode.ImportedFiles(), dataset, settings), settings.workers or 0, repeats_exactly)


@dataclass
class _AsTensors:
    """Wraps a user's data set so that each item is (inputs, target), with PIL images converted to tensors."""

    code: usercode.ImportedFiles
    dataset: Any
    settings: DataSettings

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, number: int) -> tuple[Inputs, Any]:
        inputs, target = _pair(self.dataset[number])
        target = (
            mask_pixels(target, self.settings) if isinstance(target, Image.Image) else 0 if target is None else target
        )
        if isinstance(inputs, Image.Image):
            return fitted_pixels(as_shown(inputs, self.settings.white), self.settings), target
        if isinstance(inputs, Mapping):
            return {name: torch.as_tensor(value) for name, value in inputs.items()}, target
        is_several = isinstance(inputs, tuple | list) and all(hasattr(value, "shape") for value in inputs)
        return inputs if is_several else torch.as_tensor(inputs), target
