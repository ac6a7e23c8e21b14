"""The `learning_rate` policy: at the end of an epoch, it sets the rate to a curve's value for the next epoch."""

import logging
import warnings
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import lr_scheduler

from compress.config.epoch_policies import RateSettings
from compress.config.times import Window
from compress.core.policy import Plan
from compress.core.rates import Decay
from compress.epoch_policies.policy import EpochPolicy
from compress.errors import InputError, first_line, suggest

log = logging.getLogger(__name__)
_TORCH_CLASSES: dict[str, Any] = {name: getattr(lr_scheduler, name) for name in lr_scheduler.__all__}


class RatePolicy(EpochPolicy):
    def __init__(self, settings: RateSettings, window: Window, model: nn.Module) -> None:
        super().__init__(model, window)
        self.settings = settings
        self.optimizer: torch.optim.Optimizer | None = None
        self.plateau: Any = None
        self.awaited: int | None = None
        """The epoch whose validation result ReduceLROnPlateau is still waiting for."""
        self._warned = False
        self.plan = Plan(f"set the learning rate ({settings.scheduler or settings.curve})")
        if settings.scheduler:
            self._replica(1.0)  # so that wrong arguments are reported before training

    def _torch_scheduler(self, optimizer: torch.optim.Optimizer) -> Any:
        name = str(self.settings.scheduler)
        if name not in _TORCH_CLASSES:
            raise InputError(f"torch has no scheduler '{name}'. {suggest(name, _TORCH_CLASSES)}", ("scheduler",))
        try:
            return _TORCH_CLASSES[name](optimizer, **self.settings.args)
        except (TypeError, ValueError, AttributeError, NotImplementedError) as error:
            raise InputError(f"{name} can't be built with these: {first_line(error)}.", ("args",)) from None

    def _replica(self, rate: float) -> Any:
        return self._torch_scheduler(torch.optim.SGD([torch.zeros(1)], rate, momentum=0.9))

    def bind_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        if self.settings.scheduler == "ReduceLROnPlateau":
            self.plateau = self._torch_scheduler(optimizer)
        self.catch_up(self.window.offset)

    def catch_up(self, epoch: int) -> None:
        """Set the rate to its value at the start of `epoch`, as if the earlier epochs had run."""
        if self.plateau is None and (past := bisect_left(self.window.epochs, epoch)):
            self.end_epoch(self.window.epochs[past - 1])

    def rate(self, initial: float, epoch: int) -> float:
        if not self.settings.scheduler:
            return initial * Decay(**self.settings.model_dump(exclude_defaults=True)).at(epoch)
        # Few of torch's schedulers have a closed form, so step a fresh one from epoch 0.
        replica = self._replica(initial)
        with warnings.catch_warnings(action="ignore"):
            for _ in range(min(epoch, getattr(replica, "total_steps", epoch + 1) - 1)):
                replica.step()
        return float(replica.get_last_lr()[0])

    def end_epoch(self, epoch: int) -> None:
        if self.optimizer is None:
            raise InputError("the schedule sets the learning rate, so it needs your optimizer.")
        if self.plateau is None:
            for group in self.optimizer.param_groups:
                group["lr"] = self.rate(group.setdefault("initial_lr", group["lr"]), epoch + 1)
            return
        if self.awaited is not None and not self._warned:
            self._warned = True
            log.warning(f"ReduceLROnPlateau got no validation result after epoch {self.awaited}. Validate every epoch.")
        self.awaited = epoch

    def observe(self, steps_done: int, figures: Mapping[str, Any]) -> None:
        if self.awaited is not None:
            watched = "loss" if self.plateau.mode == "min" else "metric"
            if figures.get(watched) is None:
                raise InputError(f"ReduceLROnPlateau in mode {self.plateau.mode} needs the validation {watched}.")
            self.plateau.step(float(figures[watched]))
            self.awaited = None

    def state_dict(self) -> dict[str, Any]:
        return {"plateau": self.plateau.state_dict(), "awaited": self.awaited} if self.plateau else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:
            self.plateau.load_state_dict(state["plateau"])
            self.awaited = state["awaited"]
