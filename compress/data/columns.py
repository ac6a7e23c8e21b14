"""A table's columns as a data set: which are the inputs and the target, and what they hold."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from compress.config.data import IMAGE_KEYS, TABLE_SUFFIXES, TEXT_KEYS, DataSettings
from compress.data.folders import with_images
from compress.data.layout import IMAGE_SUFFIXES, entries, only_folder_of_images
from compress.data.sources import SPLIT_NAMES, Collection, InMemory, Source
from compress.data.tables import Table, as_number, read_table
from compress.data.text import load_tokenizer, tokenized
from compress.errors import InputError, suggest, under

log = logging.getLogger(__name__)
_ROW_NUMBERS = re.compile(r"|id|idx|index|unnamed: \d+|.*[_ ]id", re.IGNORECASE)
_TARGETS = ("label", "labels", "target", "class", "category", "score", "y")


class Columns(NamedTuple):
    inputs: list[str]
    target: str | None
    task: str


def is_table(path: Path) -> bool:
    """Or a folder of tables. One that is not called `train` may only describe the class folders beside it."""
    if not path.is_dir():
        return path.suffix.lower() in TABLE_SUFFIXES
    stems = [file.stem.lower() for file in entries(path) if file.suffix.lower() in TABLE_SUFFIXES]
    images = sum(file.is_dir() or file.suffix.lower() in IMAGE_SUFFIXES for file in entries(path))
    if len(stems) > 1 and "train" not in stems and only_folder_of_images(path):
        return False
    return "train" in stems or (bool(stems) and images < 2)


def table_files(path: Path) -> dict[str, Path]:
    """By split. A folder's only table may have any name."""
    if not path.is_dir():
        return {"train": path}
    tables, files = [file for file in entries(path) if file.suffix.lower() in TABLE_SUFFIXES], dict[str, Path]()
    for file in tables:
        split = (SPLIT_NAMES | {"dev": "validation"}).get(file.stem.lower())
        if split and files.setdefault(split, file) != file:
            raise InputError(f"both {files[split]} and {file.name} are the {split} split. Remove one.", ("path",))
    if "train" not in files and len(tables) != 1:
        found = ", ".join(file.name for file in tables) or "no table"
        raise InputError(f"{path} has {found}, but no train.csv, .tsv or .jsonl. Name the file itself.", ("path",))
    return files if "train" in files else {"train": tables[0]}


def _kind(table: Table, column: str) -> str:
    """By most of its cells, so that a slip in one is reported as that."""
    if not (found := table.find(column)):
        table.column(column)  # raises
    cells = [row[found[0]] for row in list(table.rows.values())[:1000] if row[found[0]]]
    if 2 * sum(as_number(cell, ".") is not None or as_number(cell, ",") is not None for cell in cells) > len(cells):
        return "numbers"
    if 2 * sum(cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells) > len(cells):
        return "images"
    is_repetitive = 2 * len(set(cells)) <= len(cells) and sum(cell.count(" ") for cell in cells) <= len(cells)
    return "names" if is_repetitive else "text"


def infer_columns(path: Path, inputs: list[str] | None = None, target: str | None = None) -> Columns:
    """Fill in what is not given, and say so. Where more than one reading is sensible, the error asks for it."""
    table = read_table(table_files(path.resolve())["train"])
    if target is None:
        kinds = {name: kind for name, kind in _kinds(table).items() if name not in (inputs or ())}
        others = [name for name, kind in kinds.items() if kind in ("numbers", "names")]
        if len(found := [name for name in kinds if name.lower() in _TARGETS] or others) > 1:
            raise InputError(f"the target may be any of {', '.join(found)}. Name it with --target.", place=str(path))
        target = found[0] if found else None
    inputs = inputs or _infer_inputs(table, target, None)
    is_amount = target and _kind(table, target) == "numbers" and _is_amount(table.numbers(target, None))
    log.info(f"Inputs: {', '.join(inputs)}. Target: {target or 'none, so the measure is agreement with the baseline'}.")
    return Columns(inputs, target, "regression" if is_amount else "classification")


def _is_amount(values: list[float]) -> bool:
    """Whole numbers are classes if they are few, or could be those of ImageNet."""
    distinct = set(values)
    return not all(map(float.is_integer, distinct)) or (len(distinct) > 20 and not distinct <= set(range(1000)))


