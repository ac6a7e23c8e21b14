"""The end of a search: the table of candidates, notes on what limited it, and the report of the best file."""

import math
from dataclasses import asdict
from typing import Any, NamedTuple

from compress.config.spelling import option, shell_words
from compress.core.modules import copy_model
from compress.exporting.verification import Check
from compress.optimizing.building import Builder
from compress.optimizing.goal import FIGURES, Goal
from compress.optimizing.state import SearchState
from compress.optimizing.store import CandidateStore
from compress.optimizing.strategy import next_file
from compress.optimizing.trial import WEIGHTS_ONLY, Candidate, Trial
from compress.pipeline.recipes import load_recipe
from compress.pipeline.results import Results
from compress.pipeline.training_summary import summarize_one_shot
from compress.reporting.tables import table
from compress.training import checkpoint


class Outcome(NamedTuple):
    table: str
    """The goal and the files, as text."""
    report: dict[str, Any] | None
    """This is None if no file meets the goal."""
    failure: str


def conclude(builder: Builder, store: CandidateStore, state: SearchState) -> Outcome:
    """Make the folder an ordinary finished run, if a file meets the goal. Only now is the test split read."""
    rows = [_described(each, store, state.goal) for each in store.history if each.file]
    advice = _advice_on_time(store, state)
    if (best := store.best) is None:
        remedy = advice or f"Loosen it, and search again with the same {option('out')}."
        failure = f"The budget was not met. These are the closest files, in {store.folder}. {remedy}"
        return Outcome(_table(rows, state.goal), None, " ".join([failure, *_failures(store)]))
    assert best.drop
    experiment = builder.experiment.variant(load_recipe(store.path_of(best).parent / "recipe.yaml").recipe)
    model = checkpoint.rebuild(checkpoint.read(store.folder / "best.ckpt"), copy_model(builder.baseline))
    seconds = sum(best.seconds.values())
    summary = best.summary or summarize_one_shot(experiment.task, model, best.drop.metric, best.epochs, seconds)
    results = Results(experiment, store.folder, summary)
    for file, candidate in (("model.onnx", best), ("baseline.onnx", store.history[0])):
        results.exported[file] = [Check(**check) for check in candidate.checks]
    if (plain := state.result_of(Trial("quick"))) and plain.file and best not in (plain, store.history[0]):
        results.plain_int8 = store.path_of(plain)
    results.notes += [*_failures(store), *_choices(store, state)]
    if not state.goal.trusts_timings and not state.situation.in_float16:
        results.notes.append(
            f"This machine can't run the {experiment.recipe.export.target} target, so ONNX Runtime's timings on its "
            "CPU chose the file, and int8 was kept whatever its speed here. Time the file on the target."
        )
    if advice:
        (results.warnings if best is store.history[0] else results.notes).append(advice)
    search = {"candidates": rows, "decision": asdict(best.drop) | {"max_drop": state.goal.max_drop}}
    return Outcome(_table(rows, state.goal), results.conclude(builder.baseline, model, search=search), "")


def _described(candidate: Candidate, store: CandidateStore, goal: Goal) -> dict[str, Any]:
    assert candidate.drop
    return {
        "name": candidate.name,
        "file": candidate.file,
        "metric": candidate.drop.metric,
        **candidate.figures,
        "drop": candidate.drop.points,
        "risk": candidate.adjusted_drop,  # Readers of the released reports know the adjusted drop by this name.
        "meets": goal.is_met_by(candidate),
        "chosen": candidate is store.best,
    }


def _table(files: list[dict[str, Any]], goal: Goal) -> str:
    rows = [["budget", *map(goal.limits.get, FIGURES), None, goal.max_drop, "", ""]]
    for each in files:
        verdict = "chosen" if each["chosen"] else "yes" if each["meets"] else "no"
        rows.append([each["name"], *(each[key] + 0 for key in (*FIGURES, "drop", "risk")), verdict, each["file"]])
    return table(["", *FIGURES, "validation drop", "adjusted drop", "meets the budget", "file"], rows)


def _advice_on_time(store: CandidateStore, state: SearchState) -> str | None:
    """Return a message that the time limit ended the search, with an estimate of what the next file needs.

    Return None if more time would not help.
    """
    if (upcoming := next_file(state)) is None:
        return None
    trial, seconds = upcoming
    if trial.training_seconds:
        wanted = "Trying a pruned and trained file"
    elif trial.shares:
        wanted = "Trying a file with 4-bit or pruned layers" if state.situation.generates else "Trying a pruned file"
    elif trial.merges_padding:
        wanted = "Trying a file with merged padding"
    else:
        wanted = "An int8 file" if len(store.history) == 1 else "Trying another int8 file"
    seconds = 10 * math.ceil((store.seconds_to_resume + seconds) / 10)
    cause = "The time limit ended the search"
    if store.best is store.history[0]:
        cause += " before it had a better file than float"
    if not store.record.can_resume:
        return f"{cause}. {wanted} needs about {store.record.spent + seconds:.0f} {option('seconds')} in all."
    command = shell_words("nncompress", "optimize", "--resume", store.folder, "--seconds", str(seconds))
    return f"{cause}. {wanted} needs about {seconds} s more: {command}"


def _failures(store: CandidateStore) -> list[str]:
    return [f"The candidate '{each.name}' could not be made: {each.failure}" for each in store.history if each.failure]


def _choices(store: CandidateStore, state: SearchState) -> list[str]:
    """Return a sentence for each choice that a user may wonder about."""
    notes, goal = [], state.goal
    quantized = [each for each in store.history if each.file and each.trial.precision != "float"]
    if quantized and state.precision in ("float", *WEIGHTS_ONLY):
        is_slow = state.is_slower_than_float(quantized[0])
        why = "is no faster than float here" if is_slow else "loses more than the bound allows"
        if store.best and store.best.trial.precision in WEIGHTS_ONLY:
            what = "the file stores its weights in int8 and computes in float"
        elif state.precision in WEIGHTS_ONLY and state.result_of(Trial(state.precision)) is None:
            what = "the file stays in float. Time ran out before int8 weights alone could be tried"
        else:
            what = "the file stays in float"
        notes.append(f"Computing in int8 {why}, so {what}.")
    if store.best and store.best.drop and store.best.drop.may_be_memorized:
        notes.append(
            "The original is nearly perfect on the validation data, so it may have been trained on them. Such data "
            "hide damage, so files were also held to the drop that their changed outputs suggest. Data that the "
            "model has never seen may allow a faster file."
        )
    if store.best and store.best.trial.merges_padding:
        notes.append("The files average the padding after each clip, so the speed-up is smaller for longer clips.")
    if state.pruned and not goal.limits and store.best and not store.best.shares:
        notes.append(
            "No pruned file was chosen, as none that was tried is both faster and within the bound. More data or a "
            f"larger {option('max_drop')} leave more room."
        )
    return notes
