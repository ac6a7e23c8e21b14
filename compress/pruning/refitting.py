"""Letting the channels that stay stand in for those that go.

Each removed channel is regressed on the kept ones, and the layers that read it read that estimate instead.
"""

from typing import Any

import torch
from torch import Tensor, fx, nn

from compress.graph.coupling import Coupling, Flags
from compress.graph.operators import operator_of, source_of, tensor_names
from compress.modules import tensor_at, undisturbed
from compress.policy import Context

_RIDGE = 1e-3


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
def refit_readers(context: Context, graph: fx.Graph, coupling: Coupling, removed: Flags, batches: int) -> None:
    model, readers = context.model, {}
    slots = {s.tensor: s for s in coupling.with_role("input") if s.parts == 1 and removed[s.labels].any()}
    for node in graph.nodes:
        names = tensor_names(node, model) if operator_of(node, model).kind in ("conv", "linear") else None
        if names and names["weight"] in slots:
            readers[node] = names["weight"]
    moments = _Moments(model, graph, readers)
    with undisturbed(model):
        for batch in context.batches(batches):
            moments.run(batch.inputs.clone())
    for name, total in moments.sums.items():
        weight, total = tensor_at(model, name), context.agree(total)
        gone = torch.from_numpy(removed[slots[name].labels]).to(weight.device)
        among_kept = total[~gone][:, ~gone]
        among_kept.diagonal().add_(_RIDGE * among_kept.diagonal().mean() + 1e-12)
        mixture = torch.linalg.solve(among_kept, total[~gone][:, gone])
        weight[:, ~gone] += torch.einsum("og...,kg->ok...", weight[:, gone], mixture)
