"""Letting the channels that stay stand in for those that go.

Each removed channel is regressed on the kept ones, and the layers that read it read that estimate instead.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx, nn

from compress.graph.coupling import Coupling, Flags
from compress.graph.operators import operator_of, source_of, tensor_names
from compress.modules import tensor_at, undisturbed
from compress.policy import Context

_RIDGE = 1e-3
_WIDEST_ONE_BY_ONE = 1024


class _Moments(fx.Interpreter):
    """Σ x·xᵀ over the input channels of some layers."""

    def __init__(self, model: nn.Module, graph: fx.Graph, readers: dict[fx.Node, str]) -> None:
        super().__init__(model, graph=graph)
        self.readers = readers
        self.sums: dict[str, Tensor] = {}

    def run_node(self, n: fx.Node) -> Any:
        if name := self.readers.get(n):
            inputs: Any = self.env[source_of(n)]
            rows = inputs.movedim(1 - tensor_at(self.module, name).ndim, -1).flatten(0, -2).float()
            self.sums[name] = self.sums.get(name, 0) + rows.t() @ rows
        return super().run_node(n)


@torch.no_grad()
def input_moments(context: Context, graph: fx.Graph, weights: Collection[str], batches: int) -> dict[str, Tensor]:
    model, readers = context.model, {}
    for node in graph.nodes:
        names = tensor_names(node, model) if operator_of(node, model).kind in ("conv", "linear") else None
        if names and names["weight"] in weights:
            readers[node] = names["weight"]
    moments = _Moments(model, graph, readers)
    with undisturbed(model):
        for batch in context.batches(batches):
            moments.run(batch.inputs.clone())
    return {name: context.agree(total) for name, total in moments.sums.items()}


@torch.no_grad()
def reconstruction_errors(weight: Tensor, moments: Tensor) -> Tensor:
    """For each input channel, the share of the layer's output that is lost when it goes and the rest stand in.

    Channels go one by one, the cheapest first, as in "Optimal Brain Surgeon" (Hassibi 1993). So of two equal ones,
    only the first is cheap. That takes cubic time, so a very wide layer's channels count with their whole energy.
    """
    columns = weight.transpose(0, 1).flatten(1)
    if len(columns) > _WIDEST_ONE_BY_ONE:
        energies = columns.square().sum(1) * moments.diagonal()
        return energies / energies.sum().clamp_min(1e-30)
    columns, moments = columns.cpu().double(), moments.cpu().double().clone()
    gram = columns @ columns.t()
    energy = (gram * moments).sum().clamp_min(1e-30)
    moments.diagonal().add_(_RIDGE * moments.diagonal().mean() + 1e-12)
    inverse, errors = torch.linalg.inv(moments), torch.full_like(gram[0], torch.inf)
    highest = errors.new_zeros(())
    for _ in range(len(errors)):
        costs = (gram.diagonal() / inverse.diagonal()).where(errors.isinf(), torch.inf)
        gone = int(costs.argmin())
        errors[gone] = highest = torch.maximum(highest, costs[gone])
        shares = inverse[gone] / inverse[gone, gone]
        inverse.addr_(shares, inverse[gone].clone(), alpha=-1)
        gram.addr_(shares, gram[gone].clone(), alpha=-1)
        gram.addr_(gram[:, gone].clone(), shares, alpha=-1)
    return errors / energy


@torch.no_grad()
def refit_readers(context: Context, graph: fx.Graph, coupling: Coupling, removed: Flags, batches: int) -> None:
    slots = {s.tensor: s for s in coupling.with_role("input") if s.parts == 1 and removed[s.labels].any()}
    for name, total in input_moments(context, graph, slots, batches).items():
        weight = tensor_at(context.model, name)
        gone = torch.from_numpy(removed[slots[name].labels]).to(weight.device)
        among_kept = total[~gone][:, ~gone]
        among_kept.diagonal().add_(_RIDGE * among_kept.diagonal().mean() + 1e-12)
        mixture = torch.linalg.solve(among_kept, total[~gone][:, gone])
        weight[:, ~gone] += torch.einsum("og...,kg->ok...", weight[:, gone], mixture)
