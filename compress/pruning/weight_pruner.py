"""Pruning inside tensors: elements, kernels, blocks and N:M. It needs no graph, so it works on any module."""

import logging
import math
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from compress.config.pruning import PatternSettings, PruneSettings
from compress.config.times import Window
from compress.core.devices import seeded
from compress.core.globs import select_parameters
from compress.core.internals import foreach_copy_, foreach_mul_
from compress.core.layers import layer_name
from compress.core.modules import tensor_at
from compress.core.policy import Plan, Policy
from compress.core.samples import Samples
from compress.errors import InputError
from compress.pruning import criteria
from compress.pruning.patterns import Tiling, beyond_n_of_m
from compress.pruning.ramps import ramp_value
from compress.pruning.selection import SMALLEST_SCORE, keep_flags

log = logging.getLogger(__name__)


class Pruner(Policy):
    idle_between_updates = True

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
        return f"prune {amount} ({s.criterion}, {s.ramp} ramp, {s.scope} scope)"


def tileable_targets(model: nn.Module, settings: PatternSettings) -> tuple[list[str], dict[str, str]]:
    """The targets that the pattern fits, and the reason for each one that it doesn't."""
    tiling = Tiling.of(settings)
    names = select_parameters(model, settings.targets, settings.exclude)
    misfits = {name: reason for name in names if (reason := tiling.misfit(tensor_at(model, name)))}
    if len(misfits) == len(names):
        name = names[0]
        raise InputError(f"{settings.pattern} fits no target: in {layer_name(name)}, {misfits[name]}.", ("pattern",))
    return [name for name in names if name not in misfits], {layer_name(name): why for name, why in misfits.items()}


