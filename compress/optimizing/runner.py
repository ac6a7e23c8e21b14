"""Carrying out one trial: plan it, build it, screen it and, if it may win, export and judge its file."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from compress.config.spelling import option
from compress.core.heap import collect_garbage
from compress.errors import CheckError, CompressError, InputError, Interrupted, first_line
from compress.exporting.latency import runs_here
from compress.importing.importer import original_file
from compress.optimizing.building import Builder, Built
from compress.optimizing.goal import Goal
from compress.optimizing.judging import Judge
from compress.optimizing.planning import Plan, Planner
from compress.optimizing.regions import slow_layers
from compress.optimizing.status import Status
from compress.optimizing.store import CandidateStore
from compress.optimizing.trial import Candidate, Trial
from compress.pipeline.training_summary import summarize_one_shot

log = logging.getLogger(__name__)
_SECONDS_OF_A_LARGE_STAGE = 3
_MEASURING = "Timing the layers, and estimating the loss from removing each channel"


class TrialRunner:
    """Runs trials, and adds the resulting candidates to the store."""

    def __init__(self, builder: Builder, judge: Judge, store: CandidateStore, status: Status) -> None:
        self.builder, self.judge, self.store, self.status = builder, judge, store, status
        self.experiment = builder.experiment

    def open(self, was_trained_here: bool) -> Goal:
        """Export the float file, or reuse it on resuming. Return the goal, resolved against that file."""
        store, judge, baseline = self.store, self.judge, self.builder.baseline
        is_new = not store.history
        first = Candidate("float", Trial()) if is_new else store.history[0]
        if is_new:
            with self._stage(first, "export", "Exporting the float model"):
                first.figures, first.checks = judge.export(baseline, path := self._new_file(first), is_baseline=True)
                if not original_file(baseline):  # A user's own file has just been compared with its model.
                    first.checks.append(judge.check_float_file(path, baseline, was_trained_here))
                first.figures["latency_ms"] = judge.latencies_ms(path)[0]
        else:
            self._require_same_model(store.path_of(first), was_trained_here)
            # A trial may have failed for a passing reason, such as a lack of memory, so resuming tries it again.
            store.history[:] = [each for each in store.history if not each.failure]
        self.status.begin("Evaluating the float file")
        first.drop = judge.adopt_float_file(store.path_of(first), was_trained_here)
        task = self.experiment.task
        bound = task.scorer.default_bound(first.drop.metric) if task.scorer else task.answer.default_bound(None)
        settings = self.experiment.recipe.export
        goal = replace(store.record.goal, trusts_timings=runs_here(settings.target) and settings.precision != "float16")
        goal = goal.given(first, bound)
        self._judge_earlier_files(goal)
        if not store.history:
            self._admit(first, Plan("float"), Built(baseline, []), goal)
        return goal

    def _require_same_model(self, float_file: Path, was_trained_here: bool) -> None:
        """Raise if the model no longer matches the float file, against which all earlier candidates were judged."""
        try:
            self.judge.check_float_file(float_file, self.builder.baseline, was_trained_here)
        except CheckError as error:
            raise InputError(
                f"the model has changed since this search began: it no longer gives the answers of {float_file}. "
                f"Restore it to resume, or start a new search with another {option('out')}."
            ) from error

    def _judge_earlier_files(self, goal: Goal) -> None:
        """Evaluate the files from a record of format 1 again. If its best now misses the goal, restart from float."""
        store = self.store
        for candidate in store.history:
            if candidate.file and candidate.drop is None:
                self.status.begin(f"Evaluating {candidate.name} again")
                candidate.drop = self.judge.drop_of_file(store.path_of(candidate))
        if store.best and not goal.is_met_by(store.best):
            log.warning(f"By the metric of its kind of answer, '{store.best.name}' loses too much, and is rejected.")
            store.withdraw_best()
            store.history.clear()

    def run(self, trial: Trial, planner: Planner, goal: Goal) -> None:
        """Run a trial and store its candidate. A failure is stored too, so that the strategy tries something else."""
        candidate = Candidate("a pruned model" if trial.shares else trial.precision, trial)
        try:
            plan, built = self._make(candidate, planner, goal)
        except Interrupted:
            raise
        except (CompressError, RuntimeError) as error:  # A model may fail only once it is pruned or trained.
            candidate.file, candidate.drop = "", None
            candidate.failure = str(error) if isinstance(error, CompressError) else first_line(error)
            log.info(f"  It could not be made: {candidate.failure}")
            self.store.add(candidate)
            return
        log.info(f"  {self._describe(candidate)}")
        self._admit(candidate, plan, built, goal)
        del built
        if sum(candidate.seconds.values()) > _SECONDS_OF_A_LARGE_STAGE:
            collect_garbage()

    def _make(self, candidate: Candidate, planner: Planner, goal: Goal) -> tuple[Plan, Built]:
        trial, builder, folder = candidate.trial, self.builder, self.store.new_folder()
        with self._stage(candidate, "plan", _MEASURING if planner.measures(trial) else None):
            planner.slow_layers = [name for each in self.store.history for name in each.slow_layers]
            plan = planner.plan(trial)
        candidate.name, candidate.shares, candidate.is_thinned = plan.name, plan.shares, bool(plan.structure)
        where = "" if trial.exports else " in PyTorch, without an export"
        with self._stage(candidate, "prune", f"Trying '{plan.name}'{where}"):
            built = builder.pruned(plan)
            if not trial.training_seconds:
                built = builder.applied(built, plan.training)
        if trial.training_seconds:
            with self._stage(candidate, "time training", None):
                candidate.epochs = builder.affordable_epochs(built.model, trial, self.judge.seconds_an_input)
            length = f"{candidate.epochs:g} epoch{'' if candidate.epochs == 1 else 's'}"
            candidate.name += f", {length}"
            with self._stage(candidate, "train", f"Training for {length}"):
                built, candidate.summary = builder.trained(built, plan, candidate.epochs, folder)
        if trial.small_embeddings and not trial.exports:
            with self._stage(candidate, "screen", None):
                candidate.drop = self.judge.glance_at(builder.applied(built, plan.quantization).model)
            return plan, built
        if not trial.exports or (candidate.epochs and not goal.limits):
            with self._stage(candidate, "screen", None):
                screened = built if trial.exports else builder.rounded(built, plan)
                candidate.drop = self.judge.screen(screened.model, goal.bound)
            if not goal.is_accurate(candidate) and not candidate.epochs:
                builder.forget(plan)
            if not trial.exports or not goal.is_accurate(candidate):
                return plan, built
        with self._stage(candidate, "quantize", "Quantizing" if plan.quantization and trial.shares else None):
            if not goal.limits:  # Under a limit, the same pruned model is trained next.
                builder.forget(plan)
            built = builder.rounded(built, plan, is_last_use=True)
        with self._stage(candidate, "export", "Exporting, checking and timing the file"):
            self._export(candidate, built.model, self._new_file(candidate, folder), goal)
            if trial == Trial("quick") and goal.is_timed and goal.trusts_timings:
                files = (self.store.path_of(each) for each in (self.store.history[0], candidate))
                candidate.slow_layers = slow_layers(self.experiment, built.model, *files)
        return plan, built

    def _export(self, candidate: Candidate, model: nn.Module, path: Path, goal: Goal) -> None:
        """Export a candidate's file, and measure its drop and latency.

        It is timed alternately with an earlier file, so that latencies measured at different times are comparable. A
        float file is memory-bound and its timing is noisier, so without limits the best file so far is the reference.
        """
        candidate.figures, candidate.checks = self.judge.export(
            model, path, merges_padding=candidate.trial.merges_padding
        )
        candidate.drop = self.judge.drop_of_file(path)
        other = self.store.history[0] if goal.limits else self.store.best or self.store.history[0]
        reference, own = self.judge.latencies_ms(self.store.path_of(other), path)
        candidate.figures["latency_ms"] = own / reference * other.figures["latency_ms"]

    def _admit(self, candidate: Candidate, plan: Plan, built: Built, goal: Goal) -> None:
        """Add a candidate to the store, as the new best if the goal prefers it."""
        if not (candidate.file and candidate.drop):
            self.store.add(candidate)
            return
        recipe = self.builder.recipe(plan.policies, candidate.epochs, candidate.trial.merges_padding)
        experiment = self.experiment.variant(recipe)
        summary = candidate.summary or summarize_one_shot(experiment.task, built.model, candidate.drop.metric)
        candidate.summary = summary | {"pinned": built.pinned}
        self.store.describe(candidate, plan.policies, experiment)
        if goal.prefers(candidate, self.store.best):
            self.store.add_as_best(candidate, built.model, experiment.header())
        else:
            self.store.add(candidate)

    def _new_file(self, candidate: Candidate, folder: Path | None = None) -> Path:
        path = (folder or self.store.new_folder()) / "model.onnx"
        candidate.file = path.relative_to(self.store.folder).as_posix()
        return path

    def _describe(self, candidate: Candidate) -> str:
        assert candidate.drop
        drop, adjusted = (
            np.format_float_positional(round(each, 5) + 0.0, precision=3, fractional=False, trim="-")
            for each in (candidate.drop.points, candidate.adjusted_drop)
        )
        if candidate.file:
            text = f"The file is {self.store.gains_of(candidate)}. Its validation drop is {drop}."
        else:
            text = f"Before export, the PyTorch model's validation drop is {drop}."
        return text if adjusted == drop else f"{text} Allowing for sampling error, it counts as {adjusted}."

    @contextmanager
    def _stage(self, candidate: Candidate, stage: str, announcement: str | None) -> Iterator[None]:
        if announcement:
            self.status.begin(announcement)
        started = time.monotonic()
        yield
        if time.monotonic() - started > _SECONDS_OF_A_LARGE_STAGE:
            collect_garbage()
        candidate.seconds[stage] = time.monotonic() - started
