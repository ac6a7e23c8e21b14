"""A file's answers on the test split: by class, against guessing, and where they differ from the baseline's."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from compress.data.images import png_bytes
from compress.tasks.agreement import Agreement
from compress.tasks.fidelity import psnr
from compress.tasks.paired import Paired, Scores
from compress.tasks.regression import Regression
from compress.tasks.segmentation import Segmentation
from compress.tasks.siren import ImageFitting
from compress.tasks.task import Task

_SHOWN = 24
_LONGEST_TEXT = 400
_THUMBNAIL = 96


def describe_answers(paired: Paired, scores: Scores) -> dict[str, Any]:
    """The report's `classes`, `changed` and `chance`. Where `scores` are `paired`'s own, there is no baseline."""
    task, before = paired.task, None if scores is paired.baseline else paired.baseline
    if isinstance(task, Regression):
        return {"chance": task.deviation}
    if isinstance(task, ImageFitting):
        return {"chance": float(psnr((task.levels[:: 1 + len(task.levels) // 2**20] / 255).var(0).nanmean()))}
    if isinstance(task, Segmentation) and scores.measures:
        ious = [each and task.by_class(each.measures).tolist() for each in (before, scores)]
        rows = [_row(task, number, None, ious) for number, iou in enumerate(ious[1] or ()) if iou >= 0]
        return {"classes": rows, "chance": 100 / max(len(rows), 1)}
    if not scores.classifies or not all(isinstance(each, Tensor) and each.ndim == 1 for each in paired.targets):
        return {}
    truth, classes = torch.cat(paired.targets).long(), scores.outputs.shape[1]
    if len(truth) != len(scores.outputs) or truth.min() < 0 or truth.max() >= classes:
        return {}  # a task of the user's, whose targets are no classes
    counts = truth.bincount(minlength=classes)
    recalls = [
        each and (100 * truth[each.outputs.argmax(1) == truth].bincount(minlength=classes) / counts).tolist()
        for each in (before, scores)
    ]
    found: dict[str, Any] = {
        "classes": [_row(task, n, count, recalls) for n, count in enumerate(counts.tolist()) if count]
    }
    if task.metric == "top1":
        found["chance"] = 100 * int(counts.max()) / len(truth)
    return found | ({"changed": _changed(paired, scores, truth)} if before else {})


def _label(task: Task, number: int | Tensor) -> str:
    labels = task.data.labels or ()
    return labels[number] if number < len(labels) else str(int(number))


def _row(task: Task, number: int, examples: int | None, figures: list[Any]) -> dict[str, Any]:
    before, after = (round(each[number], 2) if each and each[number] >= 0 else None for each in figures)
    return {"name": _label(task, number), "examples": examples, "baseline": before, "compressed": after}


def _changed(paired: Paired, scores: Scores, truth: Tensor) -> dict[str, Any]:
    """Those of which the baseline was surest come first, as they are the least likely to be near ties."""
    task, is_labelled = paired.task, not isinstance(paired.task, Agreement)
    (was_sure, was), (is_sure, now) = paired.baseline.outputs.max(1), scores.outputs.max(1)
    order = was_sure.argsort(descending=True, stable=True)
    changed = order[(was != now)[order]]
    examples = [
        {
            "position": int(paired.positions[index]),
            "input": _input_text(task, paired.split, paired.positions[index]),
            "label": _label(task, truth[index]) if is_labelled else None,
            "baseline": _label(task, was[index]),
            "baseline_probability": round(float(was_sure[index].exp()), 4),
            "compressed": _label(task, now[index]),
            "compressed_probability": round(float(is_sure[index].exp()), 4),
        }
        for index in changed[:_SHOWN]
    ]
    outcomes = {"broken": was, "mended": now} if is_labelled else {}
    counts = {name: int((answers == truth)[changed].sum()) for name, answers in outcomes.items()}
    return {"count": len(changed), **counts, "examples": examples}


def _input(task: Task, split: str, position: Tensor) -> Any:
    return next(task.data.load(split, [(position[None], None)], task.seed))[0]


def _input_text(task: Task, split: str, position: Tensor) -> str | None:
    text = task.data.splits[split].name_of(int(position))
    if text is None and task.settings.name == "table" and not task.data.is_pixels:
        values = _input(task, split, position)[0].tolist()
        text = ", ".join(map("{} = {:.6g}".format, task.settings.inputs or (), values))
    return text and (text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…")


def thumbnails(task: Task, split: str, positions: list[int]) -> list[bytes]:
    """PNG files of these examples as the model sees them, if they are pictures."""
    if not positions or not task.data.is_pixels or task.settings.channels not in (1, 3):
        return []
    mean, std = torch.tensor([task.settings.mean, task.settings.std])[..., None, None]
    images = torch.cat([_input(task, split, position).cpu() for position in torch.tensor(positions)]) * std + mean
    if (zoom := _THUMBNAIL / max(images.shape[2:])) < 1:
        size = [max(1, round(side * zoom)) for side in images.shape[2:]]
        images = F.interpolate(images, size, mode="bilinear", antialias=True)
    return [png_bytes(image) for image in images.mul(255).round().clamp(0, 255).to(torch.uint8)]
