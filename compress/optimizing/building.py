"""Building a plan's model in stages. Only a trial that trains gets a trainer, and none writes a checkpoint."""

from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from compress.config.recipe import Recipe
from compress.config.schedule import Schedule
from compress.config.training import TrainSettings
from compress.core.devices import derive_seed, seed_everything
from compress.core.heap import collect_garbage
from compress.core.modules import copy_model
from compress.errors import CompressError
from compress.optimizing.budget import Policies
from compress.optimizing.planning import Plan
from compress.optimizing.recovery import as_teachers, epoch_seconds, epochs_in, with_epochs
from compress.optimizing.trial import Trial
from compress.pipeline.experiment import Experiment
from compress.pipeline.recipes import load_recipe
from compress.pipeline.training_summary import pinned_layers, summarize_training
from compress.training import checkpoint

_KEPT_STUDENTS = 2
"""This many pruned models are cached."""


@dataclass
class Built:
    model: nn.Module
    pinned: list[dict[str, str]]
    """The layers that a policy has skipped, with its reasons."""


class Builder:
    """Applies a plan's policies to copies of the baseline, and caches the latest results."""

    def __init__(self, experiment: Experiment, baseline: nn.Module, weights: str) -> None:
        """`weights` is a value of `model.weights` that loads the baseline again."""
        self.experiment, self.baseline, self.weights = experiment, baseline, weights
        self._students: OrderedDict[str, Built] = OrderedDict()
        self._rounded: tuple[str, Built | None] = "", None

    def recipe(self, policies: Policies, epochs: float, merges_padding: bool = False) -> Recipe:
        """Return the ordinary recipe that makes the same model from the baseline."""
        recipe, task = self.experiment.recipe, self.experiment.task
        data = recipe.as_data() | {"pretrain": None, "schedule": {"policies": policies} if policies else None}
        training = with_epochs(recipe.train, epochs, task.steps_per_epoch(), self.baseline)
        merging = [("export.merge_padding", True)] if merges_padding else []
        return load_recipe(data, [("model.weights", self.weights), *training, *merging]).recipe

    def pruned(self, plan: Plan) -> Built:
        """Return the baseline without the plan's blocks and channels. The latest results are cached for export."""
        if not plan.structure:
            return Built(self.baseline, [])
        if (key := repr(plan.structure)) not in self._students:
            if len(self._students) == _KEPT_STUDENTS:  # Room is made first, as pruning needs the memory.
                self._students.popitem(last=False)
                collect_garbage()
            self._students[key] = self.applied(Built(self.baseline, []), plan.structure)
        return self._students[key]

    def rounded(self, start: Built, plan: Plan, is_last_use: bool = False) -> Built:
        """Return the model after the plan's quantization. A screened result is cached for its export."""
        key, (kept_key, kept) = repr(plan.policies), self._rounded
        self._rounded = "", None
        built = kept if kept and kept_key == key else self.applied(start, plan.quantization)
        if plan.quantization and not is_last_use:
            self._rounded = key, built
        return built

    def forget(self, plan: Plan) -> None:
        self._students.pop(repr(plan.structure), None)

    def forget_all(self) -> None:
        self._students.clear()
        self._rounded = "", None

    def applied(self, start: Built, policies: Policies) -> Built:
        """Return a copy of the model with these one-shot policies applied."""
        if not policies:
            return start
        schedule = Schedule.parse({"policies": policies})
        scheduler = self.experiment.scheduler(copy_model(start.model), TrainSettings(epochs=0), schedule)
        scheduler.begin_step()
        scheduler.finish()
        return Built(scheduler.model.eval(), start.pinned + pinned_layers(scheduler.policies))

    def affordable_epochs(self, student: nn.Module, trial: Trial, seconds_an_input: float) -> float:
        self.forget_all()  # Training needs the memory.
        collect_garbage()
        experiment, task = self.experiment, self.experiment.task
        first, later = epoch_seconds(experiment, student, self.baseline, seconds_an_input * task.size_of("train"))
        most = trial.most_epochs or experiment.recipe.train.epochs
        return epochs_in(trial.training_seconds, first, later, most, task.steps_per_epoch())

    def trained(self, start: Built, plan: Plan, epochs: float, folder: Path) -> tuple[Built, dict[str, Any]]:
        """Return the best model of a training run, and the report's keys about it. The metrics go into the folder.

        To save memory, this empties the cache and trains a pruned model in place.
        """
        self.forget_all()
        student = copy_model(start.model) if start.model is self.baseline else start.model
        experiment, recipe = self.experiment, self.recipe(plan.training, epochs)
        teachers = as_teachers(self.baseline)
        scheduler = experiment.scheduler(student, recipe.train, recipe.schedule, teachers)
        folder.mkdir(parents=True)
        trainer = experiment.trainer("train", scheduler, recipe.train, folder)
        seed_everything(derive_seed(recipe.seed, "training"))
        trainer.fit()
        if trainer.checkpointer.tracker.best is None:
            raise CompressError("its validation metric was never finite. Lower train.optimizer.lr.")
        model = checkpoint.rebuild(experiment.header() | trainer.checkpointer.best(), copy_model(self.baseline))
        return Built(model, start.pinned + pinned_layers(scheduler.policies)), summarize_training(trainer)
