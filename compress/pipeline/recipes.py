"""Loading a recipe with its schedule and overrides. Nothing here imports torch, so mistakes show at once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compress.config.document import Document
from compress.config.models import HUB, LIBRARIES, known_model
from compress.config.recipe import Recipe
from compress.config.sources import RecipeSource, read_source, resolve_paths
from compress.distiller.schedules import is_distiller, translate_schedule
from compress.errors import InputError, under


@dataclass
class LoadedRecipe:
    recipe: Recipe
    document: Document
    name: str


def load_recipe(source: RecipeSource, overrides: Iterable[tuple[str, Any]] = ()) -> LoadedRecipe:
    document = read_source(source, "recipes", Path(), is_distiller)
    with document.locating():
        for address, value in overrides:
            if address.startswith("schedule."):
                _inline_schedule(document)
            document.override(address, value)
        _inline_schedule(document)
        translate_schedule(document)
        resolve_paths(document)
        name = "run" if isinstance(source, Mapping) else Path(source).stem
        return LoadedRecipe(Recipe.parse(document.data), document, name)


def _inline_schedule(document: Document) -> None:
    key = ("schedule",)
    if isinstance(source := document.get(key), str):
        with under(*key):
            document.graft(key, read_source(source, "schedules", document.origin(key).folder, is_distiller))


def recipe_for_model(name: str) -> dict[str, object]:
    """Return a recipe for a model's name, with data of its usual input size. For most models the data is random."""
    try:
        name = known_model(name)
    except ValueError as error:
        raise InputError(f"there is no file {name}, and {error}") from None
    if name in ("siren", "lenet5"):
        return {"task": "siren" if name == "siren" else "classification", "model": {"name": name}}
    if name == "mlp":
        raise InputError("mlp takes its size from a table. Give a --recipe that names one.")
    usual = {"size": 224, "classes": 1000} if name.startswith(LIBRARIES) and not name.startswith(HUB) else {}
    return {"model": {"name": name}, "data": {"name": "random", "limit": 8, **usual}}
