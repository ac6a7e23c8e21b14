"""A table's columns as a data set."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from compress.config.answer import REGRESSION_KINDS, VECTOR_KINDS
from compress.config.data import IMAGE_KEYS, TEXT_KEYS, DataSettings
from compress.config.spelling import key_or_option
from compress.data.declared import Declared
from compress.data.folders import with_images
from compress.data.forms import TableForm, form_of, input_columns
from compress.data.labels import class_labels, class_numbers
from compress.data.layout import table_files
from compress.data.multi_label import has_label_columns, label_targets
from compress.data.picture_pairs import Pairs, picture_data
from compress.data.questions import as_ranking
from compress.data.roles import column_kind, infer_inputs, infer_target, input_kind, structured_columns
from compress.data.sources import Collection, InMemory, Source
from compress.data.speech import ONLY_FOR_TRANSCRIPTS, add_recordings
from compress.data.tables import Table, read_table
from compress.data.text_tables import add_texts
from compress.errors import InputError, suggest, under

log = logging.getLogger(__name__)
_NUMERIC_KINDS = (*REGRESSION_KINDS, "embedding")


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
    model: Declared | None = None,
) -> Columns:
    """Infer and log the inputs, the target and the task, where not given. An ambiguous table raises an error."""
    table = read_table(table_files(path.resolve())["train"], encoding)
    structured = structured_columns(table, target)
    if structured and (not inputs or {*map(str.casefold, inputs)} == {*map(str.casefold, structured[0])}):
        inputs, target = inputs or structured[0], structured[1] if has_target else None
    elif model and model.kind == "labels" and model.labels and has_label_columns(table, model.labels):
        target = target or model.labels[0]  # This one name stands for all the label columns.
        others = Table(table.path, ["" if name in model.labels else name for name in table.header], table.rows)
        inputs = inputs or infer_inputs(others, None)
    else:
        if inputs is None and model and model.inputs and all(table.find(name) for name in model.inputs):
            inputs = [table.header[table.find(name)[0]] for name in model.inputs]
        if target is None and has_target:
            target = infer_target(table, inputs or [])
    inputs = inputs or infer_inputs(table, target)
    is_amount = target and column_kind(table, target) == "numbers" and _is_amount(table.numbers(target, decimal))
    log.info(f"Inputs: {', '.join(inputs)}. Target: {target or 'none'}.")
    return Columns(inputs, target, "regression" if is_amount else "classification")


def _is_amount(values: list[float]) -> bool:
    """Tell whether the values are regression targets rather than classes.

    Integers count as classes if at most 20 are distinct, or if all lie in 0..999, as ImageNet's do.
    """
    distinct = set(values)
    return not all(map(float.is_integer, distinct)) or (len(distinct) > 20 and not distinct <= set(range(1000)))


def table_data(settings: DataSettings, kind: str | None, model: Declared) -> Collection:
    """Read a table for this kind of answer. The kind is None for a task of the user's, or if it is not known yet."""
    tables = _split_tables(settings)
    inputs = _as_in_training(tables["train"], settings, model.inputs)
    settings = settings.model_copy(update={"inputs": inputs})
    form = form_of(tables["train"], inputs, settings)
    if model.reads_audio or column_kind(tables["train"], inputs[0]) == "audio":
        return _recordings(tables, settings, kind)
    is_listed_text = form.has_words and kind in ("tags", "next_token")  # These lists hold words, or a chat's messages.
    content = "text" if is_listed_text else _content_of(tables["train"], inputs, settings)
    if content != "text":
        settings.refuse(f"for columns of {content}", *TEXT_KEYS)
    if content != "images":
        settings.refuse(f"for columns of {content}", *IMAGE_KEYS)
    if kind == "image" and content == "images":
        return _picture_pairs(tables, settings)
    if kind == "score" and form.target == "records":
        tables = {split: as_ranking(table, settings) for split, table in tables.items()}
    with under("target"):
        targets, labels = _targets(tables, settings, kind, model.labels, form)
    collection = Collection({}, labels, settings.target is not None, inputs=inputs)
    if content == "images":
        paths = {split: _file_paths(table, inputs[0]) for split, table in tables.items()}
        with_images(collection, paths, targets, settings)
    elif content == "text":
        add_texts(collection, tables, targets, settings, kind, model, form.has_words)
    else:
        collection.splits = {s: _numeric(table, inputs, targets[s], settings) for s, table in tables.items()}
    return collection


def _as_in_training(table: Table, settings: DataSettings, trained_on: list[str] | None) -> list[str]:
    """Return the input columns. Those that the model was trained on come in its order, whatever their letter case."""
    if settings.inputs is None and trained_on and all(table.find(name) for name in trained_on):
        return [table.header[table.find(name)[0]] for name in trained_on]
    inputs = input_columns(table, settings)
    if settings.inputs is None:
        log.info(f"Inputs: {', '.join(inputs)}.")
    if not trained_on or len(inputs) < 2 or len(inputs) != len(trained_on):
        return inputs
    given = {_letters(name): name for name in inputs}
    if len(given) == len(inputs) and given.keys() == set(map(_letters, trained_on)):
        return [given[_letters(name)] for name in trained_on]
    if any(
        _letters(old) in given and _letters(old) != _letters(new) for old, new in zip(trained_on, inputs, strict=True)
    ):
        problem = f"the model was trained on {', '.join(trained_on)}, and {', '.join(inputs)} have another order."
        raise InputError(f"{problem} Give them in the model's order, with {key_or_option('inputs')}.", ("inputs",))
    if column_kind(table, inputs[0]) == "numbers":
        log.warning(f"The model was trained on {', '.join(trained_on)}. It gets {', '.join(inputs)} in their places.")
    return inputs


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())


