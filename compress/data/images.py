"""Reading image files as a viewer shows them."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps
from torch import Tensor

from compress.core.files import write_file
from compress.errors import InputError, first_line

GREY_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L", "I;16N")
_LARGEST_DEFAULT_SIDE = 224


def unreadable(path: Path, error: Exception) -> InputError:
    return InputError(f"cannot read the image {path}: {first_line(error)}. Replace or remove it.")


def open_image(path: Path, at_least: int | None = None) -> Image.Image:
    """An upright, 8-bit grey or sRGB image. What is transparent lies on white."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            if at_least:
                file.draft(None, (at_least, at_least))  # a JPEG can be decoded at a fraction of its size
            return as_shown(ImageOps.exif_transpose(file))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise unreadable(path, error) from None


def as_shown(image: Image.Image) -> Image.Image:
    profile, mode = image.info.get("icc_profile"), "L" if image.mode in GREY_MODES else "RGB"
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, np.float64)
        white = (
            65535
            if image.mode.startswith("I;16")
            else next((w for w in (1, 255, 65535) if values.max() <= w), values.max())
        )
        return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(mode)
    if profile and image.mode in ("RGB", "CMYK"):
        try:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(source):
                return (
                    ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
                )
        except (OSError, ImageCms.PyCMSError):
            pass  # a viewer ignores a broken profile too
    return image.convert(mode)


def to_pixels(image: Image.Image, channels: int | None = None) -> Tensor:
    """As uint8 (channels, height, width)."""
    if channels not in (None, 1, 3):
        raise InputError("images have 1 or 3 channels.", ("channels",))
    array = np.array(image.convert("L" if channels == 1 else "RGB") if channels else image)
    return torch.from_numpy(np.atleast_3d(array)).permute(2, 0, 1)


def to_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())


def usual_format(sizes: Sequence[tuple[int, int]], modes: Sequence[str]) -> tuple[list[int], int]:
    """The [height, width] and channels that suit a set of images with these (width, height) and modes."""
    side = min(_LARGEST_DEFAULT_SIDE, int(np.median([min(size) for size in sizes])))
    is_uniform = len(set(sizes)) == 1 and max(sizes[0]) <= _LARGEST_DEFAULT_SIDE
    return [sizes[0][1], sizes[0][0]] if is_uniform else [side, side], 1 if set(modes) <= set(GREY_MODES) else 3


def fit_image(image: Image.Image, size: list[int], center_crop: float, interpolation: str) -> Image.Image:
    """Resize the largest centred part that has the wanted aspect, or `center_crop` of it."""
    height, width = size
    if image.size == (width, height) and center_crop == 1:
        return image
    zoom = min(image.width / width, image.height / height) * center_crop
    left, top = max(0, (image.width - width * zoom) / 2), max(0, (image.height - height * zoom) / 2)
    return image.resize(
        (width, height), Image.Resampling[interpolation.upper()], (left, top, image.width - left, image.height - top)
    )


def png_bytes(pixels: Tensor) -> bytes:
    content = io.BytesIO()
    to_image(pixels).save(content, "PNG")
    return content.getvalue()


def save_png(pixels: Tensor, path: Path) -> None:
    write_file(path, png_bytes(pixels))
