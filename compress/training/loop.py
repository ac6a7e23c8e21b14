"""The one training loop, for every task and policy."""

import copy
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from compress.config.training import TrackSettings, TrainSettings
from compress.core.devices import random_state, set_random_state
from compress.core.heap import HeapTrimmer
from compress.core.inputs import map_tensors
from compress.core.modules import in_mode, load_state, predict, relative_error, stored_tensors
from compress.core.plans import Numbers
from compress.core.state import is_quantized, state_of
from compress.errors import CompressError, Interrupted, under
from compress.scheduling.scheduler import PolicyScheduler
from compress.tasks.task import Parts, Task
from compress.training.checkpoint import snapshot_of
from compress.training.checkpointer import Checkpointer
from compress.training.distributed.group import ProcessGroup
from compress.training.metrics_log import MetricsLog
from compress.training.optimizers import build_optimizer
from compress.training.pacing import Cadence, deferred_signals
from compress.training.step import Scoring, Step
from compress.training.tracker import Tracker


class Trainer:
    """Trains a model under a scheduler, with validation, logging and checkpoints."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        scheduler: PolicyScheduler,
        settings: TrainSettings,
        track: TrackSettings,
        metrics_log: MetricsLog,
        group: ProcessGroup | None = None,
    ) -> None:
        self.model, self.task, self.scheduler, self.settings = model.train(), task, scheduler, settings
        self.metrics_log, self.timeline, self.group = metrics_log, scheduler.timeline, group or ProcessGroup()
        scheduler.samples.broadcast = self.group.broadcast
        self.replica = None
        if self.group.size > 1:
            from compress.training.distributed.replicas import replicate  # not every build of torch can import it

            self.replica = replicate(self.group, scheduler, task)
        with under("optimizer"):
            optimizer = build_optimizer(model, settings.optimizer)
        self.step = Step(model, task.loss, optimizer, self._batches, scheduler, settings, self.replica)
        self._scores_own_outputs = self._can_score_own_outputs()
        may_replay = self.step.replayer or self.step.could_replay
        if may_replay and task.trains_on_validation_batch and settings.lr_schedule.name == "plateau":
            self.step.run_eagerly("the plateau schedule reads each step's metric on the host")
        self.logs = Cadence(settings.log_every, self.timeline)
        self.validations = Cadence(settings.validate_every or (1 if self._scores_own_outputs else None), self.timeline)
        self.checkpoints = Cadence(settings.checkpoint_every, self.timeline)
        frequent = self._scores_own_outputs or not self.logs.steps or self.validations.steps < self.logs.steps
        self.checkpointer = Checkpointer(Tracker(track, task.higher_is_better), model, frequent)
        self.losses = self.step.losses
        self.progress: dict[str, Any] = {"seconds": 0.0, "data_seconds": 0.0, "finished": False, "replayed_steps": 0}
        scheduler.listeners.append(self._restructured)

    def fit(self, save: Callable[[], None] | None = None) -> None:
        """Train to the end, calling `save` whenever a checkpoint is due. Without it, no signal is deferred."""
        if self.progress["finished"]:
            return
        stage = self.metrics_log.stage
        self.metrics_log.open(self.scheduler.steps_done, self.progress["seconds"])
        deferring: AbstractContextManager[list[int]] = deferred_signals() if save else nullcontext([])
        try:
            with deferring as signals:
                if self.scheduler.steps_done == 0 and self.timeline.total:
                    self._save(save)  # so that there is a last good checkpoint whatever happens
                for done in self.steps():
                    self.scheduler.samples.deadline.check()
                    # Clocks and signals differ between workers, so they have to agree on them.
                    logs, saves, stops = self.group.any(
                        [self.logs.elapsed(), self.checkpoints.elapsed(), bool(signals)]
                    )
                    if logs or self.logs.due(done):
                        self.log()
                    if stops or saves or self.checkpoints.due(done):
                        self._save(save)
                    if stops:
                        raise Interrupted(f"Stopped at epoch {self.timeline.epoch(done)} of {stage}, and saved.")
                self._conclude()
                self._save(save)
                if self.group.all_reduce(torch.tensor(float(len(signals)))):
                    raise Interrupted(f"Stopped at the end of {stage}, and saved.")
        finally:
            self.metrics_log.close()
            self.step.release_graphs()

    def steps(self) -> Iterator[int]:
        """Take the remaining steps. After each one but the last, yield the number of steps done."""
        heap = HeapTrimmer()
        for replayed in self.step.run(self._plan_scoring):
            heap.after_batch()
            self.progress["replayed_steps"] += replayed
            self.metrics_log.bar.update()
            if (done := self.scheduler.steps_done) == self.timeline.total:
                return
            if self.validations.due(done):
                if not self._scores_own_outputs:
                    self._validate()
                if self._patience_is_over():
                    return
            yield done

    def _batches(self, first: int) -> Iterator[Parts]:
        """Yield this worker's micro-batches for each step, and count the time spent waiting for them."""
        count, asked = self.settings.accumulate * self.group.size, time.perf_counter()
        for parts in self.task.steps(first, self.timeline.total, count, range(self.group.rank, count, self.group.size)):
            self.progress["data_seconds"] += time.perf_counter() - asked
            yield parts
            asked = time.perf_counter()

    def _plan_scoring(self) -> Scoring | None:
        """Return a request to validate on this step's own outputs, or None.

        They come from the weights before the update, so they can replace a validation pass.
        """
        if self._scores_own_outputs and (done := self.scheduler.steps_done) and self.validations.due(done):
            return Scoring(self._score, self._plan_offer())
        return None

    def _plan_offer(self) -> Numbers:
        return self.checkpointer.plan_offer(self.scheduler.steps_done, self.scheduler.targets_met)

    def _score(self, offer: Numbers, outputs: Any, targets: Any) -> None:
        measures = self.task.measure(map_tensors(Tensor.detach, outputs), targets)
        self._record(offer, self.task.summarize({name: values.mean() for name, values in measures.items()}))
        self.step.plan_learning_rate()  # a plateau lowers this very step's rate

    def _conclude(self) -> None:
        if self.replica:
            self.replica.unite()
        if self.timeline.total == 0:
            self.scheduler.begin_step()  # one-shot policies act even in a run without training
        self.checkpointer.settle()
        if not self.checkpointer.latest or self.checkpointer.latest.step != self.scheduler.steps_done:
            self._validate()
        if self.losses.count:
            self.log()
        self.scheduler.close()
        self.progress |= {"finished": True, "obstacle": self.step.obstacle}

    def _can_score_own_outputs(self) -> bool:
        """Return whether a training step's outputs equal those of a validation pass."""
        settings, example = self.settings, self.scheduler.samples.example()
        is_plain = settings.precision == "fp32" and settings.accumulate * self.group.size == 1 and not settings.ema
        if not (is_plain and self.task.trains_on_validation_batch) or is_quantized(self.model):
            return False
        return relative_error(predict(self.model, example, training=True), predict(self.model, example)) == 0

    def _restructured(self, cuts: object) -> None:
        self.checkpointer.restructured()
        self._scores_own_outputs = self._can_score_own_outputs()

    def _consensus(self) -> AbstractContextManager[None]:
        return self.replica.consensus() if self.replica else nullcontext()

    def _validate(self) -> None:
        average, group = self.step.average, self.group
        with average.in_place() if average else nullcontext(), self._consensus(), in_mode(self.model, False):
            self.scheduler.masks.apply()
            metrics = self.task.evaluate(self.model, "validation", group.rank, group.size, group.all_reduce)
            self._record(self._plan_offer(), metrics)

    def _record(self, offer: Numbers, metrics: Mapping[str, Tensor]) -> None:
        if self.task.metric not in metrics:
            raise CompressError(f"the task's metric is '{self.task.metric}', but `measure` gives only {list(metrics)}.")
        metric = metrics[self.task.metric]
        if "loss" in metrics:
            metric = metric.where(metrics["loss"].isfinite(), torch.nan)  # NaN logits still have a top-1
        self.checkpointer.offer(offer, metric)
        self.scheduler.observe(metrics.get("loss"), metric)
        self.step.learning_rate.observe(self.scheduler.steps_done, metric if self.task.higher_is_better else -metric)

    def _patience_is_over(self) -> bool:
        stopping, tracker = self.settings.early_stopping, self.checkpointer.tracker
        if stopping is None or not self.scheduler.targets_met:
            return False
        patience = self.timeline.interval(stopping.patience)

        def is_over() -> bool:
            since = max(tracker.best.step if tracker.best else 0, self.scheduler.targets_met_after)
            return self.scheduler.steps_done - since >= patience

        if is_over():
            self.checkpointer.settle()
        return is_over()

    def log(self) -> None:
        self._require_finite_losses()
        self.checkpointer.settle()
        done, latest = self.scheduler.steps_done, self.checkpointer.latest
        loss = float(self.group.all_reduce(torch.tensor(self.losses.mean()))) / self.group.size
        figures = {"loss": loss, "sparsity": float(self.scheduler.masks.sparsity)}
        if latest and latest.step > done - self.losses.count - self._scores_own_outputs:
            figures[self.task.metric] = latest.metric
        figures["lr"] = self.step.optimizer.param_groups[0]["lr"]
        self.metrics_log.record(done, self.timeline.epoch(done), figures)
        self.losses.reset()

    def replays(self) -> dict[str, Any]:
        """Return the report's keys on how many steps were replayed as CUDA graphs, and why any were not."""
        count, obstacle = self.progress["replayed_steps"], self.progress.get("obstacle") or self.step.obstacle
        reason = obstacle or (None if count else "no step with the same shapes ran more than three times")
        return {"replayed": count > 0, "replayed_steps": count, "not_replayed_because": reason}

    def traffic(self) -> dict[str, float]:
        """Return what this worker has sent so far, and the time that took. It is empty for a single process."""
        return dict(self.replica.traffic) if self.replica else {}

    def _require_finite_losses(self) -> None:
        by_worker = torch.zeros(self.group.size)
        by_worker[self.group.rank] = self.losses.steps_since_failure()
        if since := int(self.group.all_reduce(by_worker).max()):
            raise self._diverged("loss", self.scheduler.steps_done - since + 1)

    def _diverged(self, what: str, step: int) -> CompressError:
        stage = self.metrics_log.stage
        return CompressError(
            f"the {what} turned NaN or infinite at step {step} (epoch {self.timeline.epoch(step)}) of {stage}. "
            "The last good checkpoint is kept. Lower the learning rate, or set train.clip_grad_norm."
        )

    def _save(self, save: Callable[[], None] | None) -> None:
        self._require_finite_losses()
        if self.group.all_reduce(torch.tensor(float(any(not p.isfinite().all() for p in self.model.parameters())))):
            raise self._diverged("weights", self.scheduler.steps_done)
        self.progress["seconds"] = self.metrics_log.seconds
        if save:
            save()

    def checkpoint_content(self) -> dict[str, Any]:
        """Return the model's snapshot, with all that resuming needs under `training`. Only rank 0's is complete."""
        training: dict[str, Any] = {
            "stage": self.metrics_log.stage,
            "progress": dict(self.progress),
            "scheduler": self.scheduler.state_dict(),
            "stepper": self.step.state_dict(),
            "tracker": self.checkpointer.state_dict(),
        }
        own: dict[str, Any] = {"random": random_state(self.task.device), "replica": {}}
        if self.replica:
            apart, tensors = self.replica.trains_apart, stored_tensors(self.model)
            differing = [name for name, tensor in tensors.items() if apart or not isinstance(tensor, nn.Parameter)]
            own["state"] = {name: tensors[name].detach().cpu().clone() for name in differing}
            own["replica"] = self.replica.state_dict()
            own |= {"policies": training["scheduler"]["policies"], "stepper": training["stepper"] if apart else None}
        training["workers"] = self.group.gather(own)
        with self._consensus():
            return copy.deepcopy(snapshot_of(self.model)) | {"training": training}

    def resume_from(self, saved: Mapping[str, Any]) -> None:
        """Restore the training state. If the number of workers has changed, all start from the consensus model."""
        state, workers = saved["training"], saved["training"]["workers"]
        own = workers[self.group.rank] if len(workers) == self.group.size else {}
        policies = own.get("policies", state["scheduler"]["policies"])
        self.scheduler.load_state_dict(state["scheduler"] | {"policies": policies})
        state_of(self.model).edited()  # policies have just decided which parameters learn
        load_state(self.model, saved["state"] | own.get("state", {}))
        self.step.load_state_dict(own.get("stepper") or state["stepper"])
        if self.replica:
            self.replica.load_state_dict([worker["replica"] for worker in workers])
        self.checkpointer.load_state_dict(state["tracker"])
        self.progress |= state["progress"]
        if own:
            set_random_state(own["random"], self.task.device)
