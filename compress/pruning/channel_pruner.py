"""Pruning whole filters or input channels, together with everything that is coupled to them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from compress.config.pruning import PruneSettings
from compress.config.times import Window
from compress.core.globs import match_parameters, select_parameters
from compress.core.layers import layer_name
from compress.core.policy import Plan
from compress.core.samples import Samples
from compress.errors import InputError, under
from compress.graph.capture import capture, opaque_modules
from compress.graph.channels import find_coupling
from compress.graph.coupling import ChannelScores, Flags, Slot
from compress.graph.operators import weight_name
from compress.pruning.channel_refit import refit_readers
from compress.pruning.channel_scores import ChannelScorer
from compress.pruning.quotas import Quota, unit_flags, weakest
from compress.pruning.thinning import silence
from compress.pruning.trial import unsafe_layers
from compress.pruning.weight_pruner import Pruner


class ChannelPruner(Pruner):
    def __init__(self, settings: PruneSettings, window: Window, model: nn.Module, samples: Samples, seed: int) -> None:
        super().__init__(settings, window, model, samples, seed)
        if settings.refit:
            next(samples.batches(1))
        self.targets = select_parameters(model, settings.targets, settings.exclude)
        self.excluded = match_parameters(model, settings.exclude, "exclude")
        self.overridden = self._overrides()
        self.unsafe: dict[str, str] = {}
        self._analyse()
        self.unsafe = self._unsafe_layers()
        self._apply_pins()
        self.original_widths = {slot.tensor: len(slot.labels) for slot in self.coupling.with_role(self.scorer.role)}
        self.plan = self._plan()
        self._last_quotas: list[int] = []
        if settings.scope == "global":
            self._check_reachable()

    def _unsafe_layers(self) -> dict[str, str]:
        """Return the layers that fail a trial thinning, each with the reason.

        The result depends only on the architecture, so it is cached for runs that share their samples.
        """
        known = {} if self.samples.scores is None else self.samples.scores
        shapes = tuple((name, each.shape) for name, each in self.model.named_parameters())
        if (key := ("unsafe layers", shapes, self.coupling.pinned().tobytes())) not in known:
            known[key] = unsafe_layers(self.model, self.samples.example(), self.scorer.graphs, self.coupling)
        return dict(known[key])

    def _overrides(self) -> dict[str, float]:
        shares: dict[str, float] = {}
        for index, override in enumerate(self.settings.overrides):
            with under("overrides", index):
                if not (names := set(match_parameters(self.model, override.targets, "targets")) & set(self.targets)):
                    raise InputError("none of these is pruned, so the override would do nothing.", ("targets",))
            shares |= dict.fromkeys(names, override.sparsity)
        return shares

    def _analyse(self) -> None:
        graphs = capture(self.model, self.samples.example())
        self.coupling = find_coupling(self.model, graphs)
        self.scorer = ChannelScorer(self.settings, self.samples, self.seed, graphs, self.coupling)
        self._apply_pins()
        self._stale = False

    def _apply_pins(self) -> None:
        coupling, own = self.coupling, self.coupling.with_role(self.scorer.role)
        for slot in coupling.with_role("filter"):
            if slot.tensor in self.unsafe:
                coupling.pin(slot.labels, self.unsafe[slot.tensor])
        for slot in own:
            if slot.tensor in self.excluded:
                coupling.pin(slot.labels, f"it is coupled to {layer_name(slot.tensor)}, which is excluded")
        needs = {"bn_scale": "batch norm", "apoz": "ReLU"}.get(self.settings.criterion, "activation function")
        coupling.pin(np.flatnonzero(~unit_flags(coupling, self.scorer.scorable())), f"no {needs} follows it")
        free = ~coupling.pinned()
        self.slots = [slot for slot in own if slot.tensor in self.targets and free[slot.labels].any()]

    def _plan(self) -> Plan:
        reasons, units = self.coupling.pin_reasons(), self.coupling.units()
        own = {slot.tensor: slot for slot in self.coupling.with_role(self.scorer.role)}
        treated = [slot.tensor for slot in self.slots]
        pinned = {
            layer_name(name): reasons[units[own[name].labels[0]]] if name in own else self._why_unseen(name)
            for name in self.targets
            if name not in treated
        }
        if not treated:
            details = "; ".join(f"{name}: {reason}" for name, reason in list(pinned.items())[:5])
            raise InputError(f"every target is pinned, so nothing can be removed. {details}.", ("targets",))
        notes = [
            f"coupled, so they lose the same channels: {', '.join(map(layer_name, group))}"
            for group in self.coupling.groups()
            if len(group) > 1 and set(group) & set(treated)
        ]
        notes += [f"{each.sparsity * 100:g}% in {', '.join(each.targets)}" for each in self.settings.overrides]
        return Plan(self.describe(), treated, notes, pinned)

    def _why_unseen(self, name: str) -> str:
        graphs, model = self.scorer.graphs, self.model
        if self.scorer.role == "input" and any(weight_name(node, model) == name for node in graphs["eval"].nodes):
            return "it is depthwise, so its input channels can only go with its filters"
        for path, reason in opaque_modules(graphs).items():
            if f".{name}".startswith(f".{path}.") or not path:
                return f"it is inside {path or type(model).__name__}, which can't be traced ({reason})"
        return "it is used by an operator whose channels are not known, or not at all"

    def _check_reachable(self) -> None:
        assert self.settings.sparsity is not None
        total = sum(len(slot.labels) for slot in self.slots)
        most = sum(limit for _, limit in self._floors())
        if round(self.settings.sparsity * total) > most:
            message = f"unreachable: at most {most / total:.1%} can go, as each layer keeps min_keep and at least one."
            raise InputError(f"{message} Lower sparsity or min_keep.", ("sparsity",))

    def restructured(self) -> None:
        self._stale, self._last_quotas = True, []

    def update(self, step: int) -> None:
        assert self.settings.sparsity is not None
        if self._stale:
            self._analyse()
        sparsity = self.ramped(self.settings.initial_sparsity, self.settings.sparsity, step)
        quotas = self._global_quota(sparsity) if self.settings.scope == "global" else self._layer_quotas(sparsity, step)
        limits = [limit for _, limit in quotas]
        if not self.slots or limits == self._last_quotas or max(limits) <= 0:
            return
        self._last_quotas = limits
        self.remove(self._choose(self._scores(step), quotas))

    def remove(self, removed: Flags) -> None:
        if self.settings.refit:
            refit_readers(self.scorer.walk, self.coupling, removed)
        silence(self.model, self.coupling, removed)

    def _scores(self, step: int) -> ChannelScores:
        scores = np.where(self._masked(), -1.0, self.scorer.scores(step))
        return np.where(unit_flags(self.coupling, [slot.labels for slot in self.slots]), scores, np.inf)

    def _masked(self) -> Flags:
        masks, alive = self.masks, []
        for slot in self.coupling.with_role("filter"):
            flags = slot.rows(masks[slot.tensor]).any(1).cpu().numpy() if slot.tensor in masks else slice(None)
            alive.append(slot.labels[flags])
        return ~unit_flags(self.coupling, alive)

    def _choose(self, scores: ChannelScores, quotas: list[Quota]) -> Flags:
        if self.settings.scope == "layer":
            return weakest(self.coupling, scores, quotas)
        removed = weakest(self.coupling, scores, [*quotas, *self._floors()])
        if self.settings.round_to == 1:
            return removed
        return weakest(self.coupling, scores, [self._keeping(s, int((~removed[s.labels]).sum())) for s in self.slots])

    def _keeping(self, slot: Slot, width: int) -> Quota:
        """Return the quota that leaves `width` channels, rounded to a multiple of `round_to` if any are removed."""
        multiple = self.settings.round_to
        if width < len(slot.labels):
            width = max(multiple, math.floor(width / multiple + 0.5) * multiple)
        return slot.labels, len(slot.labels) - width

    def _layer_quotas(self, usual: float, step: int) -> list[Quota]:
        quotas, initial = [], self.settings.initial_sparsity
        for slot in self.slots:
            own, width = self.overridden.get(slot.tensor), self.original_widths[slot.tensor]
            sparsity = usual if own is None else self.ramped(min(initial, own), own, step)
            quotas.append(self._keeping(slot, width - round(sparsity * width)))
        return quotas

    def _global_quota(self, sparsity: float) -> list[Quota]:
        labels = np.concatenate([slot.labels for slot in self.slots] or [np.zeros(0, np.int64)])
        original = sum(self.original_widths[slot.tensor] for slot in self.slots)
        return [(labels, round(sparsity * original) - (original - len(labels)))]

    def _floors(self) -> list[Quota]:
        """Return the quotas that keep each layer at its minimum width or above."""
        floors = [math.ceil(self.settings.surviving_share * self.original_widths[slot.tensor]) for slot in self.slots]
        return [(slot.labels, len(slot.labels) - max(1, floor)) for slot, floor in zip(self.slots, floors, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        return {"last_quotas": self._last_quotas}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._last_quotas = list(state["last_quotas"])
