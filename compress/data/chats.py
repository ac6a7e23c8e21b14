"""Tokenizing chats for a language model, with the model's own chat template."""

from typing import Any

import torch

from compress.config.data import DataSettings
from compress.data.tables import Table
from compress.data.text import Tokens, packed, warn_of_truncation
from compress.errors import InputError, first_line


def chat_tokens(table: Table, tokenizer: Any, settings: DataSettings) -> Tokens:
    assert settings.inputs and settings.max_length
    (column,), texts = settings.inputs, []
    if not tokenizer.chat_template:
        problem = f"{table.path} has chats, but the model's tokenizer has no chat template."
        raise InputError(f"{problem} Give plain text, or name a tokenizer that has one.", ("tokenizer",))
    for index, chat in enumerate(table.values(column)):
        if not chat or not all(isinstance(message, dict) and "role" in message for message in chat):
            raise table.error(index, column, 'must list messages like {"role": "user", "content": "Hi"}. Correct it.')
        try:
            texts.append(tokenizer.apply_chat_template(chat, tokenize=False))
        except Exception as error:  # A template may refuse a chat with any error.
            raise table.error(
                index, column, f"the chat template refuses it: {first_line(error)}. Correct it."
            ) from None
    rows = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    warn_of_truncation(table, sum(len(row) > settings.max_length for row in rows), len(rows), settings)
    rows = [row[: settings.max_length] for row in rows]
    encoded = {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}
    return packed(encoded, tokenizer, torch.zeros(len(rows), dtype=torch.long), texts)
