"""Activation checkpointing that updates running statistics only once, although the forward pass runs twice."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from itertools import accumulate, groupby, pairwise
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint

from compress.core.internals import foreach_copy_
from compress.graph.node_facts import facts_of

Regions = int | Collection[str]
"""A number of segments, or the paths of modules."""


def regions_of(graph: fx.Graph, regions: Regions) -> list[list[fx.Node]]:
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    if isinstance(regions, int):
        return [nodes[start:stop] for start, stop in pairwise([0, *_boundaries(nodes, regions), len(nodes)])]

    def region_of(node: fx.Node) -> str | None:
        return next((path for path in facts_of(node).get("scopes", ()) if path in regions), None)

    return [list(members) for path, members in groupby(nodes, region_of) if path]


def _boundaries(nodes: list[fx.Node], segments: int) -> list[int]:
    """Return the indices that split the nodes into segments of similar activation memory, with few values crossing."""
    sizes = [value.numel() if isinstance(value := facts_of(node).get("value"), Tensor) else 0 for node in nodes]
    before = list(accumulate(sizes, initial=0))
    position = {node: index for index, node in enumerate(nodes)}
    last_use = [max((position.get(user, len(nodes)) for user in node.users), default=0) for node in nodes]
    # A segment must not begin by overwriting its input, so it begins with a layer.
    starts = [index for index, node in enumerate(nodes) if index and facts_of(node).get("is_layer")]
    share = before[-1] / segments

    def cost(start: int, wanted: float) -> float:
        crossing = sum(sizes[index] for index in range(start) if last_use[index] >= start)
        return crossing + abs(before[start] - wanted)

    return sorted({min(starts, key=lambda start: cost(start, part * share)) for part in range(1, segments) if starts})


def recompute(function: Callable[..., Any], owner: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call `function` without keeping its activations. `owner` holds the buffers that it may update."""
    if not (owner.training and torch.is_grad_enabled()):
        return function(*args, **kwargs)
    if torch.compiler.is_compiling():  # compiled code applies buffer updates once by itself
        return checkpoint(function, *args, use_reentrant=False, **kwargs)
    contexts = (nullcontext(), _buffers_kept(owner))
    return checkpoint(function, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)


@contextmanager
def _buffers_kept(owner: nn.Module) -> Iterator[None]:
    buffers = [buffer.data for buffer in owner.buffers()]
    saved = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        if buffers:
            foreach_copy_(buffers, saved)
