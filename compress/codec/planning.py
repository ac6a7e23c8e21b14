"""Choosing a network for a number of bytes, and a precision and batch size for this machine and the time."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from compress.codec.container import pack
from compress.codec.model import CodecSiren
from compress.codec.network import MAX_PRODUCTS, Layout, Spectrum
from compress.codec.rendering import TILE, evaluate

_BITS_PER_WEIGHT = 3.95
_FEWEST_WEIGHTS, _MOST_WEIGHTS = 16, 1_000_000
_ALWAYS_AFFORDABLE = 4000
_DRAWS_PER_WEIGHT = 150
_RENDERING_SHARE = 0.2
_COST_EXPONENT = 0.75
"""Time is modelled as weights ** this. It is below 1 because a narrow network spends much of its time on sines."""
_HIGHEST_BF16_RATE = 1.0
"""The most bits per pixel at which bf16 is used. Above this, float32's precision helps more than extra steps do."""
_DEPTH_THRESHOLDS = (60, 200, 600, 2000, 4000, 6000)
_PROBE = Layout(512, 768, 3, Spectrum(16, 60), (44,) * 7)


@dataclass(frozen=True)
class Effort:
    """A plan for encoding: the network, the training precision and batch size, and the estimated time to decode."""

    layout: Layout
    dtype: torch.dtype
    batch_size: int
    rendering_seconds: float
    seconds_for_budget: float = 0.0
    """The estimated time limit needed for the largest network that the budget and the format allow."""


def layout_for(shape: torch.Size, weights: float) -> Layout:
    """Choose a network with about this many weights, within limits, for a picture of this shape.

    Small networks get fewer layers and frequencies. The ratios are those that did best on Kodak pictures.
    """
    channels, height, width = shape
    longer, shorter = max(height, width), min(height, width)
    weights = max(_FEWEST_WEIGHTS, min(weights, _MOST_WEIGHTS, 64 + shape.numel(), MAX_PRODUCTS / 2 / longer / shorter))
    hidden = sum(weights >= threshold for threshold in _DEPTH_THRESHOLDS)
    top = max(1, round(min(0.4 * math.sqrt(weights * longer / shorter), 0.4 * longer)))
    spectrum = Spectrum(max(1, min(round(math.sqrt(weights) / 6), 16 if weights < 40_000 else 24)), top)
    linear = spectrum.inputs + channels + hidden + 1
    units = (math.sqrt(linear**2 + 4 * hidden * weights) - linear) / (2 * hidden) if hidden else weights / linear
    multiple = 8 if units > 64 else 4 if units > 24 else 1  # for the sake of vector instructions
    return Layout(height, width, channels, spectrum, (max(1, round(units / multiple)) * multiple,) * (hidden + 1))


def _untrained(layout: Layout) -> CodecSiren:
    return CodecSiren(layout, [0.0] * layout.channels, torch.Generator().manual_seed(0))


def _empty_bytes(layout: Layout) -> int:
    return len(pack(_untrained(layout).coded(torch.zeros(layout.parameters))))


def minimum_bytes(shape: torch.Size) -> int:
    """Return the smallest byte budget that the encoder accepts for a picture of this shape."""
    return _empty_bytes(layout_for(shape, _FEWEST_WEIGHTS)) + math.ceil(_FEWEST_WEIGHTS * _BITS_PER_WEIGHT / 8)


def _weights_for(shape: torch.Size, budget: int) -> float:
    header = _empty_bytes(layout_for(shape, min(8 * budget / _BITS_PER_WEIGHT, _DEPTH_THRESHOLDS[-1])))
    return 8 * (budget - header) / _BITS_PER_WEIGHT


def _seconds(call: Callable[[], object]) -> float:
    """Return the shortest time of up to five calls. Slow calls, such as in emulated bf16, run only twice."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 5 and sum(times[1:]) < 0.1):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def _training_seconds(dtype: torch.dtype) -> float:
    """Measure the seconds per pixel of a forward and backward pass through the `_PROBE` network."""
    model, features = _untrained(_PROBE), torch.ones(TILE, _PROBE.encoding.inputs, dtype=dtype)
    return _seconds(lambda: model(features).sum().backward()) / TILE


def _rendering_seconds(layout: Layout) -> float:
    """Measure the seconds per pixel of a forward pass through a network of this layout."""
    model, features = _untrained(layout), torch.ones(TILE, layout.encoding.inputs)
    tensors = model.split(model.weights().detach())
    return _seconds(lambda: evaluate(tensors, features)) / TILE


def plan_steps(shape: torch.Size, budget: int) -> Effort:
    """Plan an encoding with a fixed number of steps. Nothing is timed, so that the result is reproducible."""
    layout = layout_for(shape, _weights_for(shape, budget))
    return Effort(layout, torch.float32, min(TILE, 4 * layout.pixels), 0.0)


def plan_seconds(shape: torch.Size, budget: int, seconds: float) -> Effort:
    """Plan an encoding within a time limit, from timings on this machine.

    It chooses a smaller network if the time is too short to train the full one, or to decode it once.
    """
    pixels, seconds = shape[1] * shape[2], max(seconds, 1e-3)
    dtype, cost = torch.float32, _training_seconds(torch.float32)
    if 8 * budget / pixels <= _HIGHEST_BF16_RATE and (halved := _training_seconds(torch.bfloat16)) < 0.85 * cost:
        dtype, cost = torch.bfloat16, halved
    trainable = (seconds / cost / _DRAWS_PER_WEIGHT / _PROBE.parameters) ** (1 / (1 + _COST_EXPONENT))
    decodable = (_RENDERING_SHARE * seconds / pixels / _rendering_seconds(_PROBE)) ** (1 / _COST_EXPONENT)
    affordable = max(_ALWAYS_AFFORDABLE, _PROBE.parameters * min(trainable, decodable))
    layout = layout_for(shape, min(_weights_for(shape, budget), affordable))
    draws = seconds / cost / (layout.parameters / _PROBE.parameters) ** _COST_EXPONENT
    batch_size = 4096 if draws >= 4096 * 4000 else 2048  # below this, a step is mostly overhead
    wanted = plan_steps(shape, budget).layout.parameters / _PROBE.parameters
    needed = seconds * max((wanted / trainable) ** (1 + _COST_EXPONENT), (wanted / decodable) ** _COST_EXPONENT)
    return Effort(layout, dtype, min(batch_size, 4 * pixels), pixels * _rendering_seconds(layout), needed)


def shortfall(shape: torch.Size, budget: int, effort: Effort) -> str | None:
    """Return a warning that says why the file will be far below its budget and how to change that, or else None."""
    weights, largest = _weights_for(shape, budget), plan_steps(shape, budget).layout.parameters
    asked, reasons = 8 * budget / effort.layout.pixels, []
    if effort.layout.parameters < largest / 2:
        seconds = float(f"{effort.seconds_for_budget:.2g}")
        reasons.append(
            f"The time allows only a network that suits about {asked * effort.layout.parameters / weights:.2g} of "
            f"the {asked:.2g} bits a pixel. The full size needs about --seconds {seconds:.0f} on this machine."
        )
    if largest < weights / 2 and largest < shape.numel() / 2:
        reasons.append(
            f"The largest network for a picture of this size suits about {asked * largest / weights:.2g} of the "
            f"{asked:.2g} bits a pixel. Scale the picture down, or cut it into parts."
        )
    return " ".join(reasons) or None
