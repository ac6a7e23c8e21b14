"""JPEG, JPEG 2000 and WebP at the size of a `.siren` file, through Pillow."""

import functools
import io
import warnings
from bisect import bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor

from compress.codec.rendering import picture_psnr
from compress.data.images import to_image, to_pixels


class Score(NamedTuple):
    bytes: int
    psnr: float


def _saved(image: Image.Image, kind: str, **options: Any) -> bytes:
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def _by_quality(image: Image.Image, size: int, kind: str, **options: Any) -> bytes:
    @functools.cache
    def at(quality: int) -> bytes:
        return _saved(image, kind, quality=quality, **options)

    return at(max(0, bisect_right(range(101), size, key=lambda quality: len(at(quality))) - 1))


def _jpeg_2000(image: Image.Image, size: int) -> bytes:
    """Encode a raw JPEG 2000 codestream, aiming for at most `size` bytes.

    The encoder's rate control may overshoot a little, so each retry lowers the target by the excess and a margin.
    """
    bands, asked = len(image.getbands()), size
    for attempt in range(5):
        ratio = max(1.0, image.width * image.height * bands / max(asked, 1))
        options = {"irreversible": True, "mct": int(bands == 3), "no_jp2": True, "quality_layers": [ratio]}
        if len(content := _saved(image, "JPEG2000", **options)) <= size:
            break
        asked -= len(content) - size + 4**attempt
    return content


RIVALS: dict[str, Callable[[Image.Image, int], bytes]] = {
    "JPEG": functools.partial(_by_quality, kind="JPEG", optimize=True),
    "JPEG 2000": _jpeg_2000,
    "WebP": functools.partial(_by_quality, kind="WEBP"),
}
_LONGEST_SIDE = {"JPEG": 65_500, "WebP": 16_383}


def rival_score(picture: Tensor, name: str, size: int) -> Score | None:
    """Return the size and PSNR of the format's best file of at most `size` bytes, or else of its smallest file.

    Return None if the format can't write the picture.
    """
    if max(picture.shape) > _LONGEST_SIDE.get(name, max(picture.shape)):
        return None
    try:
        content = RIVALS[name](to_image(picture), size)
    except (OSError, KeyError, ValueError):  # this Pillow was built without the format
        return None
    with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content)) as decoded:
        return Score(len(content), picture_psnr(picture, to_pixels(decoded, len(picture))))


def rival_scores(picture: Tensor, size: int) -> dict[str, Score | None]:
    return {name: rival_score(picture, name, size) for name in RIVALS}
