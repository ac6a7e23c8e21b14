"""Folders of image files: a folder for each class, Tiny ImageNet's layout, or a flat folder without labels."""

import hashlib
import logging
import os
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from compress.config.data import DataSettings
from compress.config.text import read_text
from compress.core.files import cache_folder, replacing
from compress.data.images import fit_image, open_image, to_pixels, unreadable, usual_format
from compress.data.sources import Collection, InMemory, Source, Streamed
from compress.data.standard import AUGMENTED
from compress.errors import InputError, suggest

log = logging.getLogger(__name__)
Listing = list[tuple[Path, str]]
_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
    ".jp2",
)
_SPLIT_FOLDERS = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "__pycache__")))
    except OSError as error:
        raise InputError(f"cannot list the folder {folder}: {error.strerror}.", ("path",)) from None


def _images_below(folder: Path) -> list[Path]:
    found = []
    for path in _entries(folder):
        found += _images_below(path) if path.is_dir() else [path] * (path.suffix.lower() in _SUFFIXES)
    return found


def _by_class(folder: Path) -> Listing:
    classes = [path for path in _entries(folder) if path.is_dir()]
    loose = [path for path in _entries(folder) if path.suffix.lower() in _SUFFIXES and path.is_file()]
    if not classes and not loose:
        raise InputError(f"{folder} has no images. Give each class a folder of its own in it.", ("path",))
    if classes and loose:
        log.warning(f"{len(loose)} images, such as {loose[0]}, are in no class folder and are left out.")
    listing = [] if classes else [(path, "") for path in loose]
    for class_folder in classes:
        if not (images := _images_below(class_folder)):
            raise InputError(f"the class folder {class_folder} has no images. Add some, or remove it.", ("path",))
        listing += [(path, unicodedata.normalize("NFC", class_folder.name)) for path in images]
    return listing


def image_folder(settings: DataSettings) -> Collection:
    root = Path(str(settings.path))
    folders = {
        _SPLIT_FOLDERS[p.name.lower()]: p for p in _entries(root) if p.is_dir() and p.name.lower() in _SPLIT_FOLDERS
    }
    # A class may be called "train" too, but then it holds images and has other classes beside it.
    if "train" not in folders or (len(folders) == 1 and not any(path.is_dir() for path in _entries(folders["train"]))):
        folders = {"train": root}
    return _collect({split: _by_class(folder) for split, folder in folders.items()}, settings, {})


def tiny_imagenet(settings: DataSettings) -> Collection:
    """Its `test` images have no labels, so its `val` images are the test split."""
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


def _collect(listings: dict[str, Listing], settings: DataSettings, defaults: dict[str, Any]) -> Collection:
    labels = _labels(listings, settings)
    paths = [path for listing in listings.values() for path, _ in listing]
    sizes, modes = zip(*map(_header, paths), strict=True)
    usual_size, usual_channels = usual_format(sizes, modes)
    size, channels = settings.size or usual_size, settings.channels or usual_channels
    fits = len(paths) * channels * size[0] * size[1] <= settings.memory_mb * 2**20
    number_of = {label: number for number, label in enumerate(labels)}
    splits = {}
    for split, listing in listings.items():
        targets = torch.tensor([number_of[label] for _, label in listing])
        files = ImageFiles(
            [str(path) for path, _ in listing],
            targets,
            channels,
            size,
            settings.center_crop or 1,
            settings.interpolation or "bilinear",
        )
        splits[split] = (
            InMemory(torch.from_numpy(files.decode_into(np.empty(files.shape, np.uint8))), targets)
            if fits
            else _streamed(files, settings)
        )
    labelled = labels != [""]
    return Collection(dict(splits), labels if labelled else None, labelled, defaults)


def _labels(listings: dict[str, Listing], settings: DataSettings) -> list[str]:
    found = {split: {label for _, label in listing} for split, listing in listings.items()}
    for split, labels in found.items():
        if differing := sorted(labels ^ found["train"]):
            where = "train" if differing[-1] in found["train"] else split
            raise InputError(f"the classes of train and {split} differ: only {where} has '{differing[-1]}'.", ("path",))
    if not isinstance(settings.classes, list) or found["train"] == {""}:
        return sorted(found["train"])
    if unlisted := sorted(found["train"] - set(settings.classes)):
        raise InputError(
            f"the folder '{unlisted[0]}' is not listed. {suggest(unlisted[0], settings.classes)}", ("classes",)
        )
    return settings.classes


def _header(path: Path) -> tuple[tuple[int, int], str]:
    try:
        with Image.open(path) as image:
            return image.size, image.mode
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise unreadable(path, error) from None


@dataclass
class ImageFiles:
    paths: list[str]
    targets: Tensor
    channels: int
    size: list[int]
    center_crop: float
    interpolation: str
    cache: Path | None = None

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), self.channels, *self.size

    def __getitem__(self, number: int) -> tuple[Tensor, Tensor]:
        if self.cache:
            count = int(np.prod(self.shape[1:]))
            pixels = torch.from_numpy(np.fromfile(self.cache, np.uint8, count, offset=number * count)).view(
                self.shape[1:]
            )
        else:
            image = open_image(Path(self.paths[number]), at_least=2 * round(max(self.size) / self.center_crop))
            pixels = to_pixels(fit_image(image, self.size, self.center_crop, self.interpolation), self.channels)
        return pixels, self.targets[number]

    def decode_into(self, store: Any) -> Any:
        """Fill an array, or write to a file. Pillow releases the interpreter lock, so threads suffice."""
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for start in range(0, len(self), 256):
                chunk = np.stack(
                    [pixels for pixels, _ in pool.map(self.__getitem__, range(start, min(start + 256, len(self))))]
                )
                if isinstance(store, np.ndarray):
                    store[start : start + len(chunk)] = chunk
                else:
                    store.write(chunk.tobytes())
        return store


def _streamed(files: ImageFiles, settings: DataSettings) -> Source:
    if settings.cache:
        stamps = [(path, Path(path).stat().st_mtime_ns) for path in files.paths]
        identity = repr((stamps, files.shape, files.center_crop, files.interpolation)).encode()
        path = cache_folder() / "decoded" / f"{hashlib.sha256(identity).hexdigest()[:24]}.uint8"
        if not path.exists():
            with replacing(path) as scratch, scratch.open("wb") as file:
                files.decode_into(file)
        files.cache = path
    workers = min(8, os.cpu_count() or 1) if settings.workers is None else settings.workers
    return Streamed(files, workers, repeats_exactly=True)
