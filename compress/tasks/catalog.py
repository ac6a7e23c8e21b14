"""Building a recipe's task, and choosing the kind of answer, which decides how the data is read.

The recipe's `answer` always wins. Without one, the kind is narrowed down in three steps: before the data is read
(`_kind_for_reading`), once it is loaded (`_kind_for_loaded`), and last from the model's outputs, in
`answers/inference.py`. Here a kind is *implied* by the recipe's `task`, or *declared* by the model's config or
metadata.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from compress.config import usercode
from compress.config.answer import KIND_OF_TASK, REGRESSION_KINDS
from compress.config.data import DataSettings
from compress.config.recipe import Recipe
from compress.data.box_labels import has_boxes
from compress.data.dataset import Data
from compress.data.declared import Declared
from compress.data.forms import TableForm, table_form
from compress.data.picture_pairs import has_pairs
from compress.errors import InputError, under
from compress.tasks.answer_task import AnswerTask
from compress.tasks.siren import ImageFitting
from compress.tasks.task import Task


def build_task(
    recipe: Recipe,
    settings: DataSettings,
    device: torch.device,
    model: Declared,
    given: Mapping[str, Any] | None = None,
) -> Task:
    """Build the recipe's task with its data.

    `settings` are the recipe's data settings, completed from the model. `given` has the splits that were passed in
    Python.
    """
    name, seed = recipe.task or "", recipe.seed
    with under("task"):
        own = usercode.resolve(name) if usercode.names_code(name) else None
        if own is not None and not (isinstance(own, type) and issubclass(own, Task)):
            raise InputError(f"{name} must be a subclass of compress.Task.")
    with under("data"):
        if name == "siren":
            return ImageFitting(settings, seed, device)
        kind = recipe.answer.kind or (None if own else _kind_for_reading(recipe, settings, model.kind))
        data = Data(settings, device, kind, model, given, recipe.answer.use_targets)
    task: Task = own(data, seed) if own else AnswerTask(data, seed, recipe.export)
    task.kind = kind
    if isinstance(task, AnswerTask):
        task.kind = recipe.answer.kind or _kind_for_loaded(recipe, data, kind, model.kind)
        task.assumes_logits = model.assumes_logits or name == "classification"
    task.context.output = recipe.answer.output or model.metadata.get("answer_output")
    task.context.decode = recipe.answer.decode or model.metadata.get("answer_decode")
    task.context.axis = model.metadata.get("answer_axis", 1)
    task.context.gives_probabilities = model.metadata.get("answer_probabilities", False)
    return task


def _kind_for_reading(recipe: Recipe, settings: DataSettings, declared: str | None) -> str | None:
    """Return the kind as far as it is known before the data is read, since the targets' form depends on it."""
    implied = KIND_OF_TASK.get(recipe.task or "")
    if settings.name == "table":
        return _kind_for_table(
            recipe, table_form(settings), implied, declared or (settings.pooling and "embedding") or None
        )
    if implied is None and (
        declared in ("mask", "image", "boxes") or (declared, settings.name) == ("transcript", "folder")
    ):
        return declared
    if implied is None and settings.name == "folder" and has_boxes(Path(str(settings.path))):
        return "boxes"
    if implied in (None, "class") and settings.name == "folder":
        return "image" if implied is None and has_pairs(Path(str(settings.path))) else "class"
    return None if implied == "class" else implied


def _kind_for_table(recipe: Recipe, form: TableForm, implied: str | None, declared: str | None) -> str | None:
    if declared == "score" and form.texts < 2:
        declared = "values"
    if declared == "transcript" and not implied and (form.has_text_target or not form.texts):
        return declared
    if form.target is None:
        if implied in (None, "class") or declared == "embedding":
            return declared or ("tags" if form.has_words else None)
        return implied
    if form.target == "lists":
        return "tags" if form.has_words else "labels"
    if form.target == "records":
        return "score" if declared == "score" else "span"
    if form.target == "images":
        return "image"
    if implied:
        return implied
    # A recipe that pretrains, or trains an encoder on targets, asks for a head that suits those targets.
    is_similarity = declared == "embedding" and form.texts == 2 and form.target != "names" and not recipe.train.epochs
    if not recipe.pretrain and (declared in ("labels", *REGRESSION_KINDS) or is_similarity):
        return declared
    return "values" if form.target == "fractions" else "class"


def _kind_for_loaded(recipe: Recipe, data: Data, read_for: str | None, declared: str | None) -> str | None:
    """Return the kind as far as it is known before the model has run. None leaves it to the outputs and targets."""
    if read_for and (data.settings.name == "table" or read_for != "class"):
        return read_for
    if declared in ("score", "transcript"):
        declared = None  # Only the inputs show whether they are pairs, and a transcript needs recordings or texts.
    if not data.labelled:
        return declared
    has_any_targets = data.settings.name == "arrays" or usercode.names_code(str(data.settings.name))
    if recipe.task == "classification" or not has_any_targets:
        return "class"
    return None if declared in ("class", "embedding") else declared
