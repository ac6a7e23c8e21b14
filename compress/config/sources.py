"""Reading a recipe or a schedule from a file, a shipped name or a mapping, and resolving the paths in it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from compress.config.document import Document
from compress.config.models import BUILT_IN, HUB, LIBRARIES, is_onnx_file, with_hub_prefix
from compress.errors import InputError, suggest

RecipeSource = str | Path | Mapping[str, Any]


_MAY_BE_PATHS = {
    "data.path": (),
    "model.weights": ("pretrained",),
    "teacher.model.weights": ("pretrained",),
    "schedule.policies.*.quantize.statistics": (),
    "schedule.policies.*.distill.teacher": ("baseline", "teacher", *BUILT_IN),
    "schedule.policies.*.distill.teacher.*": ("baseline", "teacher", *BUILT_IN),
}
"""Maps each key that holds a path to the keywords that it may hold instead."""
_MAY_BE_CODE = ("task", "data.name", "model.name", "teacher.model.name", "answer.decode")
_MAY_BE_ON_HUB = "data.tokenizer"


def shipped(kind: str) -> dict[str, Path]:
    """Return the files of the bundled `recipes` or `schedules` by name, from the wheel or from the checkout."""
    package = Path(__file__).parents[1]
    folder = package / "shipped" / kind if (package / "shipped").is_dir() else package.parent / kind
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_source(
    source: RecipeSource, kind: str, folder: Path, may_repeat: Callable[[Any], bool] = lambda _: False
) -> Document:
    """Read a mapping, a file relative to `folder`, or else the shipped recipe or schedule of that name."""
    if isinstance(source, Mapping):
        return Document.read(source)
    path = folder / Path(source).expanduser()
    if path.is_file():
        return Document.read(path.resolve() if folder != Path() else path, may_repeat)
    if str(source) in shipped(kind):
        return Document.read(shipped(kind)[str(source)])
    problem = "is a folder, not a file" if path.is_dir() else "does not exist"
    raise InputError(f"{path} {problem}, nor is it one of the shipped {kind}. {suggest(path.stem, shipped(kind))}")


def resolve_paths(document: Document) -> None:
    """Make the document's paths absolute, in place.

    Each path is relative to the file that it was written in, or else to the working folder.
    """
    for pattern in (*_MAY_BE_PATHS, *_MAY_BE_CODE, _MAY_BE_ON_HUB):
        for key in document.find(pattern):
            if not isinstance(value := document.get(key), str):
                continue
            if pattern.endswith("model.name"):
                value = with_hub_prefix(value)
            folder, (file, colon, attribute) = document.origin(key).folder, value.rpartition(":")
            if pattern == _MAY_BE_ON_HUB or (value.startswith(HUB) and ("name" in pattern or "distill" in pattern)):
                saved = _absolute(folder, inner := value.removeprefix(HUB))
                value = value.removesuffix(inner) + saved if Path(saved).is_dir() else value
            elif pattern.endswith("model.name") and is_onnx_file(value):
                # Resolve only the folder. In a hub's cache the file is a symlink, and its tokenizer is beside the link.
                value = str(Path(_absolute(folder, str(Path(value).parent)), Path(value).name))
            elif pattern in _MAY_BE_CODE:
                value = f"{_absolute(folder, file)}:{attribute}" if colon and file.endswith(".py") else value
            elif value.lower() in _MAY_BE_PATHS[pattern]:
                value = value.lower()
            elif "distill" not in pattern or not value.startswith(LIBRARIES):
                value = _absolute(folder, value)
            document.get(key[:-1])[key[-1]] = value


def _absolute(folder: Path, path: str) -> str:
    return str((folder / Path(path).expanduser()).resolve())
