"""The form of a table's inputs and target, which narrows down the kinds of answer that it can judge."""

from pathlib import Path
from typing import NamedTuple

from compress.config.data import DataSettings
from compress.data.layout import table_files
from compress.data.roles import column_kind, infer_inputs, structured_columns
from compress.data.tables import Table, read_table
from compress.errors import under


class TableForm(NamedTuple):
    texts: int
    """How many of the inputs are texts."""
    has_words: bool
    """Whether the input is a list of words."""
    target: str | None
    """The target's form: `whole` or `fractions` for numbers, or else `names`, `lists`, `records` or `images`."""
    has_text_target: bool = False
    """Whether the target is free text, which `target` counts as names."""


def input_columns(table: Table, settings: DataSettings) -> list[str]:
    """Return the columns that the settings name, or else the only sensible choice."""
    if settings.inputs is not None:
        return settings.inputs
    if structured := structured_columns(table, settings.target):
        return structured[0]
    return infer_inputs(
        table, settings.target, "text" if settings.tokenizer else "images" if settings.channels else None
    )


def form_of(table: Table, inputs: list[str], settings: DataSettings) -> TableForm:
    with under("inputs"):
        kinds = [column_kind(table, name) for name in inputs]
    with under("target"):
        target = None if settings.target is None else column_kind(table, settings.target)
        if settings.target and target == "numbers":
            target = (
                "whole" if all(map(float.is_integer, table.numbers(settings.target, settings.decimal))) else "fractions"
            )
    if target == "lists" and len(inputs) == 2:  # SQuAD's own files list each question's answers
        is_listed = any(isinstance(item, dict) for cell in table.values(str(settings.target)) for item in cell)
        target = "records" if is_listed else target
    texts = sum(kind in ("text", "names") for kind in kinds)
    return TableForm(texts, kinds == ["lists"], "names" if target == "text" else target, target == "text")


def table_form(settings: DataSettings) -> TableForm:
    table = read_table(table_files(Path(str(settings.path)).expanduser())["train"], settings.encoding)
    return form_of(table, input_columns(table, settings), settings)
