"""A run from top to bottom: check everything, train each stage, then export and report."""

import copy
import logging
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from compress.config.distributed import DistributedSettings
from compress.config.recipe import Recipe
from compress.config.schedule import Schedule
from compress.config.training import TrainSettings
from compress.config.usercode import names_code
from compress.core.devices import derive_seed, seed_everything
from compress.core.files import write_file
from compress.core.inputs import moved
from compress.core.modules import copy_model
from compress.distillation.policy import Distillation
from compress.errors import CompressError, InputError, under
from compress.exporting.exporter import deployable
from compress.exporting.writer import require_exportable
from compress.pipeline.experiment import Experiment, default_model
from compress.pipeline.loading import Loaded, ModelSource, load_teacher, named_teacher
from compress.pipeline.recipes import LoadedRecipe
from compress.pipeline.results import Results
from compress.pipeline.resuming import require_unchanged
from compress.pipeline.training_summary import pinned_layers, summarize_training
from compress.reporting.tables import plan_text
from compress.scheduling.scheduler import PolicyScheduler
from compress.training import checkpoint
from compress.training.distributed.group import ProcessGroup
from compress.training.loop import Trainer

log = logging.getLogger(__name__)


class Compressed(NamedTuple):
    model: nn.Module
    trainer: Trainer
    scheduler: PolicyScheduler


