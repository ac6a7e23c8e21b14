"""Training a pruned candidate back towards the baseline: how, and for how long in the time that there is."""

import math
import statistics
import time
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from torch import nn

from compress.config.document import Overrides
from compress.config.times import Timeline
from compress.config.training import TrainSettings
from compress.core.layers import layer_weights
from compress.pipeline.experiment import Experiment

_FEWEST_STEPS, _RETRAINING_STEPS = 20, 400
_FASTEST_GENTLE_RATE = 0.005
_FIXED_EFFORT, _TEACHERS_EFFORT = 0.25, 0.35
"""Of training the dense model: what a student takes however few its MACs, and what it takes to ask the teacher."""


def typical_weight(model: nn.Module) -> float:
    """Adam moves each weight by about its rate, so a rate is high or low compared with this."""
    return statistics.median(float(each.detach().square().mean().sqrt()) for each in layer_weights(model).values())


def is_gentle(settings: TrainSettings, model: nn.Module) -> bool:
    return settings.optimizer.lr < _FASTEST_GENTLE_RATE * typical_weight(model)


def with_epochs(settings: TrainSettings, epochs: float, steps_per_epoch: int, model: nn.Module) -> Overrides:
    """In a shorter run, the rate's times keep their shares. Too few steps to recover from a high rate lower it."""
    keys: Overrides = [("train.epochs", epochs)]
    if epochs >= settings.epochs:
        return keys
    whole = Timeline(settings.epochs, steps_per_epoch)

    def as_share(time: Any) -> Any:
        return list(map(as_share, time)) if isinstance(time, list) else f"{100 * whole.steps(time) / whole.total:.3g}%"

    times = settings.lr_schedule.model_dump(include={"warmup", "step_size", "milestones", "patience"})
    keys += [(f"train.lr_schedule.{key}", as_share(time)) for key, time in times.items() if time]
    share = epochs * steps_per_epoch / min(whole.total, _RETRAINING_STEPS)
    if 0 < share < 1 and not is_gentle(settings, model):
        keys.append(("train.optimizer.lr", float(f"{settings.optimizer.lr * share:.1e}")))
    return keys


class Recovery:
    def __init__(self, experiment: Experiment, baseline: nn.Module) -> None:
        self.experiment, self.baseline, self.settings = experiment, baseline, experiment.recipe.train
        self.steps_per_epoch, self._is_gentle = experiment.task.steps_per_epoch(), is_gentle(self.settings, baseline)
        self._kept = 0.0
        """The share of an epoch for which earlier candidates have left the teacher's answers."""

    def retrains(self, epochs: float) -> bool:
        """Whether the model learns anew, so that it matters little what it had kept."""
        return not self._is_gentle and epochs * self.steps_per_epoch >= _RETRAINING_STEPS

    def policies(self) -> list[dict[str, Any]]:
        """Labels help a model that learns anew. One that is only nudged does best to follow the baseline alone."""
        task = self.experiment.task
        if task.imitates:
            return []  # the task's own loss is the distance to the baseline's answers
        if not self._is_gentle or task.scorer is not task.answer:
            return [{"distill": {"teacher": "baseline"}}]
        softening = {"temperature": 4} if task.answer.kind == "class" else {}
        return [{"distill": {"teacher": "baseline", "weight": 1.0} | softening}]

    def affordable(self, seconds: float, macs: float, wanted: float | None = None) -> float:
        """The epochs, up to those wanted, for a model that has this share of the baseline's MACs."""
        wanted = self.settings.epochs if wanted is None else wanted
        if not wanted or seconds <= 0:
            return 0
        bends = np.unique([0, self._kept, 1, wanted])
        efforts = [self._effort(epochs, macs, caches=self._kept > 0) for epochs in bends]
        if (epochs := float(np.interp(seconds / self._seconds_an_epoch, efforts, bends))) >= wanted:
            return wanted
        if epochs * self.steps_per_epoch < _FEWEST_STEPS:
            return 0
        return math.floor(epochs) if epochs >= 10 else float(f"{epochs:.2g}")

    def observe(self, seconds: float, epochs: float, macs: float) -> None:
        kept = self.experiment.answers_kept()
        self._seconds_an_epoch, self._kept = seconds / self._effort(epochs, macs, caches=kept > 0), kept

    def _effort(self, epochs: float, macs: float, caches: bool) -> float:
        """In epochs of training the dense model alone."""
        asked = max(0, min(epochs, 1) - self._kept) if caches else epochs
        return epochs * (_FIXED_EFFORT + (1 - _FIXED_EFFORT) * macs) + asked * _TEACHERS_EFFORT

    @cached_property
    def _seconds_an_epoch(self) -> float:
        """Of the dense model alone, until a candidate has shown better."""
        endless = {"epochs": 1000, "validate_every": "100%", "lr_schedule": TrainSettings().lr_schedule}
        experiment, settings = self.experiment, self.settings.model_copy(update=endless)
        trainer = experiment.trainer("train", experiment.idle_scheduler(self.baseline, settings), settings)
        stamps = [time.monotonic() for _ in islice(trainer.steps(), 8)]
        return float(np.median(np.diff(stamps))) * self.steps_per_epoch
