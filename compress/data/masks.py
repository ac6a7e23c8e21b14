"""Data for segmentation: `images/` and `masks/` with matching stems, and drawn shapes to try it on."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from compress.answers.mask import UNLABELLED_PIXEL
from compress.config.data import DataSettings
from compress.core.devices import seeded
from compress.core.resizing import resize_picture
from compress.data.folders import image_folder, passed_over, with_images
from compress.data.images import opened, size_and_mode, upright, with_usual_format
from compress.data.layout import images_below, split_folders, subfolders
from compress.data.sources import Collection, InMemory
from compress.errors import InputError


def masked_folder(settings: DataSettings, known: list[str] | None) -> Collection:
    folders = split_folders(settings)
    if not subfolders(folders["train"]):  # a trained model can be judged on images alone
        return image_folder(settings, known)
    pairs = {split: _pairs(folder) for split, folder in folders.items()}
    sizes, modes = zip(*(size_and_mode(image) for split in pairs.values() for image in split), strict=True)
    settings = with_usual_format(settings, sizes, modes)
    masks = {split: torch.stack([_read(*pair, settings) for pair in found.items()]) for split, found in pairs.items()}
    values = {value for stack in masks.values() for value in stack.unique().tolist()}
    if values == {0, UNLABELLED_PIXEL}:  # black and white
        masks, values = {split: stack.clamp_(max=1) for split, stack in masks.items()}, {0, 1}
    count = max(values - {UNLABELLED_PIXEL}, default=0) + 1
    # Numbers with gaps are some of the model's own classes. Without gaps, they are classes of their own.
    has_gaps = len(values - {UNLABELLED_PIXEL}) < count
    labels = (
        known if known and not settings.classes and (count == len(known) or (has_gaps and count < len(known))) else None
    )
    collection = Collection({}, labels or [str(number) for number in range(count)])
    collection.passed_over = passed_over(settings, (p for found in pairs.values() for p in (*found, *found.values())))
    return with_images(collection, {split: list(found) for split, found in pairs.items()}, masks, settings)


def _pairs(folder: Path) -> dict[Path, Path]:
    if not ((folder / "images").is_dir() and (folder / "masks").is_dir()):
        raise InputError(f"segmentation needs the folders images and masks in {folder}.", ("path",))
    images, masks = (
        {path.relative_to(folder / name).with_suffix(""): path for path in images_below(folder / name)}
        for name in ("images", "masks")
    )
    if alone := sorted(images.keys() ^ masks.keys()):
        lacking = "mask" if alone[0] in images else "image"
        raise InputError(f"{(images | masks)[alone[0]]} has no {lacking} of the same stem. Add one.", ("path",))
    if not images:
        raise InputError(f"{folder / 'images'} has no images.", ("path",))
    return {image: masks[stem] for stem, image in images.items()}


def _read(image: Path, mask: Path, settings: DataSettings) -> Tensor:
    with opened(mask) as file:
        picture, is_lossy = upright(file), file.format == "JPEG"
    if picture.size != (size := size_and_mode(image)[0]):
        raise InputError(f"{mask} has {picture.size} pixels, but its image {size}. Resize or turn it.", ("path",))
    if is_lossy:
        raise InputError(f"{mask} is a JPEG, which blurs class numbers. Save masks as PNG.", ("path",))
    return mask_pixels(picture, settings, str(mask))


def mask_pixels(mask: Image.Image, settings: DataSettings, name: str = "a mask") -> Tensor:
    """Return a mask's class numbers (its grey levels or palette indices), cropped and resized as its image is."""
    values = np.atleast_3d(np.asarray(mask))[..., : 1 if mask.mode == "LA" else 3].astype(np.int64)
    if (values != values[..., :1]).any() or values.max() > UNLABELLED_PIXEL:
        raise InputError(f"{name} has colours, not class numbers up to 255. Save it as a grey or palette PNG.")
    mask = Image.fromarray(values[..., 0].astype(np.uint8))
    if settings.size:
        mask = resize_picture(mask, settings, "nearest", UNLABELLED_PIXEL)
    return torch.from_numpy(np.array(mask))


def shapes(settings: DataSettings) -> Collection:
    """Generate images of a disc and a square on noise, with masks. Colours are random, so only the shapes differ."""
    generator, count, side = seeded("shapes"), 1200, 32
    grid = torch.stack(torch.meshgrid(torch.arange(side), torch.arange(side), indexing="ij"))
    images, masks = torch.zeros(count, 3, side, side), torch.zeros(count, side, side, dtype=torch.uint8)
    for label, norm in ((1, 2), (2, torch.inf)):
        centres = 6 + (side - 12) * torch.rand(count, 2, 1, 1, generator=generator)
        inside = (grid - centres).norm(norm, dim=1) < 4 + 3 * torch.rand(count, 1, 1, generator=generator)
        images = torch.where(inside[:, None], 60 + 140 * torch.rand(count, 3, 1, 1, generator=generator), images)
        masks[inside] = label
    images += 55 * torch.rand(images.shape, generator=generator)
    return Collection({"train": InMemory(images.to(torch.uint8), masks)}, ["background", "disc", "square"])
