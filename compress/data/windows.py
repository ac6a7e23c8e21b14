"""Running text, cut into windows of tokens for a language model."""

from typing import Any

import torch

from compress.config.data import DataSettings
from compress.data.tables import Table
from compress.data.text import Tokens, packed
from compress.errors import InputError

_FEWEST_WINDOWS = 10
"""A short text is cut into shorter windows, so that the validation and test splits get some."""
_SHORTEST_WINDOW = 8


def windows_of(table: Table, tokenizer: Any, settings: DataSettings) -> Tokens:
    """Cut the text into windows that don't overlap. Each begins with the BOS token, if the tokenizer adds one."""
    assert table.text is not None and settings.max_length
    tokens = tokenizer(table.text, add_special_tokens=False, verbose=False)["input_ids"]
    start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    size = min(settings.max_length - len(start), max(len(tokens) // _FEWEST_WINDOWS, _SHORTEST_WINDOW))
    rows = [start + tokens[first : first + size] for first in range(0, len(tokens) - 1, max(size, 1))]
    if len(rows) < 3 or size < 2:
        raise InputError(
            f"{table.path} has {len(tokens)} tokens, which is too few for a reliable metric. Give more text.", ("path",)
        )
    encoded = {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}
    return packed(encoded, tokenizer, torch.zeros(len(rows), dtype=torch.long), tokenizer.batch_decode(rows))
