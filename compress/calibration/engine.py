"""The calibration engine, which runs a model's graph over data and passes its values to observers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from compress.calibration.spool import Spool
from compress.core.inputs import Inputs
from compress.core.modules import preserve_state
from compress.core.padding import real_tokens, without_padding
from compress.graph.operators import operator_of, source_of
from compress.graph.parts import feeds, runner_for

Batches = Callable[[], Iterator[Inputs]]
Observers = Mapping[fx.Node, Callable[[Tensor], None]]
Values = dict[fx.Node, Callable[[], Any]]
_LARGE_MODEL = 10_000_000
"""Above this many parameters, forward passes take most of the time."""
_NONE: Observers = {}


class Calibration:
    """Runs a model's graph over batches, a block at a time. Between blocks it keeps only the values still needed."""

    def __init__(self, model: nn.Module, graph: fx.Graph, batches: Batches, cache_bytes: int = 1 << 28) -> None:
        self.model, self.graph, self.batches, self.nodes = model, graph, batches, list(graph.nodes)
        self._index = {node: index for index, node in enumerate(self.nodes)}
        self._last_read_by: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for node in self.nodes:
            self._last_read_by[max(node.users, key=self._index.__getitem__, default=node)].append(node)
        self._spool = Spool(cache_bytes)
        self._position, self._cache = 0, list[tuple[Values, list[Tensor]]]()

    def advance(self, stop: fx.Node | None, inputs: Observers = _NONE, outputs: Observers = _NONE) -> None:
        """Run the nodes before `stop`, and pass their inputs and outputs to the observers.

        If `stop` is None, the run ends with the last observed node and caches no values.
        """
        end = self._index[stop] if stop else max((self._index[node] + 1 for node in (*inputs, *outputs)), default=0)
        block, cache = self.nodes[self._position : end], []
        with preserve_state(self.model), torch.no_grad():
            for kept, masks in self._cache if self._position else self._first_values():
                values = self._run(block, kept, masks, inputs, outputs)
                if stop:
                    cache.append((kept, masks))
                    kept |= {node: self._spool.keep(value) for node, value in values.items()}
        self._position, self._cache = end, cache

    def values(self, nodes: Sequence[fx.Node]) -> Iterator[list[Tensor]]:
        """Yield these nodes' values for each batch. They must be computed before the last stop, and read after it."""
        for kept, masks in self._cache:
            if all(node in kept for node in nodes):
                yield [self._counted(node, kept[node](), masks) for node in nodes]

    def _first_values(self) -> Iterator[tuple[Values, list[Tensor]]]:
        for batch in self.batches():
            for feed in feeds(self.model, self.graph, batch):
                yield {node: tensor.detach for node, tensor in feed.items()}, real_tokens(self.model, batch)

    def _run(
        self, block: list[fx.Node], kept: Values, masks: list[Tensor], inputs: Observers, outputs: Observers
    ) -> dict[fx.Node, Any]:
        """Run the block on the values that it pops from `kept`, and return those that later blocks will read."""
        values: dict[fx.Node, Any] = {}
        runner = runner_for(self.model, values)
        for node in block:
            needed = [node] if node.op == "placeholder" else node.all_input_nodes
            values |= {read: kept.pop(read)() for read in needed if read in kept}
            if not all(read in values for read in needed):
                continue  # This batch called this part of the model fewer times than others.
            if node in inputs:
                inputs[node](self._counted(source_of(node), values[source_of(node)], masks))
            if node.op != "placeholder":
                values[node] = runner.run_node(node)
            if node in outputs and isinstance(values[node], Tensor):
                outputs[node](self._counted(node, values[node], masks))
            for dead in self._last_read_by[node]:
                del values[dead]
        return values

    def _counted(self, node: fx.Node, value: Tensor, masks: list[Tensor]) -> Tensor:
        """Return the value without its padding tokens, which must not enter any statistic.

        The input and the output of a convolution stay whole, since their axis 1 has channels and not tokens.
        """
        near = (operator_of(other, self.model).kind for other in (node, *node.users))
        return value if not masks or any(kind.endswith("conv") for kind in near) else without_padding(value, masks)


def observe(
    model: nn.Module, graph: fx.Graph, batches: Batches, inputs: Observers = _NONE, outputs: Observers = _NONE
) -> None:
    """Run the observers in a single pass. Their statistics must be small enough to fit in memory together."""
    Calibration(model, graph, batches).advance(None, inputs, outputs)


def has_costly_passes(model: nn.Module) -> bool:
    """Return whether forward passes take most of a calibration's time, so that they should multiply in bfloat16."""
    return sum(parameter.numel() for parameter in model.parameters()) > _LARGE_MODEL
