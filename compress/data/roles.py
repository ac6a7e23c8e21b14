"""Inferring what a table's columns hold, and which of them are the inputs and the target."""

import logging
import re
from itertools import islice

from compress.config.spelling import key_or_option
from compress.data.cells import as_collection, is_number
from compress.data.layout import AUDIO_SUFFIXES, IMAGE_SUFFIXES, SPLIT_WORDS
from compress.data.tables import Table
from compress.errors import InputError

log = logging.getLogger(__name__)
# These patterns match a column's name as `_words` spells it.
_TARGET = re.compile(r"labels?|target|class|category|score|y")
_CLASS_NUMBER = re.compile(r"(label|target|class|category) ?(id|idx|index)")
_IDENTIFIER = re.compile(r"|idx|index|unnamed \d+|index level \d+|id .*|(.* )?(id|uid|uuid|guid|qid|idx)( \d)?")
_IDENTIFIER_IF_UNIQUE = re.compile(r"[a-z]+id|(.* )?(no|nr|num|number|key|row|index|serial)|rownum|sno")
_SPLIT = re.compile(r"(data )?split|k? ?fold|partition|is (train|test|valid|val)")
_DATE = re.compile(r"(.* )?(date|datetime|timestamp)|(created|updated|posted|published)( at| on| utc)?")
_NO_LIKELY_TARGET = re.compile(r"(.* )?(year|month|day|time|length|len|count|words|tokens|chars|width|height)")
_TEXT = re.compile(r"(text|sentence|query|question|premise|hypothesis|document|passage|context|claim|anchor)( \w)?")
_POSITION = re.compile(r"\b([12ab]|one|two|first|second|left|right)\b")
_TEXT_PAIRS = {
    "premise": "hypothesis",
    "claim": "evidence",
    "anchor": "positive",
    "query|question": "answer|passage|paragraph|context|document|doc|sentence|text|response",
    "prompt|instruction|context": "response|completion",
    "title|headline": "text|body|content|description|abstract|article|review",
    "subject": "body|message",
}
_TRANSCRIPT = re.compile(r"transcript(ion)?s?|text|sentence|target|label")
_TOKENS = ("tokens", "words", "text", "sentence")
_TAGS = ("ner tags", "ner", "ner labels", "tags", "labels", "label")
_IMAGE_INPUT = re.compile(r"\b(input|noisy|lr|lq|low|lowres|blur|blurry|blurred|degraded|corrupted|x)\b")
_IMAGE_TARGET = re.compile(r"\b(target|clean|hr|hq|high|highres|sharp|gt|truth|output|label|mask|reference|y)\b")
_DATE_CELL = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?([-/.])\d\d?\2(\d\d|\d{4}))([T ,]+\d\d?:\d\d.{0,20})?")
_LINK_CELL = re.compile(r"https?://\S+")


def column_kind(table: Table, column: str) -> str:
    """Return "numbers", "images", "audio", "lists", "records", "names" (a few short, repeated values) or "text".

    The majority of the cells decides, so that a single bad cell is later reported with its row.
    """
    cells = [cell for cell in _sample(table, column) if cell]
    if 2 * sum(map(is_number, cells)) > len(cells):
        return "numbers"
    if 2 * sum(cell[-8:].lower().endswith(IMAGE_SUFFIXES) for cell in cells) > len(cells):
        return "images"
    if 2 * sum(cell[-8:].lower().endswith(AUDIO_SUFFIXES) for cell in cells) > len(cells):
        return "audio"
    types = [type(as_collection(cell)) for cell in cells]
    if 2 * (types.count(list) + types.count(dict)) > len(cells):
        return "lists" if types.count(list) >= types.count(dict) else "records"
    is_repetitive = 2 * len(set(cells)) <= len(cells) and sum(cell.count(" ") for cell in cells) <= len(cells)
    if is_repetitive:
        return "names"
    # Amounts such as $12.50 are neither sentences nor classes. As numbers, they get an error that names the row.
    return "numbers" if 2 * sum(is_number(cell.strip("$€£¥% \u00a0")) for cell in cells) > len(cells) else "text"


def input_kind(kinds: list[str]) -> str | None:
    """Return what a model gets from columns of these kinds, or None if they don't form one input."""
    kinds = ["text" if kind == "names" else kind for kind in kinds]
    most = {"text": 2, "images": 1, "audio": 1, "numbers": len(kinds)}
    return kinds[0] if len(set(kinds)) == 1 and len(kinds) <= most.get(kinds[0], 0) else None


