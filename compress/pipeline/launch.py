"""Starting and resuming runs. torch is imported only once the recipe and the folder are in order."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compress.config.recipe import Recipe
from compress.config.spelling import resuming, shell_words
from compress.core.files import write_file
from compress.core.ownership import claim
from compress.errors import InputError, Interrupted
from compress.pipeline.folder import (
    RUN_FILES,
    discard_claim,
    finished_report,
    locked,
    new_folder,
    require_no_run,
    require_room_to_deploy,
)
from compress.pipeline.recipes import LoadedRecipe, load_recipe
from compress.training.distributed.environment import is_follower, worker_count

if TYPE_CHECKING:
    from compress.pipeline.running import Run

log = logging.getLogger(__name__)


def start(
    loaded: LoadedRecipe, out: Path | None, borrowed: dict[str, Path] | None = None
) -> tuple[Path, dict[str, Any]]:
    """Start a new run, and return its folder and report.

    `borrowed` maps file names to checkpoints of stages that another run has already trained.
    """
    if is_follower():
        return Path(), _follow()
    folder = out.expanduser() if out else new_folder(loaded.name)
    with locked(folder):
        require_no_run(folder)
        require_room_to_deploy(folder)
        claim(folder, RUN_FILES)
        write_file(folder / "recipe.yaml", loaded.recipe.as_yaml())
        with _first_workers_run(loaded, folder, is_new=True) as run:
            for name, path in (borrowed or {}).items():
                write_file(folder / name, path.read_bytes())
            return folder, run.execute()


def resume(folder: Path) -> dict[str, Any]:
    if is_follower():
        return _follow()
    if not (folder / "recipe.yaml").is_file():
        raise InputError(
            f"{folder} holds no run: it has no recipe.yaml. Start one with --recipe and {shell_words('--out', folder)}."
        )
    if report := finished_report(folder):
        log.info(f"{folder} is finished already.")
        with assembled(None):  # the other workers are waiting to hear that
            return report
    loaded = load_recipe(folder / "recipe.yaml")
    with locked(folder), _first_workers_run(loaded, folder, is_new=False) as run:
        return run.execute()


def dry_run(loaded: LoadedRecipe) -> str:
    """Check everything, and return the plan."""
    with loaded.document.locating():
        return _run(loaded.recipe, Path()).plan


def _run(recipe: Recipe, folder: Path, group: Any = None) -> "Run":
    from compress.pipeline.running import Run

    return Run(recipe, folder, group)


@contextmanager
def _first_workers_run(loaded: LoadedRecipe, folder: Path, is_new: bool) -> Iterator["Run"]:
    try:
        with loaded.document.locating(), assembled(loaded.recipe) as (recipe, group):
            try:
                run = _run(recipe, folder, group)
                if is_new:
                    claim(folder, run.experiment.tokenizer_files)
            except Exception:
                if is_new:
                    discard_claim(folder)
                raise
            yield run
    except (Interrupted, KeyboardInterrupt) as stop:
        raise Interrupted(f"{str(stop) or 'Stopped.'} Continue with {resuming(folder)}") from None


def _follow() -> dict[str, Any]:
    """Run as a worker other than rank 0, which sends the recipe and checkpoints, so no shared disk is needed."""
    with assembled(None) as (recipe, group):
        return _run(recipe, Path(), group).execute() if recipe else {}


@contextmanager
def assembled(recipe: Recipe | None) -> Iterator[tuple[Any, Any]]:
    """Join the other workers, and yield rank 0's recipe and the process group. A single process has no group."""
    if worker_count() == 1:
        yield recipe, None
        return
    from compress.training.distributed.group import ProcessGroup, explaining_lost_workers, from_leader

    with explaining_lost_workers():
        data = from_leader(recipe.as_data() if recipe else None)
        recipe = Recipe.parse(data) if data else None
        yield recipe, recipe and ProcessGroup(recipe.distributed, recipe.device)
