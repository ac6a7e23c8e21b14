"""Warnings for a file that passes its checks and is still of no use, each with its likely cause."""

import math

from compress.config.recipe import Recipe
from compress.reporting.comparison import megabytes
from compress.reporting.verdict import Report, amount

SLOWER = 1.15  # A file counts as slower from this latency ratio on, which is beyond timing noise.
_LARGE_DROP = 10
_LEAST_AGREEMENT = 60
_CLEAR_FALL, _CLEAR_FALL_WITHOUT_LABELS = 5, 15
"""The margin in points by which a class must fall further than the rest to get a warning.

It is larger without labels, where every near tie that flips counts as a loss.
"""
_SIGNIFICANCE = 0.05
_FEWEST_BOXES = 20
"""A class needs this many true boxes to get a warning. With fewer, one box moves its AP by 5 points or more."""
_EXTREME_SPARSITY = 0.97
_HIGH_RATES = {"sgd": 1.0, "asgd": 1.0, "adagrad": 1.0, "adadelta": 10.0, "muon": 0.2}
_HIGH_RATE = 0.05


def warnings_for(report: Report, recipe: Recipe) -> list[str]:
    return [warning for find in (_quality, _weak_classes, _size, _speed) if (warning := find(report, recipe))]


def _is_guessing(report: Report, value: float | None) -> bool:
    """Tell whether a value of the metric is little better than the report's `chance`, a constant answer's score."""
    if value is None or (chance := report.get("chance")) is None:
        return False
    if report["metric"] == "psnr":
        return bool(value < min(chance + 1, 40))
    if not report["higher_is_better"]:
        return bool(value > 0.97 * chance)
    return bool(value <= min(2 * chance or 10, chance + 0.1 * (100 - chance)))


def _quality(report: Report, recipe: Recipe) -> str | None:
    name, before, after = report["metric"], report["baseline"]["metric"], report["compressed"]["metric"]
    if name == "top1" and report.get("chance") == 100:
        return "All test examples are of one class, so top1 says nothing. Check data.path, or give more data."
    if math.isnan(after):
        return f"The file's {name} is not a number. {_harm(report, recipe)}"
    if _is_guessing(report, after):
        cause = _harm if before is not None and not _is_guessing(report, before) else _never_learned
        problem = f"its {name} is {amount(after)}, and a constant answer gets {amount(report['chance'])}"
        return f"The file is little better than guessing: {problem}. {cause(report, recipe)}"
    if not (drop := report.get("drop")):
        return None
    least = drop["points"] if drop["low"] is None else drop["low"]
    if (bound := (report.get("decision") or {}).get("max_drop")) is not None:
        problem = f"The test drop of {amount(drop['points'])} exceeds the bound of {amount(bound)}"
        return (
            f"{problem}. The validation data was too small a sample, or is unlike the test data."
            if least > bound
            else None
        )
    if drop["kind"] != "measured":
        is_far_worse = least > _LARGE_DROP * report.get("usual_bound", 1) or after < _LEAST_AGREEMENT
    else:
        is_in_points = name in ("top1", "miou", "psnr") or report.get("unit", "").startswith(("points", "%"))
        is_far_worse = least > (_LARGE_DROP if is_in_points else abs(before))
    if is_far_worse:
        problem = f"its {name} is {amount(after)}, against {amount(before)}"
        return f"The file is far worse than the baseline: {problem}. {_harm(report, recipe)}"
    return None


def _weak_classes(report: Report, recipe: Recipe) -> str | None:
    """Name the classes that fall much further than the others, which an average over all examples hides."""
    rows = [row for row in report.get("classes", ()) if row["baseline"] is not None]
    margin = _CLEAR_FALL_WITHOUT_LABELS if report["metric"] == "agreement" else _CLEAR_FALL
    sizes = [row["examples"] or 1 for row in rows]
    falls = [row["baseline"] - row["compressed"] for row in rows]
    total, weak = sum(size * fall for size, fall in zip(sizes, falls, strict=True)), []
    for row, size, fall in zip(rows, sizes, falls, strict=True):
        of_others = max((total - size * fall) / max(sum(sizes) - size, 1), 0)
        is_clear = fall >= _LARGE_DROP and (report.get("answer") != "boxes" or size >= _FEWEST_BOXES)
        if "lost" in row:  # among many classes, one falls a little by chance
            is_clear = _sign_test(row["lost"], row["gained"]) < _SIGNIFICANCE / (1 if is_clear else len(rows))
        if is_clear and fall >= margin + 2 * of_others:
            weak.append(row)
    if not weak:
        return None
    weak.sort(key=lambda row: row["compressed"] - row["baseline"])
    listed = ", ".join(
        f"for '{row['name']}' from {row['baseline']:.0f}% to {row['compressed']:.0f}%" for row in weak[:3]
    )
    more = f", and for {len(weak) - 3} more" if len(weak) > 3 else ""
    measure = "Recall" if "lost" in weak[0] else "Average precision" if report.get("answer") == "boxes" else "IoU"
    return (
        f"Some classes lose much more than the overall metric shows. {measure} falls {listed}{more}. If these classes "
        "matter, compress less, or add more examples of them."
    )


