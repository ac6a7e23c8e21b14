"""Finding the few activations that lose too much in 8 bits, so that the layers around them can stay in float.

The usual case is an early feature map in which a few channels are many times as large as the rest. A per-tensor scale
then rounds the small channels to zero, and the depthwise convolution that follows has no other channels to make up for
it.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, fx, nn

from compress.answers.inference import answer_of
from compress.calibration.sensitivity import watch_gradients
from compress.core.answer import Answer
from compress.core.placement import Placement
from compress.core.samples import Samples
from compress.errors import InputError
from compress.graph.folding import by_key
from compress.graph.node_facts import key_of
from compress.graph.operators import shape_of

_INPUTS = 8
# These three limits were chosen on YOLOX-nano. They leave all of ResNet-18 in int8.
_LEAST_IMBALANCE = 8
"""The largest channel must be this many times the median one."""
_LEAST_HARM = 0.005
"""The estimated loss must exceed this. It is a KL divergence, and equals an error of 7% of the outputs' spread."""
_LEAST_SHARE = 0.1
"""An activation must also cause this share of the remaining loss. An evenly spread loss has no cheap fix."""


def fragile_activations(
    model: nn.Module, graph: fx.Graph, placement: Placement, peaks: Mapping[str, Tensor], samples: Samples
) -> list[str]:
    """Return the keys of the feature maps that cause most of the loss. `peaks` has each channel's largest magnitude."""
    nodes = by_key(graph)
    maps = {key: peak for key, peak in peaks.items() if len(shape_of(nodes[key]) or ()) > 2}
    uneven = [key for key, peak in maps.items() if peak.max() > _LEAST_IMBALANCE * peak[peak > 0].median()]
    harms = _rounding_harms(model, graph, placement, samples) if uneven else {}
    fragile, remaining = [], sum(harms.values())
    for key in sorted(filter(harms.__contains__, uneven), key=harms.__getitem__, reverse=True):
        if not harms[key] > max(_LEAST_HARM, _LEAST_SHARE * remaining):
            break
        fragile.append(key)
        remaining -= harms[key]
    return fragile


def _rounding_harms(model: nn.Module, graph: fx.Graph, placement: Placement, samples: Samples) -> dict[str, float]:
    """Estimate the loss from rounding each activation: a noise variance of step² / 12, times the Fisher information."""
    entries, nodes = placement["activations"], by_key(graph)
    curvatures, lows, highs = (defaultdict[str, float](float) for _ in range(3))

    def watch(node: fx.Node, value: Tensor) -> Callable[[Tensor], None]:
        key, value = key_of(node), value.detach()
        low, high = torch.stack(value.aminmax()).clamp(*entries[key]["useful"]).tolist()
        lows[key], highs[key] = min(lows[key], low), max(highs[key], high)
        return partial(add, key, value != 0)  # Zero lies on every grid.

    def add(key: str, is_rounded: Tensor, gradient: Tensor) -> None:
        curvatures[key] += float(gradient[is_rounded].square().sum()) / 2

    watched = {nodes[key] for key, entry in entries.items() if not entry.get("smoothed")}
    count = watch_gradients(model, graph, watched, samples.inputs(limit=_INPUTS), partial(_answer, samples), watch)
    return {key: total / count * ((highs[key] - lows[key]) / 255) ** 2 / 12 for key, total in curvatures.items()}


def _answer(samples: Samples) -> Answer | None:
    """Return the model's answer, or None if it can't be inferred. The outputs' relative error is then the loss."""
    if samples.declared.kind:  # An answer that the user has named must fit.
        return answer_of(samples)
    with suppress(InputError):
        return answer_of(samples)
    return None
