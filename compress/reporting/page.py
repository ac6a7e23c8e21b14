"""Writing report.html, a single self-contained page."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from compress.core.files import write_file
from compress.reporting import comparison, plots, tables
from compress.reporting.verdict import headline

Lines = Sequence[Mapping[str, Any]]


def write_page(
    path: Path,
    report: Mapping[str, Any],
    metrics: Lines,
    recipe: str,
    pictures: Mapping[str, bytes],
    thumbnails: Sequence[bytes] = (),
) -> None:
    figures, metric, is_pruned = {}, report["metric"], comparison.is_pruned(report)
    was_trained = any("loss" in line for line in metrics)
    for key, caption in (("loss", "Training loss"), (metric, f"Validation {metric}"), ("sparsity", "Sparsity")):
        curves = _curves(metrics, key)
        if (
            (key != "sparsity" or is_pruned)
            and was_trained
            and any(values := [value for _, ys in curves.values() for value in ys])
        ):
            spans_decades = key == "loss" and 0 < 20 * min(values) < max(values)
            figures[caption] = plots.line_plot(curves, "epoch", key, log_y=spans_decades)
    if "Sparsity" in figures:
        figures["Sparsity against the metric"] = plots.front_plot(report)
    layer_header, layers = tables.layer_rows(report["layers"], is_pruned)
    classes = [row for row in report.get("classes", ()) if row["examples"] != 1]  # One example gives no recall.
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"), autoescape=True)
    page = template.render(
        report=report,
        headline=headline(report),
        comparison=(comparison.COMPARISON_HEADER, comparison.comparison_rows(report, detailed=True)),
        is_pruned=is_pruned,
        findings=tables.findings(report),
        figures=_drawn(figures),
        candidates=report.get("candidates") and comparison.candidate_rows(report),
        candidate_figures=_drawn(plots.candidate_plots(report)),
        classes=sorted(classes, key=lambda row: row["compressed"] - (row["baseline"] or 0)),
        thumbnails=[_inline(content, "png") for content in thumbnails],
        pictures={caption: _inline(content, "png") for caption, content in pictures.items()},
        layer_header=layer_header,
        layers=zip(layers, report["layers"], strict=True),
        recipe=recipe,
        show=tables.show,
    )
    write_file(path, page)


def _curves(metrics: Lines, key: str) -> dict[str, tuple[list[float], list[float]]]:
    curves: dict[str, tuple[list[float], list[float]]] = {}
    for line in metrics:
        if key in line:
            epochs, values = curves.setdefault(line["stage"], ([], []))
            epochs.append(line["epoch"])
            values.append(line[key])
    return curves


def _drawn(figures: Mapping[str, Any]) -> dict[str, str]:
    return {caption: _inline(plots.render(figure, "svg"), "svg+xml") for caption, figure in figures.items()}


def _inline(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
