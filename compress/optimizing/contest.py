"""Making candidates, judging their files, and keeping the best so far in the search's folder."""

import json
import logging
import shutil
import time
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any, cast

import yaml
from torch import nn

from compress.answers.evaluation import Drop
from compress.core.files import replacing, write_file
from compress.core.inputs import moved
from compress.data.text import write_tokenizer
from compress.errors import CompressError, Interrupted
from compress.exporting.exporter import deployable, write_checked
from compress.exporting.runtime import OnnxModel, latencies_ms
from compress.exporting.verification import Check
from compress.graph.costs import total_costs
from compress.optimizing.goal import Candidate, Goal
from compress.optimizing.recovery import with_epochs
from compress.pipeline.baseline_check import check_baseline
from compress.pipeline.folder import SEARCH_FORMAT, SEARCH_RECORD
from compress.pipeline.recipes import load_recipe
from compress.pipeline.results import Results, latency_inputs
from compress.pipeline.running import Compressed, Run

log = logging.getLogger(__name__)
FLOAT = "float"
_SECONDS_TO_TIME = 1.5
_OF_A_RUN = ("schedule.yaml", "last.ckpt", "best.ckpt", "metrics.jsonl", "model.onnx", "recipe.yaml")


class Contest:
    """`record` is what `search.json` holds: how the search was started, and what it has found."""

    def __init__(self, run: Run, baseline: nn.Module, weights: str, folder: Path, record: dict[str, Any]) -> None:
        self.run, self.experiment, self.baseline, self.weights = run, run.experiment, baseline, weights
        self.folder, self.record, self.goal = folder, record, Goal(**record["goal"])
        self.candidates = [Candidate(**each | {"drop": Drop(**each["drop"])}) for each in record["candidates"]]
        self.example = moved(self.experiment.task.example(8), "cpu")
        self.best = self.named(record.get("best", ""))
        self.experiment.share_with_variants()
        self.notes: list[str] = []
        self.seconds_an_input = 0.0
        """That the baseline takes, with all threads."""
        self._held: tuple[Run, Compressed] | None = None

    def open(self) -> None:
        """The float model comes first, as all others are measured against its file."""
        if not self.candidates:
            self._admit(*self._make(FLOAT, [], 0, 1.0))
            return
        if self.best:
            self._run_of(self.best).require_unchanged()
        self._pair_with(self.folder / self.candidates[0].file)
        self.goal = self._goal_given(self.candidates[0])

    def named(self, name: str) -> Candidate | None:
        return next((candidate for candidate in self.candidates if candidate.name == name), None)

    def enter(
        self, name: str, policies: list[dict[str, Any]], epochs: float = 0, share: float = 1.0
    ) -> Candidate | None:
        """None if it can't be made. One that was made before the search was stopped is not made again."""
        if self.named(name) is None:
            log.info(f"Trying {name}.")
            try:
                self._admit(*self._make(name, policies, epochs, share))
            except Interrupted:
                raise
            except CompressError as error:
                self.note(f"The candidate '{name}' could not be made: {error}")
        return self.named(name)

    def note(self, text: str) -> None:
        log.info(text)
        self.notes.append(text)

    def variant(self, policies: list[dict[str, Any]], epochs: float, folder: Path) -> Run:
        recipe = self.run.recipe.as_data() | {
            "pretrain": None,
            "schedule": {"policies": policies} if policies else None,
        }
        training = with_epochs(self.run.recipe.train, epochs, self.experiment.task.steps_per_epoch(), self.baseline)
        return self.run.variant(load_recipe(recipe, [("model.weights", self.weights), *training]).recipe, folder)

    def _run_of(self, candidate: Candidate) -> Run:
        folder = (self.folder / candidate.file).parent
        return self.run.variant(load_recipe(folder / "recipe.yaml").recipe, folder)

    def _make(
        self, name: str, policies: list[dict[str, Any]], epochs: float, share: float
    ) -> tuple[Candidate, Run, Compressed]:
        started, folders = time.monotonic(), (self.folder / "candidates" / str(number) for number in count(1))
        folder = next(each for each in folders if not each.exists())
        run, path = self.variant(policies, epochs, folder), folder / "model.onnx"
        text = yaml.safe_dump({"policies": policies}, sort_keys=False, default_flow_style=None, width=120)
        write_file(folder / "schedule.yaml", f"# Found by a search, as '{name}'. It is yours to edit.\n{text}")
        write_file(folder / "recipe.yaml", run.recipe.as_yaml())
        write_file(folder / "metrics.jsonl", "")
        result = run.compress(self.baseline)
        assert result
        model = deployable(result.model, self.example)
        settings = run.recipe.export.model_copy(update={"pack": False} if name == FLOAT else {})
        checks = write_checked(model, self.example, path, settings, self.experiment.task.metadata())
        if name == FLOAT:
            original = self.experiment.initial.original
            is_as_loaded = original is not None and not self.run.recipe.pretrain
            checks.append(
                check_baseline(path, original() if original and is_as_loaded else self.baseline, self.experiment.task)
            )
        drop = self._pair_with(path) if name == FLOAT else self._paired.drop_of(OnnxModel(path))
        macs = total_costs(model, self.example)["macs"]
        figures = {"bytes": path.stat().st_size, "macs": macs, "latency_ms": self.latency_ms(path)}
        file, seconds = path.relative_to(self.folder).as_posix(), time.monotonic() - started
        return Candidate(name, file, figures, drop, list(map(asdict, checks)), seconds, share, epochs), run, result

    def _pair_with(self, path: Path) -> Drop:
        file, started = OnnxModel(path), time.monotonic()
        experiment, task = self.experiment, self.experiment.task
        self._paired = task.comparison(file, "validation")
        rows = self._paired.baseline
        self.seconds_an_input = (time.monotonic() - started) / task.size_of("validation")
        consequence = " Files are judged against the baseline's answers instead."
        if not self.run.recipe.pretrain and experiment.warn_of_misfit(self._paired, rows, consequence):
            experiment.leave_targets_aside()
            return self._pair_with(path)
        return self._paired.compare(rows, rows)

    def _goal_given(self, baseline: Candidate) -> Goal:
        task = self.experiment.task
        bound = task.scorer.default_bound(baseline.drop.metric) if task.scorer else task.answer.default_bound(None)
        return self.goal.given(baseline, bound)

    def drop_of(self, model: nn.Module) -> Drop:
        return self._paired.drop_of(model)

    def latency_ms(self, source: Path | bytes) -> float:
        """As a ratio to an earlier file's, timed in turns with it, so that figures from different minutes compare.
        A float file waits for memory, and its time varies more. So only a limit, which refers to it, is timed with it.
        """
        inputs = latency_inputs(self.experiment)
        if not self.candidates:
            return latencies_ms([source], inputs, _SECONDS_TO_TIME)[0]
        other = self.best if self.best and not self.goal.limits else self.candidates[0]
        reference, own = latencies_ms([self.folder / other.file, source], inputs, _SECONDS_TO_TIME)
        return own / reference * other.figures["latency_ms"]

    def _admit(self, candidate: Candidate, run: Run, result: Compressed) -> None:
        self.candidates.append(candidate)
        first, figures = self.candidates[0], candidate.figures
        if candidate is first:
            self.goal = self._goal_given(first)
        else:
            faster, smaller = (first.figures[key] / figures[key] for key in ("latency_ms", "bytes"))
            cost = f"{candidate.drop.points + 0:.3g} lost on validation data, {candidate.risk + 0:.3g} reckoned with"
            log.info(f"  {faster:.2f}x the speed, {smaller:.2f}x smaller, {cost}.")
        if self.goal.prefers(candidate, self.best):
            self._held = run, result
            self._promote(candidate)
        self.save()
        self.discard_checkpoints(but=self.best)

    def _promote(self, candidate: Candidate) -> None:
        """From here on, the folder has a checked answer whatever happens."""
        self.best, own = candidate, (self.folder / candidate.file).parent
        sources = {"baseline.onnx": self.folder / self.candidates[0].file} | {name: own / name for name in _OF_A_RUN}
        for name, source in sources.items():
            with replacing(self.folder / name) as temporary:
                shutil.copyfile(source, temporary)
        write_tokenizer(self.experiment.tokenizer_files, self.folder)

    def discard_checkpoints(self, but: Candidate | None = None) -> None:
        for path in self.folder.glob("candidates/*/*.ckpt"):
            if but is None or path.parent != (self.folder / but.file).parent:
                path.unlink()

    def save(self) -> None:
        best = self.best.name if self.best else ""
        self.record |= {"format": SEARCH_FORMAT, "candidates": list(map(asdict, self.candidates)), "best": best}
        write_file(self.folder / SEARCH_RECORD, json.dumps(self.record, indent=1))

    def described(self) -> list[dict[str, Any]]:
        return [
            {"name": each.name, "file": each.file, "metric": each.drop.metric, **each.figures, "drop": each.drop.points}
            | {"risk": each.risk, "meets": self.goal.is_met_by(each), "chosen": each is self.best}
            for each in self.candidates
        ]

    def conclude(self) -> dict[str, Any]:
        """Make the folder an ordinary finished run. Only now is the test split read."""
        assert self.best
        self._promote(self.best)  # the time may have run out in the middle of that
        own = (self.folder / self.best.file).parent
        exported = {"model.onnx": self.best.checks, "baseline.onnx": self.candidates[0].checks}
        if self._held and self._held[0].folder == own:
            run, result = self._held
        else:
            run = self._run_of(self.best)
            result = cast(Compressed, run.compress(self.baseline))  # it finds its training done
        results = Results(run.experiment, self.folder, result.trainer, result.scheduler)
        results.exported = {file: [Check(**check) for check in checks] for file, checks in exported.items()}
        decision = asdict(self.best.drop) | {"max_drop": self.goal.max_drop}
        search = {"candidates": self.described(), "decision": decision, "notes": self.notes}
        report = results.conclude(self.baseline, result.model, None, search)
        self.discard_checkpoints()
        return report
