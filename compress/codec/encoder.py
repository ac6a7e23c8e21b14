"""From a picture to the bytes of a file: plan, train under the rate policies, and make sure of the size."""

import logging
import math
import time

import torch
from torch import Tensor

from compress.codec.container import boundary, pack
from compress.codec.model import LEARNING_RATE, CodecSiren
from compress.codec.network import MAX_MAGNITUDE, LimitError, byte_budget
from compress.codec.pacing import TIMELINE, PacedScheduler
from compress.codec.planning import layout_for, minimum_bytes, plan_seconds, plan_steps
from compress.codec.policies import GradualRounding, RateControl
from compress.codec.task import PixelSampling
from compress.config.times import Window
from compress.config.training import TrackSettings, TrainSettings
from compress.core.devices import keep_freed_memory, seeded
from compress.core.samples import Samples
from compress.errors import InputError
from compress.training.loop import Trainer
from compress.training.metrics_log import MetricsLog

log = logging.getLogger(__name__)
_ROUNDING_FROM = "80%"
_PROGRESS_LINES = 10
_PACKING_SECONDS = 0.2


def encode(picture: Tensor, bpp: float, seconds: float = 120.0, steps: int | None = None, seed: int = 0) -> bytes:
    """A file of at most `bpp` bits a pixel, for uint8 (channels, height, width).

    `seconds` leaves time to decode the file once. `steps` takes its place, and makes the result repeatable.
    """
    deadline = time.monotonic() + seconds
    _check(picture, steps)
    budget = byte_budget(bpp, picture[0].numel(), minimum_bytes(picture.shape))
    keep_freed_memory()
    effort = plan_steps(picture.shape, budget) if steps else plan_seconds(picture.shape, budget, seconds)
    layout = effort.layout
    if layout.parameters < plan_steps(picture.shape, budget).layout.parameters / 2:
        log.warning("The time allows only a network too small to use this rate well. More --seconds would help.")
    log.info(
        f"Fitting {len(layout.units)} sine layers of {layout.units[0]} units into {budget:,} bytes, "
        f"with {effort.batch_size:,} pixels a step in {str(effort.dtype).removeprefix('torch.')}."
    )
    offset = (torch.from_numpy(picture.numpy().mean((1, 2))) / 255).half().tolist()
    model = CodecSiren(layout, offset, seeded(seed, "weights"))
    task = PixelSampling(picture, model, effort.batch_size, effort.dtype, seed)
    weights = _train(model, task, budget, deadline - 1.25 * effort.rendering_seconds - _PACKING_SECONDS, steps)
    return pack_within(model, weights, budget)


def _check(picture: Tensor, steps: int | None) -> None:
    if picture.dtype != torch.uint8 or picture.ndim != 3 or len(picture) not in (1, 3) or not picture.numel():
        raise InputError("the picture must be a uint8 tensor of (channels, height, width), with 1 or 3 channels.")
    if steps is not None and not 1 <= steps <= TIMELINE.total:
        raise InputError(f"the number of steps must be from 1 to {TIMELINE.total:,}, but is {steps}.")
    try:
        layout_for(picture.shape, 0).check_limits()
    except LimitError as error:
        raise InputError(f"the picture has {error}. Scale it down, or cut it into parts.") from None


def _train(model: CodecSiren, task: PixelSampling, budget: int, deadline: float, steps: int | None) -> Tensor:
    """Returns the weights, as they were before each was rounded."""
    rounding = GradualRounding(model, budget, Window(TIMELINE.steps(_ROUNDING_FROM), TIMELINE.total))
    rate = RateControl(rounding, Window(0, TIMELINE.total))
    scheduler = PacedScheduler([rounding, rate], Samples(model, task.example()), deadline, steps)
    optimizer = {"name": "muon", "lr": LEARNING_RATE, "momentum": 0.9, "include_first": True}
    settings = TrainSettings.parse({"optimizer": optimizer, "lr_schedule": {"name": "linear", "warmup": "3%"}})
    metrics_log, lines = MetricsLog(None, "encode", 0), 0
    trainer = Trainer(model, task, scheduler, settings, TrackSettings(keep=1), metrics_log)
    metrics_log.open(0, 0.0)
    try:
        for done in trainer.steps():
            if (due := done * _PROGRESS_LINES // TIMELINE.total) > lines:
                lines, decibels = due, -10 * math.log10(max(task.mse, 1e-10))
                log.info(
                    f"{done / TIMELINE.total:.0%}, step {scheduler.steps_taken:,}: "
                    f"about {decibels:.1f} dB in {rate.bytes:,.0f} bytes"
                )
    finally:
        metrics_log.close()
    return rounding.unrounded()


def pack_within(model: CodecSiren, weights: Tensor, budget: int) -> bytes:
    """If the real file is too long, the closest calls are rounded towards zero instead, and at worst all weights."""

    def packed(shrink: float) -> bytes:
        return pack(model.coded(weights, shrink=shrink))

    if len(content := packed(0)) > budget:
        content = packed(boundary(lambda shrink: len(packed(shrink)) <= budget, 1e3 * MAX_MAGNITUDE, 1e-6))
    if len(content) > budget:
        raise InputError(f"this network needs {len(content):,} bytes even without weights. Raise --bpp.")
    return content
