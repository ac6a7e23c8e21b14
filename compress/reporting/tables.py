"""Plans and results as text."""

import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from compress.config.times import Timeline
from compress.reporting.comparison import COMPARISON_HEADER, Rows, comparison_rows, latency_method
from compress.reporting.verdict import decision_lines, headline

if TYPE_CHECKING:
    from compress.core.policy import Policy
    from compress.training.profiling import Profile


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], left: int = 1) -> str:
    """Format a text table whose first `left` columns are aligned left, and the others right."""
    cells = [[show(cell) for cell in row] for row in rows]
    alignment = ["left" if index < left else "right" for index in range(len(header))]
    return tabulate(cells, header, disable_numparse=True, colalign=alignment if cells else None)


def show(value: Any) -> str:
    """Format a value for a table cell."""
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)


def plan_text(policies: Sequence["Policy"], timeline: Timeline) -> str:
    length = f"{timeline.epochs:,} epochs of {timeline.steps_per_epoch:,} steps"
    lines = [f"{length}:" if policies else f"{length}, with no schedule."]
    for number, policy in enumerate(policies):
        plan = policy.plan
        details = [_when(policy, timeline), *([f"on {', '.join(plan.tensors)}"] if plan.tensors else []), *plan.notes]
        details += [f"pinned: {name}: {reason}" for name, reason in plan.pinned.items()]
        lines.append(f"  {number}. {plan.action}")
        lines += [
            textwrap.fill(detail, 118, initial_indent=" " * 5, subsequent_indent=" " * 7, break_on_hyphens=False)
            for detail in details
        ]
    return "\n".join(lines)


def _when(policy: "Policy", timeline: Timeline) -> str:
    window = policy.window
    if policy.after_training:
        return "once, after training"
    if policy.idle_between_updates and window.last_update == window.start:
        return f"once, at epoch {timeline.epoch(window.start)} (step {window.start:,})"
    epochs = f"from epoch {timeline.epoch(window.start)} to {timeline.epoch(window.end)}"
    span = f"{epochs} (steps {window.start:,} to {window.end:,})"
    if window.last_update == window.start:
        return span
    interval = "every step" if window.every == 1 else f"every {window.every:,} steps"
    return f"{span}, updating {interval} until step {window.last_update:,}"


def layer_rows(layers: Sequence[Mapping[str, Any]], shows_zeros: bool = True) -> tuple[list[str], Rows]:
    columns: dict[str, Callable[[Mapping[str, Any]], str]] = {
        "layer": lambda layer: layer["name"],
        "shape": lambda layer: "×".join(map(str, layer["shape"])),
        "parameters": lambda layer: show(layer["params"]),
    }
    if shows_zeros:
        columns["zeros"] = lambda layer: f"{layer['sparsity']:.2%}"
    columns["MACs"] = lambda layer: f"{layer['macs']:,}"
    if any(layer["bits"] < 32 for layer in layers):
        columns["bits"] = lambda layer: show(layer["bits"])
        columns["signal/noise (dB)"] = lambda layer: show(layer["error_db"])
    return list(columns), [[cell(layer) for cell in columns.values()] for layer in layers]


