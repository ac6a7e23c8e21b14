"""Letting the channels that stay stand in for those that go.

Each removed channel is regressed on the kept ones, and the layers that read it read that estimate instead.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, fx

from compress.calibration.engine import observe
from compress.calibration.hessian import Hessian
from compress.core.modules import tensor_at
from compress.core.samples import Samples
from compress.graph.coupling import Coupling, Flags, Labels, Slot
from compress.graph.operation import Operation
from compress.graph.operators import weight_name

_RIDGE = 1e-3
_WIDEST = 1024  # memory grows with the square of a block's width, and time with the cube


@dataclass
class Block:
    """Input channels of a layer that can stand in for each other: those of one group, or a slice of a wide layer."""

    weight: Tensor
    """A view of the part of the layer's weight that reads them."""
    labels: Labels
    moments: Tensor
    """Σ x·xᵀ over those channels."""

    def damped_moments(self) -> Tensor:
        damped = self.moments.clone()
        damped.diagonal().add_(_RIDGE * damped.diagonal().mean() + 1e-12)
        return damped


def observe_readers(samples: Samples, graph: fx.Graph, slots: Iterable[Slot], batches: int) -> list[list[Block]]:
    """The blocks of each layer that one of these slots belongs to."""
    model, by_weight = samples.model, {slot.tensor: slot for slot in slots}
    hessians: dict[str, Hessian] = {}
    observers = {}
    for node in graph.nodes:
        if (name := weight_name(node, model)) in by_weight:
            operation = Operation.of_node(node, model)
            ones = (1,) * len(operation.kernel)  # channels stand in for each other at the same position
            pointwise = replace(operation, kernel=ones, stride=ones, dilation=ones, padding=())
            observers[node] = hessians.setdefault(name, Hessian(pointwise, widest=_WIDEST)).see
    observe(model, graph, partial(samples.inputs, batches), inputs=observers)
    return [_blocks_of(samples, by_weight[name], hessian) for name, hessian in hessians.items()]


def _blocks_of(samples: Samples, slot: Slot, hessian: Hessian) -> list[Block]:
    weight = hessian.operation.outputs_first(tensor_at(samples.model, slot.tensor).detach())
    matrices = [samples.broadcast(matrix) for matrix in hessian.matrices()]
    return [
        Block(part, labels, matrix[group])
        for group, (rows, channels) in enumerate(
            zip(weight.chunk(slot.parts), np.split(slot.labels, slot.parts), strict=True)
        )
        for part, labels, matrix in zip(
            rows.tensor_split(len(matrices), 1), np.array_split(channels, len(matrices)), matrices, strict=True
        )
    ]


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
