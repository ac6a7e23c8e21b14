"""Reporting a file's answers on the test split: by class, against chance, and where they differ from the baseline's."""

from functools import partial
from typing import Any

import torch
from PIL import ImageDraw
from torch import Tensor
from torch.nn import functional as F

from compress.answers.evaluation import Evaluation
from compress.core.statistics import Statistics
from compress.data.images import png_bytes, to_image, to_pixels
from compress.tasks.task import Task

_SHOWN = 24
_LONGEST_TEXT = 400
_THUMBNAIL, _WITH_BOXES = 96, 256
_SHOWN_WITH_BOXES = 8


def describe_answers(
    task: Task, evaluation: Evaluation, before: Statistics | None, after: Statistics
) -> dict[str, Any]:
    """Return the report's `chance`, `classes`, `changed`, `findings` and `hidden_damage`, as far as they apply."""
    answer, metric = evaluation.answer, evaluation.metric
    found: dict[str, Any] = {}
    if metric and (chance := metric.chance(after)) is not None:
        found["chance"] = chance
    if metric not in (None, answer):  # A user-defined task's targets may mean anything.
        return found
    if classes := answer.by_class(before, after):
        found["classes"] = classes
    if before is not None:
        found["changed"] = _changed(task, before, after)
        found["findings"] = answer.findings(before, after, metric is not None)
        found["hidden_damage"] = answer.hidden_damage(before, after)
    return found


def _changed(task: Task, before: Statistics, after: Statistics) -> dict[str, Any]:
    """Return the number of changed answers, and examples of the largest changes.

    For discrete predictions, the largest changes are those where the baseline was most confident.
    """
    name_of = partial(_input_text, task, "test")
    order = after["change"].argsort(descending=True, stable=True)
    changed, examples = order[after["change"][order] > 0], []
    for row in changed[: _SHOWN_WITH_BOXES if task.answer.kind == "boxes" else _SHOWN].tolist():
        position = int(after["position"][row])
        shown = {"input": name_of(position)} | task.answer.show_change(before, after, row, name_of)
        examples.append({"position": position} | {key: _shortened(value) for key, value in shown.items()})
    counts = {"count": len(changed)}
    if "right" in after:
        was, now = before["right"] > 0, after["right"] > 0
        counts |= {"broken": int((was & ~now).sum()), "mended": int((now & ~was).sum())}
    return counts | {"examples": examples}


def _shortened(value: Any) -> Any:
    return f"{value[:_LONGEST_TEXT]}…" if isinstance(value, str) and len(value) > _LONGEST_TEXT else value


def _input(task: Task, split: str, position: Tensor) -> Any:
    return next(task.data.load(split, [(position[None], None)], task.seed))[0]


def _input_text(task: Task, split: str, position: int) -> str:
    text = task.data.splits[split].name_of(position)
    if text is None and task.settings.name == "table" and not task.data.is_pixels:
        values = _input(task, split, torch.tensor(position))[0].tolist()
        text = ", ".join(map("{} = {:.6g}".format, task.settings.inputs or (), values))
    return text or f"{split} example {position}"


def thumbnails(task: Task, split: str, examples: list[dict[str, Any]]) -> list[bytes]:
    """Return PNG files of the changed examples as the model sees them, if they are pictures."""
    if not examples or not task.data.is_pixels or task.settings.channels not in (1, 3):
        return []
    mean, std = torch.tensor([task.settings.mean, task.settings.std])[..., None, None]
    images = torch.cat([_input(task, split, torch.tensor(each["position"])).cpu() for each in examples])
    images = (images.movedim(3, 1) if task.data.has_channels_last else images) * std + mean
    if task.settings.channel_order == "bgr":
        images = images.flip(1)
    has_boxes = "boxes" in examples[0]
    if (zoom := min(1, (_WITH_BOXES if has_boxes else _THUMBNAIL) / max(images.shape[2:]))) < 1:
        size = [max(1, round(side * zoom)) for side in images.shape[2:]]
        images = F.interpolate(images, size, mode="bilinear", antialias=True)
    pictures = list(images.mul(255).round().clamp(0, 255).to(torch.uint8))
    if has_boxes:
        pictures = [_with_boxes(each, example["boxes"], zoom) for each, example in zip(pictures, examples, strict=True)]
    return list(map(png_bytes, pictures))


def _with_boxes(pixels: Tensor, boxes: dict[str, list[list[float]]], zoom: float) -> Tensor:
    """Draw both models' boxes on a picture. The baseline's lines are wider, so both show where the boxes coincide."""
    picture = to_image(pixels).convert("RGB")
    pen = ImageDraw.Draw(picture)
    for side, colour, width in (("baseline", "#0072b2", 3), ("compressed", "#ffb000", 1)):
        for x1, y1, x2, y2, *_ in boxes[side]:
            pen.rectangle(
                [zoom * each for each in (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))], None, colour, width
            )
    return to_pixels(picture)
