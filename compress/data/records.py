"""Reading JSON, JSON Lines, SQuAD and Parquet files, in which every row names its columns."""

import io
import json
from pathlib import Path
from typing import Any

from compress.config.text import file_kind
from compress.data.cells import Rows, cell_text
from compress.errors import InputError, first_line, import_extra

_Records = dict[int, dict[str, Any]]


def read_json_lines(text: str, path: Path) -> tuple[list[str], Rows]:
    records = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records[number] = dict(json.loads(line.strip() or "{}").items())
        except (ValueError, AttributeError, RecursionError):
            raise InputError("each line must be one JSON object.", place=f"{path}, row {number}") from None
    return _header_and_rows(records)


def read_json(text: str, path: Path) -> tuple[list[str], Rows]:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and text.lstrip().startswith("{"):  # `datasets` saves JSON Lines as .json
            return read_json_lines(text, path)
        problem = f"this is not valid JSON: {error.msg}, at character {error.colno}. Correct it."
        raise InputError(problem, place=f"{path}, line {error.lineno}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"this cannot be read as JSON: {first_line(error)}.", place=str(path)) from None
    records = dict(enumerate(_rows_of(document, path), 1))
    for number, record in records.items():
        if not isinstance(record, dict):
            raise InputError('each row must be an object, as in {"text": "..."}.', place=f"{path}, row {number}")
    if records and "paragraphs" in records[1] and isinstance(document, dict):
        records = _squad_questions(list(records.values()), path)
    return _header_and_rows(records)


def read_parquet(content: bytes, path: Path) -> tuple[list[str], Rows]:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    try:
        records = parquet.ParquetFile(io.BytesIO(content)).read(use_threads=False).to_pylist()
    except (arrow.ArrowException, OSError, ValueError) as error:
        problem = f"this seems to be {file_kind(path, content)}, and cannot be read as Parquet"
        raise InputError(f"{problem}: {first_line(error)}", place=str(path)) from None
    return _header_and_rows(dict(enumerate(records, 1)))


def _rows_of(document: Any, path: Path) -> list[Any]:
    """Find the rows: a list, a list under `data`, or the columns that pandas writes by default."""
    if isinstance(document, list):
        return document
    if isinstance(document, dict) and document:
        if {"images", "annotations"} <= document.keys():
            raise InputError("this seems to be a file of COCO annotations, which is not a table.", place=str(path))
        if isinstance(rows := document.get("data"), list) and all(isinstance(row, dict) for row in rows):
            return rows
        columns = [dict(enumerate(cells)) if isinstance(cells, list) else cells for cells in document.values()]
        is_rectangular = all(isinstance(cells, dict) and cells.keys() == columns[0].keys() for cells in columns)
        if is_rectangular and all(str(key).isdecimal() for key in columns[0]):
            return [{name: cells[key] for name, cells in zip(document, columns, strict=True)} for key in columns[0]]
    problem = 'this is JSON, but not a table. Save it as a list of rows, as in [{"text": "...", "label": 0}].'
    raise InputError(problem, place=str(path))


def _squad_questions(articles: list[dict[str, Any]], path: Path) -> _Records:
    records: _Records = {}
    try:
        for paragraph in (paragraph for article in articles for paragraph in article["paragraphs"]):
            for question in paragraph["qas"]:
                found = [] if question.get("is_impossible") else question.get("answers", [])
                answers = {key: [answer[key] for answer in found] for key in ("text", "answer_start")}
                record = {"question": question["question"], "context": paragraph["context"]}
                if "answers" in question or question.get("is_impossible"):
                    record["answers"] = answers
                records[len(records) + 1] = record
    except (KeyError, TypeError, AttributeError) as error:
        problem = f"the key {error} is missing" if isinstance(error, KeyError) else "a value has the wrong type"
        place = f"{path}, question {len(records) + 1}"
        raise InputError(f"this seems to be SQuAD's format, but {problem}. Correct it.", place=place) from None
    return records


def _header_and_rows(records: _Records) -> tuple[list[str], Rows]:
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = {number: [_cell(record, key) for key in keys] for number, record in records.items()}
    return [key.strip() for key in keys], {number: row for number, row in rows.items() if any(row)}


def _cell(record: dict[str, Any], key: str) -> str:
    value = record.get(key)
    if key.casefold() == "context" and "answers" in record and isinstance(value, str) and value.strip():
        return value  # The answers' offsets count its leading spaces too.
    return cell_text(value)
