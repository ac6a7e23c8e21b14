"""The timings in a report. All files take turns in one measurement, so each has one latency on the whole page."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from compress.core.inputs import Inputs, batch_size, moved, values_per_input
from compress.core.signature import signature_of
from compress.errors import InputError
from compress.exporting.runtime import cpu_name, latency_table, timing_runtime
from compress.pipeline.experiment import Experiment

_SHORT_TEXT, _LONG_TEXT = 16, 128
"""These are the tokens of a query or a short sentence, and of a paragraph."""


def latency_inputs(experiment: Experiment) -> Any:
    settings, values = experiment.recipe.export, values_per_input(experiment.example)
    usual = 4096 if experiment.recipe.task == "siren" else 64 if values <= 3 * 64 * 64 else 1
    usual = 1 if experiment.tokenizer_files else usual
    size = settings.batch or settings.latency_batch or usual
    if signature := signature_of(experiment.initial.model):
        own = 1 if signature.is_stacked(signature.ordered(experiment.example)) else signature.fixed_batch
        if own and settings.latency_batch not in (None, own):
            raise InputError(
                f"the file takes {own} at a time, so it is timed so. Remove this.", ("export", "latency_batch")
            )
        size = own or settings.latency_batch or 1
    return moved(experiment.task.example(size), "cpu")


def measure_latency(
    experiment: Experiment, files: Mapping[str, Path], has_free_length: bool
) -> tuple[dict[str, float], dict[str, Any]]:
    """Return each file's milliseconds on a typical input, and the report's `latency`."""
    settings, typical = experiment.recipe.export, latency_inputs(experiment)
    about = {"batch_size": batch_size(typical), "threads": settings.latency_threads}
    described: dict[str, Any] = about | {"runtime": timing_runtime(settings.target), "cpu": cpu_name()}
    lengths: list[int] = []
    if experiment.tokenizer_files:
        described["tokens"] = tokens = typical["input_ids"].shape[1]
        lengths = _other_lengths(tokens, experiment.task.settings.max_length or tokens) if has_free_length else []
    distinct = list(dict.fromkeys(files.values()))
    table = latency_table(distinct, [typical, *(_at_length(typical, each) for each in lengths)], settings=settings)
    first, *others = ({name: row[distinct.index(path)] for name, path in files.items()} for row in table)
    if others:
        described["other_lengths"] = [{"tokens": length} | row for length, row in zip(lengths, others, strict=True)]
    if "plain_int8" in first:
        described["plain_int8"] = first["plain_int8"]
    return first, described


def _other_lengths(typical: int, most: int) -> list[int]:
    """Return a short and a long length, unless the typical one is near it."""
    lengths = (min(_SHORT_TEXT, most // 2), min(_LONG_TEXT, most))
    return [length for length in lengths if length > 1 and not 2 / 3 < length / typical < 3 / 2]


def _at_length(texts: Inputs, length: int) -> Inputs:
    """Return the texts cut or repeated to this length. The time does not depend on what the tokens are."""
    return {name: each[:, torch.arange(length) % each.shape[1]] for name, each in texts.items()}
