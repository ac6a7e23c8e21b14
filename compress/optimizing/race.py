"""Choosing between allocations by training each for a moment.

Sensitivity is measured on one part at a time and without training. Training undoes some damage and not other, so
the allocation that harms least at first often loses to one with more even widths.
"""

import math

from torch import nn

from compress.config.schedule import Schedule
from compress.config.times import Timeline
from compress.config.training import TrainSettings
from compress.core.modules import copy_model
from compress.pipeline.experiment import Experiment


def loss_after_training(experiment: Experiment, baseline: nn.Module, schedule: Schedule, steps: int) -> float:
    """The validation loss or, for a task that reports none, the metric with lower as better."""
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
