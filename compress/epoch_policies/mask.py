"""The `mask` policy: when a rule's masks are computed, applied, undone and dropped."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from compress.config.epoch_policies import MaskSettings
from compress.config.times import Window
from compress.core.modules import device_of, tensor_at
from compress.core.policy import Plan
from compress.core.samples import Samples
from compress.core.state import Cut
from compress.epoch_policies.mask_rules import MaskRule
from compress.epoch_policies.policy import EpochPolicy


class Masker(EpochPolicy):
    def __init__(
        self, settings: MaskSettings, window: Window, samples: Samples, seed: int, memory: dict[str, Any]
    ) -> None:
        super().__init__(samples.model, window)
        self.settings, self.rule = settings, MaskRule(settings, self.window, samples, seed, memory)
        self.needs_gradients = settings.needs_gradients
        self.idle_between_updates = not (settings.forward_only or settings.refresh_steps or settings.discard)
        self.passing: dict[str, Tensor] = {}
        """The temporary masks. They last for a forward pass or a step, so they are not in the model's mask store."""
        self.gains: dict[str, float] = {}
        """The factors by which `bernoulli` scales the surviving filters."""
        self.dense: dict[str, Tensor] = {}
        self.silenced: dict[str, Tensor] = {}
        """The values of biases and batch norms before masking, to restore when a filter is unmasked."""
        self.begun = False
        amounts = "/".join(f"{amount:g}" for amount in sorted(set(self.rule.amounts.values())))
        ramp = "" if settings.initial_sparsity is None else f", cubic ramp from {settings.initial_sparsity:g}"
        action = f"mask {settings.group}s ({settings.method} {amounts}, {settings.criterion}{ramp})"
        self.plan = Plan(action, list(self.rule.amounts))

    def reached_after(self) -> int:
        if self.settings.discard or (self.settings.forward_only and not self.settings.keep):
            return -1
        return self.last_update_in_run(at_its_end=self.settings.forward_only)

    def _tensor(self, name: str) -> Tensor:
        return tensor_at(self.model, name)

    @torch.no_grad()
    def _multiply(self, factors: Mapping[str, Tensor | float]) -> None:
        for name, factor in factors.items():
            self._tensor(name).mul_(factor)

    def _compute(self, epoch: int, index: int) -> None:
        masks = self.rule.masks(epoch, index, dict(self.masks.items()) | self.passing)
        if self.settings.criterion == "bernoulli":
            self.gains |= {name: mask.numel() / int(mask.sum()) for name, mask in masks.items()}
        if self.settings.forward_only or self.settings.discard:
            self.passing |= masks
            if not self.settings.discard:
                self.masks.release(masks)
        else:
            self._make_lasting(masks)

    @torch.no_grad()
    def _make_lasting(self, masks: Mapping[str, Tensor]) -> None:
        """Put the masks into the model's mask store.

        A filter's bias and batch norm are masked with it, so that removing it later changes no output.
        """
        store = self.masks
        shifts: dict[str, Tensor] = {}
        if self.settings.group == "filter" and self.rule.companions:
            for name, mask in masks.items():
                shifts |= dict.fromkeys(self.rule.companions.shifts(name), mask.flatten(1).any(1))
        for name in shifts:
            values = self._tensor(name)
            # Restore the values for unmasked filters, which would get no gradient through a zeroed batch norm.
            if name in store and name in self.silenced and self.silenced[name].shape == values.shape:
                self.silenced[name] = torch.where(store[name] == 0, self.silenced[name], values)
                values.copy_(torch.where(shifts[name], self.silenced[name], values))
            else:
                self.silenced[name] = values.clone()
        store.assign({**masks, **shifts})

    def begin_epoch(self, epoch: int) -> None:
        if self.begun or not self.settings.skip_first:
            self._compute(epoch, 0)
        self.begun = True

    def begin_batch(self, epoch: int, index: int, count: int) -> None:
        settings, step = self.settings, epoch * count + index
        refreshes = index > 0 and settings.refresh_steps and step % settings.refresh_steps == 0
        if refreshes or (settings.skip_first and step == 1):
            self._compute(epoch, index)
        if settings.dense_copy and not self.dense:
            self.dense = {name: self._tensor(name).detach().clone() for name in self.passing | self.gains}
        self.apply_passing()
        # Between computations, the scheduler's masking after each step has done this already.
        if index == 0 or refreshes or step == 1:
            self.masks.apply()

    def apply_passing(self) -> None:
        """Multiply the weights by the temporary masks and by the `bernoulli` gains."""
        self._multiply(self.passing)
        self._multiply(self.gains)
        if not self.settings.dense_copy:
            self.gains = {}  # scaling the same weights at every step would blow them up

    def before_optimizer(self) -> None:
        self._restore_dense()
        if self.settings.mask_gradients:
            for name, mask in self.passing.items():
                if (gradient := self._tensor(name).grad) is not None:
                    gradient.mul_(mask)

    @torch.no_grad()
    def _restore_dense(self) -> None:
        while self.dense:
            name, values = self.dense.popitem()
            self._tensor(name).copy_(values)

    def end_batch(self, epoch: int) -> None:
        self._restore_dense()  # needed if mixed precision skipped the optimizer step
        if self.settings.discard:
            if not self.settings.forward_only:
                self._multiply(self.passing)
            self.passing, self.gains = {}, {}

    def end_epoch(self, epoch: int) -> None:
        if self.settings.keep and epoch == self.window.stop - 1:
            self._make_lasting(self.passing)
            self.masks.apply()
        if epoch == self.window.epochs[-1]:
            self.passing, self.gains = {}, {}
            self.close()

    def close(self) -> None:
        if self.rule.activity:
            self.rule.activity.detach()

    def cut(self, cuts: Mapping[str, Cut]) -> None:
        for held in (self.passing, self.dense, self.silenced):
            held.update({name: cuts[name].take(held[name]) for name in held.keys() & cuts.keys()})

    def state_dict(self) -> dict[str, Any]:
        tensors = {key: dict(getattr(self, key)) for key in ("passing", "dense", "silenced")}
        activity = self.rule.activity and self.rule.activity.state_dict()
        rule = {"memory": dict(self.rule.memory), "activity": activity}
        return tensors | rule | {"gains": dict(self.gains), "begun": self.begun}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        device = device_of(self.model)
        for key in ("passing", "dense", "silenced"):
            setattr(self, key, {name: values.to(device) for name, values in state[key].items()})
        self.gains, self.begun = dict(state["gains"]), state["begun"]
        self.rule.memory.clear()
        self.rule.memory.update(state["memory"])
        if self.rule.activity:
            self.rule.activity.load_state_dict(state["activity"], device)