def structured_columns(table: Table, target: str | None) -> tuple[list[str], str | None] | None:
    """Return the inputs and the target of questions, chats, recordings, tagged words or pairs of images, else None."""
    names = {_words(name): name for name in table.header}
    has_label = any(map(_TARGET.fullmatch, names))
    if "question" in names and "context" in names:
        answers = target or names.get("answers")
        if column_kind(table, answers) in ("lists", "records") if answers else not has_label:
            return [names["question"], names["context"]], answers
    kinds = _kinds(table)
    if kinds.get(names.get("messages", "")) == "lists" and not target:
        return [names["messages"]], None
    if len(recordings := [name for name, kind in kinds.items() if kind == "audio"]) == 1:
        return recordings, target or _transcript_column(table, kinds)
    if tokens := next((names[name] for name in _TOKENS if kinds.get(names.get(name, "")) == "lists"), None):
        if target and column_kind(table, target) != "lists":
            return None
        if (tags := target or _tag_column(table, tokens, kinds)) or len(kinds) == 1:
            return [tokens], tags
    if len(images := [name for name, kind in kinds.items() if kind == "images"]) == 2:
        images.sort(key=lambda name: len(_IMAGE_TARGET.findall(_words(name))) - len(_IMAGE_INPUT.findall(_words(name))))
        if target:
            others = [name for name in images if name.casefold() != target.casefold()]
            return (others, target) if len(others) == 1 else None
        if not any(_TARGET.fullmatch(_words(name)) for name in kinds if name not in images):
            return images[:1], images[1]
    return None


def infer_target(table: Table, inputs: list[str]) -> str | None:
    taken = {name.casefold() for name in inputs}
    kinds = {name: kind for name, kind in _kinds(table).items() if name.casefold() not in taken}
    named = [name for name in kinds if _TARGET.fullmatch(_words(name))]
    class_numbers = [name for name in kinds if _CLASS_NUMBER.fullmatch(_words(name))]
    others = [name for name, kind in kinds.items() if kind in ("numbers", "names")]
    if len(found := named or class_numbers or others) > 1:
        problem = f"the target may be any of {', '.join(found)}. Name it with {key_or_option('target')}."
        raise InputError(problem, place=str(table.path))
    if not found:
        return None
    (name,) = found
    is_doubtful = _NO_LIKELY_TARGET.fullmatch(_words(name)) or _counts_rows(table, name)
    return None if is_doubtful and not (named or class_numbers) else name


def infer_inputs(table: Table, target: str | None, wanted: str | None = None) -> list[str]:
    """Choose the inputs where only one choice is sensible. `wanted` is the kind that the model reads, if known."""
    kinds = {name: kind for name, kind in _kinds(table).items() if name.casefold() != (target or "").casefold()}
    if target and table.find(target):
        kinds = {name: kind for name, kind in kinds.items() if not _repeats_target(table, name, kind, target)} or kinds
    if "text" in kinds.values():
        kinds = {name: kind for name, kind in kinds.items() if kind not in ("lists", "records")}
    inputs = [name for name, kind in kinds.items() if kind == wanted] or list(kinds)
    kind, advice = input_kind([kinds[name] for name in inputs]), f"Name the inputs, with {key_or_option('inputs')}."
    if kind is None:
        listed = ", ".join(f"{name} ({kind})" for name, kind in kinds.items()) or "no column that is clearly an input"
        raise InputError(f"{table.path} has {listed}. {advice}")
    if kind == "text" and len(inputs) == 2 and not _is_text_pair(*inputs):
        raise InputError(f"{table.path} has the texts {inputs[0]} and {inputs[1]}, which may not be a pair. {advice}")
    if kind == "numbers" and len(inputs) > 1 and _counts_rows(table, inputs[0]):
        raise InputError(f"{table.path}: the column {inputs[0]} counts the rows, so it may not be a feature. {advice}")
    used = {name.casefold() for name in (*inputs, target or "", "")}
    if unused := [name for name in table.header if name.casefold() not in used]:
        log.info(f"Columns that are left out: {', '.join(unused)}.")
    return inputs


def _sample(table: Table, column: str) -> list[str]:
    if not (found := table.find(column)):
        table.column(column)  # raises
    return [row[found[0]] for row in islice(table.rows.values(), 1000)]


