"""One optimizer step, in two halves: the host plans it, and the device applies the plan."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from compress.config.training import TrainSettings
from compress.core.inputs import call
from compress.core.internals import compiler_error
from compress.core.modules import device_of
from compress.core.policy import Policy
from compress.core.rates import LearningRate
from compress.core.samples import Batch, Loss
from compress.core.state import Cut
from compress.errors import InputError, first_line, under
from compress.graph.rewritten import Rewritten
from compress.scheduling.scheduler import PolicyScheduler
from compress.tasks.task import Parts
from compress.training.averaging import WeightAverage
from compress.training.cuda_graph import CapturedPass
from compress.training.layout import checkpoint_activations, use_channels_last
from compress.training.optimizers import align_state

if TYPE_CHECKING:
    from compress.training.distributed.replicas import Replica  # not every build of torch can import it

log = logging.getLogger(__name__)
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class StepPlan(NamedTuple):
    """What the host has decided, besides the learning rates, which it has written into the optimizer."""

    number: int
    policies: list[Policy]
    average_weight: float


class Step:
    """`batches` gives the parts of each step's batch, from the step that it is called with."""

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        optimizer: torch.optim.Optimizer,
        batches: Callable[[int], Iterable[Parts]],
        scheduler: PolicyScheduler,
        settings: TrainSettings,
        replica: "Replica | None" = None,
    ) -> None:
        self.model, self.loss, self.optimizer, self.batches = model, loss, optimizer, batches
        self.scheduler, self.settings, self.replica = scheduler, settings, replica
        device, dtype = device_of(model).type, _DTYPES.get(settings.precision)
        if settings.cuda_graph and (device != "cuda" or settings.precision == "fp16"):
            raise InputError("needs a CUDA device, and a precision other than fp16.", ("cuda_graph",))
        if settings.cuda_graph and replica:
            raise InputError("can't be used with several workers.", ("cuda_graph",))
        with under("optimizer"):
            scheduler.optimizer = optimizer
        with under("lr_schedule"):
            self.learning_rate = LearningRate(settings.lr_schedule, optimizer.defaults["lr"], scheduler.timeline)
        self.autocast: Any = partial(torch.autocast, device, dtype, cache_enabled=False) if dtype else nullcontext
        self.scaler = torch.amp.GradScaler(device) if settings.precision == "fp16" else None
        self.average = WeightAverage(model, settings.ema) if settings.ema else None
        self.lap: Callable[[str], None] = lambda phase: None
        """Called as each phase of a step ends, for a profiler to replace."""
        self._captured: tuple[list[Policy], CapturedPass] | None = None
        if replica:
            replica.bind_optimizer(optimizer, self.scaler)
        if settings.channels_last:
            scheduler.keep_layout(use_channels_last)
        self._restructured({})
        scheduler.listeners.append(self._restructured)

    def run(self, score: Callable[[Any, Any], None] | None = None) -> Iterator[Tensor]:
        """Take a step for each batch, and yield its loss. `score` sees (outputs, targets) before the weights change."""
        for parts in self.batches(self.scheduler.steps_done):
            self.lap("data")
            plan = self.plan()
            loss, outputs = self.compute_gradients(plan, parts)
            if score:
                score(outputs, parts[-1][0].targets)
            self.update_weights(plan)
            self.scheduler.advance()
            yield loss

    # The host's half: which policies act, and the rates and counts.

    def plan(self) -> StepPlan:
        scheduler = self.scheduler
        if self.replica and scheduler.updates_now:
            self.replica.unite()
        scheduler.begin_step()
        self.plan_learning_rate()
        self.lap("compression")
        return StepPlan(scheduler.steps_done, scheduler.active, self.average.next_weight() if self.average else 0.0)

    def plan_learning_rate(self) -> None:
        if self.learning_rate.varies:
            rate = self.learning_rate.at(self.scheduler.steps_done)
            for group in self.optimizer.param_groups:
                group["lr"] = rate

    # The device's half. It branches on the settings and the plan, never on a tensor's value.

    def compute_gradients(self, plan: StepPlan, parts: Parts) -> tuple[Tensor, Any]:
        """Returns the batch's loss, and the outputs for its last part."""
        if self.settings.cuda_graph:
            return self._replay(plan, parts[0][0])
        with self.replica.accumulating() if self.replica else nullcontext():
            earlier = [self._pass(*part)[0] for part in parts[:-1]]
        loss, outputs = self._pass(*parts[-1])
        if self.replica:
            self.replica.after_backward()
        return sum(earlier, loss), outputs

    def _pass(self, batch: Batch, share: float) -> tuple[Tensor, Any]:
        with self.autocast():
            outputs = call(self.forward, batch.inputs)
            loss = self.loss(outputs, batch.targets)
            self.lap("forward")
            loss = self.scheduler.adjust_loss(loss, batch, outputs)
        self.lap("compression")
        weight = share * self.replica.group.size if self.replica else share  # workers' gradients are averaged
        loss = loss if weight == 1 else loss * weight
        (self.scaler.scale(loss) if self.scaler else loss).backward()
        self.lap("backward")
        return loss.detach(), outputs

    def _replay(self, plan: StepPlan, batch: Batch) -> tuple[Tensor, Any]:
        if self._captured is None or self._captured[0] != plan.policies:
            self._captured = (plan.policies, CapturedPass(self._pass, self.model, batch))
        return self._captured[1].replay(batch) if self._captured[1].fits(batch) else self._pass(batch, 1.0)

    def update_weights(self, plan: StepPlan) -> None:
        if self.settings.clip_grad_norm:
            if self.scaler:
                self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.trained, self.settings.clip_grad_norm)
        if self.scaler:
            self._step_unless_overflowed(self.scaler)
        else:
            self.optimizer.step()
        for parameter in self.trained:
            parameter.grad = None
        self.lap("optimizer")
        self.scheduler.after_optimizer()
        if self.replica:
            self.replica.after_step(plan.number)
        self.lap("compression")
        if self.average:
            self.average.update(plan.average_weight)
            self.lap("optimizer")

    def _step_unless_overflowed(self, scaler: torch.amp.GradScaler) -> None:
        optimizer = self.optimizer
        # Fused SGD leaves its momentum uninitialized if the scaler skips the very first step.
        if isinstance(optimizer, torch.optim.SGD) and optimizer.param_groups[0]["momentum"] and not optimizer.state:
            for parameter in self.trained:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        scaler.step(optimizer)
        scaler.update()

    # Between steps: following structural edits, saving and loading.

    def _restructured(self, cuts: Mapping[str, Cut]) -> None:
        model = self.model
        if where := self.settings.activation_checkpointing:
            with under("activation_checkpointing"):
                checkpoint_activations(model, self.scheduler.samples.example(), where)
        if rewritten := Rewritten.of(model):
            rewritten.prepare()
        align_state(self.optimizer)
        if self.average:
            self.average.restructured(cuts)
        self.trained = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self.forward: Callable[..., Any] = model  # lets go of an earlier wrapper
        wrapped = self.replica.wrap(cuts) if self.replica else model
        self.forward = self._compiled(wrapped) if self.settings.compile else wrapped
        self._captured = None

    def _compiled(self, model: nn.Module) -> Callable[..., Any]:
        compiled = torch.compile(model, dynamic=False)

        def first_call(*args: Any, **kwargs: Any) -> Any:
            self.forward = compiled
            try:
                return compiled(*args, **kwargs)
            except compiler_error() as error:
                log.warning(f"Training without torch.compile, which failed: {first_line(error)}")
                self.forward = model
                return model(*args, **kwargs)

        return first_call

    def _stateful(self) -> dict[str, Any]:
        names = ("optimizer", "learning_rate", "scaler", "average")
        return {name: part for name in names if (part := getattr(self, name)) is not None}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._stateful().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # DGC changes these, and whether it runs depends on the number of workers.
        own: list[dict[str, Any]] = [
            {key: group[key] for key in ("momentum", "weight_decay") if key in group}
            for group in self.optimizer.param_groups
        ]
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])
        for group, values in zip(self.optimizer.param_groups, own, strict=True):
            group.update(values)
        align_state(self.optimizer)
