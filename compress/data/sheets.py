"""Reading CSV, TSV and Excel files, in which a title may stand above the header and a total below the data."""

import csv
import io
import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import dropwhile, islice
from pathlib import Path
from typing import Literal

from compress.config.text import file_kind
from compress.data.cells import Rows, cell_text, is_number
from compress.errors import InputError, first_line, import_extra

log = logging.getLogger(__name__)
_NO_DELIMITER = "\x1f"
"""The csv module needs a delimiter even for a single column. This control character does not occur in text."""
_TEXT_HEADER = re.compile(r"text|sentence|review|comment|tweet|message|content|document|query|question|prompt", re.I)
_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')


def read_delimited(text: str, path: Path, is_tsv: bool) -> tuple[list[str], Rows, str]:
    """Return the header, the rows below it and the delimiter."""
    csv.field_size_limit(2**31 - 1)
    samples = {delimiter: _first_rows(text, delimiter) for delimiter in "\t;|,"}
    # csv.Sniffer is misled by prose and decimal commas, so the delimiter that gives the most regular rows is taken.
    delimiter = max(samples, key=lambda delimiter: _usual_width(samples[delimiter])[1])
    is_one_column = _is_one_column(samples[delimiter], delimiter, is_tsv)
    if is_one_column:
        delimiter = "\t" if is_tsv else ","
    if delimiter == "\t" and _is_one_row_a_line(text, is_one_column):
        rows = {number: list(map(_unquoted, line.split("\t"))) for number, line in enumerate(text.split("\n"), 1)}
    elif is_one_column and _TEXT_HEADER.fullmatch(text.lstrip().partition("\n")[0].strip('" ')):
        rows = _split(text, _NO_DELIMITER, path)  # Under such a header, even an unquoted comma is part of the text.
    else:
        rows = _split(text, delimiter, path)
    return *_header_and_body(rows, path, delimiter, is_one_column), delimiter


def read_workbook(content: bytes, path: Path) -> tuple[list[str], Rows]:
    """Return the header and the rows of the first visible sheet with data. A formula gives its stored result."""
    openpyxl = import_extra("openpyxl", "excel")
    sheets: dict[str, Rows] = {}
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # openpyxl warns of styles and extensions that it skips
            closing(openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)) as workbook,
        ):
            for sheet in workbook.worksheets:
                sheet.reset_dimensions()  # some programs store a wrong size
                rows = {number: list(map(cell_text, row)) for number, row in enumerate(sheet.values, 1)}
                if sheet.sheet_state == "visible" and any(map(any, rows.values())):
                    sheets[sheet.title] = rows
    except Exception as error:  # a damaged workbook fails in the ZIP reader, the XML parser or openpyxl
        problem = f"this seems to be {file_kind(path, content)}, and cannot be read as an .xlsx workbook"
        raise InputError(f"{problem}: {first_line(error)}. Save it again.", place=str(path)) from None
    if len(names := list(sheets)) > 1:
        log.warning(f"{path}: only the sheet '{names[0]}' is read, not {', '.join(names[1:])}.")
    rows = sheets[names[0]] if names else {}
    width = max(map(len, rows.values()), default=0)
    return _header_and_body({number: row + [""] * (width - len(row)) for number, row in rows.items()}, path, "")


