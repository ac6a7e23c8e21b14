"""Latency measurement for the report. All files are timed alternately in one go, so each has a single latency."""

import timeit
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from compress.config.exporting import ExportSettings
from compress.core.generators import is_decoder
from compress.core.inputs import Inputs, batch_size, map_tensors, moved, tensors_in, values_per_input
from compress.core.signature import signature_of
from compress.data.speech import typical_recording
from compress.errors import InputError
from compress.exporting.cached_files import Prompt
from compress.exporting.latency import cpu_name, latency_table, timing_runtime
from compress.generation.stepping import DECODER_TOKENS
from compress.pipeline.experiment import Experiment

_SHORT_TEXT, _LONG_TEXT = 16, 128
"""The token counts of a query or short sentence, and of a paragraph."""


def latency_inputs(experiment: Experiment, settings: ExportSettings | None = None) -> Any:
    """Return the batch that files are timed on. For a decoder with a cache, it is the prompt before the timed step."""
    settings, values = settings or experiment.recipe.export, values_per_input(experiment.example)
    usual = 4096 if experiment.recipe.task == "siren" else 64 if values <= 3 * 64 * 64 else 1
    usual = 1 if experiment.tokenizer_files or settings.cache else usual
    size = settings.batch or settings.latency_batch or usual
    if signature := signature_of(experiment.initial.model):
        own = 1 if signature.is_stacked(signature.ordered(experiment.example)) else signature.fixed_batch
        if own and settings.latency_batch not in (None, own):
            raise InputError(
                f"the file takes {own} at a time, and is timed at that size. Remove this key.",
                ("export", "latency_batch"),
            )
        size = own or settings.latency_batch or 1
    inputs, model = moved(experiment.task.example(size), "cpu"), experiment.initial.model
    if settings.cache and is_decoder(model):
        positions = getattr(model.config, "max_position_embeddings", None) or 2 * _LONG_TEXT
        return _at_length(inputs, min(_LONG_TEXT, positions // 2))
    return inputs


def measure_latency(
    experiment: Experiment, settings: ExportSettings, files: Mapping[str, Path], has_free_length: bool
) -> tuple[dict[str, float], dict[str, Any]]:
    """Return each file's milliseconds on a typical input, and the report's `latency`."""
    typical, generates = latency_inputs(experiment, settings), experiment.task.answer.kind == "transcript"
    about = {"batch_size": batch_size(typical), "threads": settings.latency_threads}
    described: dict[str, Any] = about | {"runtime": timing_runtime(settings.target), "cpu": cpu_name()}
    lengths: list[int] = []
    reads_prompt = bool(settings.cache) and is_decoder(experiment.initial.model)
    if generates:
        described |= _about_generation(experiment, settings, typical)
    elif experiment.tokenizer_files and not reads_prompt:
        described["tokens"] = tokens = typical["input_ids"].shape[1]
        lengths = _other_lengths(tokens, experiment.task.settings.max_length or tokens) if has_free_length else []
    distinct = list(dict.fromkeys(files.values()))
    further = [Prompt(typical)] if reads_prompt else [_at_length(typical, each) for each in lengths]
    table = latency_table(distinct, [typical, *further], settings=settings)
    first, *others = ({name: row[distinct.index(path)] for name, path in files.items()} for row in table)
    if reads_prompt:
        described["prompt"] = {"tokens": tensors_in(typical)[0].shape[1]} | others[0]
    elif others:
        described["other_lengths"] = [{"tokens": length} | row for length, row in zip(lengths, others, strict=True)]
    if "plain_int8" in first:
        described["plain_int8"] = first["plain_int8"]
    return first, described


def _about_generation(experiment: Experiment, settings: ExportSettings, typical: Inputs) -> dict[str, Any]:
    """Return how many tokens the timed run generates and, for speech, its clip's length and the time to prepare it."""
    data = experiment.task.data
    about: dict[str, Any] = {"generated_tokens": typical[DECODER_TOKENS].shape[1]} if settings.cache else {}
    if data.audio_reader is None or batch_size(typical) > 1 or (DECODER_TOKENS in typical and not settings.cache):
        return about
    samples = data.audio_reader.samples(typical_recording(data.splits["train"].source, data.splits["train"].numbers))
    preparation = min(timeit.repeat(lambda: data.audio_reader.prepared([samples]), number=1, repeat=3))
    return about | {"audio_seconds": len(samples) / data.audio_reader.rate, "preparation_ms": 1000 * preparation}


def _other_lengths(typical: int, most: int) -> list[int]:
    """Return a short and a long length, unless the typical one is near it."""
    lengths = (min(_SHORT_TEXT, most // 2), min(_LONG_TEXT, most))
    return [length for length in lengths if length > 1 and not 2 / 3 < length / typical < 3 / 2]


def _at_length(texts: Inputs, length: int) -> Inputs:
    """Return the texts cut or repeated to this length. The time does not depend on what the tokens are."""
    return map_tensors(lambda each: each[:, torch.arange(length) % each.shape[1]], texts)
