"""Importance scores of channels, aggregated over all the layers that share a channel."""

from collections import Counter
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from compress.calibration.engine import observe
from compress.config.pruning import PruneSettings
from compress.core.devices import derive_seed
from compress.core.inputs import checksum
from compress.core.modules import stored_tensors, tensor_at
from compress.core.samples import Samples
from compress.graph.costs import weight_macs
from compress.graph.coupling import ChannelScores, Coupling, Labels, Role, Slot
from compress.graph.folding import by_key
from compress.graph.node_facts import key_of
from compress.graph.operators import operator_name, operator_of, tensor_names
from compress.graph.rewritten import Graphs
from compress.pruning import criteria
from compress.pruning.channel_refit import reconstruction_costs
from compress.pruning.quotas import unit_totals
from compress.pruning.reconstruction import Reconstruction


class ChannelScorer:
    def __init__(
        self, settings: PruneSettings, samples: Samples, seed: int, graphs: Graphs, coupling: Coupling
    ) -> None:
        self.settings, self.graphs, self.coupling = settings, graphs, coupling
        self.model, self.samples, self.seed = samples.model, samples, seed
        self.role: Role = "filter" if settings.pattern == "filter" else "input"

    def scorable(self) -> list[Labels]:
        """Return the labels of the channels that this criterion can score."""
        if self.settings.criterion == "bn_scale":
            return [slot.labels for slot in self._norm_scales()]
        if self.settings.criterion in criteria.ACTIVATION_CRITERIA:
            return [self.coupling.activations[key][1] for key in self._activation_keys()]
        return [np.arange(self.coupling.count)]

    def scores(self, step: int) -> ChannelScores:
        criterion = self.settings.criterion
        if criterion == "random":
            rng = np.random.default_rng(derive_seed(self.seed, "prune", step))
            scores = rng.random(self.coupling.count)[self.coupling.units()]
        elif criterion == "taylor":
            scores = self._taylor()
        elif criterion == "reconstruction":
            scores = self._reconstruction()
        elif criterion == "bn_scale":
            # "Learning Efficient Convolutional Networks through Network Slimming" (Liu 2017)
            scores = self._mean([(slot.labels, _numpy(self._rows(slot).abs())[:, 0]) for slot in self._norm_scales()])
        elif criterion in criteria.ACTIVATION_CRITERIA:
            scores = _numpy(self.samples.broadcast(torch.from_numpy(self._mean(self._activation_scores()))))
        else:
            score = criteria.WEIGHT_CRITERIA[criterion]
            slots = self.coupling.with_role(self.role)
            scores = self._mean([(slot.labels, _relative(_numpy(score(self._rows(slot))))) for slot in slots])
        return scores / self._macs() if self.settings.weigh_macs else scores

    def _rows(self, slot: Slot) -> Tensor:
        return slot.rows(tensor_at(self.model, slot.tensor).detach().float())

    def _mean(self, parts: list[tuple[Labels, ChannelScores]]) -> ChannelScores:
        counts = unit_totals(self.coupling, [(labels, np.ones(len(labels))) for labels, _ in parts])
        return unit_totals(self.coupling, parts) / np.maximum(counts, 1)

    def _taylor(self) -> ChannelScores:
        """Return Taylor scores, summed over the columns that read each channel, which covers its bias and norm too."""
        slots = self.coupling.with_role("input")

        def channel_sums(products: list[Tensor]) -> Tensor:
            parts = [(slot.labels, _numpy(slot.rows(p).sum(1))) for slot, p in zip(slots, products, strict=True)]
            return torch.from_numpy(unit_totals(self.coupling, parts))

        names = [slot.tensor for slot in slots]
        return _numpy(criteria.taylor(self.samples, names, self.settings.batches, channel_sums))

    @cached_property
    def walk(self) -> Reconstruction:
        return Reconstruction(self.samples, self.settings.score_batches)

    def _reconstruction(self) -> ChannelScores:
        """Return each unit's removal cost, divided by its number of channels unless `weigh_macs` is set.

        The division is needed because sparsity counts channels, and a unit such as an attention head has many.
        """
        costs = _numpy(self.samples.broadcast(torch.from_numpy(self._removal_costs())))
        counted = [(slot.labels, np.ones(len(slot.labels))) for slot in self.coupling.with_role(self.role)]
        return costs if self.settings.weigh_macs else costs / np.maximum(unit_totals(self.coupling, counted), 1)

    def _removal_costs(self) -> ChannelScores:
        if (known := self.samples.scores) is None:
            return reconstruction_costs(self.walk, self.coupling)
        channels = map(torch.from_numpy, (self.coupling.units(), self.coupling.pinned()))
        key = (self.settings.score_batches, checksum([*stored_tensors(self.model).values(), *channels]))
        if key not in known:
            known[key] = reconstruction_costs(self.walk, self.coupling)
        return np.array(known[key])

    def _norm_scales(self) -> list[Slot]:
        model = self.model
        norms = [node for node in self.graphs["eval"].nodes if operator_of(node, model).kind == "batch_norm"]
        scales = {(tensor_names(node, model) or {}).get("weight") for node in norms}
        return [slot for slot in self.coupling.with_role("affine") if slot.tensor in scales]

    def _activation_keys(self) -> list[str]:
        model, keys = self.model, []
        for node in self.graphs["eval"].nodes:
            operator, key = operator_of(node, model), key_of(node)
            if key in self.coupling.activations and operator.kind in ("pointwise", "prelu"):
                name = operator_name(node, model)
                if name in ("relu", "relu6") or (self.settings.criterion != "apoz" and not operator.keeps_grid):
                    keys.append(key)
        return keys

    def _activation_scores(self) -> list[tuple[Labels, ChannelScores]]:
        nodes, score = by_key(self.graphs["eval"]), criteria.ACTIVATION_CRITERIA[self.settings.criterion]
        totals: dict[str, ChannelScores] = {}
        counts = Counter[str]()

        def see(key: str, value: Tensor) -> None:
            dim, labels = self.coupling.activations[key]
            if value.shape[dim] == len(labels):
                rows = value.movedim(dim, 0).reshape(len(labels), -1)
                totals[key] = totals.get(key, 0) + _numpy(score(rows)) * rows.shape[1]
                counts[key] += rows.shape[1]

        observers = {nodes[key]: partial(see, key) for key in self._activation_keys()}
        observe(
            self.model,
            self.graphs["eval"],
            partial(self.samples.inputs, self.settings.batches),
            outputs=observers,
        )
        comparable = _relative if self.settings.criterion == "activation" else lambda scores: scores
        return [(self.coupling.activations[key][1], comparable(total / counts[key])) for key, total in totals.items()]

    def _macs(self) -> ChannelScores:
        macs = weight_macs(self.model, self.samples.example())
        slots = [slot for slot in self.coupling.slots.values() if slot.tensor in macs]
        shares = [(slot.labels, np.full(len(slot.labels), macs[slot.tensor] / len(slot.labels))) for slot in slots]
        return np.maximum(unit_totals(self.coupling, shares), 1)


def _numpy(tensor: Tensor) -> ChannelScores:
    return tensor.detach().cpu().double().numpy()


def _relative(scores: ChannelScores) -> ChannelScores:
    """Divide a layer's scores by the mean of its positive ones, which makes them comparable across layers."""
    alive = scores[scores > 0]
    return scores / alive.mean() if len(alive) else scores
