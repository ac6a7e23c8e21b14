"""Bringing a picture to a model's input size, in one step or pixel for pixel as the model's own library does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.nn import functional as F

from compress.config.data import DataSettings

LETTERBOX_FILL = 114
"""YOLO models are trained with this grey around their pictures."""
_TORCH_MODES = {"bilinear": "bilinear", "bicubic": "bicubic", "nearest": "nearest-exact"}


def resize_picture(image: Image.Image, settings: DataSettings, interpolation: str, fill: Any = 0) -> Image.Image:
    """Return the picture at `settings.size`. `fill` is the colour of any padding."""
    assert settings.size
    share, mode = settings.center_crop or 1, settings.crop_mode
    if mode == "letterbox":
        canvas = Image.new(image.mode, (settings.size[1], settings.size[0]), fill)
        canvas.paste(image.resize(letterbox_size(image.size, settings.size), Image.Resampling[interpolation.upper()]))
        return canvas
    if settings.resizing in (None, "direct"):
        return fit_image(image, settings.size, share, interpolation, mode, fill)
    size = _resized_size(image.size, size_before_crop(settings.size, share), mode)
    in_transformers = settings.resizing == "transformers"
    if in_transformers and interpolation in _TORCH_MODES:
        image = _resize_in_torch(image, size, interpolation)
    else:
        image = image.resize(size, Image.Resampling[interpolation.upper()])
    wanted = settings.size[1], settings.size[0]
    left, top = (_margin(side - kept, in_transformers) for side, kept in zip(size, wanted, strict=True))
    canvas = Image.new(image.mode, wanted, fill if mode == "border" else 0)
    canvas.paste(image, (-left, -top))
    return canvas


def letterbox_size(size: tuple[int, int], target: Sequence[int]) -> tuple[int, int]:
    """Return the (width, height) at which a picture of that size just fits into a target of [height, width]."""
    zoom = min(target[1] / size[0], target[0] / size[1])
    return max(1, round(size[0] * zoom)), max(1, round(size[1] * zoom))


def size_before_crop(size: Sequence[int], center_crop: float) -> list[int]:
    """Return the [height, width] whose centre crop by this fraction is `size`. The epsilon absorbs rounding error."""
    return [int(side / center_crop + 1e-6) for side in size]


def _resized_size(size: tuple[int, int], target: list[int], mode: str | None) -> tuple[int, int]:
    """Return the (width, height) that covers the target, fits inside it for `border`, or equals it for `squash`."""
    (width, height), (target_height, target_width) = size, target
    if mode == "squash":
        return target_width, target_height
    if mode != "border" and target_height == target_width:
        return int(target_width * width / min(size)), int(target_height * height / min(size))
    zoom = (max if mode == "border" else min)(width / target_width, height / target_height)
    return max(1, round(width / zoom)), max(1, round(height / zoom))


def _margin(excess: int, rounds_down: bool) -> int:
    """Return how many pixels to cut from the left or the top. A negative number pads."""
    if excess < 0:
        return int(excess / 2)
    return excess // 2 if rounds_down else round(excess / 2)


def _resize_in_torch(image: Image.Image, size: tuple[int, int], interpolation: str) -> Image.Image:
    """Resize in torch, as transformers does. Some pixels then differ from Pillow's result by a few levels."""
    pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None]
    resized = resize_tensors(pixels, size[::-1], interpolation)
    return Image.fromarray(resized[0].permute(1, 2, 0).squeeze(2).numpy())


def resize_tensors(images: torch.Tensor, size: Sequence[int], interpolation: str) -> torch.Tensor:
    """Stretch a batch to [height, width]. Bicubic stands in for Lanczos, which GPUs lack."""
    mode = _TORCH_MODES.get(interpolation, "bicubic")
    return F.interpolate(images, list(size), mode=mode, antialias=interpolation != "nearest")


def fit_image(
    image: Image.Image, size: list[int], center_crop: float, interpolation: str, mode: str | None = None, fill: Any = 0
) -> Image.Image:
    """Resize the largest centred part that has the wanted aspect, or `center_crop` of it, in one step."""
    height, width = size
    if image.size == (width, height) and center_crop == 1:
        return image
    if mode == "border":
        zoom = max(image.width / width, image.height / height)
        image = ImageOps.pad(image, (round(width * zoom), round(height * zoom)), Image.Resampling.NEAREST, fill)
    zoom = min(image.width / width, image.height / height)
    kept = image.size if mode == "squash" else (width * zoom, height * zoom)
    left, top = (max(0, (whole - part * center_crop) / 2) for whole, part in zip(image.size, kept, strict=True))
    box = (left, top, image.width - left, image.height - top)
    return image.resize((width, height), Image.Resampling[interpolation.upper()], box)


def draft_side(size: Sequence[int], center_crop: float) -> int:
    """Return the side down to which `direct` resizing lets a JPEG be decoded, which is much quicker for large ones."""
    return 2 * round(max(size) / center_crop)
