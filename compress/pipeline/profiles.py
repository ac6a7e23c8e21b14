"""Profiling a recipe's main stage."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from compress.config.document import Overrides
from compress.config.hub import TRUSTED
from compress.config.sources import RecipeSource
from compress.config.times import split_time
from compress.core.internals import compiler_error
from compress.errors import InputError
from compress.pipeline.launch import assembled
from compress.pipeline.recipes import load_recipe
from compress.pipeline.running import Run
from compress.training.profiling import Profile, advice, peak_resident_bytes, profile, steps_needed


def profile_recipe(
    source: RecipeSource, overrides: Overrides, steps: int, at: str | None, trace: Path | None
) -> tuple[Profile, str]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    compiler_error()  # the optimizer would import the compiler later, and it would count as training's memory
    after_imports, loaded = peak_resident_bytes(), load_recipe(source, overrides)
    with loaded.document.locating(), assembled(loaded.recipe) as (recipe, group):
        run = Run(recipe, Path())
        settings, per_epoch = run.recipe.train, run.experiment.task.steps_per_epoch()
        if not settings.epochs:
            raise InputError("there is no training to profile. Raise it.", ("train", "epochs"))
        settings.epochs = max(settings.epochs, -(-steps_needed(steps) // per_epoch))
        settings.validate_every, settings.early_stopping = "100%", None
        trainer = run.rehearsal(group)
        if at is not None:
            trainer.scheduler.skip_to(trainer.timeline.steps(_checked_time(at)))
        try:
            result = profile(trainer, steps, after_imports, None if trainer.group.rank else trace)
        finally:
            trainer.step.release_graphs()
    return result, advice(result, trainer)


def profile_apart(source: RecipeSource, overrides: Overrides, steps: int, at: str | None) -> Profile:
    """Profile a recipe in a new process, because a process's peak memory never falls."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _trust, (TRUSTED.get(),)) as pool:
        return pool.submit(profile_recipe, source, overrides, steps, at, None).result()[0]


def _trust(trust_code: bool) -> None:
    TRUSTED.set(trust_code)


def _checked_time(at: str) -> str:
    try:
        if split_time(at)[1] == "s":
            raise ValueError("give a position in the schedule, in epochs, steps or percent, and not in seconds.")
    except ValueError as error:
        raise InputError(str(error), place="--at") from None
    return at
