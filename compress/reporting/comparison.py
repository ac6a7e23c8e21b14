"""The table that compares a file with its baseline, in the terminal, on the page and in the model card."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from compress.reporting.verdict import Report, amount, drop_formatter

Rows = list[list[str]]
COMPARISON_HEADER = ["", "baseline", "compressed", "change"]
_MEASURES: list[tuple[str, str, Callable[[Any], str]]] = [
    ("top5", "top5", "{:.1f}".format),
    ("exact_match", "exact match", "{:.1f}".format),
    ("kl", "KL divergence", "{:.2g}".format),
    ("mae", "MAE", "{:.3g}".format),
    ("cosine", "cosine", "{:.4f}".format),
    ("neighbours", "of 10 neighbours kept", "{:.1f}".format),
    ("mse", "MSE", "{:.3g}".format),
    ("ssim", "SSIM", "{:.4f}".format),
    ("bpp", "bits a pixel", "{:.3f}".format),
]
_COUNTS = {"params": "parameters", "nonzeros": "non-zeros", "macs": "MACs"}


def millions(count: float) -> str:
    return f"{count / 1e6:,.0f}" if count >= 1e8 else f"{float(f'{count / 1e6:.3g}'):f}".rstrip("0").rstrip(".")


megabytes = millions


def milliseconds(time: float) -> str:
    return f"{time:,.0f}" if time >= 100 else f"{time:.3g}"


def comparison_rows(report: Report, detailed: bool = False) -> Rows:
    """Return the metric, the size and the latency. With `detailed`, add the other measures and what pruning changed."""
    before, after = report["baseline"], report["compressed"]
    rows = _metric_rows(report)
    if detailed:
        rows += _further_rows(report)
    rows.append(_cost_row("size (MB)", before["bytes"], after["bytes"], megabytes, ("smaller", "larger")))
    return rows + _latency_rows(report, detailed)


def _metric_rows(report: Report) -> Rows:
    before, after, drop = report["baseline"]["metric"], report["compressed"]["metric"], report.get("drop")
    name = report["metric"]
    if drop and drop["kind"] == "estimated":
        agreement = ["agreement with the baseline (%)", "", f"{after:.1f}" if after < 99.9 else f"{after:.2f}", ""]
        return [
            [f"estimated loss, {report.get('unit', 'points')}", "", drop_formatter(drop)(drop["points"]), ""],
            agreement,
        ]
    if before is None:
        return [[f"{name} (test)", "-", f"{after:.4g}", ""]]
    shown = drop_formatter(drop) if drop and drop["low"] is not None and drop["high"] > drop["low"] else "{:.4g}".format
    if report.get("unit", "").startswith("%"):  # The drop is relative, so its digits say nothing about the metric's.
        return [[f"{name} (test)", amount(before), amount(after), _signed(amount(100 * (after / before - 1))) + "%"]]
    return [[f"{name} (test)", shown(before), shown(after), _signed(shown(after - before))]]


def _signed(number: str) -> str:
    return number if number.startswith("-") or not number.strip("0.") else f"+{number}"


def _further_rows(report: Report) -> Rows:
    before, after = report["baseline"], report["compressed"]
    rows = [
        [name, shown(before[key]) if key in before else "-", shown(after[key]), ""]
        for key, name, shown in _MEASURES
        if key in after and key != report["metric"] and (key != "top5" or report["metric"] == "top1")
    ]
    if not is_pruned(report):
        return rows
    rows.append(["sparsity", f"{before['sparsity']:.1%}", f"{after['sparsity']:.1%}", ""])
    changed = (key for key in _COUNTS if before[key] != after[key] and after[key])
    return rows + [
        _cost_row(f"{_COUNTS[key]} (millions)", before[key], after[key], millions, ("fewer", "more")) for key in changed
    ]


def is_pruned(report: Report) -> bool:
    """Tell whether the run pruned the model.

    Quantization also rounds weights to zero, so the sparsity decides only for older reports without `is_pruned`.
    """
    return bool(report.get("is_pruned", report["best"][0]["sparsity"] > 0))


def _latency_rows(report: Report, detailed: bool) -> Rows:
    latency = report["latency"]
    typical = {side: report[side]["latency_ms"] for side in ("baseline", "compressed")} | latency
    if "prompt" in latency:
        prompt, batch = latency["prompt"], latency["batch_size"]
        return [
            _rate_row("decoding (tokens a second)", batch, typical["baseline"], typical["compressed"]),
            _rate_row("prompt (tokens a second)", batch * prompt["tokens"], prompt["baseline"], prompt["compressed"]),
        ]
    timings = sorted([typical, *latency.get("other_lengths", ())], key=lambda each: each.get("tokens", 0))
    rows = []
    for each in timings:
        length = f", {each['tokens']} tokens" if "tokens" in each else ""
        rows.append(_speed_row(f"latency (ms){length}", each["baseline"], each["compressed"]))
        if "plain_int8" in each and (detailed or each is typical):
            rows.append(_speed_row(f"against plain int8 (ms){length}", each["plain_int8"], each["compressed"]))
    if "audio_seconds" in latency:
        times = (typical[side] + latency["preparation_ms"] for side in ("baseline", "compressed"))
        rows.append(_rate_row("seconds of audio a second", latency["audio_seconds"], *times))
    return rows


def _rate_row(name: str, work: float, before_ms: float, after_ms: float) -> list[str]:
    rates = [amount(1000 * work / time) for time in (before_ms, after_ms)]
    return [name, *rates, _speed_row(name, before_ms, after_ms)[-1]]


def _speed_row(name: str, before: float, after: float) -> list[str]:
    return _cost_row(name, before, after, milliseconds, ("faster", "slower"))


def _cost_row(name: str, before: float, after: float, shown: Callable[[Any], str], words: tuple[str, str]) -> list[str]:
    factor = max(before, after) / min(before, after) if min(before, after) else math.inf
    return [name, shown(before), shown(after), f"{factor:.1f}× {words[after > before]}" if factor >= 1.05 else "same"]


def latency_method(report: Report) -> str:
    """Return sentences that say how the latency was measured."""
    latency: Mapping[str, Any] = report["latency"]
    threads = "1 thread" if latency["threads"] == 1 else f"{latency['threads']} threads"
    runtime = latency.get("runtime", "ONNX Runtime")
    method = f"Latency: batch {latency['batch_size']}, {threads}, {runtime} on {latency['cpu']}."
    if "other_lengths" in latency:
        method += f" The quoted speed-up is for {latency['tokens']} tokens, the median length of the texts."
    if "prompt" in latency:
        method += f" It is that of one new token after a prompt of {latency['prompt']['tokens']}, with the KV cache."
    if "generated_tokens" in latency:
        method += f" It covers the encoder and {latency['generated_tokens']} decoder steps, for a typical input."
    if "audio_seconds" in latency:
        method += f" The clip has {latency['audio_seconds']:.1f} s, and its speed includes the feature extractor."
    return method


def candidate_rows(report: Report) -> tuple[list[str], Rows]:
    rows = []
    shown = drop_formatter(report["decision"]) if report.get("decision") else amount
    for each in report["candidates"]:
        drop = each["drop"]["points"] if isinstance(each["drop"], Mapping) else each["drop"]
        outcome = "chosen" if each["chosen"] else "meets the goal" if each["meets"] else "misses the goal"
        figures = (
            (drop, shown),
            (each.get("risk"), shown),
            (each["bytes"], megabytes),
            (each["latency_ms"], milliseconds),
        )
        cells = ["-" if value is None else as_text(value) for value, as_text in figures]
        rows.append([each["name"], *cells, outcome, each["file"] or "-"])
    return ["candidate", "validation drop", "adjusted drop", "size (MB)", "latency (ms)", "outcome", "file"], rows
