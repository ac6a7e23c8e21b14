"""A result in plain words: what was gained, at what cost, and how sure that is."""

import math
from collections.abc import Callable, Mapping
from typing import Any

Report = Mapping[str, Any]
_UNITS = {
    "top1": "points of top-1 accuracy",
    "miou": "points of mean IoU",
    "psnr": "dB of PSNR",
    "rmse": "in RMSE",
    "estimated": "points of accuracy",
    "cosine": "points of cosine similarity to the baseline's outputs",
}
"""The fallback units for reports of earlier releases, which have no `unit`."""
_MOST_DECIMALS = 6


def amount(value: float) -> str:
    """Format a number with two or three significant digits, or as a whole number from 100 up."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value + 0.0:.{3 if abs(value) >= 1 else 2}g}"


def drop_formatter(drop: Report) -> Callable[[float], str]:
    """Return a function that formats a number with as many decimals as the drop's confidence interval supports.

    It rounds at the first significant digit of the interval's half-width, or at the second if the first is a 1 or a 2.
    A half-width under 10 keeps at least one decimal, since whole points can't be compared with a bound of 1.
    """
    if drop["low"] is None or not 0 < (half_width := (drop["high"] - drop["low"]) / 2) < math.inf:
        return amount
    decimals = min(max(int(half_width < 10), -math.floor(math.log10(half_width / 3))), _MOST_DECIMALS)
    return lambda value: f"{round(value, decimals) + 0.0:,.{decimals}f}"


def headline(report: Report) -> str:
    """Return one sentence that says how much faster and smaller the file is, and how its metric has changed."""
    before, after, drop = report["baseline"], report["compressed"], report.get("drop")
    changes = []
    for key, better, worse, same in (
        ("latency_ms", "faster", "slower", "no faster"),
        ("bytes", "smaller", "larger", "no smaller"),
    ):
        if key == "latency_ms" and report.get("precision") == "float16":
            continue  # A CPU's timing says nothing about the GPU that the file is for.
        factor = max(before[key], after[key]) / min(before[key], after[key])
        changes.append(f"{factor:.1f}× {better if after[key] < before[key] else worse}" if factor >= 1.05 else same)
    lead = (
        f"The file is {' and '.join(changes)} than the {'untrained model' if before['metric'] is None else 'baseline'}"
    )
    if drop and report.get("is_unchanged"):
        return f"{lead}: it is the same file."
    if drop:
        return f"{lead}, and {_cost(report, drop, 'test')}."
    where = _examples(report, report["examples"], "test") if "examples" in report else "the test split"
    return f"{lead}, and its {report['metric']} is {after['metric']:.4g} on {where}."


def _examples(report: Report, count: int, split: str) -> str:
    counted = report.get("counted", "pixels" if report["metric"] == "psnr" else "examples")
    if counted == "pixels":
        return f"{count:,} pixels"
    singular = "query" if counted == "queries" else counted.removesuffix("s")
    return f"{count:,} {split} {singular if count == 1 else counted}"


def _cost(report: Report, drop: Report, split: str) -> str:
    kind, points = drop["kind"], drop["points"]
    unit = report.get("unit") or _UNITS.get(report["metric"] if kind == "measured" else kind, f"in {report['metric']}")
    shown = drop_formatter(drop)
    points = points if shown(abs(points)).strip("0.") else 0  # A change that rounds to 0 is not called a gain.
    unit = unit.replace("points", "point") if shown(abs(points)) == "1" else unit
    sign = -1 if points < 0 else 1  # A gain and its interval are shown with the sign flipped.
    if unit.startswith(("point", "dB")):
        verb = "gains" if points < 0 else "loses"
    else:
        verb = "changes by" if points == 0 else "improves by" if points < 0 else "worsens by"
    size = f"{shown(abs(points))}{'' if unit.startswith('%') else ' '}{unit}"
    cost = f"{verb} {'an estimated ' if kind == 'estimated' else ''}{size}"
    if drop["low"] is not None:
        low, high = sorted(sign * drop[key] for key in ("low", "high"))
        cost += f" (95% interval {shown(low)} to {shown(high)})"
    how = {"measured": "measured on", "estimated": "judged against the baseline's answers on", "cosine": "on"}[kind]
    unlabelled = "" if kind == "measured" else " without labels"
    return f"{cost}, {how} {_examples(report, drop['examples'], split)}{unlabelled}"


def decision_lines(report: Report) -> list[str]:
    """Return sentences on the validation drop by which the file was chosen, and whether it proves the bound."""
    if not (decision := report.get("decision")):
        return []
    bound, low, high = decision.get("max_drop"), decision["low"], decision["high"]
    allowed = "" if bound is None else f" The search allowed a drop of at most {amount(bound)}."
    cost = _cost(report, decision, "validation")
    lines = [f"This file was chosen on the validation split, where it {cost}.{allowed}"]
    if bound is not None and high is not None and low <= bound < high:
        lines.append(
            f"With {_examples(report, decision['examples'], 'validation')}, the measurement is too uncertain to rule "
            f"out a drop above {amount(bound)}: the true drop may be as large as {drop_formatter(decision)(high)}. "
            "More validation data would narrow the interval."
        )
    return lines
