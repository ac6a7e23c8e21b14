"""The `penalize` policy: a strength for each tensor, which is also the size below which its groups are zeroed."""

from typing import Any

import torch
from torch import Tensor, nn

from compress.config.epoch_policies import PenalizeSettings
from compress.config.times import Window
from compress.core.modules import tensor_at
from compress.core.policy import Plan
from compress.core.samples import Batch, Samples
from compress.epoch_policies.companions import Companions
from compress.epoch_policies.groups import Grouping, named_amounts, require_fit
from compress.epoch_policies.policy import EpochPolicy


def group_norms(weight: Tensor, group: str) -> Tensor:
    grouping = Grouping(weight, group)
    if group == "channel" and weight.ndim > 2:
        return (grouping.grouped(weight).square().sum(grouping.axes) + 1e-8).sqrt()
    norms: Tensor = torch.linalg.vector_norm(grouping.grouped(weight), dim=grouping.axes)
    return norms


class Penalty(EpochPolicy):
    def __init__(self, settings: PenalizeSettings, window: Window, model: nn.Module, samples: Samples) -> None:
        super().__init__(model, window)
        self.settings, self.strengths = settings, named_amounts(model, settings.tensors)
        for name in self.strengths:
            for group in settings.groups:
                require_fit(name, tensor_at(model, name), group)
        zeroes_filters = settings.zero_by and {"filter", "tensor"}.intersection(settings.groups)
        self.companions = Companions(samples, self.strengths) if zeroes_filters else None
        self.latest: dict[str, Tensor] = {}
        self.plan = Plan(f"penalize ({', '.join([settings.method, *settings.groups])})", list(self.strengths))

    def reached_after(self) -> int:
        last = self.last_update_in_run()
        return last + self.window.length - 1 if self.settings.keep and last >= 0 else -1

    def _term(self, weight: Tensor) -> Tensor:
        """Group lasso as in "Learning Structured Sparsity" (Wen 2016), and the variance term of Torfi (2018)."""
        if self.settings.method == "l1":
            return weight.abs().sum()
        norms = [group_norms(weight, group) for group in self.settings.groups]
        return torch.stack([n.sum() if self.settings.method == "group_lasso" else 1 / n.var() for n in norms]).sum()

    def penalty(self) -> Tensor:
        model = self.model
        return torch.stack(
            [factor * self._term(tensor_at(model, name)) for name, factor in self.strengths.items()]
        ).sum()

    def adjust_loss(self, loss: Tensor, batch: Batch | None, outputs: Any) -> Tensor:
        return loss + self.penalty()

    @torch.no_grad()
    def end_batch(self, epoch: int) -> None:
        if self.settings.zero_by is None:
            return
        masks = {}
        groups: list[str] = [*self.settings.groups] or ["element"]
        for name, limit in self.strengths.items():
            weight = tensor_at(self.model, name)
            groupings = [Grouping(weight, group) for group in groups]
            flags = [grouping.spread(grouping.scores(weight, self.settings.zero_by) > limit) for grouping in groupings]
            masks[name] = torch.stack(flags).all(0)
            if self.companions:
                masks |= dict.fromkeys(self.companions.shifts(name), masks[name].reshape(len(weight), -1).any(1))
        for name, mask in masks.items():
            tensor_at(self.model, name).mul_(mask)
        self.latest = masks if self.settings.keep and epoch == self.window.stop - 1 else {}

    def end_epoch(self, epoch: int) -> None:
        if self.latest:
            self.masks.narrow(list(self.latest), [mask.float() for mask in self.latest.values()])
            self.latest = {}
