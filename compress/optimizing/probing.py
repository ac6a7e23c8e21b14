"""Temporarily pruning one part of a model at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from compress.config.pruning import PruneSettings
from compress.config.times import Window
from compress.core.layers import layer_name
from compress.core.modules import copy_model, load_state
from compress.core.state import state_of
from compress.graph.coupling import Flags
from compress.pipeline.experiment import Experiment
from compress.pruning.channel_pruner import ChannelPruner
from compress.pruning.patterns import tileable_targets
from compress.pruning.quotas import unit_flags, weakest
from compress.pruning.weight_pruner import WeightPruner


@dataclass
class Part:
    """A layer, or layers whose channels are coupled."""

    weights: list[str]

    @property
    def name(self) -> str:
        return " + ".join(map(layer_name, self.weights))


class Prober:
    """Prunes single parts of a copy of the model. `keys` are those of the `prune` policy, without an amount."""

    def __init__(self, experiment: Experiment, model: nn.Module, **keys: Any) -> None:
        self.model = copy_model(model).eval()
        self.samples, self.seed, self.keys = experiment.samples(self.model), experiment.recipe.seed, keys
        self._intact = model.state_dict()
        settings = PruneSettings.parse(keys | {"sparsity": 0.5})
        self.channels: ChannelPruner | None = None
        if settings.removes_channels:
            self.channels = ChannelPruner(settings, Window(), self.model, self.samples, self.seed)
            self.scores = self.channels.scorer.scores(0)
            treated, coupled = self.channels.plan.tensors, self.channels.coupling.groups()
            groups = coupled if settings.pattern == "filter" else [[name] for name in treated]
            self.parts = [Part(group) for group in groups if set(group) & set(treated)]
        else:
            self.parts = [Part([name]) for name in tileable_targets(self.model, settings)[0]]

    def labels_of(self, part: Part) -> Flags:
        """Return a flag for each channel label, set if it belongs to the part and may be pruned."""
        assert self.channels
        own = [slot.labels for slot in self.channels.slots if slot.tensor in part.weights]
        return unit_flags(self.channels.coupling, own) & ~self.channels.coupling.pinned()

    @contextmanager
    def pruned(self, part: Part, sparsity: float) -> Iterator[None]:
        if self.channels:
            slots = [slot for slot in self.channels.slots if slot.tensor in part.weights]
            quotas = [(slot.labels, round(sparsity * len(slot.labels))) for slot in slots]
            scores = np.where(self.labels_of(part), self.scores, np.inf)
            self.channels.remove(weakest(self.channels.coupling, scores, quotas))
        else:
            settings = PruneSettings.parse(self.keys | {"sparsity": sparsity, "targets": part.weights})
            WeightPruner(settings, Window(), self.model, self.samples, self.seed).update(0)
        try:
            yield
        finally:
            state_of(self.model).masks.replace({})
            load_state(self.model, self._intact)
