"""Describing the file that a user names as data, before there is a recipe."""

from pathlib import Path
from typing import Any

from PIL import Image

from compress.config.data import DataSettings
from compress.config.document import Overrides
from compress.config.text import file_kind
from compress.data.columns import infer_columns
from compress.data.declared import Declared
from compress.data.tables import TABLE_FORMATS
from compress.errors import InputError, under

_READING_KEYS = ("data.inputs", "data.target", "data.encoding", "data.decimal")


def describe_table(
    data: str, inputs: list[str] | None, target: str | None, overrides: Overrides, model: Declared | None = None
) -> tuple[str, dict[str, Any]]:
    """Return the task and the `data` block for a table. The overrides win over `inputs` and `target`."""
    block = {"name": "table", "path": data}
    given = {key.removeprefix("data."): value for key, value in overrides if key in _READING_KEYS}
    with under("data"):
        settings = DataSettings.parse(block | given)
    columns = infer_columns(
        Path(data).expanduser(),
        settings.inputs or inputs,
        settings.target if "target" in given else target,
        encoding=settings.encoding,
        decimal=settings.decimal,
        has_target="target" not in given or settings.target is not None,
        model=model,
    )
    return columns.task, block | given | {"inputs": columns.inputs, "target": columns.target}


def require_image(path: Path) -> None:
    """Refuse a file that is not a picture, and say what it seems to be. A damaged picture is reported when read."""
    if (kind := file_kind(path)) == "an image":
        return
    try:
        Image.open(path).close()
    except (OSError, ValueError, Image.DecompressionBombError):
        advice = "Unpack it first. " if kind.endswith(("ZIP archive", "tar archive", "gzip archive")) else ""
        raise InputError(
            f"{path} seems to be {kind}, which cannot be used as data. {advice}Name a folder of images, a picture, an "
            ".npz file, or "
            f"a table whose name ends in {TABLE_FORMATS}, with or without .gz."
        ) from None
