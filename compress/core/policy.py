"""What a compression method implements."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from compress.config.times import Window
from compress.core.internals import foreach_copy_
from compress.core.masks import Masks
from compress.core.plans import Numbers
from compress.core.samples import Batch
from compress.core.state import Cut, state_of


@dataclass
class Plan:
    """What a policy will do, for people to read."""

    action: str
    tensors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    pinned: dict[str, str] = field(default_factory=dict)
    """Layers that are left alone, each with the reason."""


class Policy:
    """A compression method. Its constructor checks it against the model, and sets `plan`.

    A step is an optimizer step. Parameters are known by name, because thinning replaces them.
    """

    plan: Plan
    after_training = False
    """Whether it acts on the model once training is over, as post-training quantization does."""
    idle_between_updates = False
    needs_gradients = False
    needs_thinned_model = False
    """Whether masked channels have to be removed before it acts."""
    replayable = False
    """Whether a CUDA graph can replay `adjust_loss`, `before_optimizer` and `after_step` without calling them.

    They must then change only tensors, in place, and read everything that varies between steps from `planned`.
    """
    planned: Numbers

    def __init__(self, model: nn.Module, window: Window) -> None:
        self.model, self.window = model, window

    @property
    def masks(self) -> Masks:
        return state_of(self.model).masks

    def own_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that the policy trains outside the model. Workers average their gradients."""
        return []

    def bind_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Receive the optimizer. This is called once, before its first step."""

    def update(self, step: int) -> None:
        """Act before the forward pass, at each of the window's updates."""

    def plan_update(self, step: int) -> Numbers | None:
        """Return the numbers with which `apply_update` does what `update` would, or None if a CUDA graph can't."""
        return None

    def apply_update(self, numbers: Numbers) -> None:
        """Do the device's part of an update, with the numbers from `plan_update`."""

    def plan_step(self, step: int, ids: np.ndarray | None) -> Numbers:
        """Do the host's part of each step of the window. The result becomes `planned`. `ids` are the batch's."""
        return {}

    def before_step(self, step: int) -> None:
        """Act before the forward pass and after all policies' updates, at every step of the window."""

    def around_pass(self) -> AbstractContextManager[None]:
        """Return a context that speeds up a forward and backward pass. A user's own loop doesn't enter it."""
        return nullcontext()

    def adjust_loss(self, loss: Tensor, batch: Batch | None, outputs: Any) -> Tensor:
        """Change the loss, at every step of the window."""
        return loss

    def before_optimizer(self) -> None:
        """Act between the backward pass and the optimizer. Called only where `needs_gradients` is set."""

    def observe(self, steps_done: int, figures: Mapping[str, Any]) -> None:
        """Receive a validation's `loss` and `metric`."""

    def after_step(self, step: int) -> None:
        """Act after the optimizer, at every step of the window."""

    def advance(self, steps_done: int) -> None:
        """Act on the host, once a step of the window is over."""

    def close(self) -> None:
        """Act once, after the window's last step."""

    def finish(self) -> None:
        """Act on the model that was chosen after training."""

    def cut(self, cuts: Mapping[str, Cut]) -> None:
        """Slice the policy's own tensors to match the model's tensors that thinning has replaced."""

    def restructured(self) -> None:
        """Drop whatever depends on the model's shapes or graph."""

    def reached_after(self) -> int:
        """Return the step whose update meets this policy's target, or -1 if it has none."""
        return -1

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class SideOptimizer:
    """Adam for a policy's own parameters, so that the user's optimizer and its schedule stay as they are."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float) -> None:
        self.parameters, self.lr = list(parameters), lr
        self.adam = torch.optim.Adam(self.parameters, lr, eps=1e-12, fused=True)

    def step(self, progress: Tensor | float) -> None:
        """Take an Adam step at the learning rate lr * (1 - progress), and clear the gradients."""
        if gradients := [parameter.grad.view(-1) for parameter in self.parameters if parameter.grad is not None]:
            # Adam cancels a loss scale, but an overflow must not reach its moments.
            foreach_copy_(gradients, torch.cat(gradients).nan_to_num_(0, 0, 0).split(list(map(len, gradients))))
        self.adam.param_groups[0]["lr"] = self.lr * (1 - progress)
        self.adam.step()
        self.adam.param_groups[0]["lr"] = self.lr  # This keeps a step's tensor out of checkpoints.
        self.adam.zero_grad()
