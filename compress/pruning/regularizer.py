"""Penalties that push weights, or groups of them, towards zero."""

from typing import Any

import torch
from torch import Tensor, nn

from compress.config.pruning import RegularizeSettings
from compress.config.times import Window
from compress.core.globs import select_parameters
from compress.core.modules import BATCH_NORMS, tensor_at
from compress.core.policy import Plan, Policy
from compress.core.samples import Batch
from compress.pruning.patterns import Tiling, beyond_n_of_m
from compress.pruning.weight_pruner import tileable_targets


class Regularizer(Policy):
    def __init__(self, settings: RegularizeSettings, window: Window, model: nn.Module) -> None:
        super().__init__(model, window)
        self.settings, self.tiling = settings, Tiling.of(settings)
        misfits: dict[str, str] = {}
        if settings.method == "bn_scale":
            modules = model.named_modules()
            scales = [f"{path}.weight" for path, norm in modules if isinstance(norm, BATCH_NORMS) and norm.affine]
            self.targets = select_parameters(model, settings.targets, settings.exclude, scales)
        else:
            self.targets, misfits = tileable_targets(model, settings)
        action = f"regularize ({settings.method}, {settings.pattern}, strength {settings.strength:g})"
        self.plan = Plan(action, self.targets, pinned=misfits)
        if settings.method == "l1" and settings.pattern != "element" and not settings.n_of_m:
            self.plan.notes.append("L1 is the same sum over any grouping. group_lasso drives whole groups to zero.")
        self.restructured()

    def restructured(self) -> None:
        weights = [tensor_at(self.model, name) for name in self.targets]
        self.weights = [weight for weight in weights if not self.tiling.misfit(weight)]

    def adjust_loss(self, loss: Tensor, batch: Batch | None, outputs: Any) -> Tensor:
        if not self.weights:
            return loss
        if self.settings.method != "group_lasso" and not self.settings.n_of_m:
            penalty = torch.cat([weight.reshape(-1) for weight in self.weights]).abs().sum()
        else:
            penalty = torch.stack([self._grouped(weight) for weight in self.weights]).sum()
        return loss.add(penalty, alpha=self.settings.strength)

    def _grouped(self, weight: Tensor) -> Tensor:
        """Group lasso as in "Learning Structured Sparsity" (Wen 2016). Under N:M, only the weights that will go
        count."""
        rows = self.tiling.rows(weight)
        if ratio := self.settings.n_of_m:
            rows = rows * beyond_n_of_m(rows.detach().abs(), ratio[0])
        norms: Tensor = torch.linalg.vector_norm(rows, 2 if self.settings.method == "group_lasso" else 1, dim=1)
        return norms.sum()
