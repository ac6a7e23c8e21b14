"""Pruning inside tensors: elements, kernels, blocks and N:M. It needs no graph, so it works on any module."""

import logging
import math
import re
from collections import Counter
from collections.abc import Mapping
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from compress.config.pruning import PruneSettings
from compress.config.times import Window
from compress.core.devices import seeded
from compress.core.inputs import moved
from compress.core.internals import foreach_copy_, foreach_mul_
from compress.core.modules import device_of, owner_of, tensor_at
from compress.core.plans import Numbers
from compress.core.policy import Plan, Policy
from compress.core.rates import ramp_value
from compress.core.samples import Samples
from compress.errors import InputError
from compress.pruning import criteria
from compress.pruning.patterns import Tiling, tile_layers, tileable_targets
from compress.pruning.selection import SMALLEST_SCORE, keep_flags, lowest_flags

log = logging.getLogger(__name__)


class Pruner(Policy):
    idle_between_updates = replayable = True

    def __init__(self, settings: PruneSettings, window: Window, model: nn.Module, samples: Samples, seed: int) -> None:
        super().__init__(model, window)
        self.settings, self.samples, self.seed = settings, samples, seed
        criteria.require_data(samples, settings.criterion)

    def ramped(self, initial: float, final: float, step: int) -> float:
        return ramp_value(self.settings.ramp, initial, final, self.window.progress(step))

    def reached_after(self) -> int:
        return self.window.start if self.settings.ramp == "one_shot" else self.window.last_update

    def describe(self) -> str:
        s = self.settings
        limit = f"|w| <= {s.threshold}" if s.threshold else f"|w| <= {s.threshold_std} std"
        amount = s.pattern if s.n_of_m else limit if s.sparsity is None else f"{s.sparsity * 100:g}% of {s.pattern}s"
        scope = "across all layers" if s.scope == "global" else "within each layer"
        pace = "in one shot" if s.ramp == "one_shot" else f"gradually along a {s.ramp} ramp"
        return f"prune {amount} {pace}, ranked by {s.criterion} {scope}"


class WeightScores:
    """One buffer for the scores of all layers' tiles. Layers of equal size are adjacent, so one call ranks them."""

    def __init__(self, weights: list[Tensor], sizes: list[int], elementwise: bool) -> None:
        self.all = torch.empty(sum(sizes), device=weights[0].device)
        pieces = zip(self.all.split(sizes), weights, strict=True)
        self.layers = [piece.view(weight.shape) if elementwise else piece for piece, weight in pieces]
        runs = Counter(sizes)
        blocks = self.all.split([size * count for size, count in runs.items()])
        self.blocks = [block.view(-1, size) for block, size in zip(blocks, runs, strict=True)]


