"""Words with their tags, as data for a token classifier."""

import logging
from typing import Any

import torch

from compress.answers.entities import TagScheme
from compress.config.data import DataSettings
from compress.core.answer import NO_TARGET
from compress.data.tables import Table
from compress.data.text import Tokens, packed, require_fast, warn_of_truncation
from compress.errors import InputError, suggest

log = logging.getLogger(__name__)


def tag_numbers(
    tables: list[Table], settings: DataSettings, known: list[str] | None
) -> tuple[list[str], list[str], dict[str, int]]:
    """Return the model's labels, the data's tags that the model lacks, and each tag's index in both lists joined.

    A tag that the model lacks still counts against its score. The model gets a new head only if the data shares no tag
    with it.
    """
    found = sorted({str(tag) for table in tables for tags in table.values(str(settings.target)) for tag in tags})
    given = settings.classes if isinstance(settings.classes, list) else None
    names = {tag: tag for tag in found}
    if all(tag.removeprefix("-").isdecimal() for tag in found) and not set(found) <= set(given or known or ()):
        numbered = given or known or [str(number) for number in range(max(map(int, found)) + 1)]
        if beyond := [tag for tag in found if int(tag) >= len(numbered)]:
            raise InputError(
                f"the data has the tag {beyond[0]}, but there are only {len(numbered)}. List all.", ("classes",)
            )
        if known and not given:
            log.warning(
                f"The tags are numbers, and are read as {', '.join(known[:9])}. data.classes sets another order."
            )
        names = {tag: numbered[int(tag)] for tag in found if int(tag) >= 0}
    elif given and (unlisted := [tag for tag in found if tag not in given]):
        raise InputError(f"the tag '{unlisted[0]}' is not listed. {suggest(unlisted[0], given)}", ("classes",))

    labels = given or sorted(set(names.values()), key=lambda tag: (tag != "O", tag[2:], tag))
    if known and _meanings(known) & _meanings(list(names.values())):
        labels = known
    spelled = {label.upper(): label for label in labels}
    extra = sorted({name for name in names.values() if name.upper() not in spelled})
    if lacking := _meanings(extra) - _meanings(labels):
        log.warning(f"The model has no tag for {', '.join(sorted(lacking))}, so these count as missed.")
    numbers = {label.upper(): number for number, label in enumerate([*labels, *extra])}
    return labels, extra, {tag: numbers[name.upper()] for tag, name in names.items()}


def _meanings(tags: list[str]) -> set[str]:
    """Return the entity types or plain tags, whatever their prefixes."""
    return {name.upper() for name in TagScheme(tags).types}


def tagged_tokens(
    table: Table, has_words: bool, number_of: dict[str, int] | None, tokenizer: Any, settings: DataSettings
) -> Tokens:
    """Tokenize the words, and put each word's tag on its first token. Without tags, that token is marked with a 0."""
    assert settings.inputs
    require_fast(tokenizer, "tags")
    column, keys = settings.inputs[0], {"truncation": True, "max_length": settings.max_length}
    texts = [list(map(str, words)) for words in table.values(column)] if has_words else table.column(column)
    if has_words and getattr(tokenizer, "add_prefix_space", None) is False:
        tokenizer.add_prefix_space = True  # byte-level tokenizers tell a word's start by the space before it
        if hasattr(splitter := tokenizer.backend_tokenizer.pre_tokenizer, "add_prefix_space"):
            splitter.add_prefix_space = True
    encoded = tokenizer(texts, is_split_into_words=has_words, return_attention_mask=True, **keys)
    all_tags = table.values(settings.target) if settings.target else [None] * len(texts)
    targets, records = [], []
    for row, (text, tags, encoding) in enumerate(zip(texts, all_tags, encoded.encodings, strict=True)):
        if tags is not None and len(tags) != len(text):
            raise table.error(row, str(settings.target), f"has {len(tags)} tags for {len(text)} words. Give each one.")
        words, previous = [], None
        for word in encoding.word_ids:
            tag = NO_TARGET
            if word is not None and word != previous:
                tag = 0 if tags is None or number_of is None else number_of.get(str(tags[word]), NO_TARGET)
            if word is not None and tag != NO_TARGET:
                words.append(text[word] if has_words else text[slice(*encoding.word_to_chars(word))])
            targets.append(tag)
            previous = word
        records.append(words)
    warn_of_truncation(table, sum(bool(encoding.overflowing) for encoding in encoded.encodings), len(texts), settings)
    source = packed(encoded, tokenizer, torch.tensor(targets), [" ".join(t) if has_words else str(t) for t in texts])
    source.records, source.has_token_targets = records, True
    return source
