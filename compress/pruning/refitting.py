"""Letting the channels that stay stand in for those that go.

Each removed channel is regressed on the kept ones, and the layers that read it read that estimate instead.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from compress.core.modules import preserve_state, tensor_at
from compress.core.samples import Samples
from compress.graph.coupling import Coupling, Flags, Labels, Slot
from compress.graph.operators import operator_of, source_of, tensor_names

_RIDGE = 1e-3
_WIDEST = 1024  # memory grows with the square of a block's width, and time with the cube


@dataclass
class Block:
    """Input channels of a layer that can stand in for each other: those of one group, or a slice of a wide layer."""

    weight: Tensor
    """A view of the part of the layer's weight that reads them."""
    channels: slice
    labels: Labels
    moments: Tensor
    """Σ x·xᵀ over those channels."""

    def damped_moments(self) -> Tensor:
        damped = self.moments.clone()
        damped.diagonal().add_(_RIDGE * damped.diagonal().mean() + 1e-12)
        return damped


def _blocks_of(weight: Tensor, slot: Slot) -> list[Block]:
    blocks, start = [], 0
    for group in weight.detach().chunk(slot.parts):
        for part in group.tensor_split(-(-group.shape[1] // _WIDEST), dim=1):
            channels, width = slice(start, start + part.shape[1]), part.shape[1]
            blocks.append(Block(part, channels, slot.labels[channels], torch.zeros(width, width, device=part.device)))
            start += width
    return blocks


class _Observer(fx.Interpreter):
    def __init__(self, model: nn.Module, graph: fx.Graph, readers: dict[fx.Node, list[Block]]) -> None:
        super().__init__(model, graph=graph)
        self.readers = readers

    def run_node(self, n: fx.Node) -> Any:
        if blocks := self.readers.get(n):
            inputs: Any = self.env[source_of(n)]
            rows = inputs.movedim(1 - blocks[0].weight.ndim, -1).flatten(0, -2).float()
            for block in blocks:
                block.moments += rows[:, block.channels].t() @ rows[:, block.channels]
        return super().run_node(n)


@torch.no_grad()
def observe_readers(samples: Samples, graph: fx.Graph, slots: Iterable[Slot], batches: int) -> list[list[Block]]:
    """The blocks of each layer that one of these slots belongs to."""
    model, readers = samples.model, {}
    by_weight = {slot.tensor: _blocks_of(tensor_at(model, slot.tensor), slot) for slot in slots}
    for node in graph.nodes:
        names = tensor_names(node, model) if operator_of(node, model).kind in ("conv", "linear") else None
        if names and names["weight"] in by_weight:
            readers[node] = by_weight[names["weight"]]
    observer = _Observer(model, graph, readers)
    with preserve_state(model):
        for batch in samples.batches(batches):
            observer.run(batch.inputs.clone())
    for blocks in by_weight.values():
        for block in blocks:
            block.moments = samples.broadcast(block.moments)
    return list(by_weight.values())


def reconstruction_errors(blocks: list[Block]) -> list[tuple[Labels, Tensor]]:
    """For each input channel, the share of the layer's output that is lost when it goes and the rest stand in."""
    errors, energy = [], 1e-30
    for block in blocks:
        columns = block.weight.transpose(0, 1).flatten(1).cpu().double()
        gram = columns @ columns.t()
        energy += float((gram * block.moments.cpu()).sum())
        errors.append((block.labels, _costs_of_removal(gram, torch.linalg.inv(block.damped_moments().cpu().double()))))
    return [(labels, error / energy) for labels, error in errors]


def _costs_of_removal(gram: Tensor, inverse: Tensor) -> Tensor:
    """One by one, the cheapest first, as in "Optimal Brain Surgeon" (Hassibi 1993). So only one of twins is cheap."""
    costs, highest = torch.full_like(gram[0], torch.inf), gram.new_zeros(())
    for _ in range(len(costs)):
        current = (gram.diagonal() / inverse.diagonal()).where(costs.isinf(), torch.inf)
        gone = int(current.argmin())
        costs[gone] = highest = torch.maximum(highest, current[gone])
        shares = inverse[gone] / inverse[gone, gone]
        inverse.addr_(shares, inverse[gone].clone(), alpha=-1)
        gram.addr_(shares, gram[gone].clone(), alpha=-1)
        gram.addr_(gram[:, gone].clone(), shares, alpha=-1)
    return costs


def refit_readers(samples: Samples, graph: fx.Graph, coupling: Coupling, removed: Flags, batches: int) -> None:
    slots = [slot for slot in coupling.with_role("input") if removed[slot.labels].any()]
    for blocks in observe_readers(samples, graph, slots, batches):
        for block in blocks:
            gone = torch.from_numpy(removed[block.labels]).to(block.weight.device)
            rows = block.damped_moments()[~gone]
            mixture = torch.linalg.solve(rows[:, ~gone], rows[:, gone])
            block.weight[:, ~gone] += torch.einsum("og...,kg->ok...", block.weight[:, gone], mixture)
