"""A detector's network, without the decoding and filtering of boxes that follow it."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, fx, nn

from compress.core.inputs import Inputs, arguments_of, batch_size, by_name, named_tensors, resize_batch, tensors_in
from compress.core.modules import preserve_state
from compress.errors import InputError
from compress.graph.capture import capture, constants_as_buffers
from compress.graph.parts import Call, parts_of, record_calls, subgraph
from compress.graph.proxy import guard, seeing_through_proxies
from compress.graph.rewritten import as_function
from compress.graph.tracer import Tracer


class Network(nn.Module):
    """Takes the model's inputs, and gives the outputs of its last traced parts, by their names."""

    def __init__(self, model: nn.Module, graph: fx.Graph, ends: list[fx.Node]) -> None:
        super().__init__()
        self.model: nn.Module = model
        self.names: list[str] = [str(node.target) for node in ends]
        nodes = _ancestors(graph, ends)
        first = next(node for node in nodes if node.meta.get("opaque"))
        before = list(takewhile(lambda node: node is not first, graph.nodes))
        # Code that prepares one image after another was traced for a single one, and is mapped over the batch.
        self._loops = any(node.target is guard for node in before)
        prepared = [
            node
            for node in nodes
            if node in before
            and node.op != "get_attr"
            and any(user in nodes and user not in before for user in node.users)
        ]
        inputs = [node for node in graph.nodes if node.op == "placeholder"]
        self._prepare = as_function(subgraph(inputs, _ancestors(graph, prepared), prepared))
        self._run = as_function(
            subgraph(prepared, [node for node in nodes if node not in before or node.op == "get_attr"], ends)
        )

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        tensors = tensors_in(by_name(self.model, args, kwargs))
        prepared = torch.vmap(self._prepare_one)(*tensors) if self._loops else self._prepare(self.model, *tensors)
        results = self._run(self.model, *prepared)
        turns = [self.names[:index].count(name) for index, name in enumerate(self.names)]
        return named_tensors(
            {
                f"{name}_{turn}" if turn else name: result
                for name, turn, result in zip(self.names, turns, results, strict=True)
            }
        )

    def _prepare_one(self, *tensors: Tensor) -> list[Tensor]:
        return [batch[0] for batch in self._prepare(self.model, *(tensor[None] for tensor in tensors))]


def network_of(model: nn.Module, example: Inputs) -> Network | None:
    """None for a model that has no code beyond tracing, or where layers for the whole batch follow that code."""
    try:
        parts = [path for path in parts_of(capture(model, example, to_run=True)["eval"]) if path]
    except InputError:
        return None
    if not parts:
        return None
    tracer = Tracer(Call("", *arguments_of(resize_batch(example, 1))), dict.fromkeys(parts, "it is a part"))
    with (
        preserve_state(model),
        torch.no_grad(),
        constants_as_buffers(model),
        seeing_through_proxies(model),
        suppress(Exception),
    ):
        tracer.trace(model)  # as far as it gets
    if not (calls := [node for node in tracer.graph.nodes if node.meta.get("opaque")]):
        return None
    reached = {node.target for node in calls}
    if any(
        call.path not in reached and batch_size(call.args or call.kwargs) == 3
        for call in record_calls(model, resize_batch(example, 3), parts)
    ):
        return None
    inner = _ancestors(tracer.graph, [source for node in calls for source in node.all_input_nodes])
    return Network(model, tracer.graph, [node for node in calls if node not in inner])


def _ancestors(graph: fx.Graph, ends: Iterable[fx.Node]) -> list[fx.Node]:
    needed = set(ends)
    for node in reversed(graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    return [node for node in graph.nodes if node in needed]
