"""Exporting a run's models, measuring the files, and writing the report."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from compress.config.answer import GENERATED_KINDS
from compress.config.exporting import ExportSettings
from compress.config.models import HUB
from compress.core.bundle import bundle_bytes, is_same_bundle, onnx_files
from compress.core.files import write_file
from compress.core.generators import generates
from compress.core.heap import collect_garbage, release_freed_memory
from compress.core.inputs import moved
from compress.core.state import is_quantized
from compress.data.text import write_tokenizer
from compress.deploying.folder import Deployment
from compress.distillation.policy import Distillation
from compress.exporting.cached_files import DecoderFile, open_file
from compress.exporting.exporter import ExportMismatch, deployable, serialize, with_cache_settled, write_checked
from compress.exporting.float16 import KEPT_KEY
from compress.exporting.runtime import OnnxModel, operator_counts
from compress.exporting.verification import Check
from compress.graph.costs import layer_costs, model_sparsity, total_costs
from compress.pipeline.baseline_check import check_baseline, copy_original
from compress.pipeline.experiment import Experiment
from compress.pipeline.folder import DEPLOY, REPORT_FORMAT
from compress.pipeline.latency import measure_latency
from compress.pipeline.usage_check import check_usage
from compress.quantization.quantized import quantizers_of
from compress.reporting.batch_dependence import describe_batch_dependence
from compress.reporting.continuations import describe_continuations
from compress.reporting.diagnosis import SLOWER, warnings_for
from compress.reporting.examples import describe_answers, thumbnails
from compress.reporting.other_outputs import describe_other_outputs
from compress.reporting.page import write_page
from compress.reporting.titles import data_title, model_title
from compress.reporting.usage import Layout, describe_usage
from compress.reporting.verdict import headline
from compress.training.metrics_log import read_metrics

log = logging.getLogger(__name__)


class Results:
    """Exports and measures a run's models, and writes its report and deploy/."""

    def __init__(self, experiment: Experiment, folder: Path, summary: dict[str, Any]) -> None:
        """`summary` has the report's keys about training."""
        self.experiment, self.task, self.folder, self.summary = experiment, experiment.task, folder, summary
        self.settings, self.example = experiment.recipe.export, moved(experiment.task.example(8), "cpu")
        self.notes: list[str] = list(summary["notes"])
        self.warnings: list[str] = []
        self._notes_for_users: list[str] = []
        """The notes that whoever uses the file needs too."""
        self.exported: dict[str, list[Check]] = {}
        """The checks of files that are in the folder already."""
        self.plain_int8: Path | None = None
        """A search's first int8 file, which is timed beside the result."""

    def conclude(
        self,
        baseline: nn.Module,
        compressed: nn.Module,
        control: nn.Module | None = None,
        distillation: Distillation | None = None,
        search: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Export, evaluate and time both models, then write the report and return it.

        `distillation` is the policy that distilled the model. `search` has the `candidates` and `decision` of a search.
        """
        if not self.exported:
            log.info("Exporting and checking the ONNX files.")
        baseline, compressed = deployable(baseline, self.example), deployable(compressed, self.example)
        self.settings = with_cache_settled(self.settings, compressed, self.example, self.task.answer.kind)
        if generates(compressed) and self.task.answer.kind in GENERATED_KINDS and not self.settings.cache:
            self._notes_for_users.append(
                "The file has no KV cache. Its latency is that of one pass over a text, not of generating a token."
            )
        report = self._about_the_run(baseline)
        try:
            checks = self._export(compressed, "model.onnx", self.settings)
            checks += self._export(baseline, "baseline.onnx", self.settings.for_baseline())
        except ExportMismatch as mismatch:
            self._write_report(report | {"checks": [asdict(check) for check in mismatch.checks]})
            raise
        write_tokenizer(self.experiment.tokenizer_files, self.folder)
        is_unchanged = is_same_bundle(self.folder / "baseline.onnx", self.folder / "model.onnx")
        exported = open_file(self.folder / "model.onnx")
        times, latency = self._time(exported, is_unchanged)
        before, after, comparison = self._compare(exported, is_unchanged)
        report |= {
            "checks": [asdict(check) for check in checks],
            "baseline": self._figures(baseline, "baseline.onnx", times["baseline"], before),
            "compressed": self._figures(compressed, "model.onnx", times["compressed"], after),
            "is_unchanged": is_unchanged,
            "latency": latency,
            "layers": describe_layers(compressed, self.example),
            **comparison,
        }
        report["compressed"] |= self.task.conclude(exported, self.folder, report["compressed"]["bytes"])
        if is_quantized(compressed):
            report["quantization"] = self._about_quantization(compressed, exported, report)
        if (kept := exported.metadata(KEPT_KEY)) is not None:
            report["float32_operators"] = kept
        if distillation:
            report["distillation"] = self._about_distillation(distillation, report["compressed"]["metric"], control)
        elif any(entry.distill for entry in self.experiment.recipe.policies):  # A search's teacher is the baseline.
            report["distillation"] = {
                "teacher": report["baseline"]["metric"],
                "student": report["compressed"]["metric"],
            }
        report |= (search or {}) | {"notes": self.notes + self._notes_for_users}
        if search:
            report["candidates"] = self._retimed(search["candidates"], times)
        diagnosed = warnings_for(report, self.experiment.recipe)
        report["is_poor"] = bool(diagnosed)
        diagnosed += [*report.pop("hidden_damage", ()), *self.experiment.data_warnings]
        self._deploy(baseline, exported, report, diagnosed)
        report = {"headline": headline(report), "warnings": self.warnings + diagnosed} | report
        self._write_page(report)
        self._write_report(report)
        return report

    def _time(self, exported: OnnxModel, is_unchanged: bool) -> tuple[dict[str, float], dict[str, Any]]:
        """Time the files. An unchanged model is timed once, since two timings would differ only by noise."""
        files = {"baseline": self.folder / "baseline.onnx"}
        files["compressed"] = files["baseline"] if is_unchanged else self.folder / "model.onnx"
        if self.plain_int8:
            files["plain_int8"] = self.plain_int8
        return measure_latency(
            self.experiment, self.settings, files, any("length" in each.shape for each in exported.inputs)
        )

    def _retimed(self, candidates: list[dict[str, Any]], times: dict[str, float]) -> list[dict[str, Any]]:
        """Give the files that were timed again their new latencies. The others keep their ratio to the chosen one."""
        chosen = next(each for each in candidates if each["chosen"])
        known = {candidates[0]["file"]: times["baseline"], chosen["file"]: times["compressed"]}
        if self.plain_int8:
            known[self.plain_int8.relative_to(self.folder).as_posix()] = times["plain_int8"]
        scale = times["compressed"] / chosen["latency_ms"]
        return [each | {"latency_ms": known.get(each["file"], scale * each["latency_ms"])} for each in candidates]

    def _deploy(self, baseline: nn.Module, exported: OnnxModel, report: dict[str, Any], warnings: list[str]) -> None:
        """Write deploy/, add the usage code to the report, and check that code by running it."""
        task, folder, name = self.task, self.folder / DEPLOY, self.experiment.initial.name
        about = task.metadata() if task.keeps_inputs else {}
        deployment = Deployment(baseline, name, self.example, about, task.answer, self.experiment.tokenizer_files)
        collect_garbage()
        shipped = deployment.write_model(self.folder / "model.onnx", folder)
        layout = Layout(processor=DEPLOY if deployment.has_processor else None)
        report["usage"] = describe_usage(exported, self.example, about, task.answer, layout)
        exported.unload()
        release_freed_memory()  # The usage code loads the float file once more.
        check = check_usage(self.folder, (report["usage"]["code"], shipped["code"]), baseline, task, self.example)
        if check.passed:
            report["checks"].append(asdict(check))
        else:
            warnings.append(
                f"The usage code does not give the original's answer ({check.detail}). The file has passed its own "
                "checks, so prepare its inputs and read its outputs as you do for the original."
            )
        report["card"] = {"warnings": warnings, "notes": self._notes_for_users}
        deployment.write_card(folder, shipped, report)

    def _write_page(self, report: dict[str, Any]) -> None:
        metrics, recipe = read_metrics(self.folder / "metrics.jsonl"), self.experiment.recipe.as_yaml()
        changed = report.get("changed", {}).get("examples", [])
        pictures = self.task.pictures(self.folder), thumbnails(self.task, "test", changed)
        write_page(self.folder / "report.html", report, metrics, recipe, *pictures)

    def _write_report(self, report: dict[str, Any]) -> None:
        write_file(self.folder / "report.json", json.dumps(report, indent=1))

    def _export(self, model: nn.Module, file: str, settings: ExportSettings) -> list[Check]:
        path = self.folder / file
        checks = self.exported.get(file) or (file == "baseline.onnx" and copy_original(model, path, self.task))
        checks = checks or write_checked(
            model, self.example, path, settings, self.task.metadata(), calibration=self.task.calibration_inputs()
        )
        if file == "baseline.onnx" and file not in self.exported:
            checks += self._compare_with_published(path)
        return [Check(f"{file}: {check.name}", check.passed, check.detail) for check in checks]

    def _compare_with_published(self, baseline: Path) -> list[Check]:
        """Check a hub model's float file against the model as its library loads it, unless it was trained here."""
        initial = self.experiment.initial
        if initial.original is None or not initial.name.startswith(HUB) or self.experiment.recipe.pretrain:
            return []
        return [check_baseline(baseline, initial.original(), self.task)]

    def _compare(
        self, exported: OnnxModel, is_unchanged: bool
    ) -> tuple[dict[str, float], dict[str, float], dict[str, Any]]:
        """Return the baseline's metrics, the file's, and their comparison. Each file runs over the test split once."""
        task, has_baseline = self.task, self.experiment.has_baseline
        baseline = open_file(self.folder / "baseline.onnx") if has_baseline or not task.has_targets else None
        evaluation = task.comparison(baseline, "test")
        before = evaluation.baseline if has_baseline else None
        after = before if before is not None and is_unchanged else evaluation.run(exported)
        judge = evaluation.metric or evaluation.answer
        figures = [{} if rows is None else evaluation.figures(rows) for rows in (before, after)]
        was, now = ({name: float(value) for name, value in each.items()} for each in figures)
        comparison: dict[str, Any] = {
            "examples": len(after),
            "counted": evaluation.answer.row_name,
            "unit": judge.unit,
            "usual_bound": judge.default_bound(was.get(task.metric) if task.has_targets else None),
            "drop": None if before is None else asdict(evaluation.compare(before, after)),
        }
        comparison |= describe_answers(task, evaluation, before, after)
        if isinstance(baseline, DecoderFile) and isinstance(exported, DecoderFile):
            comparison["continuations"] = describe_continuations(task, baseline, exported)
        if baseline and has_baseline and not is_unchanged and evaluation.metric in (None, evaluation.answer):
            for key, sentence in describe_other_outputs(evaluation, baseline, exported).items():
                comparison[key] = [*comparison.get(key, ()), sentence]
        return was, now, comparison

    def _figures(self, model: nn.Module, file: str, latency: float, metrics: dict[str, float]) -> dict[str, Any]:
        metrics = {name: _rounded(value) for name, value in metrics.items()}
        size = bundle_bytes(self.folder / file)
        figures = {"metric": metrics.get(self.task.metric), "bytes": size, "latency_ms": latency}
        return {**figures, **total_costs(model, self.example), "sparsity": model_sparsity(model), **metrics}

    def _about_the_run(self, baseline: nn.Module) -> dict[str, Any]:
        return {
            "format": REPORT_FORMAT,
            "name": self.folder.resolve().name,
            "data": self.task.settings.path or self.task.settings.name,
            "title": f"{model_title(self.experiment.initial.name, baseline)} on {data_title(self.task.settings)}",
            "is_pruned": any(entry.removes_weights for entry in self.experiment.recipe.policies),
            "precision": self.settings.precision,
            "answer": self.task.answer.kind,
            "metric": self.task.metric,
            "higher_is_better": self.task.higher_is_better,
        } | self.summary

    def _about_quantization(self, model: nn.Module, exported: OnnxModel, report: dict[str, Any]) -> dict[str, Any]:
        operators, layers = operator_counts(*onnx_files(self.folder / "model.onnx")), report["layers"]
        if any(layer.dynamic for layer in quantizers_of(model).layers) and hasattr(self.task, "data"):
            self._notes_for_users += describe_batch_dependence(exported, self.task)
        share_of_time = report["compressed"]["latency_ms"] / report["baseline"]["latency_ms"]
        if 0.95 < share_of_time < SLOWER:  # Beyond that, it is a warning.
            converts = "converting between float and int8 takes as much time as int8 saves"
            why = converts if operators["integer"] else "no operator runs in integers"
            self.notes.append(f"int8 is not faster here, as {why}.")
        return {
            "target": quantizers_of(model).placement["target"],
            "integer_operators": operators["integer"],
            "float_operators": operators["float"],
            "float_layers": [layer["name"] for layer in layers if layer["bits"] == 32],
        }

    def _about_distillation(
        self, distillation: Distillation, student: float, control: nn.Module | None
    ) -> dict[str, Any]:
        teacher = self.task.evaluate(distillation.teacher_outputs, "test")[self.task.metric]
        figures = {"teacher": round(float(teacher), 4), "student": student}
        if control:
            content = serialize(deployable(control, self.example), self.example, self.settings, {})
            figures["control"] = _rounded(float(self.task.evaluate(OnnxModel(content), "test")[self.task.metric]))
        return figures


def _rounded(value: float) -> float:
    return round(value, 6 if abs(value) < 1 else 4)


def describe_layers(model: nn.Module, example: Any) -> list[dict[str, Any]]:
    quantized = {layer.name: layer for layer in quantizers_of(model).layers} if is_quantized(model) else {}
    rows = []
    for cost in layer_costs(model, example):
        layer = quantized.get(cost.name)
        precision = {"bits": layer.grid.bits if layer else 32, "error_db": layer and round(float(layer.error_db), 1)}
        rows.append(asdict(cost) | {"sparsity": cost.sparsity} | precision)
    return rows
