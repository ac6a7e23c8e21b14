"""Text as tokens: tokenized once, and padded batch by batch."""

import hashlib
import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compress.answers.sentence_modules import MODULE_FILE
from compress.config.data import DataSettings
from compress.config.hub import from_hub
from compress.core.answer import NO_TARGET
from compress.core.files import cache_folder, write_file
from compress.core.inputs import moved
from compress.core.plans import Numbers, PendingBatch
from compress.core.samples import Batch
from compress.data.sources import Request
from compress.data.tables import Table
from compress.errors import InputError, under

log = logging.getLogger(__name__)
_ROWS_PER_CALL = 256
"""The tokenizer's output is many times larger than the text, so it is made and packed in pieces."""
_SPARE_TOKENS = 128
"""Cutting a text changes the tokens of the word at the cut, so this many tokens beyond the limit are kept."""
_TOKENIZER_FILES = ("tokenizer", "vocab", "merges", "special_tokens", "added_tokens", "spiece", "sentencepiece")


@dataclass
class Tokens:
    """Each of the tokenizer's fields holds all rows end to end. Padding goes on the right."""

    fields: dict[str, Tensor]
    padding: dict[str, int]
    lengths: Tensor
    targets: Tensor
    repeats_exactly: bool = True
    names: list[str] | None = None
    records: list[Any] | None = None
    groups: Tensor | None = None
    has_token_targets: bool = False
    """Whether there is a target for each token. They are then laid end to end, as the fields are."""

    def __len__(self) -> int:
        return len(self.lengths)

    def fetch(self, requests: Iterable[Request], device: torch.device) -> Iterator[PendingBatch]:
        self.fields, self.targets = moved((self.fields, self.targets), device)
        lengths = self.lengths.numpy()
        starts, longest = lengths.cumsum() - lengths, int(lengths.max())
        for numbers, _, few_shapes in requests:
            length = int(lengths[numbers].max())
            step = max(8, 2 ** (length.bit_length() - 2)) if few_shapes else 1  # 8, 16, 24, 32, 48, 64, 96, ...
            places = np.arange(min(-(-length // step) * step, longest))
            rows = {"examples": numbers, "starts": starts[numbers, None], "lengths": lengths[numbers, None]}
            yield PendingBatch.of().then(self._gather, places=places, **rows)

    def _gather(self, numbers: Numbers, _: Batch) -> Batch:
        real = numbers["places"] < numbers["lengths"]
        index = (numbers["starts"] + numbers["places"]) * real
        inputs = {
            name: field[index].where(real, self.padding.get(name, 0)).long() for name, field in self.fields.items()
        }
        if self.has_token_targets:
            return Batch(inputs, self.targets[index].where(real, NO_TARGET))
        return Batch(inputs, self.targets[numbers["examples"]])


def tokenized(table: Table, targets: Tensor, tokenizer: Any, settings: DataSettings, prompt: str = "") -> Tokens:
    assert settings.inputs and settings.max_length
    columns, limit = [table.column(name) for name in settings.inputs], settings.max_length
    groups = None
    if settings.pairs is False:
        if settings.target:  # the target belongs to a row's texts together
            groups = torch.arange(len(targets)).repeat(len(columns))
        columns, targets = [list(chain(*columns))], targets.repeat(len(columns))
    names = list(map("\n".join, zip(*columns, strict=True)))
    columns[0] = [prompt + text for text in columns[0]]
    if limit <= (special := tokenizer.num_special_tokens_to_add(pair=len(columns) == 2)):
        raise InputError(f"leaves no room for text beside {special} special tokens. Raise it.", ("max_length",))
    pieces: dict[str, list[Tensor]] = {}
    row_lengths: list[int] = []
    truncated = 0
    for start in range(0, len(columns[0]), _ROWS_PER_CALL):
        encoded, count = _encode(tokenizer, [column[start : start + _ROWS_PER_CALL] for column in columns], limit)
        truncated += count
        row_lengths += map(len, encoded["input_ids"])
        for name, rows in encoded.items():
            pieces.setdefault(name, []).append(torch.from_numpy(np.fromiter(chain(*rows), np.int32)))
    lengths = torch.tensor(row_lengths)
    if not lengths.all():
        index = int(lengths.argmin()) % len(table.rows)
        raise table.error(index, settings.inputs[0], "the tokenizer finds no token here. Remove the row.")
    warn_of_truncation(table, truncated, len(lengths), settings)
    fields = {name: torch.cat(tensors) for name, tensors in pieces.items()}
    return Tokens(fields, _padding_of(tokenizer), lengths, targets, names=names, groups=groups)


def packed(encoded: Mapping[str, list[list[int]]], tokenizer: Any, targets: Tensor, names: list[str]) -> Tokens:
    """Make a source of a tokenizer's output for all rows."""
    fields = {name: torch.from_numpy(np.fromiter(chain(*rows), np.int32)) for name, rows in encoded.items()}
    lengths = torch.tensor(list(map(len, encoded["input_ids"])))
    return Tokens(fields, _padding_of(tokenizer), lengths, targets, names=names)


def _padding_of(tokenizer: Any) -> dict[str, int]:
    return {"input_ids": tokenizer.pad_token_id, "token_type_ids": tokenizer.pad_token_type_id}


def warn_of_truncation(table: Table, truncated: int, rows: int, settings: DataSettings) -> None:
    if truncated:
        log.warning(
            f"{table.path}: {truncated:,} of {rows:,} rows are truncated to data.max_length, {settings.max_length}."
        )


def require_fast(tokenizer: Any, purpose: str) -> None:
    if not tokenizer.is_fast:
        message = f"{purpose} need a tokenizer that maps tokens back to the text, which one with a tokenizer.json does."
        raise InputError(message, ("tokenizer",))


def _encode(tokenizer: Any, columns: list[list[str]], limit: int) -> tuple[Mapping[str, list[list[int]]], int]:
    """Tokenize some rows, and count those that are truncated."""
    short = [shortened(tokenizer, column, limit) for column in columns]
    encoded = tokenizer(*short, truncation=True, max_length=limit, return_attention_mask=True)
    full = [index for index, row in enumerate(encoded["input_ids"]) if len(row) == limit]
    # A row that was shortened is over the limit. Any other full row may have fitted exactly.
    unsure = [row for row in full if all(cut[row] == whole[row] for cut, whole in zip(short, columns, strict=True))]
    fitting = 0
    if unsure:
        untruncated = tokenizer(*([column[row] for row in unsure] for column in columns), verbose=False)
        fitting = sum(len(row) == limit for row in untruncated["input_ids"])
    return encoded, len(full) - fitting


def shortened(tokenizer: Any, texts: list[str], limit: int) -> list[str]:
    """Cut long texts to a part that still has over `limit` tokens, since a tokenizer reads all that it is given."""
    texts, needed = list(texts), limit + _SPARE_TOKENS
    characters, pending = 6 * needed, list(range(len(texts)))
    while pending := [index for index in pending if len(texts[index]) > characters]:
        kept = slice(-characters, None) if tokenizer.truncation_side == "left" else slice(characters)
        parts = [texts[index][kept] for index in pending]
        tokens = tokenizer(parts, add_special_tokens=False, verbose=False)["input_ids"]
        for index, part, row in zip(pending, parts, tokens, strict=True):
            if len(row) >= needed:
                texts[index] = part
        characters *= 2
    return texts


def load_tokenizer(name: str | None) -> Any:
    with under("tokenizer"):
        if name is None:
            raise InputError("text needs a tokenizer. Use a transformers/ model for text, or name one here.")
        tokenizer = from_hub("AutoTokenizer", name, padding_side="right")
        if len(tokenizer) <= len(tokenizer.all_special_tokens):  # transformers makes one up if the files are missing
            raise InputError(f"{name} has no tokenizer. Save one there with save_pretrained, or name another here.")
    if tokenizer.pad_token is None:  # a decoder has none, and any token will do under the mask
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    return tokenizer


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def write_tokenizer(files: Mapping[str, bytes], folder: Path) -> None:
    """The names may come from a stranger's checkpoint."""
    for name, content in files.items():
        is_tokenizers = name == Path(name).name and name.startswith(_TOKENIZER_FILES) and not name.endswith(".py")
        if is_tokenizers or MODULE_FILE.fullmatch(name):
            write_file(folder / name, content)


def cached_tokenizer(files: Mapping[str, bytes]) -> Path:
    """A folder to load a checkpoint's tokenizer from."""
    folder = cache_folder() / "tokenizers" / hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:24]
    write_tokenizer({name: content for name, content in files.items() if not (folder / name).exists()}, folder)
    return folder
