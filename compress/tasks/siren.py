"""The task of fitting one image with a network, such as a SIREN, that maps a pixel's coordinates to its colour."""

from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compress.answers.evaluation import Predictor
from compress.answers.picture import psnr
from compress.answers.values import Values
from compress.config.data import DataSettings
from compress.core.answer import AnswerContext
from compress.core.devices import seeded
from compress.core.modules import predict
from compress.core.plans import Numbers, PendingBatch
from compress.core.resizing import fit_image
from compress.core.samples import Batch
from compress.data.images import open_image, png_bytes, save_png, to_pixels
from compress.data.standard import SAMPLES
from compress.errors import InputError
from compress.tasks.fidelity import ssim
from compress.tasks.task import Parts, Task

_TILE = 8192
_LARGEST_TABLE = 1 << 22


def centres(indices: Tensor, extent: int) -> Tensor:
    """Return the coordinates of pixel centres along a side of `extent` pixels, which spans -1 to 1."""
    return (2 * indices + 1) / extent - 1


def coordinates(numbers: Tensor, height: int, width: int) -> Tensor:
    """Return the (row, column) coordinates in -1..1 of pixels that are numbered row by row."""
    return torch.stack([centres(numbers // width, height), centres(numbers % width, width)], dim=1)


def to_levels(outputs: Tensor) -> Tensor:
    """Map outputs in -1..1 to the whole numbers 0..255 that an image file holds."""
    return outputs.float().mul(127.5).add_(127.5).round_().clamp_(0, 255)


@torch.no_grad()
def in_tiles(levels_of: Callable[[Tensor], Tensor], height: int, width: int, tile: int) -> Tensor:
    """Build a uint8 image of (channels, height, width) by calling `levels_of` on `tile` pixel numbers at a time."""
    pixels, image = height * width, torch.empty(0)
    for start in range(0, pixels, tile):
        levels = levels_of(torch.arange(start, min(start + tile, pixels)))
        image = image if start else torch.empty(pixels, levels.shape[1], dtype=torch.uint8)
        image[start : start + tile] = levels
    return image.view(height, width, -1).permute(2, 0, 1)


def render(predict: Predictor, height: int, width: int) -> Tensor:
    return in_tiles(lambda numbers: to_levels(predict(coordinates(numbers, height, width))), height, width, _TILE)


class _Pixels(Values):
    """A SIREN's answer is a picture, which it gives as the colours of single pixels."""

    kind = "image"
    summary = "a picture, pixel by pixel"
    row_name = "pixels"


class ImageFitting(Task):
    """Fits a model to one image. Every split consists of all its pixels."""

    metric = "psnr"
    higher_is_better = True

    def __init__(self, settings: DataSettings, seed: int, device: torch.device) -> None:
        if settings.name != "image":
            raise InputError("task: siren fits one picture. Use `name: image`, with its file as path.", ("name",))
        image = open_image(Path(settings.path or SAMPLES / "cat.png"))
        self.image = to_pixels(
            fit_image(image, settings.size, 1, "bicubic") if settings.size else image, settings.channels
        )
        self.seed, self.device, self.settings = seed, device, settings
        self.channels, self.height, self.width = self.image.shape
        self.levels = self.image.flatten(1).t().contiguous().to(device)
        self.batch_size = min(settings.batch_size or len(self.levels), len(self.levels))
        self.trains_on_validation_batch = self.batch_size == len(self.levels)
        self._whole: Batch | None = None
        if self.trains_on_validation_batch or len(self.levels) <= _LARGEST_TABLE:
            self._whole = self._pixels({"ids": torch.arange(len(self.levels), device=device)})

    def _pixels(self, numbers: Numbers, _: Batch | None = None) -> Batch:
        ids = numbers["ids"]
        if self._whole:
            return Batch(self._whole.inputs.index_select(0, ids), self._whole.targets.index_select(0, ids), ids)
        return Batch(coordinates(ids, self.height, self.width), self.levels[ids] / 127.5 - 1, ids)

    def size_of(self, split: str) -> int:
        return len(self.levels)

    def _pending(self, split: str, requests: Iterable[tuple[Any, int | None]]) -> Iterator[PendingBatch]:
        return (PendingBatch.of().then(self._pixels, ids=np.asarray(positions)) for positions, _ in requests)

    def steps(self, first: int, stop: int, parts: int = 1, mine: range = range(1)) -> Iterator[Parts]:
        if self._whole and self.trains_on_validation_batch and parts == 1:
            return repeat([(PendingBatch.of(self._whole), 1.0)], stop - first)
        return super().steps(first, stop, parts, mine)

    def samples(self) -> Iterator[Batch]:
        order = torch.randperm(len(self.levels), generator=seeded(self.seed, "samples"))
        return self.load("train", ((piece, None) for piece in order.split(min(self.batch_size, _TILE))))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(outputs.float(), targets)

    def measure(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return the squared errors on a 0..1 scale, after clamping and rounding the pixels as for saving."""
        return {"mse": F.mse_loss(to_levels(outputs).div_(127.5).sub_(1), targets, reduction="none").div_(4)}

    def summarize(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"psnr": psnr(means["mse"]), **means}

    def model_facts(self) -> dict[str, Any]:
        return {"out_channels": self.channels}

    def read_model(self, model: Predictor) -> None:
        self.answer = _Pixels(AnswerContext())

    def chance(self) -> float:
        return float(psnr((self.levels[:: 1 + len(self.levels) // 2**20] / 255).var(0).nanmean()))

    def check_model(self, model: nn.Module) -> None:
        if (shape := list(predict(model, self.example())[0].shape)) != [2, self.channels]:
            message = f"for 2 coordinates the model gives {shape}, but this image has {self.channels} channels."
            raise InputError(message, ("model",))

    def metadata(self) -> dict[str, Any]:
        halves = [0.5] * self.channels
        return {"mean": halves, "std": halves, "labels": None, "size": [self.height, self.width], "answer": "image"}

    def conclude(self, predict: Predictor, folder: Path, file_bytes: int) -> dict[str, float]:
        reconstruction = render(predict, self.height, self.width)
        save_png(reconstruction, folder / "reconstruction.png")
        return {"ssim": ssim(reconstruction, self.image), "bpp": 8 * file_bytes / len(self.levels)}

    def pictures(self, folder: Path) -> dict[str, bytes]:
        reconstruction = to_pixels(open_image(folder / "reconstruction.png"))
        error = (reconstruction.short() - self.image).abs().mul(4).clamp(max=255).to(torch.uint8)
        stride = -(-max(self.height, self.width) // 1024)
        shown = {"Original": self.image, "Reconstruction": reconstruction, "Error × 4": error}
        return {caption: png_bytes(pixels[:, ::stride, ::stride]) for caption, pixels in shown.items()}