def _words(name: str) -> str:
    """Spell a column's name as lower-case words, so that reviewId, review_id and "Review ID" are the same."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z\d])|(?<=[A-Z])(?=[A-Z][a-z]|\d)", " ", name)
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))


def _kinds(table: Table) -> dict[str, str]:
    """Return the kind of each column that may be an input or a target."""
    kinds = {}
    for name in table.header:
        kind = column_kind(table, name)
        if not _is_bookkeeping(_words(name), kind, _sample(table, name)):
            # Short, repeated queries look like class names, so the column's name decides.
            kinds[name] = "text" if kind == "names" and _TEXT.fullmatch(_words(name)) else kind
    return kinds


def _is_bookkeeping(words: str, kind: str, cells: list[str]) -> bool:
    """Tell whether a column is empty, or holds identifiers, dates, links or the names of splits."""
    if _TARGET.fullmatch(words) or _CLASS_NUMBER.fullmatch(words) or kind in ("images", "audio"):
        return False
    if _IDENTIFIER.fullmatch(words) or _SPLIT.fullmatch(words) or _DATE.fullmatch(words):
        return True
    filled = [cell for cell in cells if cell]
    if _IDENTIFIER_IF_UNIQUE.fullmatch(words) and _are_identifiers(filled):
        return True
    if kind == "numbers":
        return False
    return all(
        cell.lower() in SPLIT_WORDS or _DATE_CELL.fullmatch(cell) or _LINK_CELL.fullmatch(cell) for cell in filled
    )


def _are_identifiers(cells: list[str]) -> bool:
    """Tell whether the cells are unique single words. If numeric, they must ascend or be dense, unlike measurements."""
    if len(set(cells)) < len(cells) or not all(re.fullmatch(r"[\w-]{1,64}", cell) for cell in cells):
        return False
    if not all(map(is_number, cells)):
        return True
    if not all(map(str.isdecimal, cells)):
        return False
    numbers = list(map(int, cells))
    return numbers == sorted(numbers) or max(numbers) - min(numbers) < len(numbers)


def _counts_rows(table: Table, column: str) -> bool:
    cells = _sample(table, column)
    return len(cells) >= 20 and any(cells == list(map(str, range(first, first + len(cells)))) for first in (0, 1))


def _repeats_target(table: Table, column: str, kind: str, target: str) -> bool:
    """Tell whether a column is the target in another spelling, as label_text is for label."""
    is_named_alike = _words(column).startswith((f"{_words(target)} ", "label ", "class "))
    if _CLASS_NUMBER.fullmatch(_words(column)):
        return True
    if kind != "names" and not is_named_alike:
        return False
    cells, targets = _sample(table, column), _sample(table, target)
    is_one_to_one = len(set(zip(cells, targets, strict=True))) == len(set(cells)) == len(set(targets))
    return is_one_to_one and (kind != "numbers" or 2 * len(set(cells)) <= len(cells))


def _is_text_pair(one: str, other: str) -> bool:
    """Tell whether two names are those of a pair, as sentence1 and sentence2, or premise and hypothesis are."""
    one, other = _words(one), _words(other)
    if one != other and _POSITION.sub("#", one) == _POSITION.sub("#", other):
        return True
    # The two names may share a prefix, as review_title and review_text do.
    pairs = (rf"(\w+ |)({first})( text)?,\1({second})( text)?" for first, second in _TEXT_PAIRS.items())
    pattern_matches = (
        re.fullmatch(pattern, names)
        for pattern in (*pairs, r"(.+),\1 (2|b|pair)")
        for names in (f"{one},{other}", f"{other},{one}")
    )
    return any(pattern_matches)


def _tag_column(table: Table, tokens: str, kinds: dict[str, str]) -> str | None:
    """Find the column of lists that has a tag for each word."""

    def lengths(column: str) -> list[int]:
        return [len(as_collection(cell) or ()) for cell in _sample(table, column)]

    words, candidates = lengths(tokens), {}
    for name, kind in kinds.items():
        if kind == "lists" and name != tokens:
            matches = sum(count == length for count, length in zip(words, lengths(name), strict=True))
            if 2 * matches > len(words) or _words(name) == "ner tags":
                candidates[_words(name)] = name
    if named := [candidates[name] for name in _TAGS if name in candidates]:
        return named[0]
    if len(candidates) > 1:
        problem = f"the tags may be any of {', '.join(candidates.values())}. Name them with {key_or_option('target')}."
        raise InputError(problem, place=str(table.path))
    return next(iter(candidates.values()), None)


def _transcript_column(table: Table, kinds: dict[str, str]) -> str | None:
    texts = [name for name, kind in kinds.items() if kind == "text"]
    named = [name for name in table.header if _TRANSCRIPT.fullmatch(_words(name))]
    if len(found := named or texts) > 1:
        problem = f"the transcripts may be any of {', '.join(found)}. Name them with {key_or_option('target')}."
        raise InputError(problem, place=str(table.path))
    return next(iter(found), None)
