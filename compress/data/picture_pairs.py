"""Data for an image-to-image model: pictures, with or without the pictures that they should become.

They are cropped and never resized, since resizing would remove the very noise or blur that the model is there for.
"""

import re
from pathlib import Path

import torch
from torch import Tensor

from compress.config.data import DataSettings
from compress.data.folders import passed_over
from compress.data.images import GREY_MODES, open_image, size_and_mode, to_pixels
from compress.data.layout import images_below, split_folders, subfolders
from compress.data.sources import Collection, InMemory
from compress.errors import InputError

Pairs = list[tuple[Path, Path | None]]
_INPUT = re.compile(r"inputs?|noisy|lr|lq|low|lowres|blur|blurry|blurred|degraded|corrupted|hazy|rainy|sources?")
_TARGET = re.compile(r"targets?|clean|hr|hq|high|highres|sharp|gt|groundtruth|truth|outputs?|references?|originals?")
_LARGEST_DEFAULT_SIDE = 256
_MULTIPLE = 8
"""Default crop sides are rounded down to a multiple of this, as networks that downsample three times need."""


def paired_folders(folder: Path) -> tuple[Path, Path] | None:
    """Return the folders of inputs and of targets, if there are just these two and their names say so."""

    def named(pattern: re.Pattern[str]) -> list[Path]:
        return [each for each in inner if any(map(pattern.fullmatch, re.findall(r"[a-z]+", each.name.lower())))]

    inner = subfolders(folder)
    inputs, targets = named(_INPUT), named(_TARGET)
    return (
        (inputs[0], targets[0]) if len(inner) == 2 and len(inputs) == len(targets) == 1 and inputs != targets else None
    )


def has_pairs(root: Path) -> bool:
    """Tell whether the folder holds input and target pictures.

    Pairs have matching file names, unlike two classes that happen to be called `noisy` and `clean`.
    """
    folders = paired_folders(root / "train" if (root / "train").is_dir() else root)
    return folders is not None and _by_stem(folders[0]).keys() == _by_stem(folders[1]).keys()


def _by_stem(folder: Path) -> dict[str, Path]:
    """Return the images by relative path, without the extension or an upscaling factor, as in 0001x4.png."""
    stems = (path.relative_to(folder).with_suffix("").as_posix() for path in images_below(folder))
    return {re.sub(r"(?<=\d)x\d$", "", stem): path for stem, path in zip(stems, images_below(folder), strict=True)}


def _pairs_in(folder: Path) -> Pairs:
    if (folders := paired_folders(folder)) is None:
        if len(inner := subfolders(folder)) == 2 and _by_stem(inner[0]).keys() == _by_stem(inner[1]).keys():
            names = f"{inner[0].name} or {inner[1].name}"
            raise InputError(f"it is not clear whether {names} has the inputs. Call them input and target.", ("path",))
        return [(path, None) for path in images_below(folder)]
    inputs, targets = map(_by_stem, folders)
    if alone := sorted(inputs.keys() ^ targets.keys()):
        raise InputError(f"{(inputs | targets)[alone[0]]} has no partner of the same stem. Add one.", ("path",))
    return [(path, targets[stem]) for stem, path in inputs.items()]


def picture_folder(settings: DataSettings) -> Collection:
    pairs = {split: _pairs_in(folder) for split, folder in split_folders(settings).items()}
    collection = picture_data(pairs, settings)
    collection.passed_over = passed_over(settings, (p for each in pairs.values() for pair in each for p in pair if p))
    return collection


def picture_data(pairs: dict[str, Pairs], settings: DataSettings) -> Collection:
    settings.refuse("for pictures that are only cropped", "center_crop", "crop_mode", "interpolation", "crop", "flip")
    settings.refuse("for pictures that are only cropped", "resizing", "channel_order")
    if not all(pairs.values()):
        raise InputError(f"{settings.path} has no images.", ("path",))
    every = [pair for each in pairs.values() for pair in each]
    if len({target is None for _, target in every}) > 1:
        alone = next(given for given, target in every if target is None)
        raise InputError(f"{alone} has no target picture, but others do. Give targets for all or for none.", ("path",))
    sizes, modes = zip(*(size_and_mode(given) for given, _ in every), strict=True)
    smallest = [min(size[axis] for size in sizes) for axis in (1, 0)]
    if len(set(sizes)) > 1 or max(smallest) > _LARGEST_DEFAULT_SIDE:
        smallest = [min(side // _MULTIPLE * _MULTIPLE or side, _LARGEST_DEFAULT_SIDE) for side in smallest]
    usual = {"size": smallest, "channels": 1 if set(modes) <= set(GREY_MODES) else 3, "mean": [0.0], "std": [1.0]}
    settings, is_labelled = settings.with_defaults(usual), every[0][1] is not None
    collection = Collection({}, None, is_labelled, usual, has_picture_targets=is_labelled)
    for split, listed in pairs.items():
        inputs, targets = zip(*(_cropped(given, target, settings) for given, target in listed), strict=True)
        if len({target.shape for target in targets}) > 1:
            raise InputError("the targets are larger than their inputs by different factors. Use one.", ("path",))
        collection.splits[split] = InMemory(
            torch.stack(inputs), torch.stack(targets), names=[str(p) for p, _ in listed]
        )
    return collection


def _cropped(given: Path, target: Path | None, settings: DataSettings) -> tuple[Tensor, Tensor]:
    """Cut the same part out of the middle of both pictures. The target may be larger by a whole factor."""
    assert settings.size
    pixels, (height, width) = to_pixels(open_image(given, white=settings.white), settings.channels), settings.size
    top, left = (pixels.shape[1] - height) // 2, (pixels.shape[2] - width) // 2
    if min(top, left) < 0:
        raise InputError(
            f"{given} is smaller than {height} by {width} pixels. Lower this, or remove the file.", ("size",)
        )
    part = pixels[:, top : top + height, left : left + width].clone()
    if target is None:
        return part, torch.zeros((), dtype=torch.long)
    wanted = to_pixels(open_image(target, white=settings.white), settings.channels)
    factor = wanted.shape[1] // pixels.shape[1]
    if [side // max(factor, 1) for side in wanted.shape[1:]] != list(pixels.shape[1:]):
        raise InputError(f"{target} is not the size of {given}, nor a multiple of it. Check the pair.", ("path",))
    return part, wanted[:, factor * top : factor * (top + height), factor * left : factor * (left + width)].clone()
