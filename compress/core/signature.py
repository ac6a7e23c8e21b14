"""The inputs, outputs and metadata of an ONNX file, and how a batch of examples is fed to such a file.

Most files take a batch along the first axis of every input. Others don't, such as one with a recurrent state of
(layers, batch, width). Their examples are *stacked*: each input gets one more axis in front, and each example is a
whole call of the file.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from compress.core.inputs import Inputs, batch_size, resize_batch, split_batch, tensors_in
from compress.errors import InputError


class Port(NamedTuple):
    """An input or an output of a file."""

    name: str
    type: str
    """The element type, by its name in NumPy and torch, such as float32."""
    shape: list[Any]
    """The size of each axis or, for a dynamic axis, its name or None. An output of unknown rank has no axes."""

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.type)
        return dtype

    @property
    def free_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if not isinstance(size, int)]

    def fits(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.shape) and all(
            not isinstance(size, int) or size == given for size, given in zip(self.shape, shape, strict=True)
        )

    def describe(self) -> str:
        return f"{self.name} [{', '.join('any' if size is None else str(size) for size in self.shape)}]"


@dataclass
class Signature:
    """An ONNX file's inputs, outputs and metadata, which another file must keep in order to replace it."""

    inputs: list[Port]
    outputs: list[Port]
    metadata: dict[str, str] = field(default_factory=dict)
    header: dict[str, Any] = field(default_factory=dict)
    """The model's `doc_string`, `domain` and `model_version`."""
    has_float16: bool = False
    """Whether the file computes in float16, so that it matches a float32 model only roughly."""

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        ports: dict[str, Any] = {side: [Port(*each) for each in data[side]] for side in ("inputs", "outputs")}
        return cls(**{**data, **ports})

    @property
    def _first_sizes(self) -> set[int | None]:
        return {port.shape[0] if isinstance(port.shape[0], int) else None for port in self.inputs if port.shape}

    @property
    def is_batch_first(self) -> bool:
        """Whether the inputs' first axes are all dynamic or all of one size, and so count as the batch axis."""
        return len(self._first_sizes) == 1

    @property
    def fixed_batch(self) -> int | None:
        return self._first_sizes.pop() if self.is_batch_first else None

    def is_stacked(self, tensors: Sequence[Tensor]) -> bool:
        """Tell whether each tensor has one more axis than its input, so that each row is a whole call."""
        return all(each.ndim == len(port.shape) + 1 for port, each in zip(self.inputs, tensors, strict=True))

    def ordered(self, inputs: Inputs) -> list[Tensor]:
        """Return the inputs in the file's order. A mapping goes by its names, and anything else by its order."""
        names = [port.name for port in self.inputs]
        if isinstance(inputs, Mapping) and inputs.keys() == set(names):
            return [inputs[name] for name in names]
        if not isinstance(inputs, Mapping) and len(tensors := tensors_in(inputs)) == len(names):
            return tensors
        given = ", ".join(inputs) if isinstance(inputs, Mapping) else f"{len(tensors_in(inputs))} without names"
        raise InputError(f"the file takes the inputs {', '.join(names)}, but was given {given}.")

    def as_examples(self, inputs: Inputs) -> Inputs:
        """Return the inputs of a call with examples along their first axis, stacking them if they have none there."""
        tensors = self.ordered(inputs)
        if self.is_batch_first or self.is_stacked(tensors):
            return inputs
        return {port.name: each[None] for port, each in zip(self.inputs, tensors, strict=True)}

    def calls(self, tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        """Cut a batch into calls that the file takes. The last one is filled up with repeated examples."""
        if self.is_stacked(tensors):
            return list(zip(*tensors, strict=True))
        if (size := self.fixed_batch) is None or size == batch_size(tensors):
            return [tensors]
        return [resize_batch(piece, size) for piece in split_batch(tensors, size)]

    def run_in_calls(self, run: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the outputs for a batch of any size, given a function that makes one call of the file."""
        results, is_stacked = [run(*call) for call in self.calls(tensors)], self.is_stacked(tensors)
        if not is_stacked and self.fixed_batch in (None, batch_size(tensors)):
            return list(results[0])
        size = 1 if is_stacked else self.fixed_batch
        return [_joined(parts, size)[: batch_size(tensors)] for parts in zip(*results, strict=True)]


def signature_of(model: Any) -> Signature | None:
    """Return the signature of the ONNX file that a model was imported from, or None for any other model."""
    signature = getattr(model, "signature", None)
    return signature if isinstance(signature, Signature) else None


def _joined(parts: Sequence[Tensor], call_size: int | None) -> Tensor:
    """Join the calls' results along their batch axis, or along a new one. Shorter lists of boxes get rows of zeros."""
    if not all(part.shape[:1] == (call_size,) for part in parts):
        parts = [part[None] for part in parts]
    if len({part.shape for part in parts}) == 1:
        return torch.cat(list(parts))
    largest = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    padded = [part.new_zeros(largest) for part in parts]
    for target, part in zip(padded, parts, strict=True):
        target[tuple(map(slice, part.shape))] = part
    return torch.cat(padded)
