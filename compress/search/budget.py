"""The search itself: allot, check the size on an untrained export, train, and check the real file."""

import _thread
import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from compress.errors import Interrupted
from compress.exporting.exporter import deployable, serialize
from compress.exporting.runtime import OnnxModel, latencies_ms
from compress.files import write_file
from compress.graph.costs import total_costs
from compress.modules import copy_model
from compress.pipeline import launch
from compress.pipeline.experiment import Experiment
from compress.pipeline.results import latency_inputs
from compress.recipe import load_recipe
from compress.schedule import Schedule
from compress.search.allotment import allot, as_schedule
from compress.search.landscape import Allocation, Landscape
from compress.search.race import loss_after_training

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


class Search:
    def __init__(
        self,
        experiment: Experiment,
        baseline: nn.Module,
        weights: str,
        folder: Path,
        limits: dict[str, float],
        max_drop: float | None,
    ) -> None:
        self.experiment, self.baseline, self.weights, self.folder = experiment, baseline, weights, folder
        self.limits, self.max_drop = limits, max_drop
        self.sparse, self.quantized = "bytes" in limits, bool(limits.keys() - {"macs"})
        self.attempts: list[Attempt] = []

    def run(self, seconds: float) -> Attempt | None:
        """The attempt that meets the budget, if there is one within the time."""
        self.deadline = time.monotonic() + seconds
        with _stopping_at(self.deadline):
            log.info("Measuring each layer's sensitivity.")
            self.landscape = Landscape(self.experiment, self.baseline, self.sparse)
            aims, epochs = {key: limit * _MARGINS[key] for key, limit in self.limits.items()}, None
            for number in range(1, _ATTEMPTS + 1):
                allocation, figures = self.allocate(aims)
                if self._exceeded(figures):
                    self.attempts.append(Attempt("the smallest allocation, untrained", figures))
                    break
                if number == 1 and self._race(aims.get("macs") or figures["macs"]):
                    allocation = self.allocate(aims)[0]
                epochs = self._affordable_epochs(epochs or self.experiment.recipe.train.epochs)
                self.attempts.append(attempt := self.train(f"attempt-{number}", allocation, epochs))
                if attempt.meets_budget:
                    return attempt
                if exceeded := self._exceeded(attempt.figures):
                    aims |= {key: aims[key] * 0.97 * self.limits[key] / attempt.figures[key] for key in exceeded}
                elif self._affordable_epochs(max(1, 3 * epochs)) > epochs:
                    epochs = max(1, 3 * epochs)  # small enough but not good enough, so train for longer
                else:
                    break
        return None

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
        losses = {}
        for name, harm in views.items():
            landscape.width_harm = harm
            widths = allot(landscape, landscape.macs, macs, sparse=False)
            schedule = Schedule.parse(as_schedule(landscape, widths, quantized=False, trains=False))
            losses[name] = loss_after_training(self.experiment, self.baseline, schedule, steps)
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
            ratios = {key: figures[key] / aims[key] for key in aims}
            corrected = {key: 0.995 * estimators[key](allocation) / ratios[key] for key in aims}
            is_untouched = not (allocation.filters.any() or allocation.sparsity.any() or (allocation.bits < 8).any())
            if max(ratios.values()) <= 1 and (max(ratios.values()) > 0.96 or is_untouched):
                break
            budgets = corrected

        def usage(trial: tuple[Allocation, dict[str, float]]) -> float:
            return max(trial[1][key] / aims[key] for key in aims)

        within = [trial for trial in tried if usage(trial) <= 1]
        return max(within, key=usage) if within else min(tried, key=usage)

    def measure(self, allocation: Allocation) -> dict[str, float]:
        """Size and speed don't depend on training, so they are measured before any is spent."""
        experiment, plan = self.experiment, as_schedule(self.landscape, allocation, self.quantized, trains=False)
        for policy in plan["policies"]:  # what only serves accuracy is left out
            for key in ("criterion", "refit", "score_batches"):
                policy.get("prune", {}).pop(key, None)
            policy.get("quantize", {}).update(
                calibration_samples=16, observer="minmax", rounding="nearest", equalize=False, bias_correction=False
            )
        model, no_training = copy_model(self.baseline), experiment.recipe.train.model_copy(update={"epochs": 0})
        scheduler = experiment.scheduler(model, no_training, Schedule.parse(plan))
        scheduler.begin_step()
        scheduler.finish()
        model, example = deployable(model, experiment.example), experiment.example.cpu()
        figures: dict[str, float] = {"macs": total_costs(model, example)["macs"]}
        if self.quantized:
            content = serialize(model, example, experiment.recipe.export, experiment.task.metadata())
            figures |= {
                "bytes": len(content),
                "latency_ms": latencies_ms([content], latency_inputs(experiment), 0.2)[0],
            }
        return figures

    @cached_property
    def _seconds_a_step(self) -> float:
        """Of the dense model, which stands for a smaller one with a teacher."""
        settings = self.experiment.recipe.train.model_copy(
            update={
                "epochs": 1000,
                "validate_every": "100%",
                "lr_schedule": type(self.experiment.recipe.train.lr_schedule)(),
            }
        )
        trainer = self.experiment.trainer(
            "train", self.experiment.scheduler(copy_model(self.baseline), settings, None), settings
        )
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

    def train(self, name: str, allocation: Allocation, epochs: int) -> Attempt:
        experiment, folder = self.experiment, self.folder / name
        plan = as_schedule(self.landscape, allocation, self.quantized, trains=epochs > 0)
        budget = ", ".join(f"{key} <= {limit:g}" for key, limit in self.limits.items())
        text = yaml.safe_dump(plan, sort_keys=False, default_flow_style=None, width=120)
        write_file(
            folder / "schedule.yaml", f"# Found by `nncompress search` for {budget}. It is yours to edit.\n{text}"
        )
        recipe: dict[str, Any] = experiment.recipe.as_data() | {
            "pretrain": None,
            "schedule": str((folder / "schedule.yaml").resolve()),
        }
        overrides = [("model.weights", self.weights), ("train.epochs", epochs)]
        _, report = launch.start(load_recipe(recipe, overrides), folder)
        figures = {key: report["compressed"][key] for key in _MARGINS}
        task = experiment.task
        metric = float(task.evaluate(OnnxModel(folder / "model.onnx"), "validation")[task.metric])
        drop = experiment.merit(self.baseline) - (metric if task.higher_is_better else -metric)
        return Attempt(
            name, figures, drop, not self._exceeded(figures) and (self.max_drop is None or drop <= self.max_drop)
        )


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
