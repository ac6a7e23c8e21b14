"""The *parts* of a model, which are the modules that are traced separately.

If the whole model can be traced, it is the only part. Otherwise the parts are the modules that its untraceable code
calls. A model's graph is the concatenation of its parts' graphs, each with its own placeholders and output node.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from compress.core.inputs import Inputs, arguments_of, by_name, cloned, map_tensors, tensors_in
from compress.core.internals import forward_pre_hooks
from compress.core.modules import predict
from compress.graph.node_facts import facts_of
from compress.graph.proxy import GuardError

_EMPTY = fx.Graph()


@dataclass
class Call:
    path: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: str | None = None
    """The path of the innermost recorded module that was running when this call began."""
    result: Any = None


@dataclass(frozen=True)
class Part:
    path: str
    arguments: dict[str, Any]
    """The arguments that the part was traced with, by name, with `...` in place of each tensor."""

    @classmethod
    def of(cls, model: nn.Module, call: Call) -> Self:
        return cls(call.path, outline(by_name(model.get_submodule(call.path), call.args, call.kwargs)))


def outline(tree: Any) -> Any:
    """Return a nested structure with `...` in place of each tensor."""
    return map_tensors(lambda _: ..., tree)


def is_plain(tree: Any) -> bool:
    """Return whether a nested structure holds only tensors and constants."""
    if isinstance(tree, dict | list | tuple):
        return all(map(is_plain, tree.values() if isinstance(tree, dict) else tree))
    return tree is None or isinstance(tree, Tensor | int | float | str | Enum | torch.dtype | torch.device)


def parts_of(graph: fx.Graph) -> dict[str, list[fx.Node]]:
    """Return each part's nodes, by the part's path."""
    parts, nodes = {}, []
    for node in graph.nodes:
        nodes.append(node)
        if node.op == "output":
            parts[facts_of(node)["part"].path], nodes = nodes, []
    return parts


def graph_of(nodes: Iterable[fx.Node]) -> fx.Graph:
    """Copy these nodes into a new graph."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    return graph


def record_calls(model: nn.Module, inputs: Inputs, paths: Iterable[str], keeps_results: bool = True) -> list[Call]:
    """Run the model and record the arguments and results of these modules, as `forward` sees them inside any hooks."""
    calls: list[Call] = []
    running: list[Call] = []

    def begin(path: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append(Call(path, cloned(args), cloned(kwargs), running[-1].path if running else None))
        running.append(calls[-1])

    def end(module: nn.Module, args: Any, result: Any) -> None:
        running.pop().result = cloned(result) if keeps_results else None

    with ExitStack() as hooks:
        for path in paths:
            module = model.get_submodule(path)
            hooks.enter_context(module.register_forward_pre_hook(partial(begin, path), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(end, prepend=True))
        predict(model, inputs)
    return calls


def feeds(model: nn.Module, graph: fx.Graph, inputs: Inputs) -> list[dict[fx.Node, Tensor]]:
    """Return the placeholders' values for one batch. Feed n holds the values for the n-th call of each part."""
    parts = parts_of(graph)
    if list(parts) == [""] and not forward_pre_hooks(model):
        return [feed_of(model, parts[""], Call("", *arguments_of(cloned(inputs))))]
    found: list[dict[fx.Node, Tensor]] = []
    turns = Counter[str]()
    for call in record_calls(model, inputs, parts, keeps_results=False):
        # transformers passes a mask only if it masks something, so a call may have one that the trace lacks.
        # Such a mask is dropped, which has little effect on calibration statistics.
        traced = facts_of(parts[call.path][-1])["part"].arguments
        given = by_name(model.get_submodule(call.path), call.args, call.kwargs)
        if outline(kept := {name: given.get(name) for name in traced}) == traced:
            if turns[call.path] == len(found):
                found.append({})
            found[turns[call.path]] |= feed_of(model, parts[call.path], Call(call.path, (), kept))
            turns[call.path] += 1
    return found


def feed_of(model: nn.Module, nodes: list[fx.Node], call: Call) -> dict[fx.Node, Tensor]:
    placeholders = [node for node in nodes if node.op == "placeholder"]
    return dict(
        zip(
            placeholders,
            tensors_for(model.get_submodule(call.path), facts_of(nodes[-1])["part"], call.args, call.kwargs),
            strict=True,
        )
    )


def tensors_for(module: nn.Module, part: Part, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors of a call. Raise `GuardError` if its structure or constants differ from the traced call's."""
    given = by_name(module, args, kwargs)
    if outline(given) != part.arguments:
        traced, now = (
            ", ".join(f"{name}={value}" for name, value in side.items()).replace("Ellipsis", "a tensor")
            for side in (part.arguments, outline(given))
        )
        raise GuardError(
            f"{type(module).__name__} runs a graph that was traced for the call ({traced}), but got ({now}). "
            "Call it as the example did, or compress it with an example of this call."
        )
    return tensors_in(given)


def runner_for(model: nn.Module, values: dict[fx.Node, Any]) -> fx.Interpreter:
    """Return an interpreter whose `run_node` computes a node from these values.

    It is constructed on an empty module, because that takes almost no time.
    """
    runner = fx.Interpreter(nn.Identity(), garbage_collect_values=False, graph=_EMPTY)
    runner.module, runner.env = model, values
    return runner


def subgraph(inputs: list[fx.Node], nodes: Iterable[fx.Node], outputs: list[fx.Node]) -> fx.Graph:
    graph = fx.Graph()
    copies = {source: graph.placeholder(f"input_{index}") for index, source in enumerate(inputs)}
    for node in nodes:
        copies[node] = copies.get(node) or graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return graph


def ancestors(graph: fx.Graph, ends: Iterable[fx.Node], given: Collection[fx.Node] = ()) -> list[fx.Node]:
    """Return `ends` and all nodes that they depend on, in graph order. The search stops at the `given` nodes."""
    needed = set(ends)
    for node in reversed(graph.nodes):
        needed.update(node.all_input_nodes if node in needed and node not in given else ())
    return [node for node in graph.nodes if node in needed]
