"""Reading .csv, .tsv and .jsonl files as spreadsheets and scripts save them."""

import csv
import io
import json
import logging
import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile, islice
from pathlib import Path
from typing import Literal

from compress.config.data import TABLE_SUFFIXES
from compress.config.text import read_text
from compress.errors import InputError, suggest

log = logging.getLogger(__name__)
Rows = dict[int, list[str]]
"""By the number that a spreadsheet shows."""
_NUMBER = {
    mark: re.compile(rf"[+-]?([1-9]\d{{0,2}}([{group}'\s]\d{{3}})+|\d+|(?=[{mark}]\d))([{mark}]\d*)?([eE][+-]?\d+)?")
    for mark, group in (".,", ",.")
}


def as_number(cell: str, decimal: str) -> float | None:
    if not _NUMBER[decimal].fullmatch(cell := cell.replace("\N{MINUS SIGN}", "-")):
        return None
    value = float(re.sub(rf"[^\deE+{decimal}-]", "", cell).replace(",", "."))
    return value if math.isfinite(value) else None


@dataclass
class Table:
    path: Path
    header: list[str]
    rows: Rows
    delimiter: str

    def error(self, index: int, column: str, problem: str) -> InputError:
        return InputError(problem, place=f"{self.path}, row {list(self.rows)[index]}, column '{column}'")

    def find(self, column: str) -> list[int]:
        exact = [index for index, name in enumerate(self.header) if name == column]
        return exact or [index for index, name in enumerate(self.header) if name.casefold() == column.casefold()]

    def column(self, name: str) -> list[str]:
        if len(found := self.find(name)) != 1:
            problem = "more than one column '{}'. Rename one." if found else "no column '{}'. {}"
            raise InputError(f"{self.path} has {problem.format(name, suggest(name, filter(None, self.header)))}")
        cells = [row[found[0]] for row in self.rows.values()]
        if "" in cells:
            raise self.error(cells.index(""), name, "the cell is empty. Fill it in, or remove the row.")
        return cells

    def numbers(self, name: str, decimal: str | None) -> list[float]:
        cells = self.column(name)
        read = {mark: [as_number(cell, mark) for cell in cells] for mark in decimal or ".,"}
        mark = min(read, key=lambda mark: read[mark].count(None))
        if None in read[mark]:
            index = read[mark].index(None)
            raise self.error(index, name, f"'{cells[index][:40]}' is not a number like 1{mark}5. Correct it.")
        if len(read) == 2 and None not in read[","] and read["."] != read[","]:
            index = next(index for index in range(len(cells)) if read["."][index] != read[","][index])
            if not (settled := self._decimal_mark("," in cells[index])):
                problem = f"'{cells[index]}' may be {read['.'][index]:g} or {read[','][index]:g}."
                raise self.error(index, name, f"{problem} Set data.decimal to '.' or ','.")
            mark = settled
        return [value or 0.0 for value in read[mark]]

    def _decimal_mark(self, has_comma: bool) -> str | None:
        """As the table's other numbers show it. Without them, 1.234 is plain unless semicolons part the cells."""
        cells = {cell for row in self.rows.values() for cell in row}
        readings = {"".join(mark for mark in ".," if as_number(cell, mark) is not None) for cell in cells} & {".", ","}
        return readings.pop() if len(readings) == 1 else None if has_comma or self.delimiter == ";" else "."


def read_table(path: Path) -> Table:
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a table, or a folder of them.", ("path",))
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(f"{path} is not a .csv, .tsv or .jsonl file. Save it as one.", ("path",))
    text = re.sub(r"\r+\n?", "\n", read_text(path)).lstrip("\ufeff")
    delimiter = "" if path.suffix.lower() == ".jsonl" else _delimiter(text, path.suffix.lower() == ".tsv")
    found = _delimited(text, delimiter, path) if delimiter else _json_lines(text, path)
    rows = {number: cells for number, row in found.items() if any(cells := [cell.strip() for cell in row])}
    # A title fills one cell, where a header fills the width of the rows below it.
    ends = {number: max(index for index, cell in enumerate(row, 1) if cell) for number, row in rows.items()}
    usual = Counter(ends.values()).most_common(1)[0][0] if rows else 0
    first = next((number for number, end in ends.items() if end >= usual), 0)
    if titles := [number for number in rows if number < first]:
        log.info(f"{path}: the header is row {first}. The {len(titles)} above it are passed over as a title.")
    header = rows.get(first, [])
    rows = {number: row for number, row in rows.items() if number > first and row != header}
    if rows and next(filter(None, rows[last := max(rows)])).casefold().rstrip(":") in ("total", "grand total", "sum"):
        log.warning(f"{path}: row {last} is a total, and is left out.")
        del rows[last]
    if not rows:
        raise InputError(f"{path} has no rows. It needs a header with the columns' names, and data below it.")
    if long := [number for number in rows if ends[number] > len(header)]:
        problem = f"has {ends[long[0]]} cells, but the header {len(header)}. Quote cells that hold {delimiter!r}."
        raise InputError(problem, place=f"{path}, row {long[0]}")
    return Table(path, header, {n: row + [""] * (len(header) - len(row)) for n, row in rows.items()}, delimiter)


def _delimiter(text: str, is_tsv: bool) -> str:
    """The one that cuts most rows into equally many cells. csv.Sniffer is misled by prose and decimal commas."""

    def regularity(delimiter: str) -> int:
        quoting: Literal[0, 3] = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
        rows = islice(csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting), 200)
        with suppress(csv.Error):
            return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
        return 0

    csv.field_size_limit(2**31 - 1)
    best = max("\t;|,", key=regularity)
    is_one_column = not regularity(best) or (best not in text.lstrip().partition("\n")[0] and is_tsv)
    return ("\t" if is_tsv else ",") if is_one_column else best


def _delimited(text: str, delimiter: str, path: Path) -> Rows:
    below_title = dropwhile(lambda line: "\t" not in line, lines := text.split("\n"))
    if delimiter == "\t" and len({line.count("\t") for line in below_title if line.strip()}) <= 1:
        # Each line is a whole row, so a quotation mark is text unless a pair of them encloses the cell.
        quoted = re.compile(r'"([^"]|"")*"')
        return {
            number: [cell[1:-1].replace('""', '"') if quoted.fullmatch(cell) else cell for cell in line.split("\t")]
            for number, line in enumerate(lines, 1)
        }
    rows: Rows = {}
    try:
        for row in csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True):
            rows[len(rows) + 1] = row
    except csv.Error:
        problem = 'a cell starts with " but does not end with it. Quote the whole cell, and double the " inside it.'
        raise InputError(problem, place=f"{path}, row {len(rows) + 1}") from None
    return rows


def _json_lines(text: str, path: Path) -> Rows:
    records = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records[number] = dict(json.loads(line.strip() or "{}").items())
        except (ValueError, AttributeError):
            raise InputError("each line must be one JSON object.", place=f"{path}, row {number}") from None
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    cells = {
        n: ["" if record.get(key) is None else str(record[key]) for key in header] for n, record in records.items()
    }
    return {0: header} | cells
