"""The search itself: allot, check the size on an untrained export, train, and check the real file."""

import _thread
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from compress.config.schedule import Schedule
from compress.config.times import Timeline
from compress.config.training import TrainSettings
from compress.core.files import write_file
from compress.core.inputs import moved
from compress.core.modules import copy_model
from compress.errors import Interrupted
from compress.exporting.exporter import deployable, serialize
from compress.exporting.runtime import OnnxModel, latencies_ms
from compress.exporting.writer import exportable
from compress.graph.costs import total_costs
from compress.optimizing.allotment import allot, as_schedule
from compress.optimizing.landscape import Allocation, Landscape
from compress.pipeline import launch
from compress.pipeline.experiment import Experiment
from compress.pipeline.recipes import load_recipe
from compress.pipeline.results import latency_inputs
from compress.reporting.tables import show

log = logging.getLogger(__name__)
_MARGINS = {"bytes": 0.98, "macs": 1.0, "latency_ms": 0.9}
"""How much of each limit to aim for. Training moves the zeros about, and timings scatter."""
_CORRECTIONS = 4
_ATTEMPTS = 3
_SHARE_FOR_TRAINING = 0.6
_SHARE_FOR_THE_RACE = 0.2
_RACE_STEPS = 300


@dataclass
class Attempt:
    name: str
    figures: dict[str, float]
    drop: float | None = None
    """On the validation split. None for an allocation that was not trained."""
    meets_budget: bool = False


