"""Translating a transformers image processor into values for a recipe's `data` block.

Each model family has its own rules for resizing and scaling, so the values are inferred from the processor's outputs on
test images.
"""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from compress.config.data import DataSettings
from compress.core.resizing import resize_picture

log = logging.getLogger(__name__)
_PROBE_SHAPE = (217, 301)
"""The shape of the test image. Its sides are odd and unequal, so that it shows how a crop is rounded."""
_MOST_LEVELS_APART = 2.5
"""The tolerance, in 8-bit levels, for matching the processor, which may round between its steps. On a noise image, a
wrong crop differs by dozens of levels."""
INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
"""Maps Pillow's resampling codes, which processors use, to the names of the interpolations."""


def processor_settings(processor: Any, channels: int) -> dict[str, Any]:
    """Return the processor's `data` settings. `resizing` is `transformers` only if they reproduce the processor."""
    mode = "L" if channels == 1 else "RGB"
    plain = _processed(processor, [Image.new(mode, (64, 64), colour) for colour in ("black", "white")])
    black, white = plain[:, :, plain.shape[2] // 2, plain.shape[3] // 2]
    settings = {
        "size": list(plain.shape[2:]),
        "mean": (black / (black - white)).round(6).tolist(),
        "std": (1 / (white - black)).round(6).tolist(),
        "interpolation": INTERPOLATIONS.get(getattr(processor, "resample", 2), "bilinear"),
    }
    noise = np.random.default_rng(0).integers(0, 256, (*_PROBE_SHAPE, channels), np.uint8)
    probe = Image.fromarray(noise.squeeze())
    levels = 255 * (_processed(processor, [probe])[0].transpose(1, 2, 0) - black) / (white - black)
    if getattr(processor, "do_flip_channel_order", False):
        settings["channel_order"], levels = "bgr", levels[..., ::-1]
    for crop in _possible_crops(processor, plain.shape[2]):
        candidate = DataSettings.model_construct(size=settings["size"], resizing="transformers", **crop)
        ours = np.atleast_3d(np.asarray(resize_picture(probe, candidate, str(settings["interpolation"]))))
        if ours.shape == levels.shape and np.abs(ours - levels).max() < _MOST_LEVELS_APART:
            return settings | crop | {"resizing": "transformers"}
    if hasattr(processor, "post_process_object_detection"):  # A crop would cut objects off.
        log.info(f"The file takes one size, so pictures are stretched to {plain.shape[3]}×{plain.shape[2]} pixels.")
        return settings | {"center_crop": 1.0, "crop_mode": "squash"}
    log.warning(
        f"{type(processor).__name__} resizes pictures in a way that can't be reproduced at one input size. They are "
        f"cropped to {plain.shape[3]}×{plain.shape[2]} pixels instead. data.size and data.crop_mode change that."
    )
    return settings | {"center_crop": 1.0, "crop_mode": "center"}


def _processed(processor: Any, pictures: list[Image.Image]) -> np.ndarray:
    return np.asarray(processor(pictures, return_tensors="pt")["pixel_values"].double().numpy())


def _possible_crops(processor: Any, height: int) -> Iterator[dict[str, Any]]:
    """Yield the crop settings that might reproduce the processor.

    Processors resize to their `size`, or to size / `crop_pct` as ConvNeXt does, or to size * 256/224 as LeViT does.
    """
    sizes = dict(processor.size or {})
    edge = sizes.get("height") or sizes.get("shortest_edge") or height
    enlarged = int(edge / (getattr(processor, "crop_pct", None) or 1)), int(256 / 224 * edge)
    for resized in dict.fromkeys(side for side in (edge, *enlarged) if side >= height):
        for mode in ("center", "squash"):
            yield {"center_crop": height / resized, "crop_mode": mode}