class Run:
    """One run of a recipe. The constructor checks the recipe against the real model and data, and trains nothing."""

    def __init__(
        self, recipe: Recipe, folder: Path, group: ProcessGroup | None = None, like: Experiment | None = None
    ) -> None:
        self.folder, self.group = folder, group or ProcessGroup()
        self.experiment = like.variant(recipe) if like else Experiment(recipe)
        self.recipe, self.student = self.experiment.recipe, self.experiment.initial
        self.teacher_experiment = self._with_teachers_augmentation(recipe)
        self.teacher = self._build_teacher()
        self.named_teachers = self._named_teachers()
        self.plan = self._rehearse()

    def _with_teachers_augmentation(self, recipe: Recipe) -> Experiment:
        own = recipe.teacher and recipe.teacher.model_dump(include={"crop", "flip"}, exclude_none=True)
        if not own:
            return self.experiment
        with under("teacher"):
            data = recipe.data.parse(recipe.data.model_dump(exclude_defaults=True) | own)
            return Experiment(recipe.model_copy(update={"data": data}))

    def _build_teacher(self) -> Loaded | None:
        if (settings := self.recipe.teacher) is None:
            return None
        seed_everything(derive_seed(self.recipe.seed, "teacher"))
        with under("teacher", "model"):
            source, task = ModelSource(settings.model, default_model(self.recipe)), self.experiment.task
            return load_teacher(source, task, will_train=bool(settings.train))

    def _named_teachers(self) -> dict[str, nn.Module]:
        teachers = {}
        for index, entry in enumerate(self.recipe.policies):
            for name in (entry.distill and entry.distill.teacher) or ():
                if name not in ("baseline", "teacher"):
                    try:
                        teachers[name] = named_teacher(name, self.experiment.task)
                    except InputError as error:
                        raise InputError(error.message, ("schedule", "policies", index, "distill", "teacher")) from None
        return teachers

    def rehearsal(self, group: ProcessGroup | None = None) -> Trainer:
        """Return a trainer of the main stage that writes no files, for the model as it was loaded."""
        scheduler = self._scheduler(self.student.model, self.recipe.schedule)
        return self.experiment.trainer("train", scheduler, self.recipe.train, group=group)

    def _rehearse(self) -> str:
        """Set up every stage on a copy, so that errors show before any training. Return the plan as text."""
        experiment, trainer = self.experiment, self.rehearsal()
        if names_code(self.student.name):
            with under("model"):
                require_exportable(
                    deployable(self.student.model, experiment.example),
                    moved(experiment.example, "cpu"),
                    self.recipe.export,
                )
        lines = [experiment.task.data.description] if hasattr(experiment.task, "data") else []
        lines.append(experiment.describe_answer())
        if settings := self.recipe.pretrain:
            experiment.trainer("pretrain", experiment.idle_scheduler(self.student.model, settings), settings)
            lines.append(f"Before the schedule, the baseline is trained (epochs: {settings.epochs:g}).")
        if self.teacher and self.recipe.teacher and (settings := self.recipe.teacher.train):
            experiment.trainer("teacher", experiment.idle_scheduler(self.teacher.model, settings), settings)
            lines.append(f"Before the schedule, the teacher is trained (epochs: {settings.epochs:g}).")
        return "\n".join([*lines, plan_text(trainer.scheduler.policies, trainer.timeline)])

    def execute(self) -> dict[str, Any]:
        """Run all stages, and return the report. Only rank 0 writes to the folder and gets the report."""
        recipe = self.recipe
        self.require_unchanged()
        self.group.share(lambda: write_file(self.folder / "recipe.yaml", recipe.as_yaml()))
        if self.group.size == 1 and recipe.distributed != DistributedSettings():
            log.warning("The `distributed` block acts only under torchrun or --workers, and this is one process.")
        log.info(f"Running in {self.folder}, on {self.experiment.task.device}.\n{self.plan}")
        for warning in self.experiment.data_warnings:
            log.warning(warning)
        self.experiment.warn_if_near_chance()
        self.train_teacher()
        baseline = self.train_baseline()
        control = self._train_control(baseline) if recipe.control else None
        if (result := self.compress(baseline)) is None:
            return {}
        policies = result.scheduler.policies
        summary = summarize_training(result.trainer) | {"pinned": pinned_layers(policies)}
        distillation = next((policy for policy in policies if isinstance(policy, Distillation)), None)
        return Results(self.experiment, self.folder, summary).conclude(baseline, result.model, control, distillation)

    def compress(self, baseline: nn.Module) -> Compressed | None:
        """Run the main stage, and write `best.ckpt`. Workers other than rank 0 get None."""
        recipe = self.recipe
        trainer = self._fit("train", self._scheduler(baseline, recipe.schedule), recipe.train, self.student)
        if self.group.rank:
            return None
        compressed, scheduler = self._finish(trainer, baseline, recipe.schedule)
        entry = trainer.checkpointer.tracker.ranked()[0]
        best = self.experiment.header() | checkpoint.snapshot_of(compressed) | {"entry": entry._asdict()}
        checkpoint.write(self.folder / "best.ckpt", best)
        return Compressed(compressed, trainer, scheduler)

    def require_unchanged(self) -> None:
        if saved := self._read("last.ckpt") or self._read("baseline.ckpt") or self._read("teacher.ckpt"):
            require_unchanged(saved, self.experiment.header())

    def variant(self, recipe: Recipe, folder: Path) -> "Run":
        """Return a run of a recipe that differs only in its schedule and training, without loading anything again."""
        other = copy.copy(self)
        other.experiment, other.folder = self.experiment.variant(recipe), folder
        other.recipe = other.experiment.recipe
        return other

    def train_teacher(self) -> None:
        if self.teacher and self.recipe.teacher and self.recipe.teacher.train:
            self.teacher.model = self._train_once("teacher", "teacher.ckpt", self.teacher, self.recipe.teacher.train)

    def train_baseline(self) -> nn.Module:
        if self.recipe.pretrain:
            return self._train_once("pretrain", "baseline.ckpt", self.student, self.recipe.pretrain)
        return self.student.model

    def _train_once(self, stage: str, file: str, start: Loaded, settings: TrainSettings) -> nn.Module:
        """Train a stage without a schedule, and return its best model. An existing checkpoint is reused."""
        if (saved := self._read(file)) is None:
            trainer = self._fit(stage, self.experiment.idle_scheduler(start.model, settings), settings, start)
            saved = self._write(file, self.experiment.header(start) | trainer.checkpointer.best())
        return checkpoint.rebuild(saved, copy_model(start.model))

    def _train_control(self, baseline: nn.Module) -> nn.Module:
        """Train the control model, which has the same schedule without distillation."""
        assert self.recipe.schedule
        others = [spec for spec in self.recipe.policies if not spec.distill]
        schedule = self.recipe.schedule.model_copy(update={"policies": others})
        if (saved := self._read("control.ckpt")) is None:
            trainer = self._fit("control", self._scheduler(baseline, schedule), self.recipe.train, self.student)
            model = self._finish(trainer, baseline, schedule)[0]
            saved = self._write("control.ckpt", self.experiment.header() | checkpoint.snapshot_of(model))
        return checkpoint.rebuild(saved, copy_model(baseline))

    def _fit(self, stage: str, scheduler: PolicyScheduler, settings: TrainSettings, loaded: Loaded) -> Trainer:
        group, header, saved_best = self.group, self.experiment.header(loaded), None
        experiment = self.teacher_experiment if stage == "teacher" else self.experiment
        trainer = experiment.trainer(stage, scheduler, settings, None if group.rank else self.folder, group)
        seed_everything(derive_seed(self.recipe.seed, "training") + group.rank)
        if (saved := self._read("last.ckpt")) and saved["training"]["stage"] == stage:
            trainer.resume_from(saved)
            log.info(f"Resuming {stage} at epoch {trainer.timeline.epoch(scheduler.steps_done)}.")

        def save() -> None:
            nonlocal saved_best
            self._write("last.ckpt", header | trainer.checkpoint_content())
            if stage == "train" and (best := trainer.checkpointer.tracker.best) not in (None, saved_best):
                self._write("best.ckpt", header | trainer.checkpointer.best())
                saved_best = best

        trainer.fit(save)
        if trainer.checkpointer.tracker.best is None:
            raise CompressError(f"the validation metric of {stage} was never finite. Check the data and the weights.")
        return trainer

    def _finish(
        self, trainer: Trainer, baseline: nn.Module, schedule: Schedule | None
    ) -> tuple[nn.Module, PolicyScheduler]:
        """Return the tracker's best model with the post-training policies applied, and its scheduler."""
        scheduler = self._scheduler(baseline, schedule)
        checkpoint.restore(scheduler.model, self.experiment.header() | trainer.checkpointer.best())
        with under("schedule"):
            scheduler.finish()
        return scheduler.model.eval(), scheduler

    def _read(self, file: str) -> checkpoint.Checkpoint | None:
        path = self.folder / file
        try:
            return self.group.share(lambda: checkpoint.read(path) if path.exists() else None)
        except InputError as error:
            raise InputError(f"{error.message} Or remove it, and --resume trains that stage again.") from None

    def _write(self, file: str, content: checkpoint.Checkpoint) -> checkpoint.Checkpoint:
        self.group.share(lambda: checkpoint.write(self.folder / file, content))
        return content

    def _scheduler(self, baseline: nn.Module, schedule: Schedule | None) -> PolicyScheduler:
        return self.experiment.scheduler(copy_model(baseline), self.recipe.train, schedule, self._teachers(baseline))

    def _teachers(self, baseline: nn.Module) -> dict[str, nn.Module]:
        teachers = self.named_teachers | ({"baseline": baseline} if self.experiment.has_baseline else {})
        return teachers | ({"teacher": self.teacher.model} if self.teacher else {})


def trained_baseline(loaded: LoadedRecipe, folder: Path, like: Experiment | None = None) -> tuple[Run, nn.Module, str]:
    """Return the run without its schedule, the baseline, and a value of `model.weights` that loads it again."""
    recipe = loaded.recipe.model_copy(update={"schedule": None, "teacher": None, "control": False})
    with loaded.document.locating():
        if not (recipe.pretrain or recipe.model.weights):
            raise InputError("this needs a trained baseline. Give model.weights or a pretrain block.", ("model",))
        run = Run(recipe, folder, like=like)
        model = run.train_baseline()
    weights = (folder / "baseline.ckpt").resolve() if recipe.pretrain else recipe.model.weights
    return run, model, str(weights)