@dataclass
class Search:
    experiment: Experiment
    baseline: nn.Module
    weights: str
    """A value of `model.weights` that loads the baseline."""
    folder: Path
    limits: dict[str, float]
    max_drop: float | None
    quantize: dict[str, Any] | None = None
    attempts: list[Attempt] = field(default_factory=list)
    _closest: dict[str, float] | None = None

    def run(self, seconds: float) -> Attempt | None:
        """The attempt that meets the budget, if there is one within the time."""
        self.deadline = time.monotonic() + seconds
        with _stopping_at(self.deadline):
            log.info("Measuring each layer's sensitivity.")
            self.landscape = Landscape(self.experiment, self.baseline, "bytes" in self.limits)
            self._choose_quantization()
            aims, epochs = {key: limit * _MARGINS[key] for key, limit in self.limits.items()}, None
            for number in range(1, _ATTEMPTS + 1):
                allocation, figures = self.allocate(aims)
                if self._exceeded(figures):
                    break
                if number == 1 and self._race(aims.get("macs") or figures["macs"]):
                    raced, figures = self.allocate(aims)
                    allocation = allocation if self._exceeded(figures) else raced
                epochs = self._affordable_epochs(epochs or self.experiment.recipe.train.epochs)
                self.attempts.append(attempt := self.train(allocation, epochs))
                if attempt.meets_budget:
                    return attempt
                if exceeded := self._exceeded(attempt.figures):
                    aims |= {key: aims[key] * 0.97 * self.limits[key] / attempt.figures[key] for key in exceeded}
                elif self._affordable_epochs(max(1, 3 * epochs)) > epochs:
                    epochs = max(1, 3 * epochs)  # small enough but not good enough, so train for longer
                else:
                    break
        if self._closest and not self.attempts:
            self.attempts.append(Attempt("the smallest allocation, untrained", self._closest))
        return None

    def _choose_quantization(self) -> None:
        if "bytes" in self.limits:
            # Integer activations save no bytes, and a regression feels their noise.
            wants_integers = self.experiment.task.classifies or "latency_ms" in self.limits
            self.quantize = {} if wants_integers else {"weights_only": True}
        elif "latency_ms" in self.limits:
            in_float = self.measure(self.landscape.untouched())["latency_ms"]
            self.quantize = {}
            if in_float <= _MARGINS["latency_ms"] * self.limits["latency_ms"]:
                log.info(f"The baseline takes {in_float:.3g} ms, which is within the budget, so it stays in float.")
                self.quantize = None
            elif (in_int8 := self.measure(self.landscape.untouched())["latency_ms"]) >= in_float:
                log.info(f"int8 takes {in_int8:.3g} ms here, and float {in_float:.3g} ms, so the model stays in float.")
                self.quantize = None

    def _race(self, macs: float) -> bool:
        """Settle how widths are shared out at these MACs. Returns whether that may have changed."""
        landscape, views = self.landscape, self.landscape.views_of_harm()
        if self.limits.keys() == {"bytes"} or not landscape.groups or macs >= landscape.macs(landscape.untouched()):
            return False
        if not (planned := self.experiment.recipe.train.epochs * self.experiment.task.steps_per_epoch()):
            return False
        affordable = _SHARE_FOR_THE_RACE * (self.deadline - time.monotonic()) / len(views) / self._seconds_a_step
        if (steps := min(planned, _RACE_STEPS, int(affordable))) < 1:
            return False
        plans: dict[str, dict[str, Any]] = {}
        for name, harm in views.items():
            landscape.width_harm = harm
            plan = as_schedule(landscape, allot(landscape, landscape.macs, macs, sparse=False), None, trains=False)
            if plan not in plans.values():
                plans[name] = plan
        losses = dict.fromkeys(plans, 0.0)
        for name, plan in plans.items() if len(plans) > 1 else ():
            losses[name] = loss_after_training(self.experiment, self.baseline, Schedule.parse(plan), steps)
            log.info(f"With {name}, the validation loss is {losses[name]:.4g} after {steps} steps.")
        landscape.width_harm = views[min(losses, key=losses.__getitem__)]
        return True

    def _exceeded(self, figures: dict[str, float]) -> list[str]:
        return [key for key, limit in self.limits.items() if figures[key] > limit]

    def allocate(self, aims: dict[str, float]) -> tuple[Allocation, dict[str, float]]:
        """Estimates guide the allocation, and measurements correct the estimates."""
        landscape, tried = self.landscape, []
        estimators = {"macs": landscape.macs, "latency_ms": landscape.macs, "bytes": landscape.bytes}
        budgets = aims | ({"latency_ms": landscape.macs(landscape.untouched())} if "latency_ms" in aims else {})
        for _ in range(_CORRECTIONS + 2 * ("latency_ms" in aims)):
            allocation = landscape.untouched()
            for key in (key for key in estimators if key in aims):
                allocation = allot(landscape, estimators[key], budgets[key], key == "bytes", allocation)
            tried.append((allocation, figures := self.measure(allocation)))
            log.info("Untrained: " + ", ".join(f"{key} {show(figures[key])} (aim {show(aims[key])})" for key in aims))
            ratios = {key: figures[key] / aims[key] for key in aims}
            corrected = {key: 0.995 * estimators[key](allocation) / ratios[key] for key in aims}
            is_untouched = not (allocation.filters.any() or allocation.sparsity.any() or (allocation.bits < 8).any())
            if max(ratios.values()) <= 1 and (max(ratios.values()) > 0.96 or is_untouched):
                break
            budgets = corrected

        def usage(trial: tuple[Allocation, dict[str, float]]) -> float:
            return _usage(aims, trial[1])

        within = [trial for trial in tried if usage(trial) <= 1]
        return max(within, key=usage) if within else min(tried, key=usage)

    def measure(self, allocation: Allocation) -> dict[str, float]:
        """Size and speed don't depend on training, so they are measured before any is spent."""
        experiment, plan = self.experiment, as_schedule(self.landscape, allocation, self.quantize, trains=False)
        for policy in plan["policies"]:  # what only serves accuracy is left out
            for key in ("criterion", "refit", "score_batches"):
                policy.get("prune", {}).pop(key, None)
            if keys := policy.get("quantize"):
                keys.update(calibration_samples=16, rounding="nearest", equalize=False, bias_correction=False)
        model, no_training = copy_model(self.baseline), experiment.recipe.train.model_copy(update={"epochs": 0})
        scheduler = experiment.scheduler(model, no_training, Schedule.parse(plan) if plan["policies"] else None)
        scheduler.begin_step()
        scheduler.finish()
        model, example = deployable(model, experiment.example), moved(experiment.example, "cpu")
        figures: dict[str, float] = {"macs": total_costs(model, example)["macs"]}
        if self.limits.keys() - {"macs"}:
            settings = experiment.recipe.export
            content = serialize(exportable(model, example, settings), example, settings, experiment.task.metadata())
            [latency] = latencies_ms([content], latency_inputs(experiment), 0.2)
            figures |= {"bytes": len(content), "latency_ms": latency}
        self._closest = min(figures, self._closest or figures, key=partial(_usage, self.limits))
        return figures

    @cached_property
    def _seconds_a_step(self) -> float:
        """Of the dense model, which stands for a smaller one with a teacher."""
        endless = {"epochs": 1000, "validate_every": "100%", "lr_schedule": TrainSettings().lr_schedule}
        settings = self.experiment.recipe.train.model_copy(update=endless)
        trainer = self.experiment.trainer("train", self.experiment.idle_scheduler(self.baseline, settings), settings)
        stamps = [time.monotonic() for _ in islice(trainer.steps(), 6)]
        return (stamps[-1] - stamps[1]) / 4

    def _affordable_epochs(self, wanted: int) -> int:
        if wanted == 0:
            return 0
        per_epoch = self._seconds_a_step * self.experiment.task.steps_per_epoch()
        affordable = int(_SHARE_FOR_TRAINING * (self.deadline - time.monotonic()) / per_epoch)
        if affordable < wanted:
            log.info(f"The time limit leaves room for {max(affordable, 0)} epochs, not {wanted}.")
        return max(0, min(wanted, affordable))

    def train(self, allocation: Allocation, epochs: int) -> Attempt:
        experiment = self.experiment
        folder = next(path for n in count(1) if not (path := self.folder / f"attempt-{n}").exists())
        plan = as_schedule(self.landscape, allocation, self.quantize, trains=epochs > 0)
        budget = ", ".join(f"{key} <= {limit:g}" for key, limit in self.limits.items())
        text = yaml.safe_dump(plan, sort_keys=False, default_flow_style=None, width=120)
        file = folder.resolve() / "schedule.yaml"
        write_file(file, f"# Found by `nncompress search` for {budget}. It is yours to edit.\n{text}")
        recipe = experiment.recipe.as_data() | {"pretrain": None, "schedule": str(file) if plan["policies"] else None}
        overrides = [("model.weights", self.weights), ("train.epochs", epochs)]
        _, report = launch.start(load_recipe(recipe, overrides), folder)
        figures = {key: report["compressed"][key] for key in _MARGINS}
        task = experiment.task
        metric = float(task.evaluate(OnnxModel(folder / "model.onnx"), "validation")[task.metric])
        drop = experiment.merit(self.baseline) - (metric if task.higher_is_better else -metric)
        is_good = self.max_drop is None or drop <= self.max_drop
        return Attempt(folder.name, figures, drop, is_good and not self._exceeded(figures))


