"""Finding the splits in a folder of images or tables: below wrappers, and under names such as `seg_train`."""

import logging
import re
from pathlib import Path

from compress.config.data import DataSettings, table_suffix
from compress.data.sources import SPLIT_NAMES
from compress.errors import InputError

log = logging.getLogger(__name__)
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm", ".jp2"),
)
SPLIT_WORDS = SPLIT_NAMES | {"dev": "validation", "eval": "test", "evaluation": "test", "holdout": "test"}
_TABLE_SPLITS = SPLIT_NAMES | {"dev": "validation"}
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a")
_COMPANION = re.compile(
    r"(readme|licen[sc]e|copying|changelog|citation)(?![a-z])"
    r"|(notice|requirements|config|state|classes|dataset.(infos?|dict|metadata))\.",
    re.IGNORECASE,
)
"""This matches the .txt and .json files that describe a data set."""


def entries(folder: Path) -> list[Path]:
    """List a folder in sorted order, without hidden files, __MACOSX and __pycache__."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "__pycache__")))
    except OSError as error:
        raise InputError(f"cannot list the folder {folder}: {error.strerror}.", ("path",)) from None


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_audio(path: Path) -> bool:
    return path.suffix.lower() in AUDIO_SUFFIXES


def files_below(folder: Path) -> list[Path]:
    return [file for path in entries(folder) for file in (files_below(path) if path.is_dir() else [path])]


def images_below(folder: Path) -> list[Path]:
    return list(filter(is_image, files_below(folder)))


def only_folder_of_images(folder: Path) -> Path | None:
    """Return the single nested folder that holds all the images, or None if there are others, such as classes."""
    while len(inner := subfolders(folder)) == 1 and not any(map(is_image, entries(folder))):
        if not subfolders(folder := inner[0]):
            return folder if any(map(is_image, entries(folder))) else None
    return None


def is_table(path: Path) -> bool:
    """Tell whether this is a table or a folder of tables, and not images with a file that describes them."""
    if not path.is_dir():
        return table_suffix(path) is not None
    tables = _tables_in(path)
    if all(map(_may_be_notes, tables)):
        return bool(tables) and not any(map(_is_media, files_below(path)))
    if any(map(is_audio, files_below(path))) and not images_below(path):
        return True  # A table among recordings has their transcripts.
    stems = [_stem(file) for file in tables if not _may_be_notes(file)]
    images = sum(file.is_dir() or is_image(file) for file in entries(path))
    if len(stems) > 1 and "train" not in stems and only_folder_of_images(path):
        return False
    return "train" in stems or images < 2


def table_files(path: Path) -> dict[str, Path]:
    """Return the table of each split. A folder's only table may have any name."""
    if not path.is_dir():
        return {"train": path}
    tables = _tables_in(path)
    by_split = _by_split(tables, exactly=True)
    if "train" not in by_split or all(map(_may_be_notes, by_split["train"])):
        if len(preferred := _preferred(tables)) == 1:
            return {"train": preferred[0]}
        if "train" not in by_split:
            by_split = _by_split(preferred, exactly=False)
    if "train" not in by_split:
        found = ", ".join(file.name for file in tables) or "no table"
        raise InputError(f"{path} has {found}, but no table called train. Name the file itself.", ("path",))
    files, train = {}, _preferred(by_split["train"])[0]
    for split, candidates in by_split.items():
        file, *others = _preferred(candidates)
        if others:
            raise InputError(f"both {file} and {others[0].name} are the {split} split. Remove one.", ("path",))
        if _may_be_notes(file) and not _may_be_notes(train):
            log.warning(f"{file} is left out, as it has another format than {train.name}.")
        else:
            files[split] = file
    return files


def _tables_in(folder: Path) -> list[Path]:
    files = [path for path in entries(folder) if table_suffix(path) and not path.is_dir()]
    files = [path for path in files if not path.name.startswith("~$")]  # Excel's lock files
    return [path for path in files if not (_may_be_notes(path) and _COMPANION.match(path.name))]


def _may_be_notes(file: Path) -> bool:
    """Tell whether this is a .txt or .json file. Any data set may have those, so they are the last choice of table."""
    return table_suffix(file) in (".txt", ".json")


def _is_media(file: Path) -> bool:
    return is_image(file) or is_audio(file)


def _stem(table: Path) -> str:
    return Path(table.name.lower().removesuffix(".gz")).stem


def _preferred(tables: list[Path]) -> list[Path]:
    """Return the tables of the preferred format: CSV, TSV or JSON Lines first, and .txt or .json last.

    A CSV file often lies beside the workbook or the archive that it came from, and is read in its place.
    """
    plain = [file for file in tables if file.suffix.lower() in (".csv", ".tsv", ".jsonl")]
    return plain or [file for file in tables if not _may_be_notes(file)] or tables


def _by_split(tables: list[Path], exactly: bool) -> dict[str, list[Path]]:
    """Group tables by the split that they are named after. Unless `exactly`, a name like `train-v2.0.json` counts."""
    groups: dict[str, list[Path]] = {}
    for file in tables:
        words = [_stem(file)] if exactly else re.findall(r"[a-z]+", _stem(file))
        if len(splits := {_TABLE_SPLITS[word] for word in words if word in _TABLE_SPLITS}) == 1:
            groups.setdefault(splits.pop(), []).append(file)
    return groups


def split_folders(settings: DataSettings) -> dict[str, Path]:
    """Return the folder of each split.

    With `split_by: position`, only exact names such as `train` count. Older runs use that setting, and must keep their
    splits.
    """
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
    """Descend through wrapper folders that hold only one other folder, as unpacked archives often do."""
    while len(inner := subfolders(folder)) == 1 and not any(map(is_image, entries(folder))):
        if not (below := subfolders(inner[0])) or (len(below) == 1 and any(map(is_image, entries(inner[0])))):
            break
        folder = inner[0]
    return folder


def _with_likely_splits(exact: dict[str, Path], inner: list[Path]) -> dict[str, Path]:
    """Add the folders whose names contain a split's name, such as `seg_train`, to the exact matches.

    Names like `steam_train` and `test_tube` may be classes. So the folders count as splits only if they have a class in
    common, or if no other folder lies beside them.
    """
    found = dict(exact)
    for path in sorted(inner, key=lambda path: "eval" in path.name.lower()):
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?i:set|data)", " ", path.name).lower())
        if path not in exact.values() and len(splits := {SPLIT_WORDS[w] for w in words if w in SPLIT_WORDS}) == 1:
            split = splits.pop()
            found.setdefault("validation" if split in found and "eval" in path.name.lower() else split, path)
    if "train" not in found or len(found) < 2:
        return exact
    classes = [{path.name for path in subfolders(_unwrapped(folder))} for folder in found.values()]
    return found if len(found) == len(inner) or set.intersection(*classes) else exact
