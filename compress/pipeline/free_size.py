"""Exporting an image-to-image model with a dynamic height and width, where the model allows it."""

import logging
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

from compress.config.exporting import ExportSettings
from compress.core.probes import runs_on
from compress.errors import first_line
from compress.exporting.errors import FreeAxisError
from compress.exporting.exporter import deployable, write_checked

log = logging.getLogger(__name__)
_USUAL_MULTIPLES = (1, 2, 4, 8, 16, 32, 64)
"""A network that downsamples n times by 2 may need a height and width that are multiples of 2ⁿ."""


def size_multiple(model: nn.Module, example: Tensor) -> int | None:
    """Return the smallest step by which the picture can grow, or None if the model takes only this size."""
    for step in _USUAL_MULTIPLES:
        rows, columns = (torch.arange(side + step) % side for side in example.shape[2:])
        if runs_on(model, example[:1, :, rows][..., columns]):
            return step
    return None


def with_free_size(model: nn.Module, example: Tensor, axes: list[int], settings: ExportSettings) -> ExportSettings:
    """Return the settings with these axes free if a trial export passes its checks, and else with them fixed."""
    free = settings.model_copy(update={"free_axes": {"input": axes}})
    with tempfile.TemporaryDirectory() as folder:
        try:
            write_checked(deployable(model, example), example, Path(folder, "trial.onnx"), free, {})
        except FreeAxisError as error:
            log.warning(f"The file takes pictures of one size only, because {first_line(error)}")
            return settings.model_copy(update={"free_axes": {"input": []}})
    return free
