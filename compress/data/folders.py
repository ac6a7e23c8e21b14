"""Folders of image files: a folder for each class, Tiny ImageNet's layout, or a flat folder without labels."""

import hashlib
import logging
import math
import os
import unicodedata
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compress.config.data import PREPROCESSING, DataSettings
from compress.config.text import read_text
from compress.core.files import cache_folder, replacing
from compress.core.resizing import draft_side
from compress.data.images import (
    fitted_pixels,
    is_deep,
    open_image,
    size_and_mode,
    white_of_files,
    with_usual_format,
)
from compress.data.labels import class_labels, class_numbers
from compress.data.layout import entries, files_below, images_below, is_image, split_folders, subfolders
from compress.data.sources import Collection, InMemory, Source, Streamed
from compress.data.standard import AUGMENTED
from compress.errors import InputError, suggest

log = logging.getLogger(__name__)
Listing = list[tuple[Path, str]]


def _by_class(folder: Path) -> Listing:
    classes, loose = subfolders(folder), [path for path in entries(folder) if is_image(path) and path.is_file()]
    if not classes and not loose:
        raise InputError(f"{folder} has no images. Give each class a folder of its own in it.", ("path",))
    if classes and loose:
        log.warning(f"{len(loose)} images, such as {loose[0]}, are in no class folder and are left out.")
    inside = {tuple(path.name for path in subfolders(class_folder)) for class_folder in classes}
    if len(classes) > 1 and len(inside) == 1 and len(names := inside.pop()) > 1:
        log.warning(
            f"The classes are {classes[0].name}, {classes[1].name} and so on, though each holds the folders "
            f"{names[0]} and {names[1]}. If those are the classes, call the outer ones train, val and test."
        )
    listing = [] if classes else [(path, "") for path in loose]
    for class_folder in classes:
        if not (images := images_below(class_folder)):
            raise InputError(f"the class folder {class_folder} has no images. Add some, or remove it.", ("path",))
        listing += [(path, unicodedata.normalize("NFC", class_folder.name)) for path in images]
    return listing


def image_folder(settings: DataSettings, known: list[str] | None, classifies: bool = False) -> Collection:
    folders = split_folders(settings)
    listings = {split: _by_class(folder) for split, folder in folders.items()}
    if classifies and not settings.classes and len(names := {name for _, name in listings["train"]} - {""}) == 1:
        raise InputError(
            f"{folders['train']} has only the class '{(name := names.pop())}', so every answer would be right. Name "
            f"the folder that has a folder for each class, a table of labels, or {folders['train'] / name} for images "
            "without labels.",
            ("path",),
        )
    collection = _collect(listings, settings, {}, known)
    collection.passed_over = passed_over(settings, (path for listing in listings.values() for path, _ in listing))
    return collection


def passed_over(settings: DataSettings, used: Iterable[Path]) -> list[str]:
    """Return the relative paths of the files in the data folder that are not among `used`."""
    root = Path(str(settings.path))
    return sorted(path.relative_to(root).as_posix() for path in set(files_below(root)).difference(used))


def tiny_imagenet(settings: DataSettings) -> Collection:
    """Read Tiny ImageNet. Its `test` images have no labels, so its `val` images are the test split."""
    root = Path(str(settings.path))
    root = root / "tiny-imagenet-200" if (root / "tiny-imagenet-200").is_dir() else root
    train, annotations = _by_class(root / "train"), root / "val" / "val_annotations.txt"
    if annotations.is_file() and (root / "val" / "images").is_dir():
        rows = [line.split() for line in read_text(annotations).splitlines() if line.strip()]
        if any(len(row) < 2 for row in rows):
            raise InputError(f"each line of {annotations} must have a file name and a class.", ("path",))
        test = [(root / "val" / "images" / row[0], row[1]) for row in rows]
    else:
        test = _by_class(root / "val")
    return _collect({"train": train, "test": test}, settings, AUGMENTED)


def _collect(
    listings: dict[str, Listing], settings: DataSettings, defaults: dict[str, Any], known: list[str] | None = None
) -> Collection:
    labels = _labels(listings, settings)
    number_of = {label: number for number, label in enumerate(labels)}
    if known and not settings.classes and len(known) == len(labels) and labels != [""]:
        found, labels = labels, class_labels(labels, None, known)
        number_of = class_numbers(labels, found)
    paths = {split: [path for path, _ in listing] for split, listing in listings.items()}
    targets = {split: torch.tensor([number_of[label] for _, label in listing]) for split, listing in listings.items()}
    labelled = labels != [""]
    return with_images(Collection({}, labels if labelled else None, labelled, defaults), paths, targets, settings)


