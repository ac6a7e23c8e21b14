"""One optimizer step, in two halves: the host plans it, and the device applies the plan."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from compress.config.training import TrainSettings
from compress.core import devices
from compress.core.inputs import call
from compress.core.internals import compiler_error
from compress.core.modules import device_of
from compress.core.plans import Numbers, PendingBatch
from compress.core.policy import Policy
from compress.core.rates import LearningRate
from compress.core.samples import Batch, Loss
from compress.core.state import Cut
from compress.errors import InputError, first_line, under
from compress.graph.rewritten import Rewritten
from compress.scheduling.scheduler import PolicyScheduler
from compress.tasks.task import Parts
from compress.training.averaging import WeightAverage
from compress.training.cuda_graph import Replayer
from compress.training.dropout import WithoutDropout
from compress.training.host_bound import HostBoundCheck
from compress.training.layout import checkpoint_activations, use_channels_last
from compress.training.metrics_log import LossMeter
from compress.training.muon import Muon
from compress.training.optimizers import align_state, with_own_kernels

if TYPE_CHECKING:
    from compress.training.distributed.replicas import Replica  # not every build of torch can import it

log = logging.getLogger(__name__)
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_TURNED_OFF = "train.cuda_graph is false"


class Scoring(NamedTuple):
    """A callback that evaluates a step's outputs before the weights change."""

    score: Callable[[Numbers, Any, Any], None]
    """It is called with (numbers, outputs, targets)."""
    numbers: Numbers


class StepPlan(NamedTuple):
    """The host's decisions for one step. Each active policy keeps its own in `planned`."""

    number: int
    parts: list[tuple[PendingBatch, float]]
    updates: dict[Policy, Numbers]
    numbers: Numbers
    """The learning rate of each of the optimizer's groups, and the moving average's weight."""
    scoring: Scoring | None


