"""A search from start to end, within its time. Its folder ends as an ordinary finished run if the goal is met."""

import _thread
import json
import logging
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from compress.answers.unknown import Unknown
from compress.config.recipe import Recipe
from compress.core.files import write_file
from compress.core.state import is_quantized
from compress.errors import InputError, Interrupted
from compress.optimizing.budget import Search
from compress.optimizing.contest import Contest
from compress.optimizing.goal import FIGURES, Goal
from compress.pipeline.experiment import Experiment
from compress.pipeline.folder import SEARCH_FORMAT, SEARCH_RECORD, locked, read_versioned, require_no_run
from compress.pipeline.recipes import LoadedRecipe, load_recipe
from compress.pipeline.running import trained_baseline
from compress.pipeline.sweep import SHARED_BY_STAGES
from compress.reporting.tables import table

log = logging.getLogger(__name__)
_SECONDS_TO_REPORT, _PASSES_TO_REPORT = 3, 3


class Outcome(NamedTuple):
    table: str
    """Of the goal and the candidates."""
    report: dict[str, Any] | None
    """None if no candidate meets the goal."""
    failure: str


def search_recipe(
    loaded: LoadedRecipe, folder: Path, goal: Goal, seconds: float, spent: float = 0, like: Experiment | None = None
) -> Outcome:
    """`like` has the recipe's model and data, if they are loaded already."""
    if loaded.recipe.schedule:
        log.info("The search writes its own schedule, in the place of the recipe's.")
    if loaded.recipe.teacher or loaded.recipe.control:
        log.warning("The search distills from the baseline, so the recipe's teacher and control have no effect.")
    with locked(folder):
        _claim(folder, loaded.recipe)
        record = {"recipe": loaded.recipe.as_data(), "goal": asdict(goal), "seconds": seconds, "spent": spent}
        return _search(loaded, folder, record | {"candidates": []}, like)


def resume_search(folder: Path, seconds: float | None = None) -> Outcome:
    """For so long, or else for the time that it had left. The candidate that was being made is begun again."""
    with locked(folder):
        record = read_versioned(folder / SEARCH_RECORD, SEARCH_FORMAT, "Start the search again, in another folder.")
        if seconds:
            record["seconds"] = record["spent"] + seconds
        return _search(load_recipe(record["recipe"]), folder, record)


def require_room(folder: Path) -> None:
    require_no_run(folder)
    names = ["schedule.yaml", "report.html", *["candidates"] * (not (folder / SEARCH_RECORD).exists())]
    if taken := [folder / name for name in names if (folder / name).exists()]:
        raise InputError(f"the search would overwrite {taken[0]}. Choose another --out.")


def _claim(folder: Path, recipe: Recipe) -> None:
    """An earlier search that failed or was stopped leaves its baseline to this one."""
    require_room(folder)
    if not recipe.pretrain:
        return
    record = folder / "baseline" / "trained-from.json"
    settings = {key: recipe.as_data()[key] for key in (*SHARED_BY_STAGES, "model", "pretrain")}
    if any(record.parent.glob("*.ckpt")) and not (record.exists() and record.read_text() == json.dumps(settings)):
        raise InputError(f"{record.parent} holds the baseline of another recipe. Choose another --out.")
    write_file(record, json.dumps(settings))


def _search(loaded: LoadedRecipe, folder: Path, record: dict[str, Any], like: Experiment | None = None) -> Outcome:
    started = time.monotonic()
    contest = Contest(*trained_baseline(loaded, folder / "baseline", like), folder, record)
    if is_quantized(contest.baseline):
        raise InputError("the model is quantized already. Give its float version: the model that it was made from.")
    log.info(contest.experiment.describe_answer())
    if isinstance(answer := contest.experiment.task.answer, Unknown):
        log.warning(answer.advice())
    for warning in contest.experiment.data_warnings:
        log.warning(warning)
    started = (time.monotonic() if loaded.recipe.pretrain else started) - record["spent"]
    deadline = started + record["seconds"]
    try:
        contest.save()
        if contest.candidates:
            contest.open()
        else:
            _until(deadline, contest.open, contest)
        if contest.seconds_an_input:
            testing = contest.seconds_an_input * contest.experiment.task.size_of("test")
            deadline -= _SECONDS_TO_REPORT + _PASSES_TO_REPORT * testing
            _until(deadline, Search(contest, record["seconds"], deadline).run, contest)
        report = contest.conclude() if contest.best else None
    except (Interrupted, KeyboardInterrupt):
        held = f" The best so far, '{contest.best.name}', is {folder / 'model.onnx'}." if contest.best else ""
        raise Interrupted(f"Stopped.{held} Continue with --resume {folder}") from None
    finally:
        record["spent"] = time.monotonic() - started
        contest.save()
    return Outcome(_table(contest), report, _failure(contest))


def _table(contest: Contest) -> str:
    goal, keys, rows = contest.goal, (*FIGURES, "drop", "risk"), []
    for each in contest.described():
        verdict = "chosen" if each["chosen"] else "yes" if each["meets"] else "no"
        rows.append([each["name"], *(each[key] + 0 for key in keys), verdict, each["file"]])
    bounds = ["budget", *map(goal.limits.get, FIGURES), None, goal.max_drop, "", ""]
    return table(["", *FIGURES, "validation drop", "reckoned with", "meets the budget", "file"], [bounds, *rows])


def _failure(contest: Contest) -> str:
    if not contest.candidates:
        return "The time ran out before the first file was made. Allow more --seconds, with the same --out."
    found = f"These are the closest files, in {contest.folder}"
    return f"The budget was not met. {found}. Loosen it or allow more --seconds, with the same --out."


def _until(deadline: float, work: Callable[[], None], contest: Contest) -> None:
    """Stop the work as SIGTERM would. Outside the main thread, only planning keeps to the time."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    timer = threading.Timer(deadline - time.monotonic(), _thread.interrupt_main, [signal.SIGTERM])
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        try:
            timer.start()
            work()
        finally:
            timer.cancel()
    except (Interrupted, KeyboardInterrupt):
        if time.monotonic() < deadline:
            raise
        contest.note("The time limit was reached before the search had ended.")
    finally:
        signal.signal(signal.SIGTERM, earlier)
