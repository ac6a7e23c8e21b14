"""The main loop of a search, under a time limit. If the goal is met, its folder ends as an ordinary finished run."""

import json
import logging
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from compress.answers.unknown import Unknown
from compress.config.recipe import Recipe
from compress.config.spelling import option, resuming
from compress.core.deadline import Deadline, OutOfTime
from compress.core.devices import frozen_garbage_collector
from compress.core.files import write_file
from compress.core.state import is_quantized
from compress.errors import InputError, Interrupted
from compress.exporting.merged_padding import can_merge_padding
from compress.optimizing.building import Builder
from compress.optimizing.conclusion import Outcome, conclude
from compress.optimizing.goal import Goal
from compress.optimizing.judging import Judge
from compress.optimizing.planning import Planner
from compress.optimizing.record import Record
from compress.optimizing.recovery import only_fine_tunes
from compress.optimizing.runner import TrialRunner
from compress.optimizing.state import SearchState, Situation
from compress.optimizing.status import Status
from compress.optimizing.store import BASELINE, CandidateStore, adopt_released_search, claim_room
from compress.optimizing.strategy import next_trial
from compress.optimizing.tuning import FOR_DECODERS, Tuning
from compress.pipeline.experiment import Experiment
from compress.pipeline.folder import locked
from compress.pipeline.recipes import LoadedRecipe, load_recipe
from compress.pipeline.running import trained_baseline
from compress.pipeline.sweep import SHARED_BY_STAGES

log = logging.getLogger(__name__)
_SECONDS_TO_REPORT, _PASSES_TO_REPORT = 3, 2
"""The report takes this many seconds, plus this many passes of the float file over the test split."""
_PASSES_IN_A_STEP = 5
"""A training step takes about as long as this many passes of the float file over its batch."""


def search_recipe(
    loaded: LoadedRecipe, folder: Path, goal: Goal, seconds: float, spent: float = 0, like: Experiment | None = None
) -> Outcome:
    """Start a search in `folder`.

    `like` is an experiment that has already loaded the recipe's model and data. `spent` is the part of `seconds` that
    has already been used.
    """
    if loaded.recipe.schedule:
        log.info("The search writes its own schedule, and ignores the recipe's.")
    if loaded.recipe.teacher or loaded.recipe.control:
        log.warning("The search distills from the baseline, so the recipe's teacher and control have no effect.")
    with locked(folder):
        claim_room(folder)
        _require_own_baseline(folder, loaded.recipe)
        return _search(loaded, folder, Record(loaded.recipe.as_data(), goal, seconds, spent), like)


def resume_search(folder: Path, seconds: float | None = None) -> Outcome:
    """Resume a search for `seconds` more, or else for the time that was left. An unfinished trial starts again."""
    with locked(folder):
        record = Record.read(folder)
        adopt_released_search(folder)
        if seconds:
            record.seconds = record.spent + seconds
        return _search(load_recipe(record.recipe), folder, record)


def _search(loaded: LoadedRecipe, folder: Path, record: Record, like: Experiment | None = None) -> Outcome:
    started, was_trained_here = time.monotonic(), loaded.recipe.pretrain is not None
    builder = _builder_for(loaded, folder, like)
    started = time.monotonic() if was_trained_here else started  # Pretraining is outside the time limit.
    experiment, deadline = builder.experiment, Deadline(started + record.seconds - record.spent)
    store, judge = CandidateStore(folder, record, experiment), Judge(experiment)
    try:
        with frozen_garbage_collector(), Status(deadline, store.describe_best) as status:
            runner = TrialRunner(builder, judge, store, status)
            goal = runner.open(was_trained_here)
            planner = Planner(experiment, builder.baseline, goal, record.seconds, judge.seconds_an_input)
            situation = _situation(planner, judge)
            tuning = FOR_DECODERS if situation.is_decoder else Tuning()
            testing = judge.seconds_an_input * experiment.task.size_of("test")
            reporting = _SECONDS_TO_REPORT + _PASSES_TO_REPORT * testing
            store.seconds_to_resume += time.monotonic() - started + reporting
            experiment.deadline.at = deadline.at

            with suppress(OutOfTime):
                while trial := next_trial(store.history, deadline.seconds_left() - reporting, situation, tuning):
                    experiment.deadline.check()
                    runner.run(trial, planner, goal)

            status.begin("Evaluating the chosen file on the test split" if store.best else "Ending")
            builder.forget_all()
            record.spent = record.seconds - deadline.seconds_left()
            return conclude(builder, store, SearchState(store.history, 0, situation, tuning))
    except (Interrupted, KeyboardInterrupt):
        held = f" The best so far, '{store.best.name}', is {folder / 'model.onnx'}." if store.best else ""
        raise Interrupted(f"Stopped.{held} Continue with {resuming(folder)}") from None
    finally:
        experiment.deadline.at = math.inf
        record.spent = record.seconds - deadline.seconds_left()
        record.write(folder)


def _builder_for(loaded: LoadedRecipe, folder: Path, like: Experiment | None) -> Builder:
    """Load or train the baseline, and tell the user how it will be judged."""
    run, baseline, weights = trained_baseline(loaded, folder / BASELINE, like)
    if is_quantized(baseline):
        raise InputError("the model is quantized already. Give its float version: the model that it was made from.")
    experiment = run.experiment
    experiment.share_with_variants()
    log.info(experiment.describe_answer())
    if isinstance(answer := experiment.task.answer, Unknown):
        log.warning(answer.advice())
    for warning in experiment.data_warnings:
        log.warning(warning)
    return Builder(experiment, baseline.eval(), weights)


def _situation(planner: Planner, judge: Judge) -> Situation:
    task, recipe = planner.experiment.task, planner.experiment.recipe
    settings = planner.experiment.export_settings
    return Situation(
        planner.goal,
        has_targets=task.has_targets,
        has_large_embeddings=planner.large_embedding is not None,
        most_steps=math.ceil(recipe.train.epochs * task.steps_per_epoch()),
        seconds_a_step=_PASSES_IN_A_STEP * judge.seconds_an_input * task.size_of("train") / task.steps_per_epoch(),
        only_fine_tunes=only_fine_tunes(recipe.train, planner.baseline),
        in_float16=recipe.export.precision == "float16",
        generates=planner.generates,
        is_decoder=planner.is_decoder,
        can_merge_padding=bool(settings.cache) and can_merge_padding(planner.baseline) and not settings.merge_padding,
    )


def _require_own_baseline(folder: Path, recipe: Recipe) -> None:
    """Raise if the folder holds a baseline that was pretrained with other settings. Otherwise record the settings.

    This lets a search reuse the baseline of an earlier one that failed or was stopped.
    """
    if not recipe.pretrain:
        return
    path = folder / BASELINE / "trained-from.json"
    settings = _baseline_settings(recipe.as_data())
    is_same = path.exists() and _baseline_settings(json.loads(path.read_bytes())) == settings
    if any(path.parent.glob("*.ckpt")) and not is_same:
        raise InputError(f"{path.parent} holds the baseline of another recipe. Choose another {option('out')}.")
    write_file(path, json.dumps(settings))


def _baseline_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the keys that decide the baseline, with the defaults of those that an earlier release did not have."""
    recipe = Recipe.parse(stored).as_data()
    recipe["pretrain"].pop("cuda_graph", None)  # It changes only the speed, and releases differ in its default.
    return {key: recipe[key] for key in (*SHARED_BY_STAGES, "model", "pretrain")}
