"""A detector's network, without the decoding and filtering of boxes that follow it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from compress.core.inputs import (
    Inputs,
    arguments_of,
    batch_size,
    by_name,
    call,
    cloned,
    map_tensors,
    moved,
    named_tensors,
    resize_batch,
    take,
    tensors_in,
)
from compress.core.modules import detection_transform, device_of, in_mode, predict, preserve_state
from compress.errors import InputError
from compress.graph.capture import capture, constants_as_buffers
from compress.graph.node_facts import facts_of
from compress.graph.operators import source_of
from compress.graph.parts import Call, ancestors, parts_of, record_calls, subgraph
from compress.graph.proxy import seeing_through_proxies
from compress.graph.rewritten import as_function
from compress.graph.tracer import Tracer, is_sized_by_values


class Network(nn.Module):
    """A detector's network. It takes the model's inputs and returns the outputs of its last traced parts by name."""

    def __init__(
        self,
        model: nn.Module,
        graph: fx.Graph,
        inputs: list[fx.Node],
        ends: list[fx.Node],
        prepare: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__()
        self.model: nn.Module = model
        self.names: list[str] = [str(node.target) for node in ends]
        nodes = ancestors(graph, ends, inputs)
        self._run = as_function(subgraph(inputs, nodes, ends))
        self._prepare = prepare

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        prepared = map(self._prepare, tensors_in(by_name(self.model, args, kwargs)))
        results = self._run(self.model, *prepared)
        turns = [self.names[:index].count(name) for index, name in enumerate(self.names)]
        return named_tensors(
            {
                f"{name}_{turn}" if turn else name: result
                for name, turn, result in zip(self.names, turns, results, strict=True)
            }
        )

    def gives_detections(self, example: Inputs) -> bool:
        """Tell whether the model's own code ends in a dict of boxes, scores and labels for each picture."""
        found = self._whole_outputs(example)
        are_mappings = isinstance(found, list | tuple) and all(isinstance(each, Mapping) for each in found)
        return bool(are_mappings and found and found[0].keys() >= {"boxes", "scores", "labels"})

    def finish(self, outputs: Sequence[Tensor], inputs: Inputs) -> Any:
        """Run the whole model on these inputs, with `outputs` substituted for its network's, and return the result."""
        remaining = list(outputs)
        by_module: dict[str, list[Any]] = {name: [] for name in self.names}
        with torch.no_grad():
            own = self._run(self.model, *map(self._prepare, tensors_in(moved(take(inputs, 0, 1), device_of(self)))))
        for name, result in zip(self.names, own, strict=True):
            by_module[name].append(map_tensors(lambda each: remaining.pop(0).to(each.device), result))
        with ExitStack() as hooks:
            for name, results in by_module.items():
                module = self.model.get_submodule(name)
                hooks.enter_context(module.register_forward_hook(partial(_next_of, results)))
            return self._whole_outputs(inputs)

    @torch.no_grad()
    def _whole_outputs(self, inputs: Inputs) -> Any:
        with preserve_state(self.model):
            return call(self.model, cloned(moved(inputs, device_of(self))))


def _next_of(results: list[Any], *hook_arguments: Any) -> Any:
    return results.pop(0) if results else None


class _ValueWatcher(TorchFunctionMode):
    """Detects code that depends on a tensor's values. This is much faster than tracing the model."""

    read_values = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0].replace("_", "")
        self.read_values |= name == "bool" or is_sized_by_values(name, [*args, *(kwargs or {}).values()])
        return func(*args, **kwargs or {})


def network_of(model: nn.Module, example: Inputs) -> Network | None:
    """Return the network that runs before the model's data-dependent code, such as the filtering of boxes.

    Return None if the model has no such code, if the network can't be traced, or if layers that process the whole batch
    follow that code.
    """
    with _ValueWatcher() as watcher:
        predict(model, example)
    if not watcher.read_values:
        return None
    try:
        parts = [path for path in parts_of(capture(model, example, to_run=True)["eval"]) if path]
    except InputError:
        return None
    if not parts:
        return None
    tracer = Tracer(Call("", *arguments_of(resize_batch(example, 2))), dict.fromkeys(parts, "it is a part"))
    with (
        preserve_state(model),
        torch.no_grad(),
        constants_as_buffers(model),
        seeing_through_proxies(model),
        suppress(Exception),
    ):
        tracer.trace(model)  # keeps the nodes up to the first untraceable line
    if not (calls := [node for node in tracer.graph.nodes if facts_of(node).get("opaque")]):
        return None
    reached = {node.target for node in calls}
    if any(
        each.path not in reached and batch_size(each.args or each.kwargs) == 3
        for each in record_calls(model, resize_batch(example, 3), parts, keeps_results=False)
    ):
        return None
    inner = ancestors(tracer.graph, [source for node in calls for source in node.all_input_nodes])
    ends, inputs = [node for node in calls if node not in inner], tracer.graph.find_nodes(op="placeholder")
    if transform := detection_transform(model):
        return Network(
            model, tracer.graph, [source_of(calls[0])], ends, _for_whole_batches(transform, tensors_in(example)[0])
        )
    return Network(model, tracer.graph, inputs, ends, Tensor.clone)


def _for_whole_batches(transform: Any, example: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a batched version of a torchvision detector's preprocessing.

    torchvision's own version loops over the images, which would fix the batch size of an exported file.
    """
    with in_mode(transform, False):
        images, _ = transform(example[:1])
    (height, width), padded = images.image_sizes[0], images.tensors.shape[2:]

    def prepare(batch: Tensor) -> Tensor:
        resized = F.interpolate(transform.normalize(batch), (height, width), mode="bilinear")
        return F.pad(resized, (0, padded[1] - width, 0, padded[0] - height))

    return prepare
