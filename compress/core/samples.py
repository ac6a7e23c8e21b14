"""The data that a policy may look at."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compress.config.answer import AnswerSettings
from compress.core.answer import Answer
from compress.core.deadline import Deadline
from compress.core.generators import is_decoder
from compress.core.inputs import (
    Inputs,
    as_float32,
    as_inputs,
    batch_size,
    map_tensors,
    moved,
    split_batch,
    take,
    tensors_in,
    values_per_input,
)
from compress.core.modules import detection_transform, device_of
from compress.core.padding import shortened
from compress.core.signature import signature_of
from compress.errors import InputError

_VALUES_PER_PIECE = 1 << 21


class Batch(NamedTuple):
    inputs: Inputs
    targets: Any = None
    ids: Tensor | None = None
    """The examples' indices. They are given only if an index always stands for exactly the same input."""


Loss = Callable[[Any, Any], Tensor]
"""A loss function, which takes (outputs, targets)."""


@dataclass
class Samples:
    """The example input, calibration data and loss that a policy may use.

    A missing example or missing data is reported only when a policy asks for it. Tensors come on the device of `model`.
    """

    model: nn.Module
    given_example: Inputs | None = None
    data: Callable[[], Iterable[Any]] | None = None
    """Training batches for scoring and calibration: inputs, or (inputs, targets)."""
    loss: Loss | None = None
    broadcast: Callable[[Tensor], Tensor] = lambda scores: scores
    """Gives every worker the first worker's copy of a tensor that was computed from data."""
    scores: dict[tuple[Any, ...], Any] | None = None
    """A cache of costly scores computed from this data, if runs share them. The key holds all else that they need."""
    answer: Answer | None = None
    """What the model's outputs mean. Read it through `answer_of`, which infers it if no task has set it."""
    declared: AnswerSettings = field(default_factory=AnswerSettings)
    """The user's settings for the answer."""
    grouped: Callable[[int | None, int], Iterable[Inputs]] | None = None
    """Takes (number of batches, most inputs), and yields those inputs of `data` in pieces that need little padding."""
    deadline: Deadline = field(default_factory=Deadline)
    """Reading batches raises OutOfTime once this deadline has passed."""

    @property
    def has_example(self) -> bool:
        return self.given_example is not None or self.data is not None

    def example(self) -> Inputs:
        """Return a batch to trace the model with: the given example, or else the first two inputs of the data."""
        if not self.has_example:
            raise InputError("this needs the model's graph. Pass example=, a batch of inputs to trace it with.")
        if self.given_example is None:
            first = take(next(self.batches(1)).inputs, 0, 2)
            self.given_example = shortened(self.model, first) if is_decoder(self.model) else first
        if not batch_size(example := self._as_inputs(self.given_example)):
            raise InputError("the example is empty. Give a batch of at least one input.")
        return moved(example, device_of(self.model))

    def _as_inputs(self, given: Any) -> Inputs:
        images = tensors_in(inputs := as_inputs(given))
        if signature := signature_of(self.model):
            return as_float32(signature.as_examples(inputs))
        if not (detection_transform(self.model) and all(image.ndim == 3 for image in images)):
            return inputs
        if len({image.shape for image in images}) > 1:
            raise InputError(
                "a detector's images must have one size in each batch here. Resize them, or give them singly."
            )
        return torch.stack(images)

    def batches(self, limit: int | None = None) -> Iterator[Batch]:
        if self.data is None:
            raise InputError("this needs training data. Pass data=, an iterable of (inputs, targets) batches.")
        device, empty = device_of(self.model), True
        for item in islice(self.data(), limit):
            self.deadline.check()
            given, targets, *_ = (*item, None) if isinstance(item, list | tuple) else (item, None)
            if batch_size(inputs := self._as_inputs(given)):
                empty = False
                yield Batch(moved(inputs, device), moved(targets, device))
        if empty:
            raise InputError("the calibration data is empty. Give at least one batch of inputs.")

    def inputs(self, batches: int | None = None, limit: int = sys.maxsize) -> Iterator[Inputs]:
        """Yield at most `limit` inputs from the first `batches` batches, in pieces that bound the memory in use."""
        if self.grouped:
            for piece in self.grouped(batches, limit):
                self.deadline.check()
                yield moved(piece, device_of(self.model))
            return
        for batch in self.batches(batches):
            inputs = map_tensors(self._in_models_type, take(batch.inputs, 0, limit))
            yield from split_batch(inputs, max(1, _VALUES_PER_PIECE // values_per_input(inputs)))
            if (limit := limit - batch_size(inputs)) <= 0:
                return

    def _in_models_type(self, tensor: Tensor) -> Tensor:
        dtype = next((each.dtype for each in self.model.parameters() if each.is_floating_point()), torch.float32)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor
