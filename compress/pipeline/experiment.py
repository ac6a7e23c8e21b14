"""A recipe made real: its task and its model, and trainers for them."""

import copy
import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from compress.config.recipe import Recipe
from compress.config.schedule import Schedule
from compress.config.times import Timeline
from compress.config.training import TrainSettings
from compress.core.answers import AnswerCache
from compress.core.devices import choose_device, keep_freed_memory, seed_everything
from compress.core.modules import copy_model, preserve_state, remove_dropout
from compress.core.samples import Samples
from compress.data.text import tokenizer_files
from compress.distillation.policy import Teachers
from compress.errors import InputError, import_extra, under
from compress.pipeline.loading import Loaded, ModelSource
from compress.pipeline.resuming import fingerprint
from compress.scheduling.policies import PolicyFactory
from compress.scheduling.scheduler import PolicyScheduler
from compress.tasks.agreement import Agreement
from compress.tasks.catalog import build_task
from compress.tasks.regression import Regression
from compress.tasks.task import Task
from compress.training import checkpoint
from compress.training.distributed.environment import worker_count
from compress.training.distributed.group import ProcessGroup
from compress.training.loop import Trainer
from compress.training.metrics_log import MetricsLog

log = logging.getLogger(__name__)
_SETTINGS_OF_STAGE = {"teacher": ("teacher", "train"), "pretrain": ("pretrain",)}


def default_model(recipe: Recipe) -> str:
    by_task = {"siren": "siren", "segmentation": "unet"}
    return by_task.get(recipe.task, "mlp" if recipe.data.name == "table" else "lenet5")


def task_and_model(recipe: Recipe) -> tuple[Task, Loaded]:
    with under("device"):
        device = choose_device(recipe.device)
    with under("model"):
        source = ModelSource(recipe.model, default_model(recipe))
        data, known = source.complete(recipe.data), source.labels
    seed_everything(recipe.seed)
    task = build_task(recipe, data, device, known)
    seed_everything(recipe.seed)
    with under("model"):
        return task, source.build(task)


