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
"""Rows are tokenized and packed this many at a time, as the tokenizer's output is many times larger than the text."""
_CHARACTERS_PER_TOKEN = 6
"""A generous first guess of the characters per token, for cutting long texts. It is doubled where that is too few."""
_SPARE_CHARACTERS = 128
"""A cut must lie this many characters beyond the tokens in use, since it changes the tokens of the word it hits."""
GENERATION_CONFIG, PROCESSOR = "generation_config.json", "preprocessor_config.json"
_TOKENIZER_FILES = (
    *("tokenizer", "vocab", "merges", "special_tokens", "added_tokens", "spiece", "sentencepiece"),
    *("chat_template", "normalizer", GENERATION_CONFIG, PROCESSOR),
)


@dataclass
class Tokens:
    """A source of tokenized texts. Each field holds all rows end to end, and batches are padded on the right."""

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
    """Tokenize a table's input columns, as single texts or as pairs. `prompt` goes before each first text."""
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
    """Pack a tokenizer's output for all rows into a `Tokens` source."""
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


def _encode(tokenizer: Any, columns: list[list[str]], limit: int) -> tuple[dict[str, list[list[int]]], int]:
    """Tokenize some rows, and count those that are truncated.

    A tokenizer reads all that it is given before it truncates, so it gets only as much of a long text as is needed.
    The tokens are the same, except that an odd last token of two long texts may come from the other text.
    """
    rows = list(zip(*columns, strict=True))
    fields: dict[str, list[list[int]]] = {}
    characters = _CHARACTERS_PER_TOKEN * limit + 2 * _SPARE_CHARACTERS
    pending, maybe_fitting, truncated = list(range(len(rows))), [], 0
    while pending:
        kept = slice(-characters, None) if tokenizer.truncation_side == "left" else slice(characters)
        if not tokenizer.is_fast:  # Only fast tokenizers say where their tokens lie in the text.
            kept = slice(None)
        parts = [[column[row][kept] for row in pending] for column in columns]
        encoded = tokenizer(*parts, truncation=True, max_length=limit, return_attention_mask=True)
        too_short = []
        for index, row in enumerate(pending):
            cut = {side: part[index] for side, part in enumerate(parts) if len(part[index]) < len(rows[row][side])}
            is_full = len(encoded["input_ids"][index]) == limit
            if cut and not (is_full and _has_text_to_spare(encoded.encodings[index], cut)):
                too_short.append(row)
                continue
            for name, values in encoded.items():
                fields.setdefault(name, [[]] * len(rows))[row] = values[index]
            if cut:
                truncated += 1
            elif is_full:
                maybe_fitting.append(rows[row])
        pending, characters = too_short, 2 * characters
    if maybe_fitting:
        whole = tokenizer(*map(list, zip(*maybe_fitting, strict=True)), verbose=False)["input_ids"]
        truncated += sum(len(tokens) > limit for tokens in whole)
    return fields, truncated


def _has_text_to_spare(encoding: Any, parts: dict[int, str]) -> bool:
    """Tell whether truncation left enough of each part unused. `parts` are keyed by their place in a pair."""
    for side, part in parts.items():
        spans = [span for span, owner in zip(encoding.offsets, encoding.sequence_ids, strict=True) if owner == side]
        unused = part[: spans[0][0]] + part[spans[-1][1] :] if spans else part
        if len("".join(unused.split())) < _SPARE_CHARACTERS:
            return False
    return True


def load_tokenizer(name: str | None) -> Any:
    with under("tokenizer"):
        if name is None:
            raise InputError(
                "text needs a tokenizer. Use a transformers/ model for text, put a tokenizer.json beside an ONNX "
                "file, or name one here."
            )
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


def is_text_file(name: str) -> bool:
    """Tell whether this is the name of a tokenizer's or a sentence encoder's file.

    The check is needed because an untrusted checkpoint may hold any file name.
    """
    is_tokenizers = name == Path(name).name and name.startswith(_TOKENIZER_FILES) and not name.endswith(".py")
    return is_tokenizers or bool(MODULE_FILE.fullmatch(name))


def write_tokenizer(files: Mapping[str, bytes], folder: Path) -> None:
    for name in filter(is_text_file, files):
        write_file(folder / name, files[name])


def cached_tokenizer(files: Mapping[str, bytes]) -> Path:
    """Write a checkpoint's tokenizer files to the cache, and return the folder to load them from."""
    folder = cache_folder() / "tokenizers" / hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:24]
    write_tokenizer({name: content for name, content in files.items() if not (folder / name).exists()}, folder)
    return folder
