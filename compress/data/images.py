"""Reading image files as a viewer shows them."""

import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageCms
from PIL.ExifTags import Base
from torch import Tensor

from compress.config.data import DataSettings
from compress.config.text import file_kind
from compress.core.files import write_file
from compress.core.resizing import LETTERBOX_FILL, resize_picture
from compress.errors import InputError, first_line

GREY_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L", "I;16N")
_LARGEST_DEFAULT_SIDE = 224
_T = Image.Transpose
_QUARTER_TURNS = (_T.TRANSPOSE, _T.ROTATE_270, _T.TRANSVERSE, _T.ROTATE_90)
_TURNS = dict(enumerate((_T.FLIP_LEFT_RIGHT, _T.ROTATE_180, _T.FLIP_TOP_BOTTOM, *_QUARTER_TURNS), start=2))
"""The transposition that makes an image upright, for each EXIF orientation."""


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Open an image file, and turn any failure to read it into an InputError."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            yield file
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        kind = file_kind(path) if path.is_file() else "an image"
        problem = first_line(error) if kind == "an image" else f"it seems to be {kind}"
        raise InputError(f"cannot read the image {path}: {problem}. Replace or remove it.") from None


def _turn(file: Image.Image) -> Image.Transpose | None:
    """Return the transposition that the EXIF orientation asks for, or None.

    Pillow turns a TIFF itself. A broken tag is ignored, as a viewer ignores it.
    """
    with suppress(Exception):  # damaged EXIF fails in many ways
        # The base class's getexif is called, since a PNG's override would decode the pixels.
        return None if file.format == "TIFF" else _TURNS.get(Image.Image.getexif(file).get(Base.Orientation, 1))
    return None


def upright(file: Image.Image) -> Image.Image:
    """Return a copy of the image with its EXIF orientation applied.

    `exif_transpose` is avoided because it rewrites the other tags, which fails on a tag of an unexpected type.
    """
    return file.copy() if (turn := _turn(file)) is None else file.transpose(turn)


def size_and_mode(path: Path) -> tuple[tuple[int, int], str]:
    """Return the (width, height) and the mode of the upright image, reading only its header."""
    with opened(path) as file:
        return (file.height, file.width) if _turn(file) in _QUARTER_TURNS else file.size, file.mode


def open_image(path: Path, at_least: int | None = None, white: float | None = None) -> Image.Image:
    """Read an image as upright, 8-bit grey or sRGB. Transparent parts are composited onto white."""
    with opened(path) as file:
        if at_least:
            file.draft(None, (at_least, at_least))  # a JPEG can be decoded at a fraction of its size
        return as_shown(upright(file), white or white_of(file))


def is_deep(mode: str) -> bool:
    """Tell whether a Pillow mode has more than 8 bits per channel."""
    return mode.startswith(("I", "F"))


def white_of(image: Image.Image) -> float | None:
    """Return the pixel value that means white in an image of more than 8 bits, and None for other images.

    PNG and PGM define it. For other formats it is the lowest usual maximum that covers the image's values, such as 4095
    for 12-bit data stored in 16 bits.
    """
    if not is_deep(image.mode):
        return None
    if image.format in ("PNG", "PPM") and image.mode != "F":
        return 65535.0
    values = np.asarray(image)
    highest = float(values.max(where=np.isfinite(values), initial=0))
    whites = (1, 255, 4095, 65535) if image.mode == "F" else (255, 1023, 4095, 16383, 65535)
    # Filters overshoot a float image's white a little.
    return float(next((white for white in whites if highest <= white * (1.25 if image.mode == "F" else 1)), highest))


def white_of_files(paths: Iterable[Path]) -> float | None:
    """Return one white level for all the files, so that a dark image stays darker than a bright one."""
    whites = []
    for path in paths:
        with opened(path) as file:
            whites.append(white_of(file))
    return max(filter(None, whites), default=None)


def as_shown(image: Image.Image, white: float | None = None) -> Image.Image:
    """Convert an image to 8-bit grey or sRGB. Apply its ICC profile, and composite any transparency onto white."""
    profile, mode = image.info.get("icc_profile"), "L" if image.mode in GREY_MODES else "RGB"
    if is_deep(image.mode):
        values = np.nan_to_num(np.asarray(image, np.float64) / (white or white_of(image) or 1))
        image = Image.fromarray((255 * values.clip(0, 1)).round().astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode != "CMYK":
        image = image.convert(mode) if alpha is None else image.convert("RGBA").convert(mode)
    if isinstance(profile, bytes) and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    image = image.convert(mode)
    return image if alpha is None else Image.composite(image, Image.new(mode, image.size, "white"), alpha)


@lru_cache(16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from an ICC profile to sRGB.

    Return None if the profile barely changes any colour, whatever its name, or is broken, which a viewer ignores too.
    """
    with suppress(OSError, ImageCms.PyCMSError):
        source, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        # Little CMS's shortcut for 8 bits is coarse in the shadows of a grey profile.
        flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
        transform = ImageCms.buildTransform(source, srgb, mode, "RGB", flags=flags)
        probe = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)).convert(mode)
        change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
        return transform if np.abs(change).max() > 2 else None
    return None


def to_pixels(image: Image.Image, channels: int | None = None) -> Tensor:
    """Return the image as a uint8 tensor of (channels, height, width)."""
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
    """Return the image as a uint8 tensor, with the size and channels that the settings ask for."""
    if settings.size:
        image = image.convert("RGB") if settings.channels == 3 else image
        mean = [round(255 * value) for value in settings.mean or [0]]
        if settings.crop_mode == "letterbox":
            mean = [LETTERBOX_FILL if settings.fill is None else settings.fill]
        fill = tuple(mean) if len(mean) == len(image.getbands()) else (mean[0],) * len(image.getbands())
        image = resize_picture(image, settings, settings.interpolation or "bilinear", fill)
    return to_pixels(image, settings.channels)


def png_bytes(pixels: Tensor) -> bytes:
    content = io.BytesIO()
    to_image(pixels).save(content, "PNG")
    return content.getvalue()


def save_png(pixels: Tensor, path: Path) -> None:
    write_file(path, png_bytes(pixels))