def findings(report: Mapping[str, Any], detailed: bool = True) -> list[str]:
    """Return what a reader should know beyond the table. With `detailed`, operators and layers are listed."""
    training, checks = report["training"], f"{len(report['checks'])} checks passed"
    outcome = f"All {checks}."
    if report.get("is_poor", report.get("warnings")):
        outcome = (
            f"The {checks}, but they show only that the export is correct. They don't judge its accuracy, "
            f"size or speed: see the warning {'above' if detailed else 'below'}."
        )
    if training["epochs"] and "decision" not in report:
        outcome = f"Exported epoch {report['best'][0]['epoch']}, chosen on the validation split. {outcome}"
    lines = [*decision_lines(report), *report.get("findings", ()), outcome, latency_method(report)]
    has_clear_gain = ((report.get("drop") or {}).get("high") or 0) < 0
    if training["epochs"] and has_clear_gain:
        lines.append("The compressed model has trained for longer than the baseline, which may explain its gain.")
    lines += float16_findings(report)
    if training["epochs"]:
        lines.append(f"Trained on {training['device']} at {show(training['images_per_second'])} examples a second.")
    if training.get("steps"):
        parts = ("compute", "compression", "communication")
        split = ", ".join(f"{part} {training[f'{part}_seconds']:.1f} s" for part in parts)
        sent = training["bytes_sent"] / training["steps"]
        lines.append(f"{training['workers']} workers: {split}. Each sent {sent:,.0f} bytes a step.")
    if figures := report.get("distillation"):
        names = {"teacher": "teacher", "student": "distilled student", "control": "student trained alone"}
        scores = ", ".join(f"{names[key]} {show(value)}" for key, value in figures.items())
        lines.append(f"Test {report['metric']}: {scores}.")
    if detailed and (facts := report.get("quantization")):
        integer, floating = _tally(facts["integer_operators"]), _tally(facts["float_operators"])
        lines.append(f"Operators that ONNX Runtime runs in integers: {integer}. In float: {floating}.")
        if facts["float_layers"]:
            lines.append(f"Layers with float weights: {', '.join(facts['float_layers'])}.")
    return [*lines, *report["notes"]]


def float16_findings(report: Mapping[str, Any]) -> list[str]:
    if "float32_operators" not in report:
        return []
    return [
        "The file computes in float16. Operators that stay in float32, as their values leave float16's range: "
        f"{_tally(report['float32_operators'])}. It was scored and timed on a CPU, which computes most float16 "
        "operators in float32, so check it on your GPU too."
    ]


def _tally(counts: Mapping[str, int]) -> str:
    each = ", ".join(f"{count} {name}" for name, count in counts.items())
    return f"{sum(counts.values())} ({each})" if len(counts) > 1 else each or "none"


def report_text(report: Mapping[str, Any], *remarks: str) -> str:
    """Return the text that ends a run in the terminal: the findings and remarks, a short table, and the verdict."""
    warnings = [f"Warning: {warning}" for warning in report.get("warnings", ())]
    parts = [
        "\n".join([*findings(report, detailed=False), *remarks]),
        table(COMPARISON_HEADER, comparison_rows(report)),
        "\n".join([headline(report), *warnings]),
    ]
    return "\n\n".join(parts)


def summary_text(layers: Sequence[Mapping[str, Any]], sparsity: float) -> str:
    header, rows = layer_rows(layers)
    total = ["total", "", sum(layer["params"] for layer in layers), "", sum(layer["macs"] for layer in layers)]
    listed = table(header, [*rows, total + [""] * (len(header) - len(total))], left=2)
    return f"{listed}\nThe sparsity is {sparsity:.2%}: that share of the original weights is zero or removed."


def profile_text(profile: "Profile", workers: int) -> str:
    total, names = sum(profile.phases.values()), {"data": "data wait"}
    rows = [[names.get(name, name), f"{1000 * s:.3f}", f"{s / total:.0%}"] for name, s in profile.phases.items()]
    lines = [
        table(["phase", "ms a step", "share"], rows),
        f"\nA step takes {1000 * profile.step_seconds:.3g} ms and an epoch {profile.epoch_seconds:.3g} s: "
        f"{profile.examples_per_second:,.0f} examples a second.",
        f"Peak memory: {profile.peak_bytes / 2**20:,.0f} MB, net of imports.",
    ]
    if profile.busy_share is not None:
        peak = (profile.device_peak_bytes or 0) / 2**20
        lines.append(f"The GPU is busy {profile.busy_share:.0%} of the time, with a peak of {peak:,.0f} MB.")
    if profile.bytes_sent is not None:
        lines.append(f"Each of the {workers} workers sends {profile.bytes_sent:,.0f} bytes a step.")
    return "\n".join(lines)


def arrangements_text(profiles: Iterable[tuple[str, "Profile"]]) -> str:
    rows = [
        [name, 1000 * p.step_seconds, p.examples_per_second, (p.device_peak_bytes or p.peak_bytes) / 2**20]
        for name, p in profiles
    ]
    return table(["arrangement", "ms a step", "examples a second", "peak MB"], rows)
