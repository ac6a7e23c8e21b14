"""Weight pruning by layer-wise reconstruction error, with a refit of the remaining weights to compensate."""

import glob
import math
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from compress.config.pruning import PruneSettings
from compress.config.times import Window
from compress.core.modules import copy_model, tensor_at
from compress.core.rates import ramp_value
from compress.core.samples import Samples
from compress.pruning.allocation import Curve, allocate
from compress.pruning.patterns import Tiling, tile_layers
from compress.pruning.reconstruction import LayerProblem, Reconstruction
from compress.pruning.selection import SMALLEST_SCORE, keep_flags, lowest_flags
from compress.pruning.surgeon import admm_prune
from compress.pruning.weight_pruner import Pruner, WeightPruner

_RAMP_STEPS, _SETTLING_STEPS = 10, 3
_CURVE_DENSITIES = (0.85, 0.7, 0.55, 0.45, 0.35, 0.27, 0.2, 0.14, 0.09, 0.05, 0.02, 0.0)
_CURVE_OUTPUTS, _STEPS_PER_DENSITY = 64, 4


class OneShotPruner(Pruner):
    """The weight pruner for `criterion: reconstruction` and for `refit`.

    With other criteria, and for layers that are not in the graph, a `WeightPruner` chooses the weights to remove.
    """

    def __init__(self, settings: PruneSettings, window: Window, model: nn.Module, samples: Samples, seed: int) -> None:
        super().__init__(settings, window, model, samples, seed)
        self.curves: dict[str, Curve] = {}
        """The curves from which each layer's sparsity was allocated. Only global scope has them."""
        self.selects = settings.criterion == "reconstruction"
        plain = settings.model_copy(update={"refit": False, "criterion": "l1" if self.selects else settings.criterion})
        self.ranking: WeightPruner | None = WeightPruner(plain, window, model, samples, seed)
        self.plan = replace(self.ranking.plan, action=self.describe())
        seen = Reconstruction(samples, settings.score_batches).layers
        self.targets = [name for name in self.plan.tensors if name in seen]
        if unseen := [name for name in self.plan.tensors if name not in seen]:
            self.plan.notes.append(
                f"by magnitude, and not refitted, as the graph has no layer that reads them: {', '.join(unseen)}"
            )
        if self.selects:
            own = plain.model_copy(update={"targets": [glob.escape(name) for name in unseen], "exclude": []})
            self.ranking = WeightPruner(own, window, model, samples, seed) if unseen else None

    def restructured(self) -> None:
        if self.ranking:
            self.ranking.restructured()

    def update(self, step: int) -> None:
        settings, dense = self.settings, copy_model(self.model) if self.settings.refit else None
        walk, tilings = (
            Reconstruction(self.samples, settings.score_batches),
            tile_layers(self.model, settings, self.targets)[0],
        )
        if self.ranking:
            self.ranking.update(step)
        self.masks.reserve(tilings)
        counts = self._counts(walk, tilings, step) if self.selects else dict.fromkeys(tilings, 0)
        for problem in walk.problems(tilings, dense, weighted=False):
            allowed = problem.sliced(self.masks[problem.name] != 0)
            ramp = [ramp_value("cubic", 0, 1, min(1, n / _RAMP_STEPS)) for n in range(1, _RAMP_STEPS + _SETTLING_STEPS)]
            choices = [partial(self._choose, problem, allowed, round(share * counts[problem.name])) for share in ramp]
            if settings.refit:
                sparse, kept = deque(admm_prune(problem.slices, choices), maxlen=1)[0]
                problem.write([part.polish(*pair) for part, *pair in zip(problem.slices, sparse, kept, strict=True)])
            else:
                kept = choices[-1]([part.weight for part in problem.slices])
            self.masks.narrow([problem.name], [self.samples.broadcast(problem.joined(kept).float())])

    def _units(self, tiling: Tiling, name: str) -> int:
        weight = tensor_at(self.model, name)
        return weight.numel() if self.settings.n_of_m else tiling.count(weight)

    def _counts(self, walk: Reconstruction, tilings: dict[str, Tiling], step: int) -> dict[str, int]:
        """Return how many weights or tiles each layer loses."""
        settings, sizes = self.settings, {name: self._units(tiling, name) for name, tiling in tilings.items()}
        final = 1 - settings.n_of_m[0] / settings.n_of_m[1] if settings.n_of_m else settings.sparsity or 0
        sparsity = self.ramped(settings.initial_sparsity, final, step)
        if settings.scope == "layer":
            return {name: min(round(sparsity * size), size - 1) for name, size in sizes.items()}
        problems = walk.problems(tilings, hold_out=True)
        self.curves = {problem.name: self._curve(problem, sizes[problem.name]) for problem in problems}
        limits = {
            name: size - max(1, math.ceil(settings.surviving_share * size - 1e-9)) for name, size in sizes.items()
        }
        counts = allocate(self.curves, limits, round(sparsity * sum(sizes.values())))
        agreed = self.samples.broadcast(torch.tensor([counts.get(name, 0) for name in sizes]))
        return dict(zip(sizes, agreed.tolist(), strict=True))

    def _curve(self, problem: LayerProblem, units: int) -> Curve:
        """Measure a layer's harm curve by pruning a sample of its outputs to lower and lower densities.

        The error is measured on held-out inputs. Otherwise a wide layer with few input positions would overfit, and
        seem to need almost none of its weights.
        """
        groups, outputs = problem.slices[0].weight.shape[:2]
        tall = self.settings.block[0] if self.settings.pattern == "block" else 1
        rows = (
            torch.arange(outputs)
            if groups > 1
            else torch.arange(outputs).view(-1, tall)[:: max(1, outputs // _CURVE_OUTPUTS)].flatten()
        )
        slices, judges = (
            [replace(part, weight=part.weight[:, rows], target=part.target[:, rows]) for part in parts]
            for parts in (problem.slices, problem.held_out or problem.slices)
        )
        shape, share = torch.Size((groups * len(rows), *problem.shape[1:])), len(rows) / outputs
        sample = replace(problem, shape=shape, slices=slices)
        allowed = [flags[:, rows] for flags in problem.sliced(self.masks[problem.name] != 0)]
        removed = units * (1 - np.array(_CURVE_DENSITIES))
        choices = [
            partial(self._choose, sample, allowed, round(count * share)) for count in removed.repeat(_STEPS_PER_DENSITY)
        ]
        harm = [
            sum(
                float(judge.errors(part.unscaled(z) * judge.norms).sum())
                for part, judge, z in zip(slices, judges, sparse, strict=True)
            )
            for sparse, _ in islice(admm_prune(slices, choices), _STEPS_PER_DENSITY - 1, None, _STEPS_PER_DENSITY)
        ]
        scale = problem.sensitivity / share
        return Curve(np.append(0, removed), np.maximum.accumulate([0, *harm]) * scale)

    def _choose(self, problem: LayerProblem, allowed: list[Tensor], count: int, weights: list[Tensor]) -> list[Tensor]:
        """Return flags that keep all but the `count` smallest weights or tiles. Masked weights stay masked."""
        if not count:
            return allowed
        flags, tiling = torch.cat(allowed, 2), Tiling.of(self.settings.pattern, self.settings.block)
        scores = torch.cat(weights, 2).square_().clamp_(min=SMALLEST_SCORE).mul_(flags).view(problem.shape)
        if ratio := self.settings.n_of_m:  # only the M - N smallest weights of each group are candidates
            scores = scores.masked_fill(
                ~tiling.spread(lowest_flags(tiling.rows(scores), ratio[1] - ratio[0]), scores), math.inf
            )
        if ratio or self.settings.pattern == "element":
            kept = keep_flags(scores.reshape(1, -1), count)
        else:
            kept = tiling.spread(keep_flags(tiling.rows(scores).sum(1)[None], count)[0], scores)
        return list((kept.reshape(flags.shape) & flags).tensor_split(len(weights), dim=2))

    def state_dict(self) -> dict[str, Any]:
        return self.ranking.state_dict() if self.ranking else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.ranking:
            self.ranking.load_state_dict(state)
