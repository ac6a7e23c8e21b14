"""Plots, drawn without pyplot so that no window or global state is involved."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Curves = Mapping[str, tuple[Sequence[float], Sequence[float]]]


def _text(label: str) -> str:
    """Escape a user's text, so that matplotlib neither reads `$` as math nor hides a label that starts with `_`."""
    return label.replace("$", r"\$").replace("_", " _", label.startswith("_"))


def new_plot(x_label: str, y_label: str, size: tuple[float, float] = (4.4, 3.0)) -> tuple[Figure, Axes]:
    figure = Figure(figsize=size)
    axes = figure.add_axes((0.16, 0.16, 0.81, 0.8))
    axes.set(xlabel=_text(x_label), ylabel=_text(y_label))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure, axes


def render(figure: Figure, kind: str) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about glyphs that the font lacks
        figure.savefig(content, format=kind, dpi=130, bbox_inches="tight" if kind == "png" else None)
    return content.getvalue()


def line_plot(curves: Curves, x_label: str, y_label: str, log_y: bool = False, large: bool = False) -> Figure:
    figure, axes = new_plot(x_label, y_label, (7.0, 4.6) if large else (4.4, 3.0))
    for index, (label, (x, y)) in enumerate(curves.items()):
        axes.plot(
            x, y, ["-", "--", ":", "-."][index // 10 % 4], marker="." if len(x) < 30 else None, label=_text(label)
        )
    if log_y:
        axes.set_yscale("log")
    if large:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8, ncols=1 + len(curves) // 25)
    elif len(curves) > 1:
        axes.legend(frameon=False)
    return figure


def front_plot(report: Mapping[str, Any]) -> Figure:
    """Plot the Pareto front of sparsity against the validation metric, with the kept and exported checkpoints."""
    figure, axes = new_plot("sparsity (%)", f"validation {report['metric']}")
    styles: list[tuple[str, list[Any], dict[str, Any]]] = [
        ("front", report["front"], {"marker": ".", "color": "C0"}),
        ("kept", report["best"], {"marker": "o", "color": "C1", "linestyle": "", "fillstyle": "none"}),
        ("exported", report["best"][:1], {"marker": "*", "color": "C3", "linestyle": "", "markersize": 12}),
    ]
    for label, entries, style in styles:
        axes.plot(
            [100 * entry["sparsity"] for entry in entries], [entry["metric"] for entry in entries], label=label, **style
        )
    axes.legend(frameon=False)
    return figure


def candidate_plots(report: Mapping[str, Any]) -> dict[str, Figure]:
    """Plot the candidates' metric against latency and against size, numbered as in the page's table."""
    figures = {}
    for key, unit, label in (("latency_ms", 1, "latency (ms)"), ("bytes", 1e6, "size (MB)")):
        numbered = enumerate(report.get("candidates") or (), 1)
        if not (shown := [(number, each) for number, each in numbered if None not in (each[key], each["metric"])]):
            continue
        figure, axes = new_plot(label, f"validation {report['metric']}")
        drawn = {}
        for number, each in shown:
            kind = "chosen" if each["chosen"] else "meets the limits" if each["meets"] else "misses them"
            style = {"chosen": "C3*", "meets the limits": "C0o", "misses them": "C7x"}[kind]
            point = each[key] / unit, each["metric"]
            (drawn[kind],) = axes.plot(*point, style, markersize=12 if each["chosen"] else 6)
            axes.annotate(str(number), point, xytext=(5, 4), textcoords="offset points", fontsize=8)
        axes.margins(0.12)
        axes.set_xlim(left=0)
        axes.legend(list(drawn.values()), list(drawn), fontsize=8)
        figures[f"By {label.split()[0]}"] = figure
    return figures


def size_plot(points: Sequence[tuple[str, float, float]], metric: str) -> Figure:
    figure, axes = new_plot("bytes", f"test {metric}", (7.0, 4.6))
    for label, size, value in points:
        axes.plot(size, value, "o", label=_text(label))
    axes.set_xscale("log")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
    return figure