class WeightPruner(Pruner):
    def __init__(self, settings: PruneSettings, window: Window, model: nn.Module, samples: Samples, seed: int) -> None:
        super().__init__(settings, window, model, samples, seed)
        self.elementwise = settings.pattern == "element" or settings.n_of_m is not None
        self.targets, misfits = tileable_targets(model, settings)
        self.plan = Plan(self.describe(), self.targets, pinned=misfits)
        self.deviations: dict[str, Tensor] = {}
        self.restructured()
        if settings.scope == "global" and settings.sparsity is not None:
            total, protected = sum(self.sizes), sum(map(self._protected, self.sizes))
            if round(settings.sparsity * total) > total - protected:
                most = f"at most {1 - protected / total:.4%} can go, as each layer keeps min_keep and at least one"
                raise InputError(f"unreachable: {most}. Lower sparsity or min_keep.", ("sparsity",))
        for index, gain in self.gains.items():
            if gain.numel() > self.sizes[index] - round((settings.sparsity or 0) * self.sizes[index]):
                log.warning(f"{self.names[index]} stays denser than asked: weight norm needs a weight in each slice.")

    def restructured(self) -> None:
        self.patterns, misfits = tile_layers(self.model, self.settings, self.targets)
        for layer, reason in misfits.items():
            log.warning(
                f"{layer} is no longer pruned {self.settings.pattern}: after thinning, {reason}. "
                "Give the filter pruning a round_to."
            )
        scored = dict.fromkeys(self.patterns, Tiling()) if self.elementwise else self.patterns
        sizes = {name: tiling.count(tensor_at(self.model, name)) for name, tiling in scored.items()}
        self.names = sorted(sizes, key=sizes.__getitem__)
        self.sizes, self.tilings = sorted(sizes.values()), [scored[name] for name in self.names]
        self.weights = [tensor_at(self.model, name).detach() for name in self.names]
        gains = (_weight_norm_gain(self.model, name) for name in self.names)
        self.gains = {index: gain for index, gain in enumerate(gains) if gain is not None}
        self.scores: WeightScores | None = None
        """The score buffer. It can be as large as the weights, so it is held only from the first update to the last."""
        self._reached: object = None
        self.masks.reserve(self.names)

    def update(self, step: int) -> None:
        if not self.names:
            return
        if self.weights[0].data_ptr() != tensor_at(self.model, self.names[0]).data_ptr():
            self.restructured()  # the model has moved to another device or memory format
        self.masks.reserve(self.names)  # A forward-only `mask` policy may have released them.
        self.scores, self._step = self.scores or WeightScores(self.weights, self.sizes, self.elementwise), step
        self.apply_update(self._news(step))
        if step >= self.window.last_update:
            self.scores = None

    def plan_update(self, step: int) -> Numbers | None:
        is_routine = self.scores is not None and step < self.window.last_update
        return self._news(step) if is_routine and self.settings.criterion not in ("random", "taylor") else None

    def _news(self, step: int) -> Numbers:
        """Return the amounts to prune at this step, or an empty dict if the counts are the same as before.

        A slow ramp often repeats its counts. Masked weights rank lowest, so the same ones would be chosen again.
        """
        amounts = self._amounts(step)
        if (reached := (dict(amounts), self.masks.resets)) != self._reached or "limit" in amounts or self.gains:
            self._reached, self._reached_at = reached, step
        return amounts if step == self._reached_at else {}

    def _amounts(self, step: int) -> Numbers:
        """Return a threshold as "limit", or the number of scores to drop, either as "all" or by layer size."""
        settings = self.settings
        if settings.n_of_m:
            kept, group = settings.n_of_m
            sparsity = self.ramped(settings.initial_sparsity, 1 - kept / group, step)
            return {str(size): min(round(sparsity * size), size // group * (group - kept)) for size in self.sizes}
        if settings.sparsity is None:
            return {"limit": float(self.ramped(0, settings.threshold or settings.threshold_std or 0, step))}
        sparsity, total = self.ramped(settings.initial_sparsity, settings.sparsity, step), sum(self.sizes)
        if settings.scope == "layer":
            return {str(size): min(round(sparsity * size), size - 1) for size in dict.fromkeys(self.sizes)}
        return {"all": min(round(sparsity * total), total - sum(map(self._protected, self.sizes)))}

    def apply_update(self, numbers: Numbers) -> None:
        if not numbers:
            return
        scores = self.scores
        assert scores
        self._score(scores, self._step)
        reserves = {index: self._reserve(scores.layers[index], index) for index in self.gains}
        # Each of these overwrites the scores with ones and zeros.
        if self.settings.n_of_m:
            self._select_n_of_m(scores, numbers, *self.settings.n_of_m)
        elif self.settings.sparsity is None:
            self._select_by_threshold(scores, numbers["limit"])
        else:
            self._select_by_level(scores, numbers)
        keep = list(
            scores.layers if self.elementwise else map(Tiling.spread, self.tilings, scores.layers, self.weights)
        )
        for index, reserve in reserves.items():
            emptied = keep[index].sum_to_size(self.gains[index].shape) == 0
            keep[index] = keep[index].masked_fill(reserve & emptied, 1)
        self.masks.narrow(self.names, keep)

    def close(self) -> None:
        self.scores = None

    def _score(self, scores: WeightScores, step: int) -> None:
        criterion, masks = self.settings.criterion, [self.masks[name] for name in self.names]
        if criterion == "random":
            scores.all.uniform_(generator=seeded(self.seed, "prune", step, device=scores.all.device))
        elif criterion == "taylor":
            scores.all.copy_(criteria.taylor(self.samples, self.names, self.settings.batches, self._tile_sums))
        elif self.elementwise:
            foreach_copy_(scores.layers, self.weights)
            scores.all.abs_()
        else:
            foreach_copy_(scores.layers, list(map(Tiling.scores, self.tilings, self.weights, repeat(criterion))))
        # What is masked already ranks below everything else, even below weights that happen to be zero.
        scores.all.clamp_(min=SMALLEST_SCORE)
        if not self.elementwise:
            masks = [rows.amax(1) for rows in map(Tiling.rows, self.tilings, masks)]
        foreach_mul_(scores.layers, masks)

    def _tile_sums(self, tensors: list[Tensor]) -> Tensor:
        return torch.cat([rows.sum(1) for rows in map(Tiling.rows, self.tilings, tensors)])

    def _reserve(self, scores: Tensor, index: int) -> Tensor:
        """Flag the best tile of each slice that weight norm normalizes, because an all-zero slice would give NaN."""
        tiling, weight, gain = self.tilings[index], self.weights[index], self.gains[index]
        axis = max(range(gain.ndim), key=gain.shape.__getitem__, default=0)
        slices = tiling.spread(scores.flatten(), weight).movedim(axis, 0)
        best = keep_flags(slices.reshape(gain.numel(), -1), weight.numel() // gain.numel() - 1)
        tiles = tiling.rows(best.reshape(slices.shape).movedim(0, axis)).any(1)
        if not self.settings.n_of_m:
            scores.view(-1).masked_fill_(tiles, math.inf)  # others are pruned instead, so the sparsity is still met
        return tiling.spread(tiles, weight)

    def _protected(self, size: int) -> int:
        return max(1, math.ceil(self.settings.surviving_share * size - 1e-9))

    def _select_by_level(self, scores: WeightScores, drops: Numbers) -> None:
        if self.settings.scope == "layer":
            for block in scores.blocks:
                block.copy_(keep_flags(block, drops[str(block.shape[1])]))
            return
        for block in scores.blocks:
            size = block.shape[1]
            block.masked_fill_(keep_flags(block, size - self._protected(size)), math.inf)
        scores.all.copy_(keep_flags(scores.all[None], drops["all"])[0])

    def _select_by_threshold(self, scores: WeightScores, limit: Tensor | float) -> None:
        """Keep the scores above a threshold, which is absolute or a multiple of the weights' standard deviation.

        The latter is from "Learning both Weights and Connections" (Han 2015).
        """
        if self.settings.threshold:
            scores.all.gt_(limit)
            return
        if not self.deviations:
            pooled = torch.cat([w.flatten() for w in self.weights]).std() if self.settings.scope == "global" else None
            for name, weight in zip(self.names, self.weights, strict=True):
                self.deviations[name] = (weight.std() if pooled is None else pooled).nan_to_num()
        for name, layer in zip(self.names, scores.layers, strict=True):
            layer.gt_(limit * self.deviations[name].to(layer.device))

    def _select_n_of_m(self, scores: WeightScores, drops: Numbers, kept: int, group: int) -> None:
        """Select an N:M mask. During a ramp, only the lowest of the weights that N:M would remove are dropped."""
        for name, layer in zip(self.names, scores.layers, strict=True):
            groups = self.patterns[name]
            doomed = groups.spread(lowest_flags(groups.rows(layer), group - kept), layer)
            candidates = layer.masked_fill(~doomed, math.inf).reshape(1, -1)
            layer.copy_(keep_flags(candidates, drops[str(layer.numel())]).view_as(layer))

    def state_dict(self) -> dict[str, Any]:
        return {"deviations": self.deviations}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.deviations = moved(state["deviations"], device_of(self.model))


def _weight_norm_gain(model: nn.Module, name: str) -> Tensor | None:
    """Return the g of g·v/‖v‖ if the named tensor is the v of either of torch's weight norms, and otherwise None.

    g has an entry for each normalized slice of v.
    """
    module, attribute = owner_of(model, name)
    gain = re.sub(r"^original1$", "original0", re.sub(r"_v$", "_g", attribute))
    return getattr(module, gain, None) if gain != attribute else None
