"""What a compression method implements, and what it is given."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compress.config.times import Timeline, Window
from compress.core.masks import Masks
from compress.core.modules import device_of
from compress.errors import InputError


class Batch(NamedTuple):
    inputs: Tensor
    targets: Any = None
    ids: Tensor | None = None
    """Numbers of the examples, given only where a number always stands for exactly the same input."""


@dataclass
class Cut:
    """A tensor that thinning replaced. `take` cuts anything of the old shape in the same way."""

    old: Tensor
    new: Tensor
    take: Callable[[Tensor], Tensor]


@dataclass
class Context:
    model: nn.Module
    example: Tensor | None = None
    data: Callable[[], Iterable[Any]] | None = None
    """Training batches for scoring and calibration: inputs, or (inputs, targets)."""
    loss: Callable[[Any, Any], Tensor] | None = None
    validate: Callable[[nn.Module], float] | None = None
    """A model's validation metric, signed so that higher is better."""
    timeline: Timeline = field(default_factory=lambda: Timeline(0, 1))
    seed: int = 0
    target: str = "portable"
    classifies: bool = True
    training_examples: int = 0
    teachers: Mapping[str, nn.Module] = field(default_factory=dict)
    restructured: Callable[[Mapping[str, Cut]], None] = lambda cuts: None
    """To be called after the model's shapes or graph have changed."""
    broadcast: Callable[[Tensor], Tensor] = lambda scores: scores
    """Gives every worker the first one's version of something that was computed from data."""
    thin: Callable[[], None] = lambda: None
    """Removes the channels that are masked, for a policy that can't act before that."""
    shared: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What policies of the same name remember together."""

    @property
    def masks(self) -> Masks:
        return Masks.of(self.model)

    def example_input(self) -> Tensor:
        if self.example is None:
            if self.data is None:
                raise InputError("this needs the model's graph. Pass example=, a batch of inputs to trace it with.")
            self.example = next(self.batches(1)).inputs[:2]
        if not isinstance(self.example, Tensor) or not self.example.ndim or not len(self.example):
            raise InputError(
                "the example must be one tensor with a batch of inputs, such as torch.randn(1, 3, 32, 32)."
            )
        return self.example.to(device_of(self.model))

    def batches(self, limit: int | None = None) -> Iterator[Batch]:
        if self.data is None:
            raise InputError("this needs training data. Pass data=, an iterable of (inputs, targets) batches.")
        device, empty = device_of(self.model), True
        for item in islice(self.data(), limit):
            parts: list[Any] = [*item, None] if isinstance(item, list | tuple) else [item, None]
            inputs, targets = parts[:2]
            if len(inputs):
                empty = False
                targets = targets.to(device) if isinstance(targets, Tensor) else targets
                yield Batch(torch.as_tensor(inputs, device=device), targets)
        if empty:
            raise InputError("the calibration data is empty. Give at least one batch of inputs.")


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
    idle_between_updates = False
    needs_gradients = False

    def __init__(self, context: Context, window: Window) -> None:
        self.context, self.window = context, window

    def own_parameters(self) -> list[nn.Parameter]:
        """Those that it trains outside the model. Workers average their gradients."""
        return []

    def bind_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Called once with the optimizer, before its first step."""

    def update(self, step: int) -> None:
        """Act before the forward pass, at each of the window's updates."""

    def before_step(self, step: int) -> None:
        """Act before the forward pass and after all policies' updates, at every step of the window."""

    def adjust_loss(self, loss: Tensor, batch: Batch | None, outputs: Any) -> Tensor:
        """Change the loss, at every step of the window."""
        return loss

    def before_optimizer(self) -> None:
        """Act between the backward pass and the optimizer. Called only where `needs_gradients` is set."""

    def observe(self, steps_done: int, figures: Mapping[str, Any]) -> None:
        """Hear of a validation's `loss` and `metric`."""

    def after_step(self, step: int) -> None:
        """Act after the optimizer, at every step of the window."""

    def close(self) -> None:
        """Act once, after the window's last step."""

    def finish(self) -> None:
        """Act on the model that was chosen after training."""

    def cut(self, cuts: Mapping[str, Cut]) -> None:
        """Cut what it holds in the shape of the tensors that thinning has replaced."""

    def restructured(self) -> None:
        """Drop whatever depends on the model's shapes or graph."""

    def reached_after(self) -> int:
        """The step whose update meets this policy's target, or -1 if it has none."""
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

    def step(self, progress: float) -> None:
        for parameter in self.parameters:
            if parameter.grad is not None:
                # Adam cancels a loss scale, but an overflow must not reach its moments.
                parameter.grad.nan_to_num_(0, 0, 0)
        self.adam.param_groups[0]["lr"] = self.lr * (1 - progress)
        self.adam.step()
        self.adam.zero_grad()
