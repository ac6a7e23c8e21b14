"""Reading CoNLL files: a word and its tags on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from compress.data.cells import Rows, cell_text
from compress.errors import InputError

_IOB_TAG = re.compile(r"[OBI]|[BIESLUM]-\S+")
_CHUNK_TAG = re.compile(r"[BIES]-(NP|VP|PP|NC|VC|PC)")
_METADATA = re.compile(r"# [\w. ]+ = ")
_DOCUMENT_START = "-DOCSTART-"


def is_conll(text: str) -> bool:
    """Tell whether a .txt file is plainly CoNLL: nearly all lines are a word with an IOB tag in the same column."""
    lines = _word_lines(text[:200_000].split("\n"))
    if not lines or not 2 <= len(lines[0]) <= 12:
        return False
    columns = _columns(lines)
    if len(columns[0]) < 0.9 * len(lines) or any(" " in word for word in columns[0][:20]):
        return False
    return any(_is_iob(column) and any("-" in tag for tag in column) for column in columns[1:])


def read_conll(text: str, path: Path) -> tuple[list[str], Rows]:
    """Return a header and a row for each sentence, which is numbered by the line of its first word."""
    lines = text.split("\n")
    if not (columns := _columns(_word_lines(lines))):
        return [], {}
    has_index = len(columns) > 2 and all(cell.isdecimal() for cell in columns[0])
    word_column = 1 if has_index else 0
    if len(columns) == 1:
        wanted = {"tokens": word_column}
    else:
        wanted = {"tokens": word_column, "ner_tags": _tag_column(columns, word_column + 1)}
    last = max(wanted.values())
    known_tags = set(columns[last])

    sentences: dict[int, list[list[str]]] = {}
    start = None
    for number, line in enumerate(lines, 1):
        fields = _fields(line)
        if not fields or _DOCUMENT_START in fields[:2]:
            start = None
            continue
        # Tabs keep the columns in place, so those after the tag may be missing.
        is_complete = len(fields) == len(columns) or ("\t" in line and 0 < last < len(fields))
        is_complete = is_complete and all(fields[column] for column in wanted.values())
        if line.startswith("#"):
            has_tag = is_complete and (fields[last] in known_tags or _IOB_TAG.fullmatch(fields[last]) or not last)
            if has_index or _METADATA.match(line) or (not has_tag and (start is None or line.startswith("# "))):
                continue
        if not is_complete:
            problem = f"'{line.strip()[:40]}' is not a word with its tag, in {len(columns)} columns as on other lines."
            raise InputError(f"{problem} Correct it.", place=f"{path}, line {number}")
        start = start or number
        sentences.setdefault(start, []).append(fields)
    rows = {
        number: [cell_text([fields[column] for fields in sentence]) for column in wanted.values()]
        for number, sentence in sentences.items()
    }
    return list(wanted), rows


def _fields(line: str) -> list[str]:
    if not line.strip():
        return []
    if "\t" in line.strip() or line.startswith("\t"):
        return [field.strip(" ") for field in line.rstrip().split("\t")]
    return [field for field in line.strip(" \t").split(" ") if field]


def _word_lines(lines: list[str]) -> list[list[str]]:
    """Return the fields of the lines that surely hold a word. A line that starts with # may be a comment."""
    found = (_fields(line) for line in lines if not line.startswith("#"))
    return [fields for fields in found if fields and _DOCUMENT_START not in fields[:2]]


def _columns(lines: list[list[str]]) -> list[Sequence[str]]:
    """Return the columns of the lines that have the usual number of fields."""
    widths = Counter(map(len, lines))
    width = max(widths, key=widths.__getitem__, default=0)
    return list(zip(*(fields for fields in lines if len(fields) == width), strict=True))


def _is_iob(column: Sequence[str]) -> bool:
    return sum(count for tag, count in Counter(column).items() if _IOB_TAG.fullmatch(tag)) >= 0.9 * len(column)


def _tag_column(columns: list[Sequence[str]], first: int) -> int:
    """Choose the tag column, which is the first column of IOB tags that are not syntactic chunks.

    The fallbacks are the last IOB column, the last column that has the tag O, and the last column.
    """
    candidates = range(first, len(columns))
    iob = [index for index in candidates if _is_iob(columns[index])]
    entities = [index for index in iob if not any(map(_CHUNK_TAG.fullmatch, set(columns[index])))]
    with_outside_tag = [index for index in candidates if "O" in columns[index]]
    return (entities or iob[::-1] or with_outside_tag[::-1] or candidates[::-1])[0]
