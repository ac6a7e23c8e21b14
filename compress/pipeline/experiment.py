"""An experiment: a recipe's loaded task and model, with factories for their schedulers and trainers."""

import copy
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from compress.answers.evaluation import Evaluation
from compress.answers.unknown import Unknown
from compress.config.exporting import ExportSettings
from compress.config.recipe import Recipe
from compress.config.schedule import Schedule
from compress.config.times import Timeline
from compress.config.training import TrainSettings
from compress.config.usercode import names_code
from compress.core.answer_cache import AnswerCache
from compress.core.deadline import Deadline
from compress.core.devices import choose_device, seed_everything
from compress.core.heap import keep_freed_memory, limit_kernel_caches
from compress.core.modules import copy_model, preserve_state, remove_dropout
from compress.core.samples import Samples
from compress.core.signature import signature_of
from compress.core.statistics import Statistics
from compress.data.repeats import repeat_warnings
from compress.distillation.policy import Distillation, Teachers
from compress.errors import InputError, import_extra, under
from compress.exporting.exporter import with_cache_settled
from compress.exporting.replacing import require_own_axes
from compress.pipeline.free_size import size_multiple, with_free_size
from compress.pipeline.loading import Loaded, ModelSource
from compress.pipeline.onnx_source import describe_preprocessing, unknown_preprocessing
from compress.pipeline.resuming import fingerprint
from compress.scheduling.policies import PolicyFactory
from compress.scheduling.scheduler import PolicyScheduler
from compress.tasks.answer_task import AnswerTask
from compress.tasks.catalog import build_task
from compress.tasks.task import Task
from compress.training import checkpoint
from compress.training.distributed.environment import worker_count
from compress.training.distributed.group import ProcessGroup
from compress.training.loop import Trainer
from compress.training.metrics_log import MetricsLog

log = logging.getLogger(__name__)
_SETTINGS_OF_STAGE = {"teacher": ("teacher", "train"), "pretrain": ("pretrain",)}


@dataclass
class Given:
    """What `optimize` passes in addition to its recipe. A model and data from Python replace the recipe's."""

    model: nn.Module | None = None
    splits: Mapping[str, Any] | None = None
    is_trained: bool = False
    """Whether the model is trained even if the recipe names no weights, as a user's factory may load its own."""


def default_model(recipe: Recipe) -> str:
    if recipe.task == "siren":
        return "siren"
    if recipe.task == "segmentation" or recipe.answer.kind == "mask":
        return "unet"
    return "mlp" if recipe.data.name == "table" else "lenet5"


def task_and_model(recipe: Recipe, given: Given | None = None) -> tuple[Task, Loaded]:
    given = given or Given()
    with under("device"):
        device = choose_device(recipe.device)
    with under("model"):
        # A user's model factory that the recipe never trains is assumed to load its own weights.
        loads_itself = names_code(recipe.model.name or "") and not (recipe.pretrain or recipe.train.epochs)
        source = ModelSource(recipe.model, default_model(recipe), given.model, given.is_trained or loads_itself)
        data, declared = source.complete(recipe.data), source.declared
    seed_everything(recipe.seed)
    task = build_task(recipe, data.model_copy(deep=True), device, declared, given.splits)
    if declared.signature and hasattr(task, "data") and task.data.is_pixels:
        if request := unknown_preprocessing(data):
            raise InputError(request)
        log.info(describe_preprocessing(task.settings))
    seed_everything(recipe.seed)
    with under("model"):
        return task, source.build(task)


