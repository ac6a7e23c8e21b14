"""Encoding an image file or a trained network as a .siren file, and comparing the result with other formats."""

import logging
import time
from pathlib import Path

from PIL import Image
from torch import Tensor

from compress.codec.container import unpack
from compress.codec.encoder import encode
from compress.codec.rendering import picture_psnr, render
from compress.codec.rivals import Score, rival_scores
from compress.codec.trained import encode_trained, load_trained
from compress.data.images import open_image, to_pixels
from compress.reporting.tables import table

log = logging.getLogger(__name__)
_EXIT_SECONDS = 2.5
_MARGIN = 0.02
_COMPARING_SECONDS_PER_PIXEL = 1.5e-6


def fit_picture(image: Path, bpp: float, deadline: float, steps: int | None, seed: int) -> tuple[bytes, Tensor]:
    """Encode an image file, leaving time before `deadline` to compare and exit. Return the bytes and the picture."""
    picture = to_pixels(open_image(image))
    if image.is_file():  # a pipe can't be read twice
        with Image.open(image) as file:
            if file.has_transparency_data:
                log.warning("A .siren file has no alpha channel, so transparent pixels become white.")
    left = deadline - time.monotonic()
    afterwards = min(_EXIT_SECONDS + _COMPARING_SECONDS_PER_PIXEL * picture[0].numel(), left / 3)
    return encode(picture, bpp, left * (1 - _MARGIN) - afterwards, steps, seed), picture


def code_trained(checkpoint: Path, image: Path | None, bpp: float | None) -> tuple[bytes, Tensor]:
    """Encode a checkpoint's SIREN. Return the bytes, and the picture to measure PSNR against."""
    trained = load_trained(checkpoint, image)
    content = encode_trained(trained, bpp)
    if trained.picture is None:
        log.warning(
            "The run's picture is missing, so PSNR is measured against the network's own output. Name the picture to "
            "measure against it."
        )
        return content, trained.render()
    log.info(f"Before coding, the network's weights give {picture_psnr(trained.picture, trained.render()):.2f} dB.")
    return content, trained.picture


def comparison(content: bytes, picture: Tensor) -> str:
    """Return a table of the size and PSNR of a .siren file, and of the other formats at that size."""
    own = Score(len(content), picture_psnr(picture, render(unpack(content))))
    rows: list[list[object]] = []
    for name, score in {".siren": own, **rival_scores(picture, own.bytes)}.items():
        if score is None:
            rows.append([name, None, None, None, "can't write this picture"])
        else:
            note = "its smallest file" if score.bytes > own.bytes else "better" if score.psnr > own.psnr else ""
            rows.append([name, score.bytes, f"{8 * score.bytes / picture[0].numel():.4f}", f"{score.psnr:.2f}", note])
    return table(["format", "bytes", "bpp", "PSNR (dB)", ""], rows)
