"""A table of texts as a data set, tokenized for the kind of answer that the model gives."""

from typing import Any

from torch import Tensor

from compress.answers.pooling import Pooling
from compress.config.data import DataSettings
from compress.data.chats import chat_tokens
from compress.data.declared import Declared
from compress.data.questions import span_tokens
from compress.data.sources import Collection, groups_of
from compress.data.tables import Table
from compress.data.tagged import tag_numbers, tagged_tokens
from compress.data.text import Tokens, load_tokenizer, tokenized
from compress.data.windows import windows_of
from compress.errors import InputError

_READS_SINGLE_TEXTS = ("embedding", "tags", "next_token")
_BATCH_SIZES = {"next_token": 4, "span": 8, "transcript": 8}
"""Texts come in batches of 32, except for these kinds, whose texts are long."""


def add_texts(
    collection: Collection,
    tables: dict[str, Table],
    targets: dict[str, Tensor],
    settings: DataSettings,
    kind: str | None,
    model: Declared,
    has_words: bool,
) -> None:
    """Give the collection its tokenizer and its splits. `targets` is used by the kinds that have one target per row."""
    tokenizer = collection.tokenizer = load_tokenizer(settings.tokenizer)
    collection.defaults |= {
        "max_length": min(tokenizer.model_max_length, 256 if kind == "next_token" else 512),
        "batch_size": _BATCH_SIZES.get(kind or "", 32),
        "pairs": kind not in _READS_SINGLE_TEXTS,
    }
    settings = settings.with_defaults(collection.defaults)
    if settings.target and settings.pairs is False and kind not in _READS_SINGLE_TEXTS:
        raise InputError("a target belongs to a row's two texts together. Remove one of the keys.", ("pairs",))
    if kind != "embedding":
        settings.refuse("for a model whose answer is not an embedding", "prompt")
    padding = _padding_token(tokenizer, model.pad_token_id)

    sources: dict[str, Tokens]
    if kind == "tags":
        sources = _tagged(collection, tables, settings, model, has_words)
    elif kind == "span":
        sources = {split: span_tokens(table, tokenizer, settings) for split, table in tables.items()}
        questions = (question for source in sources.values() for question in source.records or ())
        collection.context.allows_no_answer = bool(settings.target) and not all(each.answers for each in questions)
    elif kind == "next_token" and has_words:
        sources = {split: chat_tokens(table, tokenizer, settings) for split, table in tables.items()}
    elif kind == "next_token" and all(table.text is not None for table in tables.values()):
        sources = {split: windows_of(table, tokenizer, settings) for split, table in tables.items()}
    else:
        prompt = _set_up_encoder(collection, settings, model) if kind == "embedding" else ""
        sources = {
            split: tokenized(table, targets[split], tokenizer, settings, prompt) for split, table in tables.items()
        }
    if kind == "score":
        _group_by_query(sources, tables, settings)
    for split, source in sources.items():
        if kind == "transcript":
            source.fields.pop("token_type_ids", None)
            source.records = tables[split].column(settings.target) if settings.target else None
        source.padding["input_ids"] = collection.metadata["pad_token_id"] = padding
        collection.splits[split] = source


def _padding_token(tokenizer: Any, of_model: int | None) -> int:
    """Return the padding token's id, preferring the model's own to the tokenizer's.

    The tokenizer is switched to that token too, if this can't change how it splits a text.
    """
    if of_model is None or not 0 <= of_model < len(tokenizer):
        return int(tokenizer.pad_token_id)
    if of_model in tokenizer.all_special_ids and tokenizer.pad_token_id == tokenizer.eos_token_id:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(of_model)
    return of_model


def _tagged(
    collection: Collection, tables: dict[str, Table], settings: DataSettings, model: Declared, has_words: bool
) -> dict[str, Tokens]:
    if len(settings.inputs or ()) != 1 or (settings.target and not has_words):
        raise InputError("must be one column for tags. With a target, it holds lists of words.", ("inputs",))
    number_of = None
    if settings.target:
        known = model.labels if model.kind == "tags" else None
        labels, collection.tags_beyond_labels, number_of = tag_numbers([*tables.values()], settings, known)
        every = [*labels, *collection.tags_beyond_labels]
        collection.labels, collection.context.annotated_tags = labels, [every[each] for each in number_of.values()]
    collection.marks_words = True
    if has_words:
        collection.metadata["words"] = True
    return {
        split: tagged_tokens(table, has_words, number_of, collection.tokenizer, settings)
        for split, table in tables.items()
    }


def _set_up_encoder(collection: Collection, settings: DataSettings, model: Declared) -> str:
    """Settle the pooling and the tokenizer as a sentence-transformers model defines them, and return the prompt."""
    if settings.target and len(settings.inputs or ()) != 2:
        raise InputError(
            "an embedding's target is the similarity of two texts. Name two inputs, or no target.", ("target",)
        )
    modules, tokenizer = model.sentence_modules, collection.tokenizer
    modes = [settings.pooling] if isinstance(settings.pooling, str) else settings.pooling
    prompt = settings.prompt or ""
    if modules is None:
        if modes or settings.target:  # sentence-transformers takes the mean of a bare encoder too
            collection.context.pooling = Pooling(list(modes or ["mean"]))
    else:
        prompt = modules.default_prompt if settings.prompt is None else modules.prompts.get(prompt, prompt)
        if modules.lower_cases:
            _add_lower_casing(tokenizer)
        skipped = _prompt_length(tokenizer, prompt) if prompt and not modules.pools_prompt else 0
        collection.context.pooling = Pooling(list(modes or modules.modes), modules.steps(), skipped)
        if any(modules.prompts.values()):
            collection.metadata["prompts"] = modules.prompts
    if prompt:
        collection.metadata["prompt"] = prompt
    return prompt


def _add_lower_casing(tokenizer: Any) -> None:
    from tokenizers import normalizers

    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])


def _prompt_length(tokenizer: Any, prompt: str) -> int:
    """Count the prompt's tokens with the special ones before it, but without one that ends every text."""
    tokens = tokenizer(prompt)["input_ids"]
    return len(tokens) - 1 if tokens[-1] in tokenizer.all_special_ids else len(tokens)


def _group_by_query(sources: dict[str, Tokens], tables: dict[str, Table], settings: DataSettings) -> None:
    """Group text pairs by their first column, if its values repeat in every split as queries do."""
    assert settings.inputs
    groups = {split: groups_of(table.column(settings.inputs[0])) for split, table in tables.items()}
    if len(settings.inputs) == 2 and all(each is not None for each in groups.values()):
        for split, source in sources.items():
            source.groups = groups[split]