class Experiment:
    """Holds a recipe's task and initial model, and builds schedulers and trainers for them."""

    def __init__(self, recipe: Recipe, given: Given | None = None) -> None:
        keep_freed_memory()
        self.task, self.initial = task_and_model(recipe, given)
        if hasattr(self.task, "data") and self.task.data.tokenizer:
            limit_kernel_caches()
        self.task.check_model(self.initial.model)
        self.task.read_model(self.initial.model)
        self.example = self.task.example()
        self._note_torchvision_detector()
        self.tokenizer_files = self.task.data.text_files() if hasattr(self.task, "data") else {}
        self.deadline = Deadline()
        """A search sets this. Calibration, refitting and training give up once it has passed."""
        self._data_warnings: list[str] | None = None
        self._free_axes = self._settle_free_axes(recipe.export)
        self.recipe = self._filled_in(recipe)
        self.has_baseline = bool(recipe.pretrain or (recipe.model.weights and not self.initial.has_new_head))
        self._caches: dict[tuple[Any, ...], AnswerCache] | None = None
        self._scores: dict[tuple[Any, ...], Any] | None = None

    def _note_torchvision_detector(self) -> None:
        """Record a one-stage torchvision detector in the metadata, so that the usage code can decode its outputs."""
        library, _, name = self.initial.name.partition("/")
        if library == "torchvision" and self.task.answer.context.finish and hasattr(self.initial.model, "head"):
            self.task.data.metadata["torchvision_detector"] = {"name": name, "args": self.initial.args}

    def _settle_free_axes(self, settings: ExportSettings) -> dict[str, list[int]]:
        """Return each input's dynamic axes: those that the answer needs, if the model and the recipe allow them."""
        axes, example = list(self.task.answer.free_axes), self.example
        if signature := signature_of(self.initial.model):
            with under("export"):
                require_own_axes(signature, settings)
        if getattr(self.initial.model, "main_input_name", None) == "input_values" and self.task.kind == "transcript":
            return {} if self.task.context.decoding else {name: [1] for name in example}  # Recordings have any length.
        if signature or not (axes and isinstance(example, Tensor) and example.ndim == 4):
            return {}
        if (multiple := size_multiple(self.initial.model, example)) is None:
            return {}
        self.task.data.metadata["size_multiple"] = multiple
        return settings.free_axes or with_free_size(self.initial.model, example, axes, settings).free_axes

    def _filled_in(self, recipe: Recipe) -> Recipe:
        settled = {"batch_size": self.task.batch_size, "tokenizer": recipe.data.tokenizer}
        filled_in = {
            "model": recipe.model.model_copy(update={"name": self.initial.name}),
            "data": self.task.settings.model_copy(update=settled),
            "export": recipe.export.model_copy(update={"free_axes": recipe.export.free_axes or self._free_axes}),
        }
        return recipe.model_copy(update=filled_in)

    @cached_property
    def export_settings(self) -> ExportSettings:
        """The recipe's export settings, with `cache` decided for the model as it was loaded."""
        return with_cache_settled(self.recipe.export, self.initial.model, self.example, self.task.answer.kind)

    def variant(self, recipe: Recipe) -> "Experiment":
        """Return an experiment for another recipe with the same model and data, without loading them again."""
        other = copy.copy(self)
        other.recipe = self._filled_in(recipe)
        if other.recipe.export != self.recipe.export:
            vars(other).pop("export_settings", None)
        other.has_baseline |= bool(recipe.model.weights and not self.initial.has_new_head)
        return other

    def share_with_variants(self) -> None:
        """Cache the baseline's outputs and channel scores from now on, and share them with all variants."""
        self._caches, self._scores = {}, {}
        if isinstance(self.task, AnswerTask):
            self.task.remember_answers()

    def answers_kept(self) -> float:
        """Return the share of the training examples whose teacher outputs are cached."""
        kept = (cache.asked.mean() for cache in (self._caches or {}).values() if cache.values is not None)
        return float(max([*kept, self.task.remembered_share if isinstance(self.task, AnswerTask) else 0]))

    def header(self, loaded: Loaded | None = None) -> dict[str, Any]:
        """Return the fields that make a checkpoint of this experiment self-describing."""
        loaded = loaded or self.initial
        return {
            "model": checkpoint.describe_model(loaded.model, loaded.name, loaded.args),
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

    def compare_with(self, original: nn.Module) -> Evaluation:
        return self.task.comparison(original, "validation")

    def samples(self, model: nn.Module) -> Samples:
        shared: dict[str, Any] = {"scores": self._scores, "answer": self.task.answer, "deadline": self.deadline}
        grouped = self.task.grouped_samples if self.task.groups_samples else None
        return Samples(model, self.example, self.task.samples, self.task.loss, grouped=grouped, **shared)

    def policy_factory(
        self, model: nn.Module, timeline: Timeline, teachers: Mapping[str, nn.Module] | None = None
    ) -> PolicyFactory:
        known = Teachers(teachers or {}, self.task.size_of("train"), self._caches)
        return PolicyFactory(
            self.samples(model), timeline, self.recipe.seed, self.recipe.export.target, known, self.compare_with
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
        """Return a scheduler without policies, for training a copy of the model."""
        return self.scheduler(copy_model(model), settings, None)

    def trainer(
        self,
        stage: str,
        scheduler: PolicyScheduler,
        settings: TrainSettings,
        folder: Path | None = None,
        group: ProcessGroup | None = None,
    ) -> Trainer:
        will_train = settings.epochs and (folder or group)  # Other trainers only check or time a recipe.
        if will_train and self.task.settings.mix_words and self._learns_from_targets(scheduler):
            raise InputError(
                "changes the texts, so that their targets no longer apply. Remove it, or train with a distill policy "
                "of weight 1.",
                ("data", "mix_words"),
            )
        with under(*_SETTINGS_OF_STAGE.get(stage, ("train",))):
            if (parts := settings.accumulate * worker_count()) > self.task.batch_size:
                message = f"a batch of {self.task.batch_size} can't be cut into {parts} parts, over all workers."
                raise InputError(message, ("accumulate",))
            if not self.task.can_train:
                if settings.epochs:
                    raise InputError(
                        "this model's outputs come from code that gives no gradients, such as a detector's filtering "
                        "of boxes. Set this to 0, or train with a task of your own.",
                        ("epochs",),
                    )
                settings = settings.model_copy(update={"channels_last": False})  # it is tried in training mode
            if settings.tensorboard:
                with under("tensorboard"):
                    import_extra("tensorboard", "tensorboard")
            metrics_log = MetricsLog(folder, stage, scheduler.timeline.total, settings.tensorboard)
            return Trainer(scheduler.model, self.task, scheduler, settings, self.recipe.track, metrics_log, group)

    def _learns_from_targets(self, scheduler: PolicyScheduler) -> bool:
        distillers = (policy for policy in scheduler.policies if isinstance(policy, Distillation))
        return not self.task.imitates and not any(distillation.settings.weight == 1 for distillation in distillers)

    def describe_answer(self) -> str:
        """Return the line that tells the user how the outputs are interpreted and how models are evaluated."""
        answer, task = self.task.answer, self.task
        if not isinstance(task, AnswerTask):
            return f"Judged by the task's own {task.metric}."
        if isinstance(answer, Unknown):
            return (
                "The meaning of the model's output could not be inferred (answer kind: unknown). Each possible metric "
                "is estimated from how the outputs differ from the original's, and the worst result counts."
            )
        output = f"output '{answer.context.output}'" if answer.context.output else "output"
        reading = f"The model's {output} is read as {answer.summary} (answer kind: {answer.kind})."
        metric = re.sub("^(points of|dB of|% in|in) ", "", answer.unit)
        if task.has_targets:
            return f"{reading} The metric is {metric}."
        return f"{reading} Without targets, the change in {metric} is estimated by comparing with the original model."

    @property
    def data_warnings(self) -> list[str]:
        """Warnings about the data that make the results less reliable. They go into the report too."""
        if self._data_warnings is None:
            self._data_warnings = repeat_warnings(self.task.data.splits) if hasattr(self.task, "data") else []
        return self._data_warnings

    def warn_of_misfit(self, evaluation: Evaluation, rows: Statistics, consequence: str = "") -> bool:
        """Warn if a trained model does no better on the validation targets than guessing, and return whether so."""
        if evaluation.metric is None or not evaluation.metric.is_guessing(rows):
            return False
        score, chance = float(evaluation.figures(rows)[self.task.metric]), evaluation.metric.chance(rows)
        warning = (
            f"The loaded weights score {score:.4g} in {self.task.metric} on the validation split, and chance is about "
            f"{chance:.4g}, so the labels probably don't fit the model.{consequence} Check the target, the class "
            "order (data.classes) and the preprocessing (data.size, data.mean, data.std)."
        )
        log.warning(warning)
        if consequence:
            self.data_warnings.append(warning)
        return True

    def warn_if_near_chance(self) -> None:
        if self.recipe.model.weights and not self.initial.has_new_head and self.task.scorer is self.task.answer:
            evaluation = self.task.comparison(None, "validation")
            self.warn_of_misfit(evaluation, evaluation.run(self.initial.model))

    def leave_targets_aside(self) -> None:
        """Evaluate against the baseline's outputs from now on. The recipe records this, so the run is reproducible."""
        assert isinstance(self.task, AnswerTask)
        self.task.compare_with(self.initial.model)
        self.recipe.answer = self.recipe.answer.model_copy(update={"kind": self.task.kind, "use_targets": False})