class Experiment:
    def __init__(self, recipe: Recipe) -> None:
        keep_freed_memory()
        self.task, self.initial = task_and_model(recipe)
        self.task.check_model(self.initial.model)
        self.example = self.task.example()
        tokenizer = self.task.data.tokenizer if recipe.data.name == "table" else None
        self.tokenizer_files = {} if tokenizer is None else tokenizer_files(tokenizer)
        self.recipe = self._filled_in(recipe)
        self.has_baseline = bool(recipe.pretrain or (recipe.model.weights and not self.initial.has_new_head))
        self._caches: dict[tuple[Any, ...], AnswerCache] | None = None
        self._scores: dict[tuple[Any, ...], Any] | None = None

    def _filled_in(self, recipe: Recipe) -> Recipe:
        settled = {"batch_size": self.task.batch_size, "tokenizer": recipe.data.tokenizer}
        filled_in = {
            "model": recipe.model.model_copy(update={"name": self.initial.name}),
            "data": self.task.settings.model_copy(update=settled),
        }
        return recipe.model_copy(update=filled_in)

    def variant(self, recipe: Recipe) -> "Experiment":
        """For a recipe that has the same model and data, so that nothing is loaded again."""
        other = copy.copy(self)
        other.recipe = self._filled_in(recipe)
        other.has_baseline |= bool(recipe.model.weights and not self.initial.has_new_head)
        return other

    def share_with_variants(self) -> None:
        """From here on, the baseline's answers and its channels' scores are computed once for all of them."""
        self._caches, self._scores = {}, {}
        if isinstance(self.task, Agreement):
            self.task.remember_answers()

    def answers_kept(self) -> float:
        """The share of the training examples for which a variant finds its teacher's answer."""
        kept = (cache.asked.mean() for cache in (self._caches or {}).values() if cache.values is not None)
        return float(max(kept, default=0))

    def header(self, loaded: Loaded | None = None) -> dict[str, Any]:
        """What makes a checkpoint of this experiment self-describing."""
        loaded = loaded or self.initial
        return {
            "model": {"name": loaded.name, "args": loaded.args},
            "input": checkpoint.describe_input(loaded.model, self.example),
            "metadata": self.task.metadata(),
            "recipe": self.recipe.as_data(),
            "tokenizer": self.tokenizer_files,
            "data": self._fingerprint,
        }

    @cached_property
    def _fingerprint(self) -> dict[str, Any]:
        return fingerprint(self.task)

    def evaluate(self, model: nn.Module, split: str) -> dict[str, float]:
        with preserve_state(model):
            return {name: float(value) for name, value in self.task.evaluate(model, split).items()}

    def merit(self, model: nn.Module) -> float:
        """The validation metric, signed so that higher is better."""
        return self.evaluate(model, "validation")[self.task.metric] * (1 if self.task.higher_is_better else -1)

    def samples(self, model: nn.Module) -> Samples:
        return Samples(model, self.example, self.task.samples, self.task.loss, scores=self._scores)

    def policy_factory(
        self, model: nn.Module, timeline: Timeline, teachers: Mapping[str, nn.Module] | None = None
    ) -> PolicyFactory:
        unit = self.task.deviation if isinstance(self.task, Regression) else 1.0
        known = Teachers(teachers or {}, self.task.classifies, self.task.size_of("train"), unit, self._caches)
        return PolicyFactory(
            self.samples(model), timeline, self.recipe.seed, self.recipe.export.target, known, self.merit
        )

    def scheduler(
        self,
        model: nn.Module,
        settings: TrainSettings,
        schedule: Schedule | None,
        teachers: Mapping[str, nn.Module] | None = None,
    ) -> PolicyScheduler:
        if not settings.dropout:
            remove_dropout(model)
        factory = self.policy_factory(model, Timeline(settings.epochs, self.task.steps_per_epoch()), teachers)
        with under("schedule"):
            return factory.scheduler(schedule, self.recipe.model.weights is not None)

    def idle_scheduler(self, model: nn.Module, settings: TrainSettings) -> PolicyScheduler:
        """For training a copy of the model without a schedule."""
        return self.scheduler(copy_model(model), settings, None)

    def trainer(
        self,
        stage: str,
        scheduler: PolicyScheduler,
        settings: TrainSettings,
        folder: Path | None = None,
        group: ProcessGroup | None = None,
    ) -> Trainer:
        with under(*_SETTINGS_OF_STAGE.get(stage, ("train",))):
            if (parts := settings.accumulate * worker_count()) > self.task.batch_size:
                message = f"a batch of {self.task.batch_size} can't be cut into {parts} parts, over all workers."
                raise InputError(message, ("accumulate",))
            if not self.task.can_train:
                if settings.epochs:
                    raise InputError("a detector has no loss without a task of your own. Set this to 0.", ("epochs",))
                settings = settings.model_copy(update={"channels_last": False})  # it is tried in training mode
            if settings.tensorboard:
                with under("tensorboard"):
                    import_extra("tensorboard", "tensorboard")
            metrics_log = MetricsLog(folder, stage, scheduler.timeline.total, settings.tensorboard)
            return Trainer(scheduler.model, self.task, scheduler, settings, self.recipe.track, metrics_log, group)

    def warn_if_near_chance(self) -> None:
        labels, is_trained = self.task.metadata()["labels"], self.recipe.model.weights and not self.initial.has_new_head
        if not is_trained or self.task.metric != "top1" or len(labels) < 2:
            return
        chance = 100 / len(labels)
        if (top1 := self.merit(self.initial.model)) < min(1.5 * chance, chance + 10):
            log.warning(
                f"The loaded weights score {top1:.1f}% on the validation split, and chance is {chance:.1f}%. "
                "Check the preprocessing (data.size, data.mean, data.std) and the class order (data.classes)."
            )
