"""One optimizer step: mixed precision, accumulation, clipping and averaging."""

import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compress.config.training import TrainSettings
from compress.core.internals import compiler_error
from compress.core.rates import LearningRate
from compress.core.samples import Batch
from compress.core.state import Cut
from compress.errors import InputError, first_line, under
from compress.graph.rewritten import Rewritten
from compress.scheduling.scheduler import PolicyScheduler
from compress.tasks.task import Task
from compress.training.averaging import WeightAverage
from compress.training.cuda_graph import CapturedPass
from compress.training.layout import checkpoint_activations, use_channels_last
from compress.training.optimizers import align_state, build_optimizer
from compress.training.process_group import ProcessGroup

log = logging.getLogger(__name__)
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Stepper:
    def __init__(
        self, model: nn.Module, task: Task, scheduler: PolicyScheduler, settings: TrainSettings, group: ProcessGroup
    ) -> None:
        self.model, self.task, self.scheduler, self.settings = model, task, scheduler, settings
        self.workers, device = group.size, task.device.type
        if settings.cuda_graph and (device != "cuda" or settings.precision == "fp16"):
            raise InputError("needs a CUDA device, and a precision other than fp16.", ("cuda_graph",))
        with under("optimizer"):
            self.optimizer = scheduler.optimizer = build_optimizer(model, settings.optimizer)
        with under("lr_schedule"):
            self.learning_rate = LearningRate(settings.lr_schedule, settings.optimizer.lr, scheduler.timeline)
        dtype = _DTYPES.get(settings.precision)
        self.autocast: Any = partial(torch.autocast, device, dtype, cache_enabled=False) if dtype else nullcontext
        self.scaler = torch.amp.GradScaler(device) if settings.precision == "fp16" else None
        self.average = WeightAverage(model, settings.ema) if settings.ema else None
        self.lap: Callable[[str], None] = lambda phase: None
        """Called as each phase of a step ends, for a profiler to replace."""
        self.replica = group.replica(self)
        self._arrange()
        scheduler.listeners.append(self._restructured)

    def _arrange(self) -> None:
        model, example = self.model, self.scheduler.samples.example()
        if self.settings.channels_last:
            use_channels_last(model, example)
            self.scheduler.layout_changed()
            for policy in self.scheduler.policies:
                policy.restructured()  # it may hold views of the parameters' old memory
        if self.settings.activation_checkpointing:
            with under("activation_checkpointing"):
                checkpoint_activations(model, example, self.settings.activation_checkpointing)
        if rewritten := Rewritten.of(model):
            rewritten.prepare()
        align_state(self.optimizer)
        if self.average:
            self.average.restructured({})
        self.trained = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self.forward: Callable[[Tensor], Any] = model  # lets go of an earlier wrapper
        wrapped = self.replica.wrap(model)
        self.forward = self._compiled(wrapped) if self.settings.compile else wrapped
        self._captured: tuple[list[Any], CapturedPass] | None = None

    def _restructured(self, cuts: Mapping[str, Cut]) -> None:
        if self.average:
            self.average.restructured(cuts)
        self.replica.cut(cuts)
        self._arrange()

    def _compiled(self, model: nn.Module) -> Callable[[Tensor], Any]:
        compiled = torch.compile(model, dynamic=False)

        def first_call(inputs: Tensor) -> Any:
            self.forward = compiled
            try:
                return compiled(inputs)
            except compiler_error() as error:
                log.warning(f"Training without torch.compile, which failed: {first_line(error)}")
                self.forward = model
                return model(inputs)

        return first_call

    def _pass(self, batch: Batch, share: float) -> tuple[Tensor, Any]:
        with self.autocast():
            outputs = self.forward(batch.inputs)
            loss = self.task.loss(outputs, batch.targets)
            self.lap("forward")
            loss = self.scheduler.adjust_loss(loss, batch, outputs)
        self.lap("compression")
        weight = share * self.workers  # workers' gradients are averaged
        loss = loss if weight == 1 else loss * weight
        (self.scaler.scale(loss) if self.scaler else loss).backward()
        self.lap("backward")
        return loss.detach(), outputs

    def compute_gradients(self, parts: list[tuple[Batch, float]]) -> tuple[Tensor, Any]:
        """Returns the batch's loss, and the outputs for its last part."""
        if self.settings.cuda_graph:
            return self._replay(parts[0][0])
        earlier = []
        for batch, share in parts[:-1]:
            with self.replica.accumulating():
                earlier.append(self._pass(batch, share)[0])
        loss, outputs = self._pass(*parts[-1])
        self.replica.after_backward()
        return sum(earlier, loss), outputs

    def _replay(self, batch: Batch) -> tuple[Tensor, Any]:
        if self._captured is None or self._captured[0] != self.scheduler.active:
            self._captured = (self.scheduler.active, CapturedPass(self._pass, self.model, batch))
        return self._captured[1].replay(batch) if self._captured[1].fits(batch) else self._pass(batch, 1.0)

    def update_weights(self) -> None:
        if self.learning_rate.varies:
            rate = self.learning_rate.at(self.scheduler.steps_done)
            for group in self.optimizer.param_groups:
                group["lr"] = rate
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
        self.scheduler.end_step()
        self.replica.after_step()
        self.lap("compression")
        if self.average:
            self.average.update()
            self.lap("optimizer")

    def _step_unless_overflowed(self, scaler: torch.amp.GradScaler) -> None:
        # Fused SGD leaves its momentum uninitialized if the scaler skips the very first step.
        if (
            isinstance(self.optimizer, torch.optim.SGD)
            and self.optimizer.param_groups[0]["momentum"]
            and not self.optimizer.state
        ):
            for parameter in self.trained:
                self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        scaler.step(self.optimizer)
        scaler.update()

    def _parts(self) -> dict[str, Any]:
        parts = {
            "optimizer": self.optimizer,
            "learning_rate": self.learning_rate,
            "scaler": self.scaler,
            "average": self.average,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # DGC changes these, and whether it runs depends on the number of workers.
        own: list[dict[str, Any]] = [
            {key: group[key] for key in ("momentum", "weight_decay") if key in group}
            for group in self.optimizer.param_groups
        ]
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        for group, values in zip(self.optimizer.param_groups, own, strict=True):
            group.update(values)
        align_state(self.optimizer)
