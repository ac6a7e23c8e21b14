"""Parsing a table's cells. Every cell is held as text, which may represent a number, a list or a mapping."""

import ast
import json
import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

Rows = dict[int, list[str]]
"""A table's rows, by the number that a spreadsheet or an editor shows for each."""
_NUMBER = {
    mark: re.compile(rf"[+-]?([1-9]\d{{0,2}}([{group}'\s]\d{{3}})+|\d+|(?=[{mark}]\d))([{mark}]\d*)?([eE][+-]?\d+)?")
    for mark, group in (".,", ",.")
}
_GROUP_SEPARATOR = {".": re.compile(r"[,'\s]"), ",": re.compile(r"[.'\s]")}
_PYTHON_TOKEN = re.compile(
    r"""(?P<numpy>\barray(?=\()|\bnp\.\w+(?=\()|,\s*dtype=[^)]*)"""
    r"""|'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]+|\S"""
)


class StoredNumber(str):
    """The text of a cell that its file stores as a number. The table's decimal mark does not apply to it."""

    __slots__ = ()


def cell_text(value: Any) -> str:
    """Turn a value from a JSON, Parquet or Excel file into a cell. Lists and mappings become JSON."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return StoredNumber(value)
    if isinstance(value, list | dict | bytes):
        return json.dumps(value, ensure_ascii=False, default=_json_substitute)
    return str(value).strip()


def _json_substitute(value: Any) -> Any:
    """Replace a value that JSON can't hold. Bytes become a record of their size, so they are never read as text."""
    return {"bytes": len(value)} if isinstance(value, bytes) else str(value)


def as_number(cell: str, decimal: str) -> float | None:
    """Parse a cell with this decimal mark, allowing thousands separators. Return None if it is no finite number."""
    if isinstance(cell, StoredNumber):
        value = float(cell)
    elif _NUMBER[decimal].fullmatch(cell := cell.replace("\N{MINUS SIGN}", "-")):
        value = float(_GROUP_SEPARATOR[decimal].sub("", cell).replace(",", "."))
    else:
        return None
    return value if math.isfinite(value) else None


def is_number(cell: str) -> bool:
    return as_number(cell, ".") is not None or as_number(cell, ",") is not None


def as_collection(cell: str) -> list[Any] | dict[str, Any] | None:
    """Parse a list or a mapping that is written as JSON, or as Python and NumPy print it. Other cells give None."""
    if cell[:1] + cell[-1:] not in ("[]", "{}"):
        return None
    for to_json in (str, _python_to_json):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            parsed: list[Any] | dict[str, Any] = json.loads(to_json(cell))
            return parsed
    return None


def _python_to_json(cell: str) -> str:
    """Convert a Python or NumPy printout to JSON.

    NumPy prints arrays without commas. They are put back, because Python would read ['a' 'b'] as ['ab'].
    """
    tokens: list[str] = []
    for match in _PYTHON_TOKEN.finditer(cell):
        if match["numpy"]:
            continue
        if tokens and tokens[-1] not in "[{(,:" and match[0] not in "]}),:":
            tokens.append(",")
        tokens.append(match[0])
    return json.dumps(ast.literal_eval("".join(tokens)))
