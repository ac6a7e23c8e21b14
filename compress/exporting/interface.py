"""A file's inputs and outputs: their names, and the axes that may have any size."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from compress.config.exporting import ExportSettings
from compress.core.inputs import Inputs, batch_size, named_inputs, named_tensors, tensors_in, with_tensors
from compress.core.padding import sequences_among
from compress.core.probes import runs_on, takes_other_lengths
from compress.errors import InputError, suggest
from compress.exporting.errors import NoOtherSizeError

FreeAxes = dict[str, dict[int, str]]
"""For each input by name, the label of each free axis."""


def output_names(outputs: Any, taken: Collection[str]) -> list[str]:
    if isinstance(outputs, Mapping) or dataclasses.is_dataclass(outputs):
        return [f"{name}_output" if name in taken else name for name in named_tensors(outputs)]
    return [f"output_{index}" if index else "output" for index in range(len(tensors_in(outputs)))]


def free_axes(model: nn.Module, example: Inputs, settings: ExportSettings) -> FreeAxes:
    named, size = named_inputs(model, example), batch_size(example)
    axes = {
        name: {0: "batch"} if tensor.shape[:1] == (size,) and not settings.batch else {}
        for name, tensor in named.items()
    }
    sequences = sequences_among(named) if takes_other_lengths(model, example) else []
    label = "length"
    for number, name in enumerate(sequences):
        # Masks and segment numbers go with the tokens before them.
        if number and not (
            named[name].shape[1] == named[sequences[number - 1]].shape[1] and re.search("mask|type|position", name)
        ):
            label = f"{name}_length"
        if name not in settings.free_axes:
            axes[name][1] = label
    for name, listed in settings.free_axes.items():
        if name not in named:
            raise InputError(f"the model has no such input. {suggest(name, named)}", ("free_axes", name))
        if wrong := [axis for axis in listed if axis >= named[name].ndim]:
            raise InputError(
                f"this input has {named[name].ndim} axes, counted from 0, so no axis {wrong[0]}.", ("free_axes", name)
            )
        axes[name] |= {axis: f"{name}_{axis}" for axis in listed}
    return axes


def with_other_sizes(model: nn.Module, inputs: Inputs, listed: Mapping[str, list[int]]) -> Inputs:
    """Return the inputs enlarged along the listed axes, by the first step that the model accepts.

    Several steps are tried, since networks that downsample images need multiples of their stride.
    """
    for step in (5, 32, None):
        named = named_inputs(model, inputs)
        for name, axes in listed.items():
            for axis in axes:
                size = named[name].shape[axis]
                named[name] = named[name].index_select(axis, torch.arange(size + (step or size)) % size)
        if runs_on(model, larger := with_tensors(inputs, named.values())):
            return larger
    raise NoOtherSizeError("the model itself takes no other size on these axes. Leave them out.", ("free_axes",))
