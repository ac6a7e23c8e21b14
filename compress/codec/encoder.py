"""Encoding a picture: choose a network, train it under rate control, and pack it within the byte budget."""

import logging
import math
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from compress.codec.container import boundary, pack
from compress.codec.model import LEARNING_RATE, CodecSiren
from compress.codec.network import MAX_MAGNITUDE, LimitError, byte_budget
from compress.codec.planning import layout_for, minimum_bytes, plan_seconds, plan_steps, shortfall
from compress.codec.policies import GradualRounding, RateControl
from compress.codec.sampling import PixelSampling
from compress.config.times import Timeline, Window
from compress.config.training import TrainSettings
from compress.core.devices import seeded
from compress.core.heap import keep_freed_memory
from compress.core.samples import Samples
from compress.errors import InputError
from compress.scheduling.scheduler import PolicyScheduler
from compress.training.muon import Muon
from compress.training.step import Step

log = logging.getLogger(__name__)
_TIMELINE = Timeline(1, 10**9)
"""The schedule counts in "moments", billionths of the run, because the number of steps is not known in advance."""
_FEWEST_STEPS = 100
_ROUNDING_FROM = "80%"
_PROGRESS_LINES = 10
_PACKING_SECONDS = 0.2


def encode(picture: Tensor, bpp: float, seconds: float = 120.0, steps: int | None = None, seed: int = 0) -> bytes:
    """Encode a uint8 (channels, height, width) picture as a file of at most `bpp` bits per pixel.

    The time limit `seconds` includes time to decode the file once. If `steps` is given, it replaces the time limit and
    makes the result reproducible.
    """
    deadline = time.monotonic() + seconds
    _check(picture, steps)
    budget = byte_budget(bpp, picture[0].numel(), minimum_bytes(picture.shape))
    keep_freed_memory()
    effort = plan_steps(picture.shape, budget) if steps else plan_seconds(picture.shape, budget, seconds)
    layout = effort.layout
    if reason := shortfall(picture.shape, budget, effort):
        log.warning(reason)
    log.info(
        f"Fitting {len(layout.units)} sine layers of {layout.units[0]} units into {budget:,} bytes, "
        f"with {effort.batch_size:,} pixels a step in {str(effort.dtype).removeprefix('torch.')}."
    )
    offset = (torch.from_numpy(picture.numpy().mean((1, 2))) / 255).half().tolist()
    model = CodecSiren(layout, offset, seeded(seed, "weights"))
    pixels = PixelSampling(picture, model, effort.batch_size, effort.dtype, seed)
    deadline -= 1.25 * effort.rendering_seconds + _PACKING_SECONDS
    weights = _train(model, pixels, budget, _evenly(steps) if steps else _by_the_clock(deadline))
    return pack_within(model, weights, budget)


def _check(picture: Tensor, steps: int | None) -> None:
    if picture.dtype != torch.uint8 or picture.ndim != 3 or len(picture) not in (1, 3) or not picture.numel():
        raise InputError("the picture must be a uint8 tensor of (channels, height, width), with 1 or 3 channels.")
    if steps is not None and not 1 <= steps <= _TIMELINE.total:
        raise InputError(f"the number of steps must be from 1 to {_TIMELINE.total:,}, but is {steps}.")
    try:
        layout_for(picture.shape, 0).check_limits()
    except LimitError as error:
        raise InputError(f"the picture has {error}. Scale it down, or cut it into parts.") from None


def _train(model: CodecSiren, pixels: PixelSampling, budget: int, moments: Iterator[int]) -> Tensor:
    """Train for one step at each of the `moments`, and return the weights as they were before each was rounded."""
    rounding = GradualRounding(model, budget, Window(_TIMELINE.steps(_ROUNDING_FROM), _TIMELINE.total))
    rate = RateControl(rounding, Window(0, _TIMELINE.total))
    scheduler = PolicyScheduler([rounding, rate], Samples(model), _TIMELINE)
    optimizer = Muon(model.parameters(), LEARNING_RATE, momentum=0.9, include_first=True)
    settings = TrainSettings.parse({"lr_schedule": {"name": "linear", "warmup": "3%"}, "channels_last": False})
    steps, lines = Step(model, pixels.loss, optimizer, pixels.batches, scheduler, settings).run(), 0
    for taken, moment in enumerate(moments):
        if (due := moment * _PROGRESS_LINES // _TIMELINE.total) > lines:
            lines, decibels = due, -10 * math.log10(max(pixels.mse, 1e-10))
            share = moment / _TIMELINE.total
            log.info(f"{share:.0%}, step {taken:,}: about {decibels:.1f} dB in {rate.bytes:,.0f} bytes")
        scheduler.steps_done = moment
        next(steps)
    return rounding.unrounded()


def _evenly(steps: int) -> Iterator[int]:
    return (_TIMELINE.total * step // steps for step in range(steps))


def _by_the_clock(deadline: float) -> Iterator[int]:
    """Yield the moment of each step, paced so that the schedule ends at the deadline.

    A step that takes a fraction f of the remaining time advances by f of the remaining schedule.
    """
    moment, began, total = 0, time.monotonic(), _TIMELINE.total
    while moment < total:
        yield moment
        now = time.monotonic()
        share, began = (now - began) / max(deadline - began, 1e-9), now
        # Even when time has run out, no phase of the schedule may be skipped.
        moment += min(max(1, round(share * (total - moment))), total // _FEWEST_STEPS)


def pack_within(model: CodecSiren, weights: Tensor, budget: int) -> bytes:
    """Pack the weights into at most `budget` bytes.

    If the file is too long, rounding is biased towards zero until it fits. That changes the weights nearest to a
    rounding boundary first, and at worst zeroes them all.
    """

    def packed(shrink: float) -> bytes:
        return pack(model.coded(weights, shrink=shrink))

    if len(content := packed(0)) > budget:
        content = packed(boundary(lambda shrink: len(packed(shrink)) <= budget, 1e3 * MAX_MAGNITUDE, 1e-6))
    if len(content) > budget:
        raise InputError(f"this network needs {len(content):,} bytes even without weights. Raise --bpp.")
    return content