def _kinds(table: Table) -> dict[str, str]:
    return {name: _kind(table, name) for name in table.header if not _ROW_NUMBERS.fullmatch(name)}


def _infer_inputs(table: Table, target: str | None, wanted: str | None) -> list[str]:
    kinds = {name: kind for name, kind in _kinds(table).items() if name.casefold() != (target or "").casefold()}
    inputs = [name for name, kind in kinds.items() if kind == wanted] or list(kinds)
    if not _one_kind([kinds[name] for name in inputs]):
        listed = ", ".join(f"{name} ({kind})" for name, kind in kinds.items()) or "no other columns"
        raise InputError(f"{table.path} has {listed}. Name the inputs, with data.inputs or --inputs.")
    return inputs


def _one_kind(kinds: list[str]) -> str | None:
    kinds = ["text" if kind == "names" else kind for kind in kinds]
    most = {"text": 2, "images": 1, "numbers": len(kinds)}
    return kinds[0] if len(set(kinds)) == 1 and len(kinds) <= most[kinds[0]] else None


def table_data(settings: DataSettings, task: str, known: list[str] | None) -> Collection:
    """`known` are the labels of the model's outputs, if it is trained."""
    tables = _split_tables(settings)
    train, wanted = tables["train"], "text" if settings.tokenizer else "images" if settings.channels else None
    if (inputs := settings.inputs) is None:
        inputs = _infer_inputs(train, settings.target, wanted)
        log.info(f"Inputs: {', '.join(inputs)}.")
    with under("inputs"):
        kinds = [_kind(train, name) for name in inputs]
        if not (kind := _one_kind(kinds)):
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
    tables = {split: read_table(file) for split, file in table_files(Path(str(settings.path))).items()}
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
    is_numeric = _kind(tables["train"], name) == "numbers"
    amounts = {s: t.numbers(name, settings.decimal) for s, t in tables.items() if is_numeric or task == "regression"}
    is_whole = all(value.is_integer() for values in amounts.values() for value in values)
    if task == "classification" and not is_whole:
        raise InputError(f"'{name}' holds fractions, which are no classes. Set task: regression.")
    if task == "regression" or not is_whole:
        return {split: torch.tensor(values) for split, values in amounts.items()}, None
    cells = {s: [str(int(v)) for v in amounts[s]] if is_numeric else t.column(name) for s, t in tables.items()}
    spelled = {cell.casefold(): cell for column in cells.values() for cell in column}
    labels = _classes(sorted(spelled.values(), key=int if is_numeric else str.casefold), settings.classes, known)
    number_of = _numbering(labels, list(spelled))
    for split, column in cells.items():
        if wrong := [index for index, cell in enumerate(column) if cell.casefold() not in number_of]:
            problem = f"'{column[wrong[0]]}' is not in data.classes. {suggest(column[wrong[0]], labels)}"
            raise tables[split].error(wrong[0], name, problem)
    return {split: torch.tensor([number_of[c.casefold()] for c in column]) for split, column in cells.items()}, labels


def _numbering(labels: list[str], found: list[str]) -> dict[str, int]:
    """A cell gives its class by name or, if all are numbers that are not names, by its place among the labels."""
    by_name = {label.casefold(): number for number, label in enumerate(labels)}
    are_places = all(map(str.isdigit, found)) and not set(found) <= set(by_name)
    return {str(number): number for number in range(len(labels))} if are_places else by_name


def _classes(found: list[str], given: int | list[str] | None, known: list[str] | None) -> list[str]:
    cells = [name.casefold() for name in found]
    if isinstance(given, list):
        return given
    if given and all(map(str.isdigit, found)):
        return known if known and len(known) == given else [str(number) for number in range(given)]
    if not known or given:
        return found
    # Labels 0 and 1 for an ImageNet model are two new classes, not its tench and goldfish.
    are_new = found[0] in "01" and found[-1].isdigit() and int(found[-1]) <= len(found) < len(known) / 10
    if not (unknown := [cell for cell in cells if cell not in _numbering(known, cells)]) and not are_new:
        return known
    if unknown and len(known) == len(found):
        pairs = ", ".join(map("{} as {}".format, found[:5], known))
        log.warning(f"The classes are not the model's, and are taken in order: {pairs}. data.classes sets the order.")
    elif unknown and len(unknown) < len(found):
        log.warning(f"The model has no class '{unknown[0]}'. {suggest(unknown[0], known)}")
    return found