class Step:
    """Runs optimizer steps. `batches(first)` yields the micro-batches of each step, starting at step `first`."""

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
        self.device, self.losses = device_of(model), LossMeter(device_of(model))
        if settings.cuda_graph is True and not devices.has_graphs(self.device):
            raise InputError(f"needs a CUDA device, but this run is on {device}. Use auto.", ("cuda_graph",))
        if settings.cuda_graph is True and replica:
            raise InputError("can't be used with several workers. Use auto.", ("cuda_graph",))
        with under("optimizer"):
            scheduler.optimizer = optimizer
        with under("lr_schedule"):
            self.learning_rate = LearningRate(settings.lr_schedule, optimizer.defaults["lr"], scheduler.timeline)
        self.autocast: Any = partial(torch.autocast, device, dtype, cache_enabled=False) if dtype else nullcontext
        self.scaler = torch.amp.GradScaler(device) if settings.precision == "fp16" else None
        self.average = WeightAverage(model, settings.ema) if settings.ema else None
        self.lap: Callable[[str], None] = lambda phase: None
        """Called as each phase of a step ends, for a profiler to replace."""
        self._captured_for: object = None
        self._addresses: list[int] = []
        self.host_bound_check: HostBoundCheck | None = None
        self.replayer: Replayer | None = Replayer(model, settings.cuda_graph is True)
        if obstacle := self._static_obstacle():
            self.run_eagerly(obstacle)
        if replica:
            replica.bind_optimizer(optimizer, self.scaler)
        if settings.channels_last:
            scheduler.keep_layout(use_channels_last)
        self._restructured({})
        scheduler.listeners.append(self._restructured)

    def _static_obstacle(self) -> str | None:
        takes_tensors = isinstance(self.optimizer, Muon) or self.optimizer.defaults.get("fused")
        on_host = [
            type(each).__name__ for each in self.scheduler.policies if not (each.replayable or each.after_training)
        ]
        obstacles = {
            f"the device is {self.device.type}, not CUDA": not devices.has_graphs(self.device),
            "there are several workers": self.replica,
            "train.compile is set": self.settings.compile,
            "only muon and the fused sgd, adam and adamw read their rate on the device": not takes_tensors,
            f"policies act on the host at each step: {', '.join(dict.fromkeys(on_host))}": on_host,
            _TURNED_OFF: not self.settings.cuda_graph,  # It comes last, so it is named only if nothing else applies.
        }
        return next((obstacle for obstacle, applies in obstacles.items() if applies), None)

    def run_eagerly(self, obstacle: str) -> None:
        if self.settings.cuda_graph and devices.has_graphs(self.device):
            level = logging.WARNING if self.settings.cuda_graph is True else logging.INFO
            log.log(level, f"Steps run eagerly, as {obstacle}.")
        self.replayer, self._obstacle = None, obstacle
        self.host_bound_check = HostBoundCheck(self.device) if self.could_replay else None

    @property
    def could_replay(self) -> bool:
        """Whether only `train.cuda_graph: false` keeps the steps from being recorded for CUDA graphs."""
        return self.obstacle == _TURNED_OFF

    def release_graphs(self) -> None:
        if self.replayer:
            self.replayer.release()

    @property
    def obstacle(self) -> str | None:
        """Why steps are not replayed, or not all kinds of them."""
        return self.replayer.obstacle if self.replayer else self._obstacle

    def run(self, plan_scoring: Callable[[], Scoring | None] = lambda: None) -> Iterator[bool]:
        """Take a step for each batch, and yield whether it was replayed."""
        for parts in self.batches(self.scheduler.steps_done):
            self.lap("data")
            plan, replayed = self.plan(parts, plan_scoring), False
            fetched = [pending.fetched for pending, _ in plan.parts]
            if self.replayer:
                replayed = self._through(self.replayer, plan, fetched)
            else:
                with self.host_bound_check.around_step() if self.host_bound_check else nullcontext():
                    self.apply(plan, fetched)
            self.losses.count += 1
            self.scheduler.advance()
            yield replayed

    def _through(self, replayer: Replayer, plan: StepPlan, fetched: list[Any]) -> bool:
        """Take the step through the replayer, and return whether it was replayed. Stale graphs are released first."""
        active = self.scheduler.active
        if not plan.updates and any(policy.window.updates_at(plan.number) for policy in active):
            # An update on the host may have put new tensors in the place of old ones.
            self._addresses = [tensor.data_ptr() for tensor in chain(self.model.parameters(), self.model.buffers())]
        if (acting := (active, self.scheduler.masks.resets, self._addresses)) != self._captured_for:
            self._captured_for = acting
            replayer.release()
        kind = tuple(plan.updates), tuple((pending.stages, share) for pending, share in plan.parts)
        planned = [plan.numbers, *plan.updates.values(), *(policy.planned for policy in active)]
        planned += [pending.numbers for pending, _ in plan.parts] + ([plan.scoring.numbers] if plan.scoring else [])
        return replayer.run(partial(self.apply, plan), kind, planned, fetched)

    # The host's half: which policies act, and the rates and counts.

    def plan(self, parts: Parts, plan_scoring: Callable[[], Scoring | None]) -> StepPlan:
        scheduler, pending = self.scheduler, [(PendingBatch.of(batch), share) for batch, share in parts]
        if self.replica and scheduler.updates_now:
            self.replica.unite()
        ids = [part.ids for part, _ in pending if part.ids is not None]
        updates = scheduler.begin_step(np.concatenate(ids) if ids else None, defer=self.replayer is not None)
        self.plan_learning_rate()
        groups = self.optimizer.param_groups if self.replayer else []  # an eager optimizer reads its own
        numbers = {f"lr {index}": float(group["lr"]) for index, group in enumerate(groups)}
        if self.average:
            numbers["average"] = self.average.next_weight()
        self.lap("compression")
        return StepPlan(scheduler.steps_done, pending, updates, numbers, plan_scoring())

    def plan_learning_rate(self) -> None:
        if self.learning_rate.varies:
            rate = self.learning_rate.at(self.scheduler.steps_done)
            for group in self.optimizer.param_groups:
                group["lr"] = rate

    # The device's half. It branches on the settings and the plan's form, never on a tensor's or a number's value.

    def apply(self, plan: StepPlan, fetched: list[Any]) -> None:
        for policy, numbers in plan.updates.items():
            policy.apply_update(numbers)
        self.lap("compression")
        parts = [
            (pending._replace(fetched=tensors).ready(self.device), share)
            for (pending, share), tensors in zip(plan.parts, fetched, strict=True)
        ]
        self.lap("data")
        loss, outputs = self.compute_gradients(plan, parts)
        self.losses.add(loss)
        if plan.scoring:
            plan.scoring.score(plan.scoring.numbers, outputs, parts[-1][0].targets)
        self.update_weights(plan)

    def compute_gradients(self, plan: StepPlan, parts: list[tuple[Batch, float]]) -> tuple[Tensor, Any]:
        """Returns the batch's loss, and the outputs for its last part."""
        with self.replica.accumulating() if self.replica else nullcontext():
            earlier = [self._pass(*part)[0] for part in parts[:-1]]
        loss, outputs = self._pass(*parts[-1])
        if self.replica:
            self.replica.after_backward()
        return sum(earlier, loss), outputs

    def _pass(self, batch: Batch, share: float) -> tuple[Tensor, Any]:
        with ExitStack() as stack:
            for policy in self.scheduler.active:
                stack.enter_context(policy.around_pass())
            if not self.settings.dropout:
                stack.enter_context(WithoutDropout())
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

    def update_weights(self, plan: StepPlan) -> None:
        if self.settings.clip_grad_norm:
            if self.scaler:
                self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.trained, self.settings.clip_grad_norm)
        groups = self.optimizer.param_groups
        rates = [group["lr"] for group in groups]
        for index, group in enumerate(groups):
            group["lr"] = plan.numbers.get(f"lr {index}", group["lr"])
        if self.scaler:
            self._step_unless_overflowed(self.scaler)
        else:
            self.optimizer.step()
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate  # logs and checkpoints hold plain numbers
        for parameter in self.trained:
            parameter.grad = None
        self.lap("optimizer")
        self.scheduler.after_optimizer()
        if self.replica:
            self.replica.after_step(plan.number)
        self.lap("compression")
        if self.average:
            self.average.update(plan.numbers["average"])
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
        self._captured_for = None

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
        state = {**state, "optimizer": with_own_kernels(state["optimizer"], self.optimizer)}
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])
        for group, values in zip(self.optimizer.param_groups, own, strict=True):
            group.update(values)
        align_state(self.optimizer)
        self._captured_for = None
