"""A schedule inside a user's own training loop."""

import gc
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from compress.config.answer import parse_answer
from compress.config.exporting import ExportSettings
from compress.config.schedule import Schedule
from compress.config.sources import RecipeSource
from compress.config.times import Timeline
from compress.core.inputs import Inputs
from compress.core.modules import broadcast_among_ranks, copy_model, device_of, load_state, stored_tensors, unwrap
from compress.core.samples import Batch, Loss, Samples
from compress.core.state import Cut
from compress.distillation.policy import Teachers
from compress.distiller.schedules import load_schedule
from compress.errors import InputError, under
from compress.reporting.tables import plan_text
from compress.scheduling.policies import PolicyFactory
from compress.training import checkpoint

log = logging.getLogger(__name__)


class Scheduler:
    """Runs a schedule inside your own loop. Call `step()` after each optimizer step, also one that AMP skipped.

    Schedules that regularize or distill also need `loss()` before the backward pass. Those that remove channels
    need `example`, a batch of inputs; those that quantize or score by data need `data`, an iterable of batches.
    `averaged` is your moving average of the model, which has to start again when the model's layers change.
    """

    def __init__(
        self,
        model: nn.Module,
        schedule: RecipeSource,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        epochs: int,
        steps_per_epoch: int,
        example: Inputs | None = None,
        data: Iterable[Any] | None = None,
        loss: Loss | None = None,
        teacher: nn.Module | None = None,
        target: str = "portable",
        seed: int = 0,
        averaged: AveragedModel | None = None,
        answer: str | Mapping[str, Any] | None = None,
    ) -> None:
        if epochs < 0 or steps_per_epoch < 1:
            raise InputError("epochs must be at least 0 and steps_per_epoch, which counts optimizer steps, at least 1.")
        if isinstance(data, Iterator):
            raise InputError("data is read more than once. Pass a list or a DataLoader, not an iterator.")
        parsed, document = load_schedule(schedule)
        self.model, self._wrapped = unwrap(model), isinstance(model, nn.parallel.DistributedDataParallel)
        samples = Samples(
            self.model, example, None if data is None else lambda: data, loss, declared=parse_answer(answer)
        )
        samples.broadcast = broadcast_among_ranks(model)
        teachers, target = _teachers(parsed, self.model, teacher), ExportSettings.parse({"target": target}).target
        self._baseline = teachers.get("baseline") if teacher is None else None
        factory = PolicyFactory(samples, Timeline(epochs, steps_per_epoch), seed, target, Teachers(teachers))
        with document.locating(), under("schedule"):
            _check_supported(parsed, optimizer is not None, self._wrapped)
            self._core = factory.scheduler(parsed)
            self._core.optimizer = optimizer
        self._needs_loss = [
            policy
            for policy, entry in zip(self._core.policies, parsed.policies, strict=True)
            if entry.distill or entry.regularize or entry.penalize
        ]
        self._saw_loss = self._finished = False
        self.averaged = averaged
        self._core.listeners.append(self._restructured)
        self._restructured({})  # blocks may be gone already
        self._core.begin_step()
        if epochs == 0:
            self.finish()

    def loss(self, loss: Tensor, inputs: Inputs | None = None, outputs: Any = None) -> Tensor:
        """Return the loss to call `backward` on. Distillation needs the batch's inputs and the model's outputs."""
        self._saw_loss = True
        return self._core.adjust_loss(loss, None if inputs is None or outputs is None else Batch(inputs), outputs)

    def step(self) -> None:
        core = self._core
        if not self._saw_loss and any(policy in self._needs_loss for policy in core.active):
            raise InputError(
                "this schedule changes the loss. Call `loss = scheduler.loss(loss, inputs, outputs)` before backward."
            )
        self._saw_loss = False
        core.end_step()
        core.begin_step()
        if core.steps_done == core.timeline.total:
            self.finish()

    def finish(self) -> None:
        """Apply the post-training policies, such as PTQ. The last step does this, so call it only to stop early."""
        if not self._finished:
            self._finished = True
            self._core.close()
            self._warn_of_unreached()
            if self.averaged and self.averaged.n_averaged and any(p.after_training for p in self._core.policies):
                load_state(self.model, unwrap(self.averaged.module).state_dict())
                self._core.masks.apply()
            self._core.finish()
            self._restructured({})

    def _warn_of_unreached(self) -> None:
        done = self._core.steps_done
        for index, policy in enumerate(self._core.policies):
            if not policy.after_training and done < (step := max(policy.window.start, policy.reached_after())):
                outcome = "never began" if done < policy.window.start else "fell short of its target"
                log.warning(
                    f"The loop stopped after {done:,} steps, so policy {index} ({policy.plan.action}) {outcome}. "
                    f"Train for at least {step:,} steps, or move the policy earlier."
                )

    def _restructured(self, cuts: Mapping[str, Cut]) -> None:
        if self.averaged is None:
            if cuts and any(_averages(found, cuts) for found in gc.get_objects() if type(found) is AveragedModel):
                log.warning("Thinning leaves an AveragedModel too wide to update. Pass it to Scheduler as averaged=.")
        elif _shapes(unwrap(self.averaged.module)) != _shapes(self.model):
            # Refitting and equalization change what the weights mean, so the old average can't be cut to fit.
            self.averaged.module = copy_model(self.model).to(device_of(self.averaged.module))
            self.averaged.n_averaged.zero_()

    def observe(self, loss: float | None = None, metric: float | None = None) -> None:
        """Report an epoch's validation. Only a learning rate that drops on plateaus needs it."""
        self._core.observe(loss, metric)

    @property
    def sparsity(self) -> float:
        """The share of the original weights that is masked or removed."""
        return float(self._core.masks.sparsity)

    def __str__(self) -> str:
        return plan_text(self._core.policies, self._core.timeline)

    def state_dict(self) -> dict[str, Any]:
        return self._core.state_dict() | ({} if self._baseline is None else {"baseline": self._baseline.state_dict()})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the scheduler. Call this before loading the model and the optimizer, as it restores their shapes."""
        if "baseline" in state and self._baseline is not None:
            load_state(self._baseline, state["baseline"])
        self._core.load_state_dict(state)
        self._core.begin_step()


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in stored_tensors(model).items()}


def _averages(averaged: AveragedModel, cuts: Mapping[str, Cut]) -> bool:
    """Return whether `averaged` has the shapes from before these cuts. It has no reference to its source model."""
    shapes = _shapes(unwrap(averaged.module))
    return all(shapes.get(name) == cut.old.shape for name, cut in cuts.items())


def _teachers(schedule: Schedule, model: nn.Module, teacher: nn.Module | None) -> dict[str, nn.Module]:
    """Return the schedule's teachers by name. Without `teacher`, the baseline is a copy of the model as it is now."""
    wanted = {
        name
        for entry in schedule.policies
        if entry.distill
        for name in entry.distill.teacher or ["teacher" if teacher else "baseline"]
    }
    if teacher is not None and not wanted & {"teacher", "baseline"}:
        raise InputError("a teacher was passed, but no distill policy in the schedule learns from it.")
    teachers = {name: checkpoint.rebuild(checkpoint.read(Path(name))) for name in wanted - {"teacher", "baseline"}}
    if teacher is not None:
        return teachers | dict.fromkeys(("teacher", "baseline"), unwrap(teacher))
    return teachers | ({"baseline": copy_model(model)} if "baseline" in wanted else {})


def _check_supported(schedule: Schedule, has_optimizer: bool, is_distributed: bool) -> None:
    masks_channels = any(entry.prune and entry.prune.removes_channels for entry in schedule.policies)
    for index, entry in enumerate(schedule.policies):
        trains_quantized = entry.quantize and not entry.is_ptq
        thins, key = entry.thin or entry.shrink, ("policies", index)
        uses_optimizer = entry.learning_rate or entry.fake_quantize or (entry.mask and entry.mask.needs_gradients)
        if uses_optimizer and not has_optimizer:
            raise InputError("this acts on the optimizer, so the scheduler needs yours.", key)
        if (thins or (trains_quantized and masks_channels)) and not has_optimizer:
            raise InputError("thinning replaces parameters, so the scheduler needs your optimizer.", key)
        if (thins or entry.bypass or entry.fake_quantize or trains_quantized) and is_distributed:
            raise InputError("this changes the parameters, which your DDP wrapper can't follow. Use a recipe.", key)
