"""The `Table` that every tabular file is read into, and the choice of a reader by the file's suffix."""

import gzip
import logging
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from compress.config.data import CONLL_SUFFIXES, TABLE_SUFFIXES, table_suffix
from compress.config.spelling import setting
from compress.config.text import decode_text, file_kind, read_bytes
from compress.data.cells import Rows, as_collection, as_number
from compress.data.conll import is_conll, read_conll
from compress.data.records import read_json, read_json_lines, read_parquet
from compress.data.sheets import read_delimited, read_workbook
from compress.errors import InputError, first_line, suggest

log = logging.getLogger(__name__)
TABLE_FORMATS = f"{', '.join(TABLE_SUFFIXES[:-1])} or {TABLE_SUFFIXES[-1]}"


@dataclass
class Table:
    """A header and rows of text cells, read from a file."""

    path: Path
    header: list[str]
    rows: Rows
    delimiter: str = ""
    text: str | None = None
    """The whole content of a plain text file, which a language model reads as running text."""

    def error(self, index: int, column: str, problem: str) -> InputError:
        return InputError(problem, place=f"{self.path}, row {list(self.rows)[index]}, column '{column}'")

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for index, name in enumerate(self.header):
            positions.setdefault(name.casefold(), []).append(index)
        return positions

    def find(self, column: str) -> list[int]:
        """Return the positions of the columns of this name. Letter case counts only if one matches exactly."""
        found = self._positions.get(column.casefold(), [])
        return [index for index in found if self.header[index] == column] or found

    def column(self, name: str) -> list[str]:
        if len(found := self.find(name)) != 1:
            problem = "more than one column '{}'. Rename one." if found else "no column '{}'. {}"
            raise InputError(f"{self.path} has {problem.format(name, suggest(name, filter(None, self.header)))}")
        cells = [row[found[0]] for row in self.rows.values()]
        if "" in cells:
            raise self.error(cells.index(""), name, "the cell is empty. Fill it in, or remove the row.")
        return cells

    def values(self, name: str) -> list[Any]:
        """Parse a column of lists or of mappings."""
        cells = self.column(name)
        values = list(map(as_collection, cells))
        usual = list if 2 * sum(isinstance(value, dict) for value in values) <= len(values) else dict
        for index, value in enumerate(values):
            if not isinstance(value, usual):
                example = 'a list like ["a", "b"]' if usual is list else 'a mapping like {"a": 1}'
                raise self.error(index, name, f"'{cells[index][:40]}' is not {example}. Correct it.")
        return values

    def numbers(self, name: str, decimal: str | None) -> list[float]:
        """Parse a column of numbers. If `decimal` is None, infer the decimal mark, and raise if that is ambiguous."""
        cells = self.column(name)
        read = {mark: [as_number(cell, mark) for cell in cells] for mark in decimal or ".,"}
        mark = min(read, key=lambda mark: read[mark].count(None))
        if None in read[mark]:
            index = read[mark].index(None)
            raise self.error(index, name, f"'{cells[index][:40]}' is not a number like 1{mark}5. Correct it.")
        if len(read) == 2 and None not in read[","] and read["."] != read[","]:
            index = next(index for index in range(len(cells)) if read["."][index] != read[","][index])
            if len(self._decimal_marks) == 1:
                (mark,) = self._decimal_marks
            elif "," in cells[index] or self.delimiter == ";":  # otherwise 1.234 has a decimal point
                problem = f"'{cells[index]}' may be {read['.'][index]:g} or {read[','][index]:g}."
                raise self.error(index, name, f"{problem} Set data.decimal to '.' or ','.")
        return [value or 0.0 for value in read[mark]]

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The decimal marks used by the table's unambiguous numbers."""
        marks = set()
        for row in self.rows.values():
            for cell in row:
                with_point, with_comma = as_number(cell, ".") is not None, as_number(cell, ",") is not None
                if with_point != with_comma:
                    marks.add("." if with_point else ",")
        return marks


def read_table(path: Path, encoding: str | None = None) -> Table:
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a table, or a folder of them.", ("path",))
    if (suffix := table_suffix(path)) is None:
        raise InputError(f"{path} seems to be {file_kind(path)}. A table's name ends in {TABLE_FORMATS}.", ("path",))
    if suffix in (".parquet", ".xlsx"):
        if encoding:
            log.warning(f"data.encoding does not apply to {path}, whose text is always Unicode.")
        read = read_parquet if suffix == ".parquet" else read_workbook
        table = Table(path, *read(_content(path), path))
    else:
        advice = f"name that, as with {setting('data.encoding', 'gbk')}, or save it as UTF-8"
        text = decode_text(_content(path), path, encoding, advice)
        # On Windows, csv.writer can end its lines with two carriage returns.
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
        table = _parse_text(text.lstrip("\ufeff"), path, suffix)
    if not table.rows:
        hint = "" if suffix in (".txt", *CONLL_SUFFIXES) else " It needs the columns' names, and data for them."
        raise InputError(f"{path} has no rows.{hint}")
    return table


def _content(path: Path) -> bytes:
    content = read_bytes(path)
    if path.suffix.lower() != ".gz":
        return content
    try:
        return gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        problem = f"this seems to be {file_kind(path, content)}, and cannot be unpacked: {first_line(error)}."
        raise InputError(f"{problem} Correct its name, or fetch it again.", place=str(path)) from None


def _parse_text(text: str, path: Path, suffix: str) -> Table:
    if suffix in (".csv", ".tsv"):
        return Table(path, *read_delimited(text, path, is_tsv=suffix == ".tsv"))
    if suffix == ".jsonl":
        return Table(path, *read_json_lines(text, path))
    if suffix == ".json":
        return Table(path, *read_json(text, path))
    if suffix in CONLL_SUFFIXES or is_conll(text):
        return Table(path, *read_conll(text, path))
    rows = {number: [line.strip()] for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if len(rows) > 1 and all("\t" in line for (line,) in rows.values()):
        log.warning(f"Each line of {path} is read as one text, though all have tabs. If it has columns, call it .tsv.")
    return Table(path, ["text"], rows, text=text)
