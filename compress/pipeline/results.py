"""Exporting a run's models, measuring the files, and writing the report."""

import filecmp
import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from compress.config.exporting import ExportSettings
from compress.core.files import write_file
from compress.core.inputs import batch_size, moved, values_per_input
from compress.core.state import is_quantized
from compress.data.text import write_tokenizer
from compress.distillation.policy import Distillation
from compress.exporting.exporter import ExportMismatch, deployable, serialize, write_checked
from compress.exporting.runtime import OnnxModel, cpu_name, latencies_ms, operator_counts, timing_runtime
from compress.exporting.verification import Check
from compress.graph.costs import layer_costs, model_sparsity, total_costs
from compress.pipeline.experiment import Experiment
from compress.pipeline.folder import REPORT_FORMAT
from compress.quantization.quantized import quantizers_of
from compress.reporting.diagnosis import SLOWER, warnings_for
from compress.reporting.examples import describe_answers, thumbnails
from compress.reporting.other_outputs import describe_other_outputs
from compress.reporting.page import write_page
from compress.reporting.usage import describe_usage
from compress.reporting.verdict import headline
from compress.training.metrics_log import read_metrics

log = logging.getLogger(__name__)


def latency_inputs(experiment: Experiment) -> Any:
    settings, values = experiment.recipe.export, values_per_input(experiment.example)
    usual = 4096 if experiment.recipe.task == "siren" else 64 if values <= 3 * 64 * 64 else 1
    usual = 1 if experiment.tokenizer_files else usual
    return moved(experiment.task.example(settings.batch or settings.latency_batch or usual), "cpu")


