"""Batching the work of all quantizers in a QAT step, which launches far fewer operators than running each alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compress.core import devices
from compress.core.internals import foreach_add
from compress.quantization.grid import FakeQuantize, FusedFakeQuantize
from compress.quantization.quantizers import ActivationQuantizer, QuantizedLayer, Quantizer


@contextmanager
def batched(quantizers: Sequence[Quantizer]) -> Iterator[None]:
    """Prepare the quantizers together for one forward and backward pass. Those that can't be batched run as usual."""
    plain = [each for each in quantizers if each.enabled and not each.tracking and each.smoothing is None]
    layers = [each for each in plain if isinstance(each, QuantizedLayer) and each.per_channel and not each.group_size]
    layers = [each for each in layers if each.operation.kind != "embedding"]
    try:
        if activations := [each for each in plain if isinstance(each, ActivationQuantizer)]:
            _prepare_activations(activations)
        if layers:
            _prepare_layers(layers)
        yield
    finally:
        for quantizer in plain:
            quantizer.prepared = None


def _limits(quantizers: Sequence[Quantizer], zero_points: Tensor, sizes: list[int]) -> list[tuple[Tensor, ...]]:
    """Return each quantizer's clamp limits: the ends of its grid minus its zero points.

    `sizes` gives each one's number of zero points. Most quantizers share a grid, so this computes once per grid.
    """
    by_grid = {
        grid: [(end - zero_points).split(sizes) for end in (grid.lowest, grid.highest)]
        for grid in {each.grid: None for each in quantizers}
    }
    return [tuple(ends[index] for ends in by_grid[each.grid]) for index, each in enumerate(quantizers)]


def _prepare_activations(quantizers: list[ActivationQuantizer]) -> None:
    scales = torch.stack([each.log_scale for each in quantizers]).exp()
    zero_points = torch.stack([each.zero_point for each in quantizers])
    if devices.has_graphs(scales.device):  # the fused kernel is slow on a CPU, and missing on MPS
        integers, on = zero_points.int(), scales.new_ones(1, dtype=torch.long)
        for each, scale, zero in zip(quantizers, scales.detach().split(1), integers.split(1), strict=True):
            each.prepared = partial(FusedFakeQuantize.apply, each.log_scale, (scale, zero, on), each.grid)
        return
    limits = _limits(quantizers, zero_points, [1] * len(quantizers))
    for each, scale, (lowest, highest) in zip(quantizers, scales.unbind(), limits, strict=True):
        each.prepared = partial(FakeQuantize.apply, scale, lowest, highest)


def _prepare_layers(layers: list[QuantizedLayer]) -> None:
    """Fake-quantize the layers' weights, with all scales in one vector and all filters of one shape in one tensor."""
    groups: dict[object, list[QuantizedLayer]] = defaultdict(list)
    for layer in layers:
        groups[layer.grid, layer.weight.shape[1:], layer.weight.requires_grad].append(layer)
    layers = [layer for group in groups.values() for layer in group]
    sizes = [sum(len(layer.shift) for layer in group) for group in groups.values()]
    scales = torch.cat([layer.log_scale.flatten() for layer in layers]).exp()
    ones = torch.ones_like(scales)
    # A scale takes on the sign of its batch norm's factor, which is all that `gain` does to such a layer.
    factors: list[Any] = [layer.norm and layer.norm.get("weight") for layer in layers]
    factors = [ones[: len(each.shift)] if f is None else f for each, f in zip(layers, factors, strict=True)]
    scales = scales * torch.where(torch.cat(factors).detach() < 0, -ones, ones)
    zero_points = torch.cat([layer.zero_point.flatten() for layer in layers])
    limits, weights = _limits([group[0] for group in groups.values()], zero_points, sizes), list[Tensor]()
    for group, scale, ends in zip(groups.values(), scales.split(sizes), limits, strict=True):
        filters = torch.cat([layer.weight for layer in group]) if group[1:] else group[0].weight
        rounded = FakeQuantize.apply(*map(group[0].per_output, (scale, *ends)), filters.float())
        weights += rounded.split([len(layer.shift) for layer in group]) if group[1:] else [rounded]
    biased = [layer for layer in layers if layer.last_bias is not None]
    sums = foreach_add([layer.last_bias for layer in biased], [layer.shift for layer in biased]) if biased else ()
    offsets = dict(zip(biased, sums, strict=True))
    for layer, weight in zip(layers, weights, strict=True):
        layer.prepared = weight, offsets.get(layer, layer.shift)
