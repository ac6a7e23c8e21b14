"""Loading a schedule, which may be ours or Distiller's."""

from pathlib import Path

from compress.config.document import Document, Origin
from compress.config.schedule import Schedule
from compress.config.sources import RecipeSource, read_source, resolve_paths
from compress.distiller.translation import is_distiller, translate
from compress.errors import Key, under


def load_schedule(source: RecipeSource) -> tuple[Schedule, Document]:
    """The document has the schedule under the key `schedule`, as a recipe does."""
    document = Document.read({"schedule": None})
    document.graft(("schedule",), read_source(source, "schedules", Path(), is_distiller))
    with document.locating():
        translate_schedule(document)
    resolve_paths(document)
    with document.locating(), under("schedule"):
        return Schedule.parse(document.data["schedule"]), document


def translate_schedule(document: Document) -> None:
    """After the overrides, which address a Distiller schedule by its own keys."""
    if not is_distiller(written := document.get(("schedule",))):
        return
    with under("schedule"):
        entries = translate(written, document.origin(("schedule",)).folder)
    origins: dict[Key, Origin] = {(): document.origin(("schedule",))}
    origins |= {("policies", index): document.origin(("schedule", *key)) for index, (_, key) in enumerate(entries)}
    document.graft(("schedule",), Document({"policies": [entry for entry, _ in entries]}, origins))
