"""Rules that propagate channel labels through operators that only rearrange values."""

import math
from dataclasses import replace
from itertools import accumulate
from operator import mul
from typing import Any

import numpy as np
import torch
from torch import fx

from compress.graph.coupling import Flags
from compress.graph.flow import Channels, Flow, Value, shape
from compress.graph.layer_rules import join_operands, looks_up_rows
from compress.graph.node_facts import facts_of
from compress.graph.operators import operator_name, operator_of, raw_argument, source_of


def reshape(flow: Flow, node: fx.Node) -> Value:
    """Propagate labels through a reshape.

    Merging axes repeats the labels. When the channel axis is split, one of the new axes stays prunable, and the labels
    are joined along the others.
    """
    found, name = flow.incoming(node), operator_name(node, flow.model)
    before, after = shape(source_of(node)), shape(node)
    if found is None:
        return None
    old, new = _matching_axes(before, after, found.dim)
    along = [size if dim == found.dim else 1 for dim, size in enumerate(before)][old.start : old.stop]
    grid = np.broadcast_to(found.labels.reshape(along), before[old.start : old.stop]).reshape(
        after[new.start : new.stop]
    )
    varying = [axis for axis in range(grid.ndim) if (grid != grid.take([0], axis)).any()]
    if not varying:
        return flow.block(node, "leaves a single unit")
    if grid.ndim > 1 and len(varying) > 1 and _feeds_attention(flow, node):
        axis = grid.ndim - 2  # (..., heads, head width)
    else:
        axis = max(varying, key=lambda axis: (grid.shape[axis], axis))
    lines = np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis])
    flow.coupling.join(lines, lines[0])

    def sizes(keep: Flags) -> list[int | None]:
        fixed: list[int | None] = [after[dim] if dim in new else None for dim in range(len(after))]
        fixed[new[axis]] = int(keep.sum())
        if old.start == 0:  # these axes hold the batch too, whose size is free
            fixed[0] = -1
        return fixed

    if name in ("view", "reshape"):
        flow.written_size(node, lines[0], lambda keep: ["shape", sizes(keep)])
    elif name == "unflatten" and flow.argument(node, 1, "dim") % len(before) == found.dim:
        split = slice(found.dim, found.dim + len(after) - len(before) + 1)
        flow.written_size(
            node,
            lines[0],
            lambda keep: ["unflatten", found.dim, [size or 1 for size in sizes(keep)[split]]],
        )
    elif other := name.endswith("as") and node.all_input_nodes[-1]:
        flow.coupling.join(lines[0], flow.labels_along(other, new[axis], node))
    return Channels(new[axis], lines[0], found.stays_zero)


def _matching_axes(before: tuple[int, ...], after: tuple[int, ...], dim: int) -> tuple[range, range]:
    """Return the shortest ranges of old and new axes that hold the same elements and include old axis `dim`."""
    old, new = (list(accumulate(sizes, mul, initial=1)) for sizes in (before, after))
    low = max(size for size in old[: dim + 1] if size in new)
    high = min(size for size in old[dim + 1 :] if size in new)

    def between(products: list[int]) -> range:
        return range(len(products) - 1 - products[::-1].index(low), products.index(high))

    return between(old), between(new)


def _feeds_attention(flow: Flow, node: fx.Node, depth: int = 8) -> bool:
    for user in node.users:
        kind = operator_of(user, flow.model).kind
        passes = kind not in ("conv", "linear", "size", "output")
        if kind == "matmul" or (passes and depth and _feeds_attention(flow, user, depth - 1)):
            return True
    return False


def expand(flow: Flow, node: fx.Node) -> Value:
    if (found := flow.incoming(node)) is None:
        return None
    trailing = [None] * (len(shape(source_of(node))) - found.dim - 1)
    flow.written_size(node, found.labels, lambda _: ["shape", [-1, *trailing]])
    return found.at(len(shape(node)) - len(trailing) - 1)


def permute(flow: Flow, node: fx.Node) -> Value:
    """Find the channel axis's new position by applying the operator to a dummy tensor whose axes all differ in size."""
    if (found := flow.incoming(node)) is None:
        return None
    probe = torch.empty(tuple(range(2, 2 + len(shape(node)))), device="meta")
    args, kwargs = fx.node.map_arg(
        (node.args, node.kwargs), lambda n: probe if n is source_of(node) else facts_of(n)["value"]
    )
    function: Any = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
    return found.at(function(*args, **kwargs).shape.index(found.dim + 2))


def _axis(flow: Flow, node: fx.Node, position: int, rank: int) -> int:
    return int(flow.argument(node, position, "dim", node.kwargs.get("axis", 0))) % rank


