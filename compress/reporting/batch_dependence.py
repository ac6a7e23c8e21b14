"""Measuring how much a dynamically quantized file's answer depends on the other inputs in its batch."""

import torch

from compress.core.answer import Reading
from compress.core.inputs import Inputs, batch_size, call, moved, take
from compress.exporting.runtime import OnnxModel
from compress.tasks.task import Task

_MOST_INPUTS = 8


def describe_batch_dependence(file: OnnxModel, task: Task) -> list[str]:
    """Return a sentence on how outputs differ between a batch and single inputs, or none if they hardly do."""
    if task.answer.evaluation_batch == 1:
        return []
    batch = moved(task.example(min(_MOST_INPUTS, 2 * task.answer.evaluation_batch)), "cpu")
    together, changes = _answers(file, task, batch), []
    for row in range(batch_size(batch)):
        (alone,) = _answers(file, task, _without_padding(take(batch, row, row + 1), task))
        if alone.shape == together[row].shape:
            changes.append(float((together[row] - alone).norm() / alone.norm().clamp_min(1e-20)))
    if not changes or max(changes) < 1e-4:
        return []
    return [
        "An input's result depends on the other inputs in its batch, because dynamic int8 computes each activation's "
        f"scale from the whole batch. Outputs in a batch of {len(together)} differ from those of single inputs by "
        f"{100 * sum(changes) / len(changes):.2g}% of their norm. The metric was measured in batches. If results must "
        "be exactly repeatable, run one input at a time."
    ]


def _without_padding(one: Inputs, task: Task) -> Inputs:
    if task.data.tokenizer is None:
        return one
    return task.data.for_model({name: each[:, : int(one["attention_mask"].sum())] for name, each in one.items()})


def _answers(file: OnnxModel, task: Task, inputs: Inputs) -> list[torch.Tensor]:
    """Return each input's answer, without its padding."""
    reading: Reading = task.answer.read(call(file, inputs), inputs)
    rows = reading.values.nan_to_num().where(reading.values > -1e20, 0)
    if reading.mask is None or rows.shape[:2] != reading.mask.shape:
        return list(rows)
    return [row[real] for row, real in zip(rows, reading.mask, strict=True)]
