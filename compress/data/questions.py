"""Questions with their contexts and answers: as spans for a question answerer, or as candidates for a reranker."""

from typing import Any

import torch

from compress.answers.span import Question
from compress.config.data import DataSettings
from compress.core.answer import NO_TARGET
from compress.data.tables import Table
from compress.data.text import Tokens, packed, require_fast, warn_of_truncation
from compress.errors import InputError

_CANDIDATES = 5
"""How many paragraphs a reranker chooses among for each question. More would leave time for fewer questions."""


def _answers(table: Table, column: str) -> list[list[tuple[str, int | None]]]:
    """Return each question's answers as (text, start), from a mapping of lists or from a list of mappings."""
    rows = []
    for index, cell in enumerate(table.values(column)):
        try:
            if isinstance(cell, dict):
                texts = [cell["text"]] if isinstance(cell["text"], str) else cell["text"]
                starts = cell.get("answer_start", [None] * len(texts))
                rows.append(list(zip(texts, starts if isinstance(starts, list) else [starts], strict=True)))
            else:
                rows.append(
                    [
                        (each, None) if isinstance(each, str) else (each["text"], each.get("answer_start"))
                        for each in cell
                    ]
                )
        except (KeyError, TypeError, ValueError):
            form = '{"text": ["Paris"], "answer_start": [12]}'
            raise table.error(index, column, f"answers must look like {form}. Correct it.") from None
    return rows


def span_tokens(table: Table, tokenizer: Any, settings: DataSettings) -> Tokens:
    """Tokenize questions with their contexts. Each target is the first and the last token of the answer.

    A long context is truncated, as it is in the usage code, so an answer beyond the cut counts as missed.
    """
    if len(settings.inputs or ()) != 2:
        raise InputError("must be two columns for a span: the question, and then its context.", ("inputs",))
    require_fast(tokenizer, "spans")
    questions, contexts = (table.column(name) for name in settings.inputs or ())
    encoded = tokenizer(
        questions, contexts, truncation=True, max_length=settings.max_length, return_attention_mask=True
    )
    all_answers = _answers(table, settings.target) if settings.target else [[]] * len(questions)
    records, targets = [], []
    for row, (context, answers, encoding) in enumerate(zip(contexts, all_answers, encoded.encodings, strict=True)):
        offsets = [
            each if part == 1 else None for each, part in zip(encoding.offsets, encoding.sequence_ids, strict=True)
        ]
        records.append(Question(context, offsets, [text for text, _ in answers]))
        if answers and answers[0][0].strip() not in context:
            raise table.error(row, str(settings.target), f"'{answers[0][0][:40]}' is not in the context. Correct it.")
        targets.append(_answer_tokens(context, offsets, *answers[0]) if answers else (0, 0))
    warn_of_truncation(table, sum(bool(encoding.overflowing) for encoding in encoded.encodings), len(records), settings)
    source = packed(
        encoded, tokenizer, torch.tensor(targets), list(map("\n".join, zip(questions, contexts, strict=True)))
    )
    source.records = records
    return source


def _answer_tokens(
    context: str, offsets: list[tuple[int, int] | None], text: str, start: int | None
) -> tuple[int, int]:
    """Return the answer's first and last token, or NO_TARGET twice if it was truncated.

    Cells are stripped when they are read, which may shift offsets. So the answer is searched for near its given start.
    """
    text = text.strip()
    before = context.rfind(text, 0, (start or 0) + len(text) + 1)
    first = before if before >= 0 else context.find(text)
    inside = [token for token, span in enumerate(offsets) if span and span[0] < first + len(text) and span[1] > first]
    is_whole = bool(inside) and max(span[1] for span in offsets if span) >= first + len(text)
    return (inside[0], inside[-1]) if is_whole else (NO_TARGET, NO_TARGET)


def as_ranking(table: Table, settings: DataSettings) -> Table:
    """Turn a question-answering table into reranking rows of (question, paragraph, relevance).

    A question's own paragraph is the relevant one. Its neighbours in the file are hard negatives, as they mostly come
    from the same article.
    """
    assert settings.inputs and settings.target
    if len(settings.inputs) != 2:
        raise InputError("ranking needs two input columns. Name the question and the paragraph.", ("inputs",))
    questions, contexts = (table.column(name) for name in settings.inputs)
    paragraphs = list(dict.fromkeys(contexts))
    if len(paragraphs) < 2:
        raise InputError(f"{table.path} has one paragraph, so there is nothing to rank. Give more.", ("path",))
    place_of = {paragraph: place for place, paragraph in enumerate(paragraphs)}
    rows: list[list[str]] = []
    for question, context in zip(questions, contexts, strict=True):
        first = max(0, min(place_of[context] - _CANDIDATES // 2, len(paragraphs) - _CANDIDATES))
        rows += [[question, each, str(int(each == context))] for each in paragraphs[first : first + _CANDIDATES]]
    return Table(table.path, [*settings.inputs, settings.target], dict(enumerate(rows, 1)))
