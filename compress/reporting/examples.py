"""A file's answers on the test split: by class, against guessing, and where they differ from the baseline's."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from compress.answers.evaluation import Evaluation
from compress.core.statistics import Statistics
from compress.data.images import png_bytes
from compress.tasks.task import Task

_SHOWN = 24
_LONGEST_TEXT = 400
_THUMBNAIL = 96


def describe_answers(
    task: Task, evaluation: Evaluation, before: Statistics | None, after: Statistics
) -> dict[str, Any]:
    """Return the report's `chance`, `classes`, `changed`, `findings` and `hidden_damage`, as far as they apply."""
    answer, metric = evaluation.answer, evaluation.metric
    found: dict[str, Any] = {}
    if metric and (chance := metric.chance(after)) is not None:
        found["chance"] = chance
    if metric not in (None, answer):  # the targets of a task of the user's may mean anything
        return found
    if classes := answer.by_class(before, after):
        found["classes"] = classes
    if before is not None:
        found["changed"] = _changed(task, before, after)
        found["findings"] = answer.findings(before, after, metric is not None)
        found["hidden_damage"] = answer.hidden_damage(before, after)
    return found


def _changed(task: Task, before: Statistics, after: Statistics) -> dict[str, Any]:
    """The largest changes come first. For decisions, those are the ones that the baseline was surest of."""
    name_of = partial(_input_text, task, "test")
    order = after["change"].argsort(descending=True, stable=True)
    changed, examples = order[after["change"][order] > 0], []
    for row in changed[:_SHOWN].tolist():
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


def thumbnails(task: Task, split: str, positions: list[int]) -> list[bytes]:
    """PNG files of these examples as the model sees them, if they are pictures."""
    if not positions or not task.data.is_pixels or task.settings.channels not in (1, 3):
        return []
    mean, std = torch.tensor([task.settings.mean, task.settings.std])[..., None, None]
    images = torch.cat([_input(task, split, position).cpu() for position in torch.tensor(positions)]) * std + mean
    if task.settings.channel_order == "bgr":
        images = images.flip(1)
    if (zoom := _THUMBNAIL / max(images.shape[2:])) < 1:
        size = [max(1, round(side * zoom)) for side in images.shape[2:]]
        images = F.interpolate(images, size, mode="bilinear", antialias=True)
    return [png_bytes(image) for image in images.mul(255).round().clamp(0, 255).to(torch.uint8)]
