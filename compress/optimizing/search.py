"""A search's folder, which ends as an ordinary finished run if the budget is met."""

import json
import logging
from pathlib import Path

from compress.config.recipe import Recipe
from compress.core.files import write_file
from compress.errors import InputError
from compress.optimizing.budget import Attempt, Search
from compress.pipeline.folder import locked, require_no_run
from compress.pipeline.recipes import LoadedRecipe
from compress.pipeline.running import trained_baseline
from compress.pipeline.sweep import SHARED_BY_STAGES

log = logging.getLogger(__name__)


def search_recipe(
    loaded: LoadedRecipe, folder: Path, limits: dict[str, float], max_drop: float | None, seconds: float
) -> list[Attempt]:
    """The attempts that were made. Only the last can meet the budget."""
    if loaded.recipe.schedule:
        log.info("The search writes its own schedule, in the place of the recipe's.")
    if loaded.recipe.teacher or loaded.recipe.control:
        log.warning("The search distills from the baseline, so the recipe's teacher and control have no effect.")
    with locked(folder):
        _claim(folder, loaded.recipe)
        search = Search(*trained_baseline(loaded, folder / "baseline"), folder, limits, max_drop)
        if winner := search.run(seconds):
            _promote(folder / winner.name)
    return search.attempts


def _claim(folder: Path, recipe: Recipe) -> None:
    """An earlier search that failed or was stopped leaves its baseline to this one."""
    require_no_run(folder)
    if taken := [path for path in (folder / "schedule.yaml", folder / "report.html") if path.exists()]:
        raise InputError(f"the search would overwrite {taken[0]}. Choose another --out.")
    if not recipe.pretrain:
        return
    record = folder / "baseline" / "trained-from.json"
    settings = {key: recipe.as_data()[key] for key in (*SHARED_BY_STAGES, "model", "pretrain")}
    if any(record.parent.glob("*.ckpt")) and not (record.exists() and record.read_text() == json.dumps(settings)):
        raise InputError(f"{record.parent} holds the baseline of another recipe. Choose another --out.")
    write_file(record, json.dumps(settings))


def _promote(attempt: Path) -> None:
    """Make the search's folder an ordinary finished run. The report goes last, as it marks one."""
    files = [path for path in attempt.iterdir() if path.is_file() and not path.name.startswith(".")]
    for path in sorted(files, key=lambda path: path.name == "report.json"):
        write_file(attempt.parent / path.name, path.read_bytes())
