"""Replacing the literal sizes in a graph, as in `x.view(-1, 800)`, once layers have become narrower."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from compress.core.state import Patches
from compress.errors import InputError
from compress.graph.node_facts import facts_of, key_of
from compress.graph.operators import source_of
from compress.graph.rewritten import Graphs


def override_sizes(shape: Sequence[Any], sizes: Sequence[int | None]) -> list[Any]:
    """Return `shape` with its last entries replaced wherever `sizes` has a number."""
    padded = [None] * (len(shape) - len(sizes)) + list(sizes)
    return [old if new is None else new for old, new in zip(shape, padded, strict=True)]


def apply_patches(graphs: Graphs, patches: Patches) -> None:
    for mode, by_key in patches.items():
        nodes = {key_of(node): node for node in graphs[mode].nodes}
        for key, (kind, *values) in by_key.items():
            if key not in nodes:
                raise InputError(f"the model's code has changed since it was thinned: it no longer has '{key}'.")
            _PATCHERS[kind](nodes[key], *values)
            facts_of(nodes[key])["edited"] = True


def _patch_shape(node: fx.Node, sizes: list[int | None]) -> None:
    given = [*node.args[1:], *node.kwargs.values()]
    spread = len(given) > 1 or not isinstance(
        facts_of(given[0])["value"] if isinstance(given[0], fx.Node) else given[0], Sequence
    )
    with node.graph.inserting_before(node):
        shape = node.graph.call_function(override_sizes, (tuple(given) if spread else given[0], tuple(sizes)))
    facts_of(shape).update({"scopes": facts_of(node)["scopes"], "value": ()})
    node.args, node.kwargs = (source_of(node), shape), {}


def _retarget(node: fx.Node, function: Any, *args: Any) -> None:
    if node.op == "call_module":
        facts_of(node)["ends"] = [str(node.target), *facts_of(node).get("ends", ())]
    node.op, node.target, node.args, node.kwargs = "call_function", function, (source_of(node), *args), {}


def _patch_slice(node: fx.Node, position: int, start: int, stop: int) -> None:
    given: Any = node.args[1]
    index = list(given) if isinstance(given, tuple) else [given]
    index[position] = slice(start, stop)
    node.update_arg(1, tuple(index))


def _patch_groups(node: fx.Node, groups: int) -> None:
    if len(node.args) > 6:
        node.update_arg(6, groups)
    else:
        node.update_kwarg("groups", groups)


_PATCHERS: dict[str, Any] = {
    "shape": _patch_shape,
    "unflatten": lambda node, dim, sizes: _retarget(node, torch.unflatten, dim, tuple(sizes)),
    "split": lambda node, dim, sizes: _retarget(node, torch.split, list(sizes), dim),
    "slice": _patch_slice,
    "groups": _patch_groups,
}