class WeightPruner(Pruner):
    def __init__(self, settings: PruneSettings, window: Window, model: nn.Module, samples: Samples, seed: int) -> None:
        super().__init__(settings, window, model, samples, seed)
        self.tiling = Tiling() if settings.n_of_m else Tiling.of(settings)
        self.targets, misfits = tileable_targets(model, settings)
        self.plan = Plan(self.describe(), self.targets, pinned=misfits)
        self.deviations: dict[str, Tensor] = {}
        self.restructured()
        if settings.scope == "global" and settings.sparsity is not None:
            total, protected = len(self.scores), sum(map(self._protected, self.sizes))
            if round(settings.sparsity * total) > total - protected:
                most = f"at most {1 - protected / total:.4%} can go, as each layer keeps min_keep and at least one"
                raise InputError(f"unreachable: {most}. Lower sparsity or min_keep.", ("sparsity",))

    def restructured(self) -> None:
        """Lay out one buffer of scores, with layers of one size side by side so that they are ranked in one call."""
        weights = {name: tensor_at(self.model, name).detach() for name in self.targets}
        for name, weight in list(weights.items()):
            if reason := Tiling.of(self.settings).misfit(weight):
                log.warning(
                    f"{layer_name(name)} is no longer pruned {self.settings.pattern}: after thinning, {reason}. "
                    "Give the filter pruning a round_to."
                )
                del weights[name]
        tiles = {name: len(self.tiling.rows(weight.to("meta"))) for name, weight in weights.items()}
        self.names = sorted(weights, key=tiles.__getitem__)
        self.weights, self.sizes = [weights[name] for name in self.names], [tiles[name] for name in self.names]
        self.scores = torch.empty(sum(self.sizes), device=self.weights[0].device if weights else None)
        self.pieces = list(self.scores.split(self.sizes)) if weights else []
        runs = [(size, len(list(same))) for size, same in groupby(self.sizes)]
        blocks = self.scores.split([size * count for size, count in runs]) if weights else ()
        self.blocks = [block.view(-1, size) for block, (size, _) in zip(blocks, runs, strict=True)]
        self.elementwise = self.tiling == Tiling()
        if self.elementwise:
            self.views = [piece.view(weight.shape) for piece, weight in zip(self.pieces, self.weights, strict=True)]
        self.masks.reserve(self.names)

    def update(self, step: int) -> None:
        if not self.names:
            return
        if self.weights[0].data_ptr() != tensor_at(self.model, self.names[0]).data_ptr():
            self.restructured()  # the model has moved to another device or memory format
        self._score(step)
        if self.settings.n_of_m:
            self._select_n_of_m(step, *self.settings.n_of_m)
        elif self.settings.sparsity is None:
            self._select_by_threshold(step)
        else:
            self._select_by_level(self.ramped(self.settings.initial_sparsity, self.settings.sparsity, step))
        # The selection has overwritten the scores with ones and zeros.
        keep = (
            self.views
            if self.elementwise
            else [
                self.tiling.restore(piece[:, None], weight)
                for piece, weight in zip(self.pieces, self.weights, strict=True)
            ]
        )
        self.masks.narrow(self.names, keep)

    def _score(self, step: int) -> None:
        criterion, masks = self.settings.criterion, [self.masks[name] for name in self.names]
        if criterion == "random":
            self.scores.uniform_(generator=seeded(self.seed, "prune", step, device=self.scores.device))
        elif criterion == "taylor":
            self.scores.copy_(criteria.taylor(self.samples, self.names, self.settings.score_batches, self._tile_sums))
        elif self.elementwise:
            foreach_copy_(self.views, self.weights)
            self.scores.abs_()
        else:
            scores = [criteria.WEIGHT_CRITERIA[criterion](self.tiling.rows(weight)) for weight in self.weights]
            foreach_copy_(self.pieces, scores)
        # What is masked already ranks below everything else, even below weights that happen to be zero.
        self.scores.clamp_(min=SMALLEST_SCORE)
        if self.elementwise:
            foreach_mul_(self.views, masks)
        else:
            foreach_mul_(self.pieces, [self.tiling.rows(mask).amax(1) for mask in masks])

    def _tile_sums(self, tensors: list[Tensor]) -> Tensor:
        return torch.cat([self.tiling.rows(tensor).sum(1) for tensor in tensors])

    def _protected(self, size: int) -> int:
        return max(1, math.ceil(self.settings.surviving_share * size - 1e-9))

    def _select_by_level(self, sparsity: float) -> None:
        if self.settings.scope == "layer":
            for block in self.blocks:
                size = block.shape[1]
                block.copy_(keep_flags(block, min(round(sparsity * size), size - 1)))
            return
        for block in self.blocks:
            size = block.shape[1]
            block.masked_fill_(keep_flags(block, size - self._protected(size)), math.inf)
        droppable = len(self.scores) - sum(map(self._protected, self.sizes))
        self.scores.copy_(keep_flags(self.scores[None], min(round(sparsity * len(self.scores)), droppable))[0])

    def _select_by_threshold(self, step: int) -> None:
        """With a multiple of the deviation, this is "Learning both Weights and Connections" (Han 2015)."""
        limit = self.ramped(0, self.settings.threshold or self.settings.threshold_std or 0, step)
        if self.settings.threshold:
            self.scores.gt_(limit)
            return
        if not self.deviations:
            pooled = torch.cat([w.flatten() for w in self.weights]).std() if self.settings.scope == "global" else None
            for name, weight in zip(self.names, self.weights, strict=True):
                self.deviations[name] = (weight.std() if pooled is None else pooled).nan_to_num()
        for name, piece in zip(self.names, self.pieces, strict=True):
            piece.gt_(limit * self.deviations[name].to(piece.device))

    def _select_n_of_m(self, step: int, kept: int, group: int) -> None:
        """A ramp takes the lowest of the weights that the pattern will have to remove."""
        sparsity = self.ramped(self.settings.initial_sparsity, 1 - kept / group, step)
        groups = Tiling(inputs=group)
        for scores in self.views:
            doomed = groups.restore(beyond_n_of_m(groups.rows(scores), kept), scores)
            candidates = scores.masked_fill(~doomed, math.inf).view(1, -1)
            drop = min(round(sparsity * scores.numel()), scores.numel() // group * (group - kept))
            scores.copy_(keep_flags(candidates, drop).view_as(scores))

    def state_dict(self) -> dict[str, Any]:
        return {"deviations": self.deviations}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.deviations = dict(state["deviations"])
