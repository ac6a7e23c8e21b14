"""The one walk over a graph with data."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from compress.calibration.spool import Spool
from compress.core.inputs import Inputs, tensors_in
from compress.core.modules import preserve_state
from compress.graph.operators import source_of

Batches = Callable[[], Iterator[Inputs]]
Observers = Mapping[fx.Node, Callable[[Tensor], None]]
Values = dict[fx.Node, Callable[[], Any]]
CACHE_BYTES = 1 << 29
_NONE: Observers = {}


class Calibration:
    """Runs a model's graph over batches, a block at a time. Between blocks it keeps only the values still needed."""

    def __init__(self, model: nn.Module, graph: fx.Graph, batches: Batches) -> None:
        self.model, self.batches, self.nodes = model, batches, list(graph.nodes)
        self._index = {node: index for index, node in enumerate(self.nodes)}
        self._last_read_by: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for node in self.nodes:
            self._last_read_by[max(node.users, key=self._index.__getitem__, default=node)].append(node)
        self._runner, self._spool = fx.Interpreter(model, graph=graph), Spool(CACHE_BYTES)
        self._position, self._cache = 0, list[Values]()

    def advance(self, stop: fx.Node | None, inputs: Observers = _NONE, outputs: Observers = _NONE) -> None:
        """Run up to `stop`, showing observers what their nodes take and give. Without one, it ends with the last
        observed node and keeps nothing."""
        end = self._index[stop] if stop else max((self._index[node] + 1 for node in (*inputs, *outputs)), default=0)
        block, cache = self.nodes[self._position : end], []
        with preserve_state(self.model), torch.no_grad():
            for kept in self._cache if self._position else self._first_values():
                values = self._run(block, kept, inputs, outputs)
                if stop:
                    cache.append(kept)
                    kept |= {node: self._spool.keep(value) for node, value in values.items()}
        self._position, self._cache = end, cache

    def _first_values(self) -> Iterator[Values]:
        placeholders = [node for node in self.nodes if node.op == "placeholder"]
        for batch in self.batches():
            yield {node: tensor.clone for node, tensor in zip(placeholders, tensors_in(batch), strict=True)}

    def _run(self, block: list[fx.Node], kept: Values, inputs: Observers, outputs: Observers) -> dict[fx.Node, Any]:
        """Takes what the block reads out of `kept`, and returns what later blocks will read."""
        values = self._runner.env = {}
        for node in block:
            values |= {read: kept.pop(read)() for read in (node, *node.all_input_nodes) if read in kept}
            if node in inputs:
                inputs[node](values[source_of(node)])
            if node.op != "placeholder":
                values[node] = self._runner.run_node(node)
            if node in outputs and isinstance(values[node], Tensor):
                outputs[node](values[node])
            for dead in self._last_read_by[node]:
                del values[dead]
        return values


def observe(
    model: nn.Module, graph: fx.Graph, batches: Batches, inputs: Observers = _NONE, outputs: Observers = _NONE
) -> None:
    """One pass, for statistics that are small enough to be held all at once."""
    Calibration(model, graph, batches).advance(None, inputs, outputs)
