"""Which weights of each named tensor a `mask` policy keeps in an epoch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from compress.config.epoch_policies import MaskSettings
from compress.config.times import EpochWindow
from compress.core.devices import seeded
from compress.core.modules import tensor_at
from compress.core.norms import batch_norm_gain
from compress.core.rates import ramp_value
from compress.core.samples import Samples
from compress.epoch_policies.activity import Activity
from compress.epoch_policies.companions import Companions
from compress.epoch_policies.policy import first_axis_tiling, named_amounts
from compress.errors import InputError
from compress.pruning.criteria import ACTIVATION_CRITERIA, weight_gradient_products
from compress.pruning.selection import SMALLEST_SCORE, keep_flags, lowest_flags


class MaskRule:
    """Computes the masks of a `mask` policy. `memory` holds the statistics that it reuses across epochs."""

    def __init__(
        self, settings: MaskSettings, window: EpochWindow, samples: Samples, seed: int, memory: dict[str, Any]
    ) -> None:
        self.settings, self.window, self.samples, self.seed, self.memory = settings, window, samples, seed, memory
        self.model = model = samples.model
        amounts = named_amounts(model, settings.tensors)
        skips_zero = settings.method == "level" and settings.random_up_to is None
        self.amounts = {name: amount for name, amount in amounts.items() if amount or not skips_zero}
        self.tiling = first_axis_tiling(model, self.amounts, settings.group, settings.block)
        if settings.initial_sparsity is not None and len(window.epochs) < 2:
            raise InputError("a ramp needs at least two epochs to act in. Move its end later, or act more often.")
        if settings.method == "two_slope" and window.epochs[0] + settings.knee > window.stop:
            raise InputError("the second slope would begin after the policy's end. Move it earlier.", ("knee",))
        needs_graph = settings.fold_norms or settings.group == "filter"
        self.companions = Companions(samples, self.amounts) if needs_graph else None
        watches = settings.criterion in ACTIVATION_CRITERIA
        self.activity = Activity(samples, self.amounts, settings.criterion) if watches else None
        self._gradients: dict[str, Tensor] = {}
        if settings.leader:
            self._check_followers()

    def _check_followers(self) -> None:
        counts = {name: self.tiling.count(tensor_at(self.model, name)) for name in self.amounts}
        leader = next(iter(counts), "")
        for name, count in counts.items():
            if count != counts[leader]:
                raise InputError(
                    f"{name} has {count} groups and its leader {leader} has {counts[leader]}. Give it a policy of its "
                    f"own."
                )

    def masks(self, epoch: int, index: int, previous: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the masks by tensor name, true where a weight is kept. A tensor that is left out keeps its mask."""
        if self.activity:
            self.activity.collect()
        if self.settings.criterion == "gradient":
            self._gradients = self._weight_gradient_products()
        masks: dict[str, Tensor] = {}
        led = self._led(epoch, index) if self.settings.leader and self.amounts else None
        for name in self.amounts:
            weight = self._weight(name)
            if self.settings.method != "level":
                masks[name] = self._by_threshold(name, weight, epoch, previous.get(name))
            elif self.settings.group == "element":
                masks[name] = _by_level(weight, self._share(name, epoch, index), previous.get(name))
            elif (flags := led if self.settings.leader else self._ranked(name, epoch, index)) is not None:
                masks[name] = self.tiling.spread(flags.to(weight.device), weight)
        return masks

    def _weight(self, name: str) -> Tensor:
        weight = tensor_at(self.model, name).detach().float()
        norm: Any = self.companions.norm(name) if self.companions and self.settings.fold_norms else None
        if norm is None or norm.running_var is None or weight.ndim < 3:
            return weight
        factor = batch_norm_gain(norm.weight, norm.running_var, norm.eps).detach()
        return weight * factor.view(-1, *[1] * (weight.ndim - 1))

    def _share(self, name: str, epoch: int, index: int) -> float:
        settings, amount, epochs = self.settings, self.amounts[name], self.window.epochs
        if settings.initial_sparsity is not None:
            progress = (epoch - epochs[0]) / (epochs[-1] - epochs[0])
            return ramp_value("cubic", settings.initial_sparsity, amount, progress)
        if settings.random_up_to is not None:
            draw = torch.rand((), generator=seeded(self.seed, "share", name, epoch, index))
            return amount + (settings.random_up_to - amount) * float(draw)
        return amount

    def _led(self, epoch: int, index: int) -> Tensor | None:
        """Return the keep flags of the first tensor's groups, which all the tensors share.

        The ranking is reused until the sparsity or the tensor's shape changes.
        """
        self._check_followers()
        leader = next(iter(self.amounts))
        asked = [self._share(leader, epoch, index), list(tensor_at(self.model, leader).shape)]
        if self.memory.get("asked") != asked or self.memory["flags"] is None:
            self.memory.update(asked=asked, flags=self._ranked(leader, epoch, index))
        flags: Tensor | None = self.memory["flags"]
        return flags

    def _ranked(self, name: str, epoch: int, index: int) -> Tensor | None:
        settings, share = self.settings, self._share(name, epoch, index)
        generator, count = seeded(self.seed, "mask", name, epoch, index), self.tiling.count(tensor_at(self.model, name))
        if settings.criterion == "bernoulli":
            flags = torch.rand(count, generator=generator) >= share
            return flags if flags.any() else None
        drop = int(share * count) // settings.round_to * settings.round_to
        if not drop or (settings.criterion == "gradient" and name not in self._gradients):
            return None
        if self.activity:
            scores = self.activity.scores(name, count)
        elif settings.criterion == "gradient":
            scores = self.samples.broadcast(self.tiling.rows(self._gradients[name]).sum(1))
        elif settings.criterion == "random":
            scores = torch.rand(count, generator=generator)
        else:
            scores = self.tiling.scores(self._weight(name), settings.criterion)
        if torch.rand((), generator=generator) < settings.noise:
            scores = scores * torch.randn(count, generator=generator).to(scores.device)
        return ~lowest_flags(scores, drop)

    def _weight_gradient_products(self) -> dict[str, Tensor]:
        names = list(self.amounts)
        if self.samples.data is not None and self.samples.loss is not None:
            (products,) = weight_gradient_products(self.samples, names, 1)
            return dict(zip(names, products, strict=True))
        weights = {name: tensor_at(self.model, name) for name in names}
        return {name: weight.detach() * weight.grad for name, weight in weights.items() if weight.grad is not None}

    def _frozen(self, name: str, values: Tensor) -> list[float]:
        """Return the mean and the standard deviation of the values, as cached at the first call for this name."""
        if name not in self.memory:
            self.memory[name] = [float(values.mean()), float(values.std()) if values.numel() > 1 else 0.0]
        moments: list[float] = self.memory[name]
        return moments

    def _by_threshold(self, name: str, weight: Tensor, epoch: int, previous: Tensor | None) -> Tensor:
        settings, limit, elapsed = self.settings, self.amounts[name], epoch - self.window.epochs[0]
        if settings.group != "element":
            return self.tiling.spread(self.tiling.scores(weight, settings.criterion) > limit, weight)
        magnitudes = weight.abs()
        if settings.method == "splice":
            # "Dynamic Network Surgery" (Guo 2016): within the band, a weight stays as it was.
            mean, deviation = self._frozen(name, magnitudes)
            limit = mean + deviation * limit * (1 + elapsed * settings.growth)
            kept = magnitudes >= settings.band[0] * limit
            return kept if previous is None else kept & (previous.bool() | (magnitudes >= settings.band[1] * limit))
        if settings.method == "deviation":
            limit *= self._frozen(name, weight)[1]
        elif settings.method == "two_slope":
            limit = self._two_slope(limit, elapsed)
        return magnitudes > limit

    def _two_slope(self, final: float, elapsed: int) -> float:
        """Return the threshold after `elapsed` epochs of a two-slope ramp.

        The ramp is from "Exploring Sparsity in Recurrent Neural Networks" (Narang 2017).
        """
        knee, span = self.settings.knee, self.window.stop - self.window.epochs[0]
        rise = 2 * final / (2 * knee + 3 * (span - knee))
        return rise * (elapsed + 1 if elapsed < knee else knee + 1 + self.settings.slope * (elapsed - knee + 1))


def _by_level(weight: Tensor, share: float, previous: Tensor | None) -> Tensor:
    scores = weight.abs().clamp_(min=SMALLEST_SCORE)
    if previous is not None:
        # Among weights that are zero, prune the previously masked ones first.
        scores.masked_fill_((previous == 0) & (weight == 0), 0)
    return keep_flags(scores.reshape(1, -1), int(share * weight.numel())).view(weight.shape)
