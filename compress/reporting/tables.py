"""Plans and results as text."""

import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from compress.config.times import Timeline
from compress.reporting.verdict import decision_lines, headline

if TYPE_CHECKING:
    from compress.core.policy import Policy
    from compress.training.profiling import Profile

Rows = list[list[str]]
_FIGURES: list[tuple[str, str, Callable[[Any], str]]] = [
    ("top5", "top5", "{:.2f}".format),
    ("exact_match", "exact match", "{:.2f}".format),
    ("kl", "KL divergence", "{:.4f}".format),
    ("mae", "MAE", "{:.4g}".format),
    ("cosine", "cosine", "{:.5f}".format),
    ("neighbours", "of 10 neighbours kept", "{:.2f}".format),
    ("mse", "MSE", "{:.3g}".format),
    ("ssim", "SSIM", "{:.4f}".format),
    ("bpp", "bits a pixel", "{:.3f}".format),
    ("sparsity", "sparsity", "{:.2%}".format),
    ("params", "parameters", "{:,}".format),
    ("nonzeros", "non-zeros", "{:,}".format),
    ("macs", "MACs", "{:,}".format),
    ("bytes", "bytes", "{:,}".format),
    ("latency_ms", "latency (ms)", "{:.3g}".format),
]


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], left: int = 1) -> str:
    cells = [[show(cell) for cell in row] for row in rows]
    alignment = ["left" if index < left else "right" for index in range(len(header))]
    return tabulate(cells, header, disable_numparse=True, colalign=alignment if cells else None)


def show(value: Any) -> str:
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
    return f"{span}, every {window.every:,} steps, last at step {window.last_update:,}"


def comparison_rows(report: Mapping[str, Any]) -> Rows:
    before, after = report["baseline"], report["compressed"]
    change = "" if before["metric"] is None else f"{after['metric'] - before['metric']:+.3g}"
    rows = [[f"{report['metric']} (test)", show(before["metric"]), show(after["metric"]), change]]
    for key, name, shown in _FIGURES:
        if key in after and key != report["metric"]:
            is_cost = key in ("params", "nonzeros", "macs", "bytes", "latency_ms") and after[key]
            gain = f"{before[key] / after[key]:.1f}×" if is_cost else ""
            rows.append([name, shown(before[key]) if key in before else "-", shown(after[key]), gain])
    return rows


def layer_rows(layers: Sequence[Mapping[str, Any]]) -> tuple[list[str], Rows]:
    quantized = any(layer["bits"] < 32 for layer in layers)
    rows = []
    for layer in layers:
        sizes = [show(layer["params"]), f"{layer['sparsity']:.2%}", f"{layer['macs']:,}"]
        precision = [show(layer["bits"]), show(layer["error_db"])] if quantized else []
        rows.append([layer["name"], "×".join(map(str, layer["shape"])), *sizes, *precision])
    return ["layer", "shape", "parameters", "zeros", "MACs", *["bits", "signal/noise (dB)"] * quantized], rows


def findings(report: Mapping[str, Any]) -> list[str]:
    """What a reader should know beyond the table, a sentence each."""
    latency, training, best = report["latency"], report["training"], report["best"][0]
    batch = f"{latency['batch_size']} of {latency['tokens']} tokens" if "tokens" in latency else latency["batch_size"]
    threads = "1 thread" if latency["threads"] == 1 else f"{latency['threads']} threads"
    checks = f"{len(report['checks'])} checks passed"
    only = f"Its {checks}, which shows only that the file matches the model: see the warning."
    exported = f"Exported epoch {best['epoch']}, chosen on the validation split. " * ("decision" not in report)
    lines = [
        *decision_lines(report),
        *report.get("findings", ()),
        exported + (only if report.get("is_poor", report.get("warnings")) else f"All {checks}."),
        f"Latency: batch {batch}, {threads}, {latency.get('runtime', 'ONNX Runtime')} on {latency['cpu']}.",
    ]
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
    if facts := report.get("quantization"):
        integer, floating = _tally(facts["integer_operators"]), _tally(facts["float_operators"])
        lines.append(f"Operators that ONNX Runtime runs in integers: {integer}. In float: {floating}.")
        if facts["float_layers"]:
            lines.append(f"Layers with float weights: {', '.join(facts['float_layers'])}.")
    return [*lines, *report["notes"]]


def _tally(counts: Mapping[str, int]) -> str:
    each = ", ".join(f"{count} {name}" for name, count in counts.items())
    return f"{sum(counts.values())} ({each})" if counts else "none"


def report_text(report: Mapping[str, Any]) -> str:
    parts = [table(*layer_rows(report["layers"]), left=2)] if "quantization" in report else []
    if report.get("candidates"):
        parts.append(table(*candidate_rows(report)))
    parts += [table(["", "baseline", "compressed", "gain"], comparison_rows(report)), "\n".join(findings(report))]
    warnings = [f"Warning: {warning}" for warning in report.get("warnings", ())]
    return "\n\n".join([*parts, "\n".join([headline(report), *warnings])])


def candidate_rows(report: Mapping[str, Any]) -> tuple[list[str], Rows]:
    rows = []
    for each in report["candidates"]:
        drop = each["drop"]["points"] if isinstance(each["drop"], Mapping) else each["drop"]
        outcome = ", ".join(["chosen"] * bool(each["chosen"]) + ["meets" if each["meets"] else "misses"])
        cells = (
            each["name"],
            each["metric"],
            drop,
            each.get("risk"),
            each["bytes"],
            each["latency_ms"],
            outcome,
            each["file"],
        )
        rows.append([show(cell) for cell in cells])
    return [
        "candidate",
        f"validation {report['metric']}",
        "drop",
        "adjusted drop",
        "bytes",
        "latency (ms)",
        "limits",
        "file",
    ], rows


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