def _usage(limits: dict[str, float], figures: dict[str, float]) -> float:
    return max(figures[key] / limit for key, limit in limits.items())


@contextmanager
def _stopping_at(deadline: float) -> Iterator[None]:
    """Stop the work inside as SIGTERM would, so that a run in progress saves itself."""
    timer = threading.Timer(deadline - time.monotonic(), _thread.interrupt_main, [signal.SIGTERM])
    timer.start()
    try:
        yield
    except (Interrupted, KeyboardInterrupt) as stop:
        if not timer.finished.is_set():
            raise
        log.warning(f"The time limit was reached. {stop}")
    finally:
        timer.cancel()


def loss_after_training(experiment: Experiment, baseline: nn.Module, schedule: Schedule, steps: int) -> float:
    """The validation loss or, for a task that reports none, the metric with lower as better.

    Sensitivity is measured on one part at a time and without training. Training undoes some damage and not other, so
    the allocation that harms least at first often loses to one with more even widths.
    """
    model, recipe = copy_model(baseline), experiment.recipe
    kept = {"optimizer", "precision", "accumulate", "activation_checkpointing", "clip_grad_norm", "channels_last"}
    settings = TrainSettings.parse({"lr_schedule": {"name": "one_cycle"}, "validate_every": "100%"})
    settings = settings.model_copy(update={key: getattr(recipe.train, key) for key in kept})
    scheduler = experiment.policy_factory(model, Timeline(1, steps)).scheduler(schedule)
    for _ in experiment.trainer("train", scheduler, settings).steps():
        pass
    metrics = experiment.evaluate(model, "validation")
    loss = metrics["loss"] if "loss" in metrics else -experiment.merit(model)
    return math.inf if math.isnan(loss) else loss
