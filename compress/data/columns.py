"""A table's columns as a data set."""

import logging
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from compress.config.data import IMAGE_KEYS, TEXT_KEYS, DataSettings
from compress.data.folders import with_images
from compress.data.labels import class_labels, class_numbers
from compress.data.layout import table_files
from compress.data.roles import column_kind, infer_inputs, infer_target, input_kind, structured_columns
from compress.data.sources import Collection, InMemory, Source
from compress.data.tables import Table, read_table
from compress.data.text import load_tokenizer, tokenized
from compress.errors import InputError, suggest, under

log = logging.getLogger(__name__)


class Columns(NamedTuple):
    inputs: list[str]
    target: str | None
    task: str


def infer_columns(
    path: Path,
    inputs: list[str] | None = None,
    target: str | None = None,
    *,
    encoding: str | None = None,
    decimal: str | None = None,
    has_target: bool = True,
) -> Columns:
    """Fill in what is not given, and say so. Where more than one reading is sensible, the error asks for it."""
    table = read_table(table_files(path.resolve())["train"], encoding)
    structured = structured_columns(table, target)
    if structured and (not inputs or {*map(str.casefold, inputs)} == {*map(str.casefold, structured[0])}):
        inputs, target = inputs or structured[0], structured[1] if has_target else None
    elif target is None and has_target:
        target = infer_target(table, inputs or [])
    inputs = inputs or infer_inputs(table, target)
    is_amount = target and column_kind(table, target) == "numbers" and _is_amount(table.numbers(target, decimal))
    log.info(f"Inputs: {', '.join(inputs)}. Target: {target or 'none, so the measure is agreement with the baseline'}.")
    return Columns(inputs, target, "regression" if is_amount else "classification")


def _is_amount(values: list[float]) -> bool:
    """Whole numbers are classes if they are few, or could be those of ImageNet."""
    distinct = set(values)
    return not all(map(float.is_integer, distinct)) or (len(distinct) > 20 and not distinct <= set(range(1000)))


def table_data(settings: DataSettings, task: str, known: list[str] | None) -> Collection:
    """`known` are the labels of the model's outputs, if it is trained."""
    tables = _split_tables(settings)
    train, wanted = tables["train"], "text" if settings.tokenizer else "images" if settings.channels else None
    if (inputs := settings.inputs) is None:
        inputs = infer_inputs(train, settings.target, wanted)
        log.info(f"Inputs: {', '.join(inputs)}.")
    with under("inputs"):
        kinds = [column_kind(train, name) for name in inputs]
        if not (kind := input_kind(kinds)):
            listed = ", ".join(map("{} ({})".format, inputs, kinds))
            raise InputError(f"must be one or two text columns, numeric columns, or one of image paths: not {listed}.")
    if wanted not in (None, kind):
        raise InputError(f"the model reads {wanted}, but '{inputs[0]}' holds {kind}.", ("inputs",))
    settings.refuse(f"for columns of {kind}", *TEXT_KEYS * (kind != "text"), *IMAGE_KEYS * (kind != "images"))
    with under("target"):
        targets, labels = _targets(tables, settings, task, known)
    collection = Collection({}, labels, settings.target is not None, {"inputs": inputs})
    if kind == "images":
        paths = {split: _image_paths(table, inputs[0]) for split, table in tables.items()}
        with_images(collection, paths, targets, settings)
    elif kind == "text":
        collection.tokenizer = load_tokenizer(settings.tokenizer)
        collection.defaults |= {"max_length": min(collection.tokenizer.model_max_length, 512), "batch_size": 32}
        settings = settings.with_defaults(collection.defaults)
        collection.splits = {s: tokenized(t, targets[s], collection.tokenizer, settings) for s, t in tables.items()}
    else:
        collection.splits = {s: _numeric(table, inputs, targets[s], settings) for s, table in tables.items()}
    return collection


def _split_tables(settings: DataSettings) -> dict[str, Table]:
    files = table_files(Path(str(settings.path)))
    tables = {split: read_table(file, settings.encoding) for split, file in files.items()}
    if settings.target and (test := tables.get("test")) and tables["train"].find(settings.target):
        cells = {row[index] for index in test.find(settings.target) for row in test.rows.values()}
        if cells <= {"", "-1"}:  # as benchmarks publish it
            log.warning(f"{tables.pop('test').path} has no values for '{settings.target}', and is left out.")
    if "validation" in tables and "test" not in tables:
        # Published figures are on this file, so nothing may be selected on it.
        tables["test"] = tables.pop("validation")
        log.info(f"{tables['test'].path.name} is the test split. The validation split is drawn from the training rows.")
    return tables


def _numeric(table: Table, inputs: list[str], targets: Tensor, settings: DataSettings) -> Source:
    return InMemory(torch.tensor([table.numbers(name, settings.decimal) for name in inputs]).t().contiguous(), targets)


def _image_paths(table: Table, column: str) -> list[Path]:
    paths = [table.path.parent / cell.replace("\\", "/") for cell in table.column(column)]
    if missing := [index for index, path in enumerate(paths) if not path.is_file()]:
        raise table.error(missing[0], column, f"{paths[missing[0]]} does not exist. Paths are relative to the table.")
    return paths


def _targets(
    tables: dict[str, Table], settings: DataSettings, task: str, known: list[str] | None
) -> tuple[dict[str, Tensor], list[str] | None]:
    if (name := settings.target) is None:
        return {split: torch.zeros(len(table.rows), dtype=torch.long) for split, table in tables.items()}, None
    is_numeric = column_kind(tables["train"], name) == "numbers"
    amounts = {s: t.numbers(name, settings.decimal) for s, t in tables.items() if is_numeric or task == "regression"}
    is_whole = all(value.is_integer() for values in amounts.values() for value in values)
    if task == "classification" and not is_whole:
        raise InputError(f"'{name}' holds fractions, which are no classes. Set task: regression.")
    if task == "regression" or not is_whole:
        return {split: torch.tensor(values) for split, values in amounts.items()}, None
    cells = {s: [str(int(v)) for v in amounts[s]] if is_numeric else t.column(name) for s, t in tables.items()}
    spelled = {cell.casefold(): cell for column in cells.values() for cell in column}
    found = sorted(spelled.values(), key=int if is_numeric else str.casefold)
    labels = class_labels(found, settings.classes, known)
    number_of = {cell.casefold(): number for cell, number in class_numbers(labels, found).items()}
    for split, column in cells.items():
        if wrong := [index for index, cell in enumerate(column) if cell.casefold() not in number_of]:
            problem = f"'{column[wrong[0]]}' is not in data.classes. {suggest(column[wrong[0]], labels)}"
            raise tables[split].error(wrong[0], name, problem)
    return {split: torch.tensor([number_of[c.casefold()] for c in column]) for split, column in cells.items()}, labels