class Results:
    def __init__(self, experiment: Experiment, folder: Path, summary: dict[str, Any]) -> None:
        """`summary` has the report's keys about training."""
        self.experiment, self.task, self.folder, self.summary = experiment, experiment.task, folder, summary
        self.settings, self.example = experiment.recipe.export, moved(experiment.task.example(8), "cpu")
        self.notes: list[str] = list(summary["notes"])
        self.warnings: list[str] = []
        self.exported: dict[str, list[Check]] = {}
        """The checks of files that are in the folder already."""

    def conclude(
        self,
        baseline: nn.Module,
        compressed: nn.Module,
        control: nn.Module | None = None,
        lesson: Distillation | None = None,
        search: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """`lesson` is the policy that distilled the model. `search` has the `candidates` and `decision` of a search."""
        if not self.exported:
            log.info("Exporting and checking the ONNX files.")
        baseline, compressed = deployable(baseline, self.example), deployable(compressed, self.example)
        report = self._about_the_run()
        try:
            checks = self._export(compressed, "model.onnx", self.settings)
            checks += self._export(baseline, "baseline.onnx", self.settings.model_copy(update={"pack": False}))
        except ExportMismatch as mismatch:
            self._write_report(report | {"checks": [asdict(check) for check in mismatch.checks]})
            raise
        write_tokenizer(self.experiment.tokenizer_files, self.folder)
        inputs = latency_inputs(self.experiment)
        tokens = {"tokens": inputs["input_ids"].shape[1]} if self.experiment.tokenizer_files else {}
        files = [self.folder / "baseline.onnx", self.folder / "model.onnx"]
        is_unchanged = filecmp.cmp(files[0], files[1], shallow=False)  # Then two timings would only show their noise.
        times = latencies_ms(files[:1] if is_unchanged else files, inputs, settings=self.settings)
        times = [times[0], times[-1]]
        timing = {"threads": self.settings.latency_threads, "runtime": timing_runtime(self.settings.target)}
        exported = OnnxModel(self.folder / "model.onnx")
        before, after, comparison = self._compare(exported, is_unchanged)
        report |= {
            "checks": [asdict(check) for check in checks],
            "baseline": self._figures(baseline, "baseline.onnx", times[0], before),
            "compressed": self._figures(compressed, "model.onnx", times[1], after),
            "latency": {"batch_size": batch_size(inputs), **tokens, **timing, "cpu": cpu_name()},
            "layers": describe_layers(compressed, self.example),
            "usage": self._usage(exported),
            **comparison,
        }
        report["compressed"] |= self.task.conclude(exported, self.folder, report["compressed"]["bytes"])
        if is_quantized(compressed):
            report["quantization"] = self._about_quantization(compressed, report["layers"], times)
        if lesson:
            report["distillation"] = self._about_distillation(lesson, report["compressed"]["metric"], control)
        elif any(entry.distill for entry in self.experiment.recipe.policies):  # A search's teacher is the baseline.
            report["distillation"] = {
                "teacher": report["baseline"]["metric"],
                "student": report["compressed"]["metric"],
            }
        report |= (search or {}) | {"notes": self.notes}
        diagnosed = warnings_for(report, self.experiment.recipe)
        warnings = [*self.warnings, *diagnosed, *report.pop("hidden_damage", ())]
        report["is_poor"] = bool(diagnosed)
        report = {"headline": headline(report), "warnings": warnings + self.experiment.data_warnings} | report
        self._write_page(report)
        self._write_report(report)
        return report

    def _write_page(self, report: dict[str, Any]) -> None:
        metrics, recipe = read_metrics(self.folder / "metrics.jsonl"), self.experiment.recipe.as_yaml()
        changed = [example["position"] for example in report.get("changed", {}).get("examples", ())]
        pictures = self.task.pictures(self.folder), thumbnails(self.task, "test", changed)
        write_page(self.folder / "report.html", report, metrics, recipe, *pictures)

    def _write_report(self, report: dict[str, Any]) -> None:
        write_file(self.folder / "report.json", json.dumps(report, indent=1))

    def _export(self, model: nn.Module, file: str, settings: ExportSettings) -> list[Check]:
        path = self.folder / file
        checks = self.exported.get(file) or write_checked(model, self.example, path, settings, self.task.metadata())
        return [Check(f"{file}: {check.name}", check.passed, check.detail) for check in checks]

    def _compare(
        self, exported: OnnxModel, is_unchanged: bool
    ) -> tuple[dict[str, float], dict[str, float], dict[str, Any]]:
        """The baseline's metrics, the file's, and how the two differ. Each file passes over the test split once."""
        task, has_baseline = self.task, self.experiment.has_baseline
        baseline = OnnxModel(self.folder / "baseline.onnx") if has_baseline or not task.has_targets else None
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
        if baseline and has_baseline and not is_unchanged and evaluation.metric in (None, evaluation.answer):
            for key, sentence in describe_other_outputs(evaluation, baseline, exported).items():
                comparison[key] = [*comparison.get(key, ()), sentence]
        return was, now, comparison

    def _usage(self, exported: OnnxModel) -> dict[str, Any]:
        return describe_usage(
            exported, self.example, self.task.metadata() if self.task.keeps_inputs else {}, self.task.answer
        )

    def _figures(self, model: nn.Module, file: str, latency: float, metrics: dict[str, float]) -> dict[str, Any]:
        metrics = {name: _rounded(value) for name, value in metrics.items()}
        size = (self.folder / file).stat().st_size
        figures = {"metric": metrics.get(self.task.metric), "bytes": size, "latency_ms": latency}
        return {**figures, **total_costs(model, self.example), "sparsity": model_sparsity(model), **metrics}

    def _about_the_run(self) -> dict[str, Any]:
        return {
            "format": REPORT_FORMAT,
            "name": self.folder.resolve().name,
            "data": self.task.settings.path or self.task.settings.name,
            "answer": self.task.answer.kind,
            "metric": self.task.metric,
            "higher_is_better": self.task.higher_is_better,
        } | self.summary

    def _about_quantization(self, model: nn.Module, layers: list[dict[str, Any]], times: list[float]) -> dict[str, Any]:
        operators = operator_counts(self.folder / "model.onnx")
        if 0.95 < times[1] / times[0] < SLOWER:  # beyond that it is a warning
            converts = "converting between types costs what integers save"
            why = converts if operators["integer"] else "no operator runs in integers"
            timing = f"{times[1]:.3g} ms against {times[0]:.3g} ms"
            self.notes.append(f"int8 is not faster here: {timing}, as {why}.")
        return {
            "target": quantizers_of(model).placement["target"],
            "integer_operators": operators["integer"],
            "float_operators": operators["float"],
            "float_layers": [layer["name"] for layer in layers if layer["bits"] == 32],
        }

    def _about_distillation(self, lesson: Distillation, student: float, control: nn.Module | None) -> dict[str, Any]:
        teacher = self.task.evaluate(lesson.teacher_outputs, "test")[self.task.metric]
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
