"""Loading a recipe with its schedule and overrides. Nothing here imports torch, so mistakes show at once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compress.config.document import Document
from compress.config.recipe import Recipe
from compress.config.sources import RecipeSource, read_source, resolve_paths
from compress.distiller.schedules import translate_schedule
from compress.distiller.translation import is_distiller
from compress.errors import under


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
        return LoadedRecipe(
            Recipe.parse(document.data), document, "run" if isinstance(source, Mapping) else Path(source).stem
        )


def _inline_schedule(document: Document) -> None:
    if isinstance(source := document.get(("schedule",)), str):
        with under("schedule"):
            document.graft(
                ("schedule",), read_source(source, "schedules", document.origin(("schedule",)).folder, is_distiller)
            )
