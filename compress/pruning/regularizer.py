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
from compress.pruning.patterns import tile_layers, tileable_targets
from compress.pruning.selection import lowest_flags


def penalty(method: str, rows: Tensor, epsilon: float = 0.0) -> Tensor:
    """Return the penalty of groups of weights, given one group in each row.

    It is L1, group lasso as in "Learning Structured Sparsity" (Wen 2016), or the variance term of Torfi (2018).
    """
    if method not in ("group_lasso", "group_variance"):
        return rows.abs().sum()
    norms: Tensor = (rows.square().sum(1) + epsilon).sqrt() if epsilon else torch.linalg.vector_norm(rows, dim=1)
    return norms.sum() if method == "group_lasso" else 1 / norms.var()


class Regularizer(Policy):
    replayable = True

    def __init__(self, settings: RegularizeSettings, window: Window, model: nn.Module) -> None:
        super().__init__(model, window)
        self.settings = settings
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
        tilings = tile_layers(self.model, self.settings, self.targets)[0]
        self.weights = [(tensor_at(self.model, name), tiling) for name, tiling in tilings.items()]

    def adjust_loss(self, loss: Tensor, batch: Batch | None, outputs: Any) -> Tensor:
        if not self.weights:
            return loss
        method, ratio = self.settings.method, self.settings.n_of_m
        if method != "group_lasso" and not ratio:
            total = penalty(method, torch.cat([weight.reshape(-1) for weight, _ in self.weights]))
        else:
            groups = [tiling.rows(weight) for weight, tiling in self.weights]
            if ratio:  # penalize only the weights that N:M pruning will remove
                groups = [rows * lowest_flags(rows.detach().abs(), ratio[1] - ratio[0]) for rows in groups]
            total = torch.stack([penalty(method, rows) for rows in groups]).sum()
        return loss.add(total, alpha=self.settings.strength)
