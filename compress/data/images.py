"""Reading image files as a viewer shows them."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps
from torch import Tensor

from compress.config.data import DataSettings
from compress.core.files import write_file
from compress.errors import InputError, first_line

GREY_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L", "I;16N")
_LARGEST_DEFAULT_SIDE = 224


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            yield file
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {first_line(error)}. Replace or remove it.") from None


def size_and_mode(path: Path) -> tuple[tuple[int, int], str]:
    with opened(path) as file:
        return file.size, file.mode


def open_image(path: Path, at_least: int | None = None) -> Image.Image:
    """An upright, 8-bit grey or sRGB image. What is transparent lies on white."""
    with opened(path) as file:
        if at_least:
            file.draft(None, (at_least, at_least))  # a JPEG can be decoded at a fraction of its size
        return as_shown(ImageOps.exif_transpose(file))


def as_shown(image: Image.Image) -> Image.Image:
    profile, mode = image.info.get("icc_profile"), "L" if image.mode in GREY_MODES else "RGB"
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, np.float64)
        whites = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
        white = next((white for white in whites if values.max() <= white), values.max())
        return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(mode)
    if profile and image.mode in ("RGB", "CMYK"):
        with suppress(OSError, ImageCms.PyCMSError):  # a viewer ignores a broken profile too
            source, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            if "sRGB" not in ImageCms.getProfileDescription(source):
                return ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    return image.convert(mode)


def to_pixels(image: Image.Image, channels: int | None = None) -> Tensor:
    """As uint8 (channels, height, width)."""
    if channels not in (None, 1, 3):
        raise InputError("images have 1 or 3 channels.", ("channels",))
    array = np.array(image.convert("L" if channels == 1 else "RGB") if channels else image)
    return torch.from_numpy(np.atleast_3d(array)).permute(2, 0, 1)


def to_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())


def with_usual_format(settings: DataSettings, sizes: Sequence[tuple[int, int]], modes: Sequence[str]) -> DataSettings:
    """Fill in the size and channels that suit a set of images with these (width, height) and modes."""
    side = min(_LARGEST_DEFAULT_SIDE, int(np.median([min(size) for size in sizes])))
    is_uniform = len(set(sizes)) == 1 and max(sizes[0]) <= _LARGEST_DEFAULT_SIDE
    size = [sizes[0][1], sizes[0][0]] if is_uniform else [side, side]
    return settings.with_defaults({"size": size, "channels": 1 if set(modes) <= set(GREY_MODES) else 3})


def fitted_pixels(image: Image.Image, settings: DataSettings) -> Tensor:
    if settings.size:
        image = image.convert("RGB") if settings.channels == 3 else image
        mean = [round(255 * value) for value in settings.mean or [0]]
        fill = tuple(mean) if len(mean) == len(image.getbands()) else (mean[0],) * len(image.getbands())
        how = settings.interpolation or "bilinear"
        image = fit_image(image, settings.size, settings.center_crop or 1, how, settings.crop_mode, fill)
    return to_pixels(image, settings.channels)


def fit_image(
    image: Image.Image, size: list[int], center_crop: float, interpolation: str, mode: str | None = None, fill: Any = 0
) -> Image.Image:
    """Resize the largest centred part that has the wanted aspect, or `center_crop` of it. The modes are timm's."""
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


def png_bytes(pixels: Tensor) -> bytes:
    content = io.BytesIO()
    to_image(pixels).save(content, "PNG")
    return content.getvalue()


def save_png(pixels: Tensor, path: Path) -> None:
    write_file(path, png_bytes(pixels))