def with_images(
    collection: Collection, paths: dict[str, list[Path]], targets: dict[str, Tensor], settings: DataSettings
) -> Collection:
    """Add these image files as the collection's splits. They are held in memory if they fit, and else streamed."""
    every = [path for listed in paths.values() for path in listed]
    sizes, modes = zip(*map(size_and_mode, every), strict=True)
    deep = [path for path, mode in zip(every, modes, strict=True) if is_deep(mode)]
    measured = {"white": settings.white or white_of_files(deep)}
    collection.defaults = collection.defaults | measured
    settings = with_usual_format(settings, sizes, modes).with_defaults(measured)
    root = Path(str(settings.path))
    names = (Path(os.path.relpath(path, root if root.is_dir() else root.parent)) for path in paths["train"])
    collection.files = [unicodedata.normalize("NFC", name.as_posix()) for name in names]
    for split, listed in paths.items():
        files = ImageFiles([str(path) for path in listed], targets[split], settings)
        fits = len(sizes) * math.prod(files.shape) <= settings.memory_mb * 2**20
        collection.splits[split] = files.in_memory() if fits else files.streamed()
    return collection


def _labels(listings: dict[str, Listing], settings: DataSettings) -> list[str]:
    found = {split: {label for _, label in listing} for split, listing in listings.items()}
    for split, labels in found.items():
        if differing := sorted(labels ^ found["train"]):
            where = "train" if differing[-1] in found["train"] else split
            raise InputError(f"the classes of train and {split} differ: only {where} has '{differing[-1]}'.", ("path",))
    if not isinstance(settings.classes, list) or found["train"] == {""}:
        return sorted(found["train"])
    if unlisted := sorted(found["train"] - set(settings.classes)):
        hint = suggest(unlisted[0], settings.classes)
        raise InputError(f"the folder '{unlisted[0]}' is not listed. {hint}", ("classes",))
    return settings.classes


@dataclass
class ImageFiles:
    """A data set that decodes image files to uint8 tensors, or reads them from a `cache` file of decoded pixels."""

    paths: list[str]
    targets: Tensor
    settings: DataSettings
    cache: Path | None = None

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def shape(self) -> tuple[int, ...]:
        """The (channels, height, width) of one image."""
        assert self.settings.channels and self.settings.size
        return self.settings.channels, *self.settings.size

    def __getitem__(self, number: int) -> tuple[Tensor, Tensor]:
        if self.cache:
            count = math.prod(self.shape)
            pixels = torch.from_numpy(np.fromfile(self.cache, np.uint8, count, offset=number * count)).view(self.shape)
        else:
            settings = self.settings
            is_direct = settings.resizing in (None, "direct")  # Other modes copy libraries that decode at full size.
            draft = draft_side(self.shape[1:], settings.center_crop or 1) if is_direct else None
            pixels = fitted_pixels(open_image(Path(self.paths[number]), draft, settings.white), settings)
        return pixels, self.targets[number]

    def _decoded(self) -> Iterator[Tensor]:
        """Yield the images, decoded in threads since Pillow releases the GIL. Chunks bound the memory in use."""
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for start in range(0, len(self), 256):
                yield from (pixels for pixels, _ in pool.map(self.__getitem__, range(len(self))[start : start + 256]))

    def in_memory(self) -> Source:
        images = torch.empty(len(self), *self.shape, dtype=torch.uint8)
        for number, pixels in enumerate(self._decoded()):
            images.numpy()[number] = pixels.numpy()
        return InMemory(images, self.targets, names=self.paths)

    def streamed(self) -> Source:
        settings = self.settings
        if settings.cache:
            stamps = [(path, Path(path).stat().st_mtime_ns) for path in self.paths]
            how = settings.model_dump(include={*PREPROCESSING, "white"} - {"std"})
            digest = hashlib.sha256(repr((stamps, how)).encode()).hexdigest()
            if not (path := cache_folder() / "decoded" / f"{digest[:24]}.uint8").exists():
                with replacing(path) as scratch, scratch.open("wb") as file:
                    file.writelines(pixels.numpy().tobytes() for pixels in self._decoded())
            self.cache = path
        workers = min(8, os.cpu_count() or 1) if settings.workers is None else settings.workers
        return Streamed(self, workers, repeats_exactly=True, names=self.paths)
