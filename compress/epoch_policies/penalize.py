"""The `penalize` policy: a sparsity penalty whose strength for each tensor is also its threshold for zeroing groups."""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from compress.config.epoch_policies import PenalizeSettings
from compress.config.times import Window
from compress.core.modules import tensor_at
from compress.core.policy import Plan
from compress.core.samples import Batch, Samples
from compress.epoch_policies.companions import Companions
from compress.epoch_policies.policy import EpochPolicy, first_axis_tiling, named_amounts
from compress.errors import InputError
from compress.pruning.patterns import Tiling
from compress.pruning.regularizer import penalty


class Penalty(EpochPolicy):
    def __init__(self, settings: PenalizeSettings, window: Window, model: nn.Module, samples: Samples) -> None:
        super().__init__(model, window)
        self.settings, self.strengths = settings, named_amounts(model, settings.tensors)
        self.tilings = {group: first_axis_tiling(model, self.strengths, group) for group in settings.groups}
        for name, (group, tiling) in product(self.strengths, self.tilings.items()):
            if settings.method == "group_variance" and len(tiling.rows(tensor_at(model, name))) < 2:
                raise InputError(
                    f"{name} is a single {group}, which has no variance. Choose smaller groups.", ("groups",)
                )
        zeroes_filters = settings.zero_by and {"filter", "tensor"}.intersection(settings.groups)
        self.companions = Companions(samples, self.strengths) if zeroes_filters else None
        self.latest: dict[str, Tensor] = {}
        self.plan = Plan(f"penalize ({', '.join([settings.method, *settings.groups])})", list(self.strengths))

    def reached_after(self) -> int:
        return self.last_update_in_run(at_its_end=True) if self.settings.keep else -1

    def _term(self, weight: Tensor) -> Tensor:
        method, groups = self.settings.method, self.settings.groups
        # As in Distiller, only the norms of a convolution's channels are smoothed with an epsilon.
        terms = [
            penalty(method, self.tilings[g].rows(weight), 1e-8 * (g == "channel" and weight.ndim > 2)) for g in groups
        ]
        return torch.stack(terms).sum() if terms else penalty(method, weight)

    def penalty(self) -> Tensor:
        terms = [strength * self._term(tensor_at(self.model, name)) for name, strength in self.strengths.items()]
        return torch.stack(terms).sum()

    def adjust_loss(self, loss: Tensor, batch: Batch | None, outputs: Any) -> Tensor:
        return loss + self.penalty()

    @torch.no_grad()
    def end_batch(self, epoch: int) -> None:
        if self.settings.zero_by is None:
            return
        masks, tilings = {}, list(self.tilings.values()) or [Tiling()]
        for name, limit in self.strengths.items():
            weight = tensor_at(self.model, name).float()
            flags = [tiling.spread(tiling.scores(weight, self.settings.zero_by) > limit, weight) for tiling in tilings]
            masks[name] = torch.stack(flags).all(0)
            if self.companions:
                masks |= dict.fromkeys(self.companions.shifts(name), masks[name].reshape(len(weight), -1).any(1))
        for name, mask in masks.items():
            tensor_at(self.model, name).mul_(mask)
        self.latest = masks if self.settings.keep and epoch == self.window.stop - 1 else {}

    def end_epoch(self, epoch: int) -> None:
        if self.latest:
            store = self.masks
            store.reserve(self.latest)
            store.assign({name: store[name] * mask for name, mask in self.latest.items()})
            store.apply()
            self.latest = {}
