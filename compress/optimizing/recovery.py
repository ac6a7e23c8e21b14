"""Recovery training of a pruned model: its settings, and the number of epochs that fits in a given time."""

import math
import statistics
import time
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np
from torch import nn

from compress.config.answer import GENERATED_KINDS
from compress.config.document import Overrides
from compress.config.schedule import Schedule
from compress.config.times import Timeline
from compress.config.training import TrainSettings
from compress.core.layers import layer_weights
from compress.core.modules import copy_model, predict
from compress.optimizing.tuning import Tuning
from compress.pipeline.experiment import Experiment
from compress.tasks.task import Task

_HIGHEST_FINE_TUNING_RATE = 0.005
"""A learning rate below this fraction of `typical_weight` fine-tunes a model, and does not retrain it."""
_TIMED_STEPS = 6
_HIDDEN_STATES, _HIDDEN_STATE_WEIGHT = 6, 5.0
"""About this many hidden states are matched, each with this weight. Only these values were tried."""


def typical_weight(model: nn.Module) -> float:
    """Return the median over layers of the weights' RMS.

    Adam moves each weight by about the learning rate, so this is the scale that makes a rate high or low.
    """
    return statistics.median(float(each.detach().square().mean().sqrt()) for each in layer_weights(model).values())


def only_fine_tunes(settings: TrainSettings, model: nn.Module) -> bool:
    return settings.optimizer.lr < _HIGHEST_FINE_TUNING_RATE * typical_weight(model)


def with_epochs(settings: TrainSettings, epochs: float, steps_per_epoch: int, model: nn.Module) -> Overrides:
    """Return the overrides that shorten a run to `epochs`. The learning rate schedule is scaled to match.

    A high rate is lowered if there are too few steps to recover from it.
    """
    keys: Overrides = [("train.epochs", epochs)]
    if epochs >= settings.epochs:
        return keys
    whole = Timeline(settings.epochs, steps_per_epoch)

    def as_share(time: Any) -> Any:
        return list(map(as_share, time)) if isinstance(time, list) else f"{100 * whole.steps(time) / whole.total:.3g}%"

    times = settings.lr_schedule.model_dump(include={"warmup", "step_size", "milestones", "patience"})
    keys += [(f"train.lr_schedule.{key}", as_share(time)) for key, time in times.items() if time]
    share = epochs * steps_per_epoch / min(whole.total, Tuning.retraining_steps)
    if 0 < share < 1 and not only_fine_tunes(settings, model):
        keys.append(("train.optimizer.lr", float(f"{settings.optimizer.lr * share:.1e}")))
    return keys


def follows_baseline_alone(task: Task, settings: TrainSettings, baseline: nn.Module) -> bool:
    """Return whether to train on the baseline's outputs only. Labels help in retraining, but not in fine-tuning."""
    return task.imitates or (only_fine_tunes(settings, baseline) and task.scorer is task.answer)


def distillation_policies(experiment: Experiment, baseline: nn.Module) -> list[dict[str, Any]]:
    task = experiment.task
    if task.imitates:
        return []  # The task's own loss is the distance to the baseline's answers.
    if not follows_baseline_alone(task, experiment.recipe.train, baseline):
        return [{"distill": {"teacher": "baseline"}}]
    softening = {"temperature": 4} if task.answer.kind == "class" else {}
    hidden_states = {"features": matches} if (matches := _hidden_state_matches(experiment, baseline)) else {}
    return [{"distill": {"teacher": "baseline", "weight": 1.0} | softening | hidden_states}]


def _hidden_state_matches(experiment: Experiment, baseline: nn.Module) -> list[dict[str, Any]]:
    """Return the `features` that match a text encoder's hidden states, at layer norms that are spread over its depth.

    Pruning never changes a layer norm's channels. The last two norms are left out, as a classifier reads only one of
    their tokens. On pruned DistilBERT, 70 steps lowered the KL divergence by 11% with these, and raised it without.
    """
    if not experiment.tokenizer_files or experiment.task.answer.kind in GENERATED_KINDS:
        return []
    norms, called = {module: path for path, module in baseline.named_modules() if type(module) is nn.LayerNorm}, []
    with ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_hook(lambda module, *_: called.append(norms[module])))
        predict(baseline, experiment.example)
    chosen = called[-3 : 0 : -max(1, len(called) // _HIDDEN_STATES)]
    return [{"student": path, "weight": _HIDDEN_STATE_WEIGHT, "adapter": False} for path in dict.fromkeys(chosen[::-1])]


def as_teachers(baseline: nn.Module) -> dict[str, nn.Module]:
    """Return a copy of the baseline by its name. Training that is cut short leaves its hooks on the teacher."""
    return {"baseline": copy_model(baseline, shares_weights=True)}


def epoch_seconds(
    experiment: Experiment, student: nn.Module, baseline: nn.Module, teacher_seconds: float
) -> tuple[float, float]:
    """Time a few steps on a copy of the student. Return the seconds of the first epoch, and those of each later one.

    `teacher_seconds` is the time of the baseline's pass over the training split. It is spent only once where the
    baseline's answers are kept.
    """
    endless = {"epochs": 1000, "validate_every": "100%", "lr_schedule": TrainSettings().lr_schedule}
    settings, kept = experiment.recipe.train.model_copy(update=endless), experiment.answers_kept()
    policies = distillation_policies(experiment, baseline)
    schedule = Schedule.parse({"policies": policies}) if policies else None
    scheduler = experiment.scheduler(copy_model(student), settings, schedule, as_teachers(baseline))
    trainer = experiment.trainer("train", scheduler, settings)
    stamps = [time.monotonic() for _ in islice(trainer.steps(), _TIMED_STEPS)]
    trainer.step.release_graphs()
    timed = float(np.median(np.diff(stamps))) * experiment.task.steps_per_epoch()
    if kept:  # The timed steps used cached teacher outputs.
        return timed + (1 - kept) * teacher_seconds, timed
    return timed, max(timed - teacher_seconds, timed / 3) if experiment.answers_kept() else timed


def epochs_in(seconds: float, first: float, later: float, most: float, steps_per_epoch: int) -> float:
    """Return the rounded number of epochs that fits in `seconds`, given the time of the first and of later ones."""
    epochs = seconds / first if seconds < first else 1 + (seconds - first) / later
    epochs = max(epochs, Tuning.fewest_steps / steps_per_epoch)
    return min(most, math.floor(epochs) if epochs >= 10 else float(f"{epochs:.2g}"))
