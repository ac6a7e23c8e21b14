"""Training a pruned candidate back towards the baseline: how, and for how long in the time that there is."""

import math
import time
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from torch import nn

from compress.config.training import TrainSettings
from compress.pipeline.experiment import Experiment
from compress.tasks.agreement import Agreement

_FEWEST_STEPS, _RETRAINING_STEPS, _RETRAINING_RATE = 20, 700, 3e-4


class Recovery:
    def __init__(self, experiment: Experiment, baseline: nn.Module) -> None:
        self.experiment, self.baseline, self.settings = experiment, baseline, experiment.recipe.train
        self.steps_per_epoch, self._is_gentle = (
            experiment.task.steps_per_epoch(),
            self.settings.optimizer.lr < _RETRAINING_RATE,
        )

    def retrains(self, epochs: float) -> bool:
        """Whether the model learns anew, so that it matters little what it had kept."""
        return not self._is_gentle and epochs * self.steps_per_epoch >= _RETRAINING_STEPS

    def policies(self) -> list[dict[str, Any]]:
        """Labels help a model that learns anew. One that is only nudged does best to follow the baseline alone."""
        task = self.experiment.task
        if not isinstance(task, Agreement) and not (self._is_gentle and task.classifies):
            return [{"distill": {"teacher": "baseline"}}]
        # Without labels or classes, the task's own loss is the distance to the baseline's outputs.
        return [{"distill": {"teacher": "baseline", "weight": 1.0, "temperature": 4}}] * task.classifies

    def affordable(self, seconds: float, share: float, wanted: float | None = None) -> float:
        """The epochs, up to those wanted, for a model that has this share of the baseline's cost."""
        wanted = self.settings.epochs if wanted is None else wanted
        if not wanted or seconds <= 0:
            return 0
        if (epochs := seconds / (self._seconds_an_epoch * _effort(share))) >= wanted:
            return wanted
        if epochs * self.steps_per_epoch < _FEWEST_STEPS:
            return 0
        return math.floor(epochs) if epochs >= 10 else float(f"{epochs:.2g}")

    def observe(self, seconds: float, epochs: float, share: float) -> None:
        self._seconds_an_epoch = seconds / epochs / _effort(share)

    @cached_property
    def _seconds_an_epoch(self) -> float:
        """Of the dense model alone, until a candidate has shown better."""
        endless = {"epochs": 1000, "validate_every": "100%", "lr_schedule": TrainSettings().lr_schedule}
        experiment, settings = self.experiment, self.settings.model_copy(update=endless)
        trainer = experiment.trainer("train", experiment.idle_scheduler(self.baseline, settings), settings)
        stamps = [time.monotonic() for _ in islice(trainer.steps(), 8)]
        return float(np.median(np.diff(stamps))) * self.steps_per_epoch


def _effort(share: float) -> float:
    """Of a narrower student with its teacher, as a multiple of training the dense model alone."""
    return 0.5 + 0.7 * share
