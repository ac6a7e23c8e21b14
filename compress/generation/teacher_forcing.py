"""Teacher forcing: giving an encoder-decoder's decoder the tokens that the model itself generates for an input."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from compress.core.inputs import Inputs, as_inputs, moved, split_batch
from compress.core.modules import device_of, preserve_state
from compress.generation.decoding import Decoding, described_generation, greedy
from compress.generation.stepping import DECODER_MASK, DECODER_TOKENS, steppers_of

_GIVEN_BY_THE_USER = {DECODER_TOKENS, "labels"}


@torch.no_grad()
def generated_tokens(model: Any, one: Mapping[str, Tensor], rules: Decoding) -> list[int]:
    """Return the greedy output of a torch model or a file for a batch of one."""
    with preserve_state(model if isinstance(model, torch.nn.Module) else torch.nn.Identity()):
        return greedy(steppers_of(model, one)(), rules)


def decoder_inputs(rows: Sequence[Sequence[int]]) -> dict[str, Tensor]:
    """Return the token rows as right-padded decoder inputs, with their mask.

    The padding token doesn't matter, since no earlier token attends to it.
    """
    tokens = [torch.tensor(row) for row in rows]
    masks = [torch.ones_like(row) for row in tokens]
    return {DECODER_TOKENS: pad_sequence(tokens, True, rows[0][0]), DECODER_MASK: pad_sequence(masks, True, 0)}


def with_decoder_inputs(model: Any, item: Any) -> Inputs:
    """Add the model's own greedy output as decoder inputs to a calibration item that has only encoder inputs."""
    inputs = as_inputs(item[0] if isinstance(item, list | tuple) else item)
    if isinstance(inputs, Tensor):
        inputs = {model.main_input_name: inputs}
    if not isinstance(inputs, Mapping) or inputs.keys() & _GIVEN_BY_THE_USER:
        return item
    rules, pieces = Decoding(**described_generation(model)["decoding"]), split_batch(moved(inputs, device_of(model)), 1)
    return {**inputs, **decoder_inputs([generated_tokens(model, one, rules) for one in pieces])}