def _sign_test(lost: int, gained: int) -> float:
    """Return the p-value of a one-sided sign test: the probability of at least `lost` losses among the changes."""
    changes = lost + gained
    if changes > 1000:
        return math.erfc((lost - gained) / math.sqrt(2 * changes)) / 2
    return float(sum(math.comb(changes, count) for count in range(lost, changes + 1)) / 2**changes)


def _high_rate(recipe: Recipe, stage: str) -> str | None:
    settings = getattr(recipe, stage)
    if settings and settings.epochs and settings.optimizer.lr >= _HIGH_RATES.get(settings.optimizer.name, _HIGH_RATE):
        return f"The learning rate of {settings.optimizer.lr:g} is likely too high. Lower {stage}.optimizer.lr."
    return None


def _extreme_sparsity(report: Report) -> str | None:
    if (sparsity := report["compressed"]["sparsity"]) < _EXTREME_SPARSITY:
        return None
    return f"A sparsity of {sparsity:.2%} likely leaves too few weights. Lower it."


def _never_learned(report: Report, recipe: Recipe) -> str:
    """Return the likely cause and remedy for a model that was already guessing before compression."""
    if recipe.pretrain and recipe.pretrain.epochs:
        more = "The baseline is no better. Raise pretrain.epochs, and check the labels."
        return _high_rate(recipe, "pretrain") or more
    if report["baseline"]["metric"] is not None:
        return "The loaded weights do no better. Check model.weights, the preprocessing and the order of data.classes."
    if not report["training"]["epochs"]:
        return "The model is untrained. Give model.weights, or a pretrain block."
    untrained = "The model started untrained, and learned too little. Give model.weights, or a pretrain block."
    return _high_rate(recipe, "train") or _extreme_sparsity(report) or untrained


def _harm(report: Report, recipe: Recipe) -> str:
    """Return the likely cause and remedy for a file that is worse than a working baseline."""
    if cause := _high_rate(recipe, "train") or _extreme_sparsity(report):
        return cause
    trained, before, after = report["best"][0]["metric"], report["baseline"]["metric"], report["compressed"]["metric"]
    was_fine = before is not None and abs(trained - before) < abs(trained - after)
    if "quantization" in report and (was_fine or not report["best"][0]["sparsity"]):
        return "Quantization is the likely cause. Give quantize more bits, a max_drop, or method: qat."
    if report["best"][0]["sparsity"]:
        return "Pruning is the likely cause. Lower the sparsity, or raise train.epochs so that the model recovers."
    return "Training is the likely cause. Lower train.optimizer.lr."


def _size(report: Report, recipe: Recipe) -> str | None:
    before, after = report["baseline"]["bytes"], report["compressed"]["bytes"]
    only_distills = "distillation" in report and "quantization" not in report and not report["best"][0]["sparsity"]
    if after < 0.97 * before or only_distills:  # the student is its own baseline
        return None
    if "quantization" in report:
        cause = "The model is so small that its scales take the bytes that int8 saves. Leave it in float."
    elif report["compressed"]["sparsity"] > 0.2 and not recipe.export.packs:
        cause = "Zeros take room unless they are packed. Set export.pack: true, or prune filters."
    elif "decision" in report:
        cause = "The search found no smaller file that met its goal. The run's report.html says why."
    elif report["best"][0]["sparsity"]:
        cause = "Too few weights are pruned to save room. Raise the sparsity, or add quantize."
    else:
        cause = "Nothing was pruned or quantized. Add prune or quantize to the schedule."
    return f"The file is no smaller than the baseline: {megabytes(after)} MB against {megabytes(before)}. {cause}"


def _speed(report: Report, recipe: Recipe) -> str | None:
    before, after = report["baseline"]["latency_ms"], report["compressed"]["latency_ms"]
    if after < SLOWER * before or report.get("precision") == "float16":  # A CPU has few float16 kernels.
        return None
    if facts := report.get("quantization"):
        converts = "In layers this small, converting between float and int8 takes more time than int8 saves"
        why = converts if facts["integer_operators"] else "No operator runs in integers"
        cause = f"{why}. For speed, leave the model in float and prune filters."
    elif report["compressed"]["macs"] < report["baseline"]["macs"]:
        cause = "The thinned widths likely suit the kernels badly. Give prune a round_to of 8 or 16."
    else:
        cause = "It does the same arithmetic, so the machine was likely busy. For speed, prune filters."
    return f"The file is slower than the baseline: {after:.3g} ms against {before:.3g} ms. {cause}"