def _members(flow: Flow, node: fx.Node) -> list[fx.Node] | None:
    members = raw_argument(node, 0, "tensors")
    return None if isinstance(members, fx.Node) else list(members)


def cat(flow: Flow, node: fx.Node) -> Value:
    members, dim = _members(flow, node), _axis(flow, node, 1, len(shape(node)))
    if members is None:
        return flow.block(node, "takes a list that tracing can't look into")
    labelled = [found for member in members if (found := flow.channels(member))]
    if not any(found.dim == dim for found in labelled):
        return join_operands(flow, node, members, len(shape(node)))
    labels = np.concatenate([flow.labels_along(member, dim, node) for member in members])
    return Channels(dim, labels, all(found.stays_zero for found in labelled))


def stack(flow: Flow, node: fx.Node) -> Value:
    members, rank = _members(flow, node), len(shape(node))
    if members is None:
        return flow.block(node, "takes a list that tracing can't look into")
    joined = join_operands(flow, node, members, rank - 1)
    return joined and joined.at(joined.dim + (_axis(flow, node, 1, rank) <= joined.dim))


def split(flow: Flow, node: fx.Node) -> Value:
    found, outputs = flow.incoming(node), facts_of(node)["value"]
    dim = _axis(flow, node, 2, len(shape(source_of(node))))
    if found is None or found.dim != dim:
        return [found] * len(outputs)
    ends = list(accumulate(output.shape[dim] for output in outputs))[:-1]
    pieces = np.split(found.labels, ends)
    flow.coupling.pieces += pieces
    if operator_name(node, flow.model) == "chunk" and len({len(piece) for piece in pieces}) == 1:
        flow.coupling.balances.append(np.stack(pieces))  # equal halves keep the model's own code valid
    else:
        flow.written_size(node, found.labels, lambda keep: ["split", dim, [int(p.sum()) for p in np.split(keep, ends)]])
    return [replace(found, labels=piece) for piece in pieces]


def unbind(flow: Flow, node: fx.Node) -> Value:
    found, dim = flow.incoming(node), _axis(flow, node, 1, len(shape(source_of(node))))
    if found is None or found.dim == dim:
        return flow.block(node, "takes these channels apart")
    return [found.at(found.dim - (dim < found.dim))] * len(facts_of(node)["value"])


def index(flow: Flow, node: fx.Node) -> Value:
    source = node.args[0]
    value, given = flow.values.get(source) if isinstance(source, fx.Node) else None, flow.argument(node, 1, "index")
    if isinstance(value, list):
        picked: Value = value[given]
        return picked
    if value and value.dim and looks_up_rows(node):
        return value.at(value.dim + len(shape(node)) - len(shape(source)))
    entries = list(given) if isinstance(given, tuple) else [given]
    plain = all(entry is None or entry is ... or isinstance(entry, int | slice) for entry in entries)
    if value is None or not plain:
        return flow.block(node, "picks values by position")
    skipped = len(shape(source)) - sum(isinstance(entry, int | slice) for entry in entries)
    old = new = 0
    for position, entry in enumerate(entries):
        consumed = skipped if entry is ... else int(entry is not None)
        if old <= value.dim < old + consumed:
            if entry is ... or entry == slice(None):
                break
            return _slice_channels(flow, node, value.at(new), position, entry)
        old, new = old + consumed, new + (skipped if entry is ... else not isinstance(entry, int))
    return value.at(value.dim + new - old)


def _slice_channels(flow: Flow, node: fx.Node, found: Channels, position: int, entry: int | slice) -> Value:
    if isinstance(entry, int) or entry.step not in (None, 1) or isinstance(node.args[1], fx.Node):
        return flow.block(node, "picks channels by position")
    start, stop, _ = entry.indices(len(found.labels))
    flow.coupling.pieces.append(found.labels[start:stop])
    flow.written_size(
        node, found.labels, lambda keep: ["slice", position, int(keep[:start].sum()), int(keep[:stop].sum())]
    )
    return replace(found, labels=found.labels[start:stop])


def channel_shuffle(flow: Flow, node: fx.Node) -> Value:
    rows = flow.labels_along(source_of(node), 1, node).reshape(flow.argument(node, 1, "groups"), -1)
    flow.coupling.join(rows, rows[0])
    return Channels(1, rows.T.ravel(), stays_zero=False)


def pixel_shuffle(flow: Flow, node: fx.Node) -> Value:
    dim = len(shape(node)) - 3
    cell = math.prod(shape(node)[-2:]) // math.prod(shape(source_of(node))[-2:])
    rows = flow.labels_along(source_of(node), dim, node).reshape(-1, cell)
    flow.coupling.join(rows, rows[:, :1])
    return Channels(dim, rows[:, 0], stays_zero=False)
