"""The targets of a multi-label classifier: a row of zeros and ones for each example."""

import logging
import re

import torch
from torch import Tensor

from compress.config.data import DataSettings
from compress.data.labels import class_labels, class_numbers
from compress.data.roles import column_kind
from compress.data.tables import Table
from compress.errors import InputError, suggest

log = logging.getLogger(__name__)


def has_label_columns(table: Table, labels: list[str] | None) -> bool:
    """Tell whether the table has a column for each of a model's labels."""
    return len(labels or ()) > 1 and all(table.find(label) for label in labels or ())


def label_targets(
    tables: dict[str, Table], settings: DataSettings, known: list[str] | None
) -> tuple[dict[str, Tensor], list[str]]:
    """Return the multi-hot targets of each split, and the label names.

    The labels may have a column each. Otherwise one cell lists them: by name, by number, or as zeros and ones.
    """
    name, train = str(settings.target), tables["train"]
    listed = settings.classes if isinstance(settings.classes, list) else known
    kind = column_kind(train, name)
    if listed and has_label_columns(train, listed):
        return {split: _flags(table, listed, settings) for split, table in tables.items()}, listed
    if kind == "numbers" and len(listed or [name]) == 1:
        return {split: _flags(table, [name], settings) for split, table in tables.items()}, listed or [name]

    cells = {split: _items(table, name, kind) for split, table in tables.items()}
    rows = [row for split in cells.values() for row in split]
    found = sorted({item for row in rows for item in row}, key=lambda item: (len(item) * item.isdecimal(), item))
    widths = set(map(len, rows))
    if set(found) <= {"0", "1"} and len(widths) == 1 and (width := widths.pop()) > 1:
        labels = listed if listed and len(listed) == width else [str(number) for number in range(width)]
        return {split: torch.tensor([list(map(float, row)) for row in each]) for split, each in cells.items()}, labels

    labels = class_labels(found, settings.classes, known)
    number_of, targets = class_numbers(labels, found), {}
    for split, each in cells.items():
        targets[split] = torch.zeros(len(each), len(labels))
        for index, row in enumerate(each):
            if unknown := [item for item in row if item not in number_of]:
                raise tables[split].error(index, name, f"'{unknown[0]}' is not a label. {suggest(unknown[0], labels)}")
            targets[split][index, [number_of[item] for item in row]] = 1
    return targets, labels


def _flags(table: Table, columns: list[str], settings: DataSettings) -> Tensor:
    flags = torch.tensor([table.numbers(column, settings.decimal) for column in columns]).t().contiguous()
    if len(wrong := ((flags < 0) | (flags > 1)).nonzero()):
        row, column = wrong[0].tolist()
        raise table.error(row, columns[column], "a label must be 0 or 1. Correct it, or name another answer.")
    return flags


def _items(table: Table, column: str, kind: str) -> list[list[str]]:
    """Return the labels that each cell lists. An empty cell has none."""
    if kind == "lists":
        lists = table.values(column)
        for index, row in enumerate(lists):
            if not all(isinstance(item, str | int | float) for item in row):
                raise table.error(index, column, "a label must be a name or a number. Correct the list.")
        return [[item if isinstance(item, str) else f"{item:g}" for item in row] for row in lists]
    if kind in ("records", "images"):
        raise InputError(f"'{column}' holds {kind}, which can't be labels. Name another column.")
    cells = (row[table.find(column)[0]] for row in table.rows.values())
    return [[item.strip() for item in re.split(r"[,;|]", cell) if item.strip()] for cell in cells]
