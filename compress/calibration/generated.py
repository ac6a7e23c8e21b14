"""Calibration text that a language model writes itself, so that rounding does not overfit one corpus."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from compress.calibration.engine import Batches
from compress.core.devices import seeded
from compress.core.inputs import Inputs, batch_size, checksum, map_tensors, named_inputs
from compress.core.modules import device_of, preserve_state
from compress.core.samples import Samples
from compress.generation.decoding import sample
from compress.generation.stepping import Stepper, steppers_of

_TEXTS_AT_ONCE = 32
"""At most this many texts are generated at once, so that each step's reading of the weights serves them all."""
_TEXTS_IN_A_BATCH = 4
_SHORTEST_TEXT = 32


def with_generated_text(samples: Samples, batches: Batches, share: float) -> Batches:
    """Return the batches, followed by enough generated ones to make up `share` of all tokens."""
    given = [_tokens_of(samples, batch) for batch in batches()]
    length = max(_SHORTEST_TEXT, *(each.shape[1] for each in given))
    length = min(length, getattr(samples.model.config, "max_position_embeddings", None) or length)
    count = max(1, round(sum(map(Tensor.numel, given)) * share / (1 - share) / length))
    known = {} if samples.scores is None else samples.scores
    if (key := ("generated text", count, length, checksum(samples.model.parameters()))) not in known:
        known[key] = samples.broadcast(_generate(samples, count, length))
    like = next(batches())

    def mixed() -> Iterator[Inputs]:
        yield from batches()
        for tokens in known[key].split(_TEXTS_IN_A_BATCH):
            yield _in_form_of(like, tokens.to(device_of(samples.model)))

    return mixed


def _tokens_of(samples: Samples, batch: Inputs) -> Tensor:
    named = named_inputs(samples.model, batch)
    return named.get("input_ids", next(iter(named.values())))


def _generate(samples: Samples, count: int, length: int) -> Tensor:
    """Sample `count` texts from the model. Each begins with a random token, which varies the subjects and styles."""
    model: Any = samples.model
    generator = seeded("generated text")
    first = torch.randint(model.get_input_embeddings().num_embeddings, (count, 1), generator=generator)

    def within_deadline(step: Stepper) -> Stepper:
        def checked(tokens: Tensor) -> Tensor:
            samples.deadline.check()
            return step(tokens)

        return checked

    with preserve_state(model):
        begin = steppers_of(model, {})
        parts = first.tensor_split(-(-count // _TEXTS_AT_ONCE))
        return torch.cat([sample(within_deadline(begin()), part, length, generator) for part in parts])


def _in_form_of(batch: Inputs, tokens: Tensor) -> Inputs:
    """Return the tokens as a batch with the same inputs as `batch`, since the model's graph expects all of them."""
    if not isinstance(batch, Mapping):
        others = iter([tokens])
        return map_tensors(lambda _: next(others, torch.ones_like(tokens)), batch)
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    known = {
        "input_ids": tokens,
        "labels": tokens,
        "attention_mask": torch.ones_like(tokens),
        "position_ids": positions,
    }
    size = batch_size(batch)
    return {
        name: known.get(name, torch.zeros_like(tokens)) if isinstance(each, Tensor) and len(each) == size else each
        for name, each in batch.items()
    }
