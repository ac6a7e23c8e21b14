"""New texts for distillation, made from those of a batch by splicing and masking (Tang 2019).

A model often knows its training texts by heart, so its answers to them teach a student little. Its answers to texts
that it has never seen show where its decisions lie.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compress.core.devices import derive_seed
from compress.core.plans import Numbers

_SHORTEST_SPAN, _LONGEST_SPAN = 0.2, 0.6
"""The spliced span covers between these fractions of a text. The values are a guess."""
_MASKED = 0.1
"""Each token is masked with this probability, as in the paper."""


class WordMixer:
    """Changes `share` of a batch's texts. Special tokens, padding and lengths stay as they are."""

    def __init__(self, tokenizer: Any, share: float, max_length: int, device: torch.device) -> None:
        self.share, self.max_length, self.mask_token = share, max_length, tokenizer.mask_token_id
        self.special_tokens = torch.tensor(tokenizer.all_special_ids, device=device)

    def draw(self, texts: int, *seed: object) -> Numbers:
        """Return the random numbers for a batch. They depend on the seed alone, so a resumed run draws the same."""
        generator = np.random.default_rng(derive_seed("mix_words", *seed))
        is_changed = generator.random((texts, 1)) < self.share
        length = generator.uniform(_SHORTEST_SPAN, _LONGEST_SPAN, (texts, 1)) * is_changed
        start = generator.uniform(0, 1 - length)
        return {
            "spans": np.hstack([start, start + length]).astype(np.float32),
            "masked": (generator.random((texts, self.max_length)) < _MASKED) & is_changed,
        }

    def apply(self, numbers: Numbers, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Give each text a span of the text before it in the batch, at the same place, and then mask some tokens."""
        tokens, is_real = inputs["input_ids"], inputs["attention_mask"] != 0
        is_word = is_real & ~(tokens[..., None] == self.special_tokens).any(-1)
        place = torch.arange(tokens.shape[1], device=tokens.device) / is_real.sum(1, keepdim=True)
        is_in_span = (place >= numbers["spans"][:, :1]) & (place < numbers["spans"][:, 1:])
        tokens = torch.where(is_in_span & is_word & is_word.roll(1, 0), tokens.roll(1, 0), tokens)
        if self.mask_token is not None:
            tokens = tokens.masked_fill(numbers["masked"][:, : tokens.shape[1]] & is_word, self.mask_token)
        return {**inputs, "input_ids": tokens}