def _lines(text: str) -> Iterator[str]:
    """Yield the lines with their ends. io.StringIO would first copy the text at four bytes a character."""
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def _first_rows(text: str, delimiter: str) -> list[list[str]]:
    quoting: Literal[0, 3] = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
    with suppress(csv.Error):
        rows = csv.reader(_lines(text), delimiter=delimiter, quoting=quoting)
        return list(islice(dropwhile(lambda row: not "".join(row).strip(), rows), 200))
    return []


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    """Return the most common number of cells among the rows that have several, and how many rows have it."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def _is_one_column(rows: list[list[str]], delimiter: str, is_tsv: bool) -> bool:
    """Tell whether the file has a single column.

    A first line without the delimiter is either the header of the only column, or a title above a wider table.
    """
    width, count = _usual_width(rows)
    if not count:
        return True
    if len(rows[0]) > 1:
        return False
    first = rows[0][0].strip()
    start = next(index for index, row in enumerate(rows) if len(row) == width)
    header, body = rows[start], [row for row in rows[start + 1 :] if any(row)]
    if _TEXT_HEADER.fullmatch(first) or (is_tsv and delimiter != "\t"):
        return True
    if delimiter == "\t" and _QUOTED_CELL.fullmatch("\t".join(header)):  # tabs were counted inside quotes too
        return True
    if 2 * count <= len(body) + 1 or count < 2 or any(map(is_number, header)):
        return True
    if delimiter == ("\t" if is_tsv else ","):  # a writer would have quoted it inside a sentence
        return any(cell.rstrip().endswith(("!", "?")) or len(cell.split()) > 6 for cell in header)
    columns = zip(*(row for row in body if len(row) == width), strict=True)
    is_set_apart = not any(rows[start - 1]) or not _is_name(first)
    has_named_column = any(_names_column(name, cells) for name, cells in zip(header, columns, strict=True))
    return not (all(map(_is_name, header)) and (is_set_apart or has_named_column))


def _is_name(cell: str) -> bool:
    return len(cell.split()) <= 3 and not cell.rstrip().endswith(("!", "?", ":"))


def _names_column(name: str, cells: tuple[str, ...]) -> bool:
    """Tell whether `name` looks like a header: the cells are numbers, or a few repeated values other than it."""
    is_numeric = 2 * sum(is_number(cell.strip()) for cell in cells) > len(cells)
    return is_numeric or (name not in cells and 2 * len(set(cells)) <= len(cells))


def _is_one_row_a_line(text: str, is_one_column: bool) -> bool:
    """Tell whether each line of a TSV file is a whole row. If so, quotes are text unless they enclose a whole cell."""
    if is_one_column:
        return "\t" not in text
    below_title = dropwhile(lambda line: "\t" not in line, _lines(text))
    return len({line.count("\t") for line in below_title if line.strip()}) <= 1


def _split(text: str, delimiter: str, path: Path) -> Rows:
    rows: Rows = {}
    try:
        for row in csv.reader(_lines(text), delimiter=delimiter, strict=True, skipinitialspace=True):
            rows[len(rows) + 1] = [cell.strip() for cell in row]
    except csv.Error:
        problem = 'a cell starts with " but does not end with it. Quote the whole cell, and double the " inside it.'
        raise InputError(problem, place=f"{path}, row {len(rows) + 1}") from None
    return rows


def _unquoted(cell: str) -> str:
    return (cell[1:-1].replace('""', '"') if _QUOTED_CELL.fullmatch(cell) else cell).strip()


def _header_and_body(found: Rows, path: Path, delimiter: str, is_one_column: bool = False) -> tuple[list[str], Rows]:
    """Find the header, and leave out blank rows, a title, repeats of the header and a total."""
    rows = {number: row for number, row in found.items() if any(row)}
    if not rows:
        return [], {}
    # A title fills one cell, where a header fills the width of the rows below it.
    ends = {number: max(index for index, cell in enumerate(row, 1) if cell) for number, row in rows.items()}
    usual = 1 if is_one_column else Counter(ends.values()).most_common(1)[0][0]
    first = next(number for number, end in ends.items() if end >= usual)
    if titles := [number for number in rows if number < first]:
        log.info(f"{path}: the header is row {first}. The {len(titles)} above it are skipped as a title.")
    header = rows[first]
    rows = {number: row for number, row in rows.items() if number > first and row != header}
    if rows and next(filter(None, rows[last := max(rows)])).casefold().rstrip(":") in ("total", "grand total", "sum"):
        log.warning(f"{path}: row {last} is a total, and is left out.")
        del rows[last]
    if long := [number for number in rows if ends[number] > len(header)]:
        problem = f"has {ends[long[0]]} cells, but the header {len(header)}. Quote cells that hold {delimiter!r}."
        raise InputError(problem, place=f"{path}, row {long[0]}")
    return header, {number: row + [""] * (len(header) - len(row)) for number, row in rows.items()}
