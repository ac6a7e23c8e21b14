"""Finding the splits in a folder as it was unpacked: below wrappers, and under names such as `seg_train`."""

import logging
import re
from pathlib import Path

from compress.config.data import DataSettings
from compress.data.sources import SPLIT_NAMES
from compress.errors import InputError

log = logging.getLogger(__name__)
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm", ".jp2"),
)
_SPLIT_WORDS = SPLIT_NAMES | {"dev": "validation", "eval": "test", "evaluation": "test", "holdout": "test"}


def entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "__pycache__")))
    except OSError as error:
        raise InputError(f"cannot list the folder {folder}: {error.strerror}.", ("path",)) from None


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def files_below(folder: Path) -> list[Path]:
    return [file for path in entries(folder) for file in (files_below(path) if path.is_dir() else [path])]


def images_below(folder: Path) -> list[Path]:
    return list(filter(is_image, files_below(folder)))


def only_folder_of_images(folder: Path) -> Path | None:
    """The one folder below this that has all its images, if they are in no classes."""
    while len(inner := subfolders(folder)) == 1 and not any(map(is_image, entries(folder))):
        if not subfolders(folder := inner[0]):
            return folder if any(map(is_image, entries(folder))) else None
    return None


def split_folders(settings: DataSettings) -> dict[str, Path]:
    """By split. A run that draws splits by position began when only the exact names counted, and keeps to that."""
    root, is_lenient = Path(str(settings.path)), settings.split_by == "name"
    inner = subfolders(root := _unwrapped(root) if is_lenient else root)
    found = {SPLIT_NAMES[name]: path for path in inner if (name := path.name.lower()) in SPLIT_NAMES}
    if is_lenient:
        found = _with_likely_splits(found, inner)
    # A class may be called "train" too, but then it holds images and has other classes beside it.
    if "train" not in found or (len(found) == 1 and not subfolders(found["train"])):
        return {"train": root}
    if others := [path.name for path in inner if path not in found.values() and images_below(path)]:
        log.warning(f"{', '.join(others)} in {root}: left out, as the splits are called train, val and test.")
    return {split: _unwrapped(path) if is_lenient else path for split, path in found.items()}


def _unwrapped(folder: Path) -> Path:
    """Archives add folders that hold nothing but the next one."""
    while len(inner := subfolders(folder)) == 1 and not any(map(is_image, entries(folder))):
        if not (below := subfolders(inner[0])) or (len(below) == 1 and any(map(is_image, entries(inner[0])))):
            break
        folder = inner[0]
    return folder


def _with_likely_splits(exact: dict[str, Path], inner: list[Path]) -> dict[str, Path]:
    """`steam_train` and `test_tube` may be classes. Splits have classes in common, or nothing beside them."""
    found = dict(exact)
    for path in sorted(inner, key=lambda path: "eval" in path.name.lower()):
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?i:set|data)", " ", path.name).lower())
        if path not in exact.values() and len(splits := {_SPLIT_WORDS[w] for w in words if w in _SPLIT_WORDS}) == 1:
            split = splits.pop()
            found.setdefault("validation" if split in found and "eval" in path.name.lower() else split, path)
    if "train" not in found or len(found) < 2:
        return exact
    classes = [{path.name for path in subfolders(_unwrapped(folder))} for folder in found.values()]
    return found if len(found) == len(inner) or set.intersection(*classes) else exact