def _content_of(table: Table, inputs: list[str], settings: DataSettings) -> str:
    """Return what the model gets from these columns: text, numbers or images."""
    kinds = [column_kind(table, name) for name in inputs]
    if not (content := input_kind(kinds)):
        listed = ", ".join(map("{} ({})".format, inputs, kinds))
        raise InputError(
            f"must be one or two text columns, numeric columns, or one of image paths: not {listed}.", ("inputs",)
        )
    wanted = "text" if settings.tokenizer else "images" if settings.channels else None
    if wanted not in (None, content):
        raise InputError(f"the model reads {wanted}, but '{inputs[0]}' holds {content}.", ("inputs",))
    return content


def _recordings(tables: dict[str, Table], settings: DataSettings, kind: str | None) -> Collection:
    assert settings.inputs
    if [column_kind(tables["train"], name) for name in settings.inputs] != ["audio"]:
        raise InputError(
            f"the model takes audio, but '{settings.inputs[0]}' holds no paths of recordings.", ("inputs",)
        )
    if kind != "transcript":
        raise InputError(ONLY_FOR_TRANSCRIPTS, ("inputs",))
    settings.refuse("for columns of audio", *IMAGE_KEYS)
    paths = {split: _file_paths(table, settings.inputs[0]) for split, table in tables.items()}
    transcripts = {split: table.column(settings.target) for split, table in tables.items()} if settings.target else None
    collection = Collection({}, labelled=transcripts is not None, inputs=settings.inputs)
    add_recordings(collection, paths, transcripts, settings)
    return collection


def _picture_pairs(tables: dict[str, Table], settings: DataSettings) -> Collection:
    assert settings.inputs
    pairs: dict[str, Pairs] = {}
    for split, table in tables.items():
        given = _file_paths(table, settings.inputs[0])
        wanted = _file_paths(table, settings.target) if settings.target else [None] * len(given)
        pairs[split] = list(zip(given, wanted, strict=True))
    collection = picture_data(pairs, settings)
    collection.inputs = settings.inputs
    return collection


def _split_tables(settings: DataSettings) -> dict[str, Table]:
    files = table_files(Path(str(settings.path)))
    tables = {split: read_table(file, settings.encoding) for split, file in files.items()}
    if settings.target and (test := tables.get("test")) and tables["train"].find(settings.target):
        cells = {row[index] for index in test.find(settings.target) for row in test.rows.values()}
        if cells <= {"", "-1"}:  # Benchmarks hide their test labels in this way.
            log.warning(f"{tables.pop('test').path} has no values for '{settings.target}', and is left out.")
    if "validation" in tables and "test" not in tables:
        # Published figures are on this file, so nothing may be selected on it.
        tables["test"] = tables.pop("validation")
        log.info(f"{tables['test'].path.name} is the test split. The validation split is drawn from the training rows.")
    return tables


def _numeric(table: Table, inputs: list[str], targets: Tensor, settings: DataSettings) -> Source:
    return InMemory(torch.tensor([table.numbers(name, settings.decimal) for name in inputs]).t().contiguous(), targets)


def _file_paths(table: Table, column: str) -> list[Path]:
    paths = [table.path.parent / cell.replace("\\", "/") for cell in table.column(column)]
    if missing := [index for index, path in enumerate(paths) if not path.is_file()]:
        raise table.error(missing[0], column, f"{paths[missing[0]]} does not exist. Paths are relative to the table.")
    return paths


def _targets(
    tables: dict[str, Table], settings: DataSettings, kind: str | None, known: list[str] | None, form: TableForm
) -> tuple[dict[str, Tensor], list[str] | None]:
    """Return each row's target, and the class labels.

    Tags, spans and transcripts get placeholders here. Their targets are made when the texts are tokenized.
    """
    if (
        (name := settings.target) is None
        or kind == "transcript"
        or (kind in ("tags", "span") and form.target in ("lists", "records"))
    ):
        return {split: torch.zeros(len(table.rows), dtype=torch.long) for split, table in tables.items()}, None
    if kind == "labels":
        return label_targets(tables, settings, known)
    is_numeric = column_kind(tables["train"], name) == "numbers"
    if kind in VECTOR_KINDS and form.target == "lists":
        return {split: _vectors(table, name) for split, table in tables.items()}, None
    if kind not in (None, "class", *_NUMERIC_KINDS) or not (is_numeric or form.target == "names"):
        raise InputError(
            f"'{name}' can't be a target for the answer '{kind or 'class'}'. Name another column, or none."
        )
    amounts = {s: t.numbers(name, settings.decimal) for s, t in tables.items() if is_numeric or kind in _NUMERIC_KINDS}
    is_whole = all(value.is_integer() for values in amounts.values() for value in values)
    if kind == "class" and not is_whole:
        raise InputError(f"'{name}' holds fractions, which can't be classes. Set task: regression.")
    if kind in _NUMERIC_KINDS or not is_whole:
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


def _vectors(table: Table, column: str) -> Tensor:
    rows = table.values(column)
    for index, row in enumerate(rows):
        if len(row) != len(rows[0]) or not all(isinstance(value, int | float) for value in row):
            raise table.error(index, column, f"must list {len(rows[0])} numbers, as the first row does. Correct it.")
    return torch.tensor(rows, dtype=torch.float32)
