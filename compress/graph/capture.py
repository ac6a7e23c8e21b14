"""A model's graphs for training and for evaluation, with the shape of every value."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

from compress.core.inputs import resize_batch, tensors_in
from compress.core.modules import predict, preserve_state, relative_error
from compress.errors import InputError, first_line
from compress.graph.rewritten import Graphs, Rewritten, copy_graph
from compress.graph.tracer import Untraceable, trace

_WITHOUT_A_GRAPH = (
    "Element, kernel, block and N:M pruning and distillation need no graph and still work. "
    "To get one, move that code into a submodule of its own, which is then treated as opaque."
)


def capture(model: nn.Module, example: Tensor) -> Graphs:
    """Both modes, because tracing freezes `self.training`. The graphs are copies, free to be edited."""
    batch = resize_batch(example, 2)
    if rewritten := Rewritten.of(model):
        graphs = {mode: copy_graph(graph) for mode, graph in rewritten.graphs.items()}
    else:
        graphs = _trace_around_obstacles(model, batch)
    for mode, graph in graphs.items():
        with preserve_state(model, training=mode == "train"), torch.no_grad():
            _ShapeRecorder(model, graph=graph).run(batch.clone())
    return graphs


def check_faithful(model: nn.Module, graphs: Graphs, example: Tensor) -> None:
    """Before a graph replaces `forward`: it must give the model's outputs, at a batch size it was not traced with."""
    batch = resize_batch(example, 3)
    try:
        with preserve_state(model), torch.no_grad():
            traced = tensors_in(fx.Interpreter(model, graph=graphs["eval"]).run(batch.clone()))
        with preserve_state(model, training=True), torch.no_grad():
            fx.Interpreter(model, graph=graphs["train"]).run(batch.clone())
        traced, own = ([output.nan_to_num() for output in outputs] for outputs in (traced, predict(model, batch)))
        problem = "" if relative_error(traced, own) < 1e-3 else "it gives other outputs"
    except RuntimeError as error:
        problem = first_line(error)
    if problem:
        raise InputError(
            f"the graph traced from {type(model).__name__} does not hold for another batch ({problem}). "
            f"Write x.size(0) in the place of len(x) or int(...). {_WITHOUT_A_GRAPH}"
        )


def opaque_modules(graphs: Graphs) -> dict[str, str]:
    return {str(node.target): node.meta["opaque"] for node in graphs["eval"].nodes if node.meta.get("opaque")}


def _trace_around_obstacles(model: nn.Module, batch: Tensor) -> Graphs:
    try:
        predict(model, batch)
    except RuntimeError as error:
        raise InputError(
            f"the model cannot run on an input of shape {list(batch.shape)}: {first_line(error)}"
        ) from error
    opaque: dict[str, str] = {}
    while True:
        try:
            return {mode: _trace_mode(model, batch, mode, opaque) for mode in ("eval", "train")}
        except Untraceable as obstacle:
            path = obstacle.path
            while path in opaque:
                path = path.rpartition(".")[0]
            if not path:
                name = type(model).__name__
                raise InputError(f"cannot trace {name}.forward ({obstacle.reason}). {_WITHOUT_A_GRAPH}") from obstacle
            opaque[path] = obstacle.reason


def _trace_mode(model: nn.Module, batch: Tensor, mode: str, opaque: dict[str, str]) -> fx.Graph:
    with preserve_state(model, training=mode == "train"), torch.no_grad(), _constants_as_buffers(model):
        return trace(model, batch, opaque)


@contextmanager
def _constants_as_buffers(model: nn.Module) -> Iterator[None]:
    """torch.fx leaves constant tensors on the model. As unsaved buffers they follow it to other devices."""
    before = set(vars(model))
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for now, earlier in attributes:  # a forward pass that stores its results has stored stand-ins
            now.update({name: earlier.get(name) for name, value in now.items() if isinstance(value, fx.Proxy)})
        for name in set(vars(model)) - before:
            if isinstance(constant := getattr(model, name), Tensor) and name.startswith("_tensor_constant"):
                delattr(model, name)
                model.register_buffer(name, constant, persistent=False)


class _ShapeRecorder(fx.Interpreter):
    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        n.meta["value"] = _without_data(result)
        return result


def _without_data(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    if isinstance(value, list | tuple):
        return tuple(_without_data(item) for item in value)
    return {key: _without_data(item) for key, item in value.items()} if isinstance(value, dict) else copy.copy(value)
