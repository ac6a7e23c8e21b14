"""A source of an encoder-decoder's examples, which adds the decoder's inputs to those of the encoder."""

from collections.abc import Callable, Iterable, Iterator
from itertools import tee
from typing import Any

import numpy as np
import torch

from compress.core.inputs import Inputs
from compress.core.plans import Numbers, PendingBatch
from compress.core.samples import Batch
from compress.data.sources import Request, Source
from compress.generation.decoding import Decoding
from compress.generation.stepping import DECODER_MASK, DECODER_TOKENS
from compress.generation.teacher_forcing import decoder_inputs

_FEWEST_TOKENS = 4
"""Decoder inputs are padded to this length, since tracing on a single token would make the length a constant."""


class TeacherForced:
    """A source that adds decoder inputs for teacher forcing.

    They are the tokens that the original model generates for each example, computed on first use and then cached.
    """

    repeats_exactly = True

    def __init__(self, source: Source, rules: Decoding) -> None:
        vars(self).update(vars(source))  # Splits read its lengths, names and records, and a fingerprint its tensors.
        self.encoder_inputs, self._generated = source, dict[int, list[int]]()
        self._prompt = [rules.languages[0] if token is None else token for token in rules.prompt]
        self.generate: Callable[[Inputs], list[int]] | None = None
        """Generates an example's tokens. It is set once the model is built. Until then, the decoder gets the prompt."""

    def __len__(self) -> int:
        return len(self.encoder_inputs)

    def fetch(self, requests: Iterable[Request], device: torch.device) -> Iterator[PendingBatch]:
        ahead, behind = tee(requests)
        for pending, request in zip(self.encoder_inputs.fetch(ahead, device), behind, strict=False):
            forced = decoder_inputs([self._tokens_of(number, device) for number in request.numbers.tolist()])
            yield pending.then(_add_decoder_inputs, **{name: each.numpy() for name, each in forced.items()})

    def _tokens_of(self, number: int, device: torch.device) -> list[int]:
        if self.generate and number not in self._generated:
            one: Any = next(self.encoder_inputs.fetch([Request(np.array([number]))], device)).ready(device).inputs
            self._generated[number] = self.generate(one)
        tokens = self._generated.get(number, self._prompt)
        return tokens + tokens[-1:] * (_FEWEST_TOKENS - len(tokens))


def _add_decoder_inputs(numbers: Numbers, batch: Batch) -> Batch:
    return Batch(batch.inputs | {name: numbers[name] for name in (DECODER_TOKENS, DECODER_MASK)}, batch.targets)
