"""Reading the labels of detection data, in YOLO's format and in COCO's."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from compress.config.text import read_text
from compress.data.layout import SPLIT_WORDS, entries, images_below, is_image, subfolders
from compress.errors import InputError, first_line

log = logging.getLogger(__name__)
Box = tuple[float, float, float, float, int, bool]
"""A box is (x1, y1, x2, y2, class number, is_crowd). The coordinates are fractions of the picture's sides."""
_YAML_SUFFIXES = (".yaml", ".yml")
_MARGIN = 0.02
"""A box may extend beyond the picture by this fraction of a side, since labelling tools allow that."""


@dataclass
class LabelledPictures:
    """A detection data set. `splits` holds the boxes of each picture file, by split."""

    splits: dict[str, dict[Path, list[Box]]]
    names: dict[int, str] = field(default_factory=dict)
    """The classes' names by their numbers, if the data has them."""
    is_coco: bool = False
    """Whether the numbers are COCO's category ids, which may have gaps."""


def has_boxes(path: Path) -> bool:
    """Tell whether the file or folder holds detection labels in YOLO's or COCO's format."""
    if path.is_file():
        return path.suffix.lower() in _YAML_SUFFIXES or _is_coco_file(path)
    return path.is_dir() and bool(_yolo_folders(path) or _description_in(path) or _coco_files_in(path))


def read_boxes(path: Path) -> LabelledPictures:
    description = path if path.suffix.lower() in _YAML_SUFFIXES else _description_in(path) if path.is_dir() else None
    if description:
        found = _described_yolo(description)
    elif path.is_dir() and (folders := _yolo_folders(path)):
        found = LabelledPictures({split: _yolo_split(images_below(each)) for split, each in folders.items()})
        found.names = _listed_names(path)
    else:
        found = _coco({"train": path} if path.is_file() else _coco_files_in(path))
    if "train" not in found.splits:  # The first split that there is has to serve for calibration.
        first = next(iter(found.splits))
        found.splits["train"] = found.splits.pop(first)
    if "validation" in found.splits and "test" not in found.splits:
        found.splits["test"] = found.splits.pop("validation")
        log.info("The data's validation pictures are the test split. The validation split is drawn from the others.")
    return found


def _split_named(name: str) -> str | None:
    words = "".join(letter if letter.isalpha() else " " for letter in name.lower()).split()
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)


# YOLO's format


def _description_in(folder: Path) -> Path | None:
    return next((each for each in entries(folder) if each.name in ("data.yaml", "data.yml", "dataset.yaml")), None)


def _yolo_folders(root: Path) -> dict[str, Path]:
    """Find images/ beside labels/, with the splits either below them or above them."""

    def is_pair(folder: Path) -> bool:
        return (folder / "images").is_dir() and (folder / "labels").is_dir()

    if not is_pair(root):
        return {
            split: each / "images" for each in subfolders(root) if is_pair(each) and (split := _split_named(each.name))
        }
    inner = subfolders(root / "images")
    by_split = {_split_named(each.name): each for each in inner}
    is_split = inner and None not in by_split and len(by_split) == len(inner)
    return {str(split): each for split, each in by_split.items()} if is_split else {"train": root / "images"}


def _listed_names(root: Path) -> dict[int, str]:
    lists = (folder / name for folder in (root, root / "labels") for name in ("classes.txt", "obj.names"))
    file = next(filter(Path.is_file, lists), None)
    return dict(enumerate(line.strip() for line in read_text(file).splitlines() if line.strip())) if file else {}


def _described_yolo(file: Path) -> LabelledPictures:
    try:
        described = yaml.load(read_text(file), yaml.BaseLoader)  # A class may be called "no" or "1".
    except yaml.YAMLError as error:
        raise InputError(f"{file} is not valid YAML: {first_line(error)}", ("path",)) from None
    if not isinstance(described, dict) or not described.keys() & {"train", "val", "test"}:
        raise InputError(
            f"{file} must name its pictures under train, val or test, as YOLO's data.yaml does.", ("path",)
        )
    splits: dict[str, dict[Path, list[Box]]] = {}
    for key in ("train", "val", "test"):
        if places := described.get(key):
            listed = [places] if isinstance(places, str) else places
            pictures = [each for place in listed for each in _pictures_at(file, described.get("path", ""), place)]
            if not pictures:
                log.warning(f"{file} names {listed[0]} under {key}, but there are no pictures there.")
            elif pictures not in map(list, splits.values()):  # Small data sets name the same pictures twice.
                splits[SPLIT_WORDS[key]] = _yolo_split(pictures)
    if not splits:
        raise InputError(f"none of the pictures that {file} names exist. Its paths are relative to it.", ("path",))
    names = described.get("names") or {}
    return LabelledPictures(
        splits, dict(enumerate(names)) if isinstance(names, list) else {int(n): names[n] for n in names}
    )


def _pictures_at(description: Path, root: str, place: str) -> list[Path]:
    """Return the pictures in a folder or list file that data.yaml names.

    Several locations are tried, because its `path` is often valid only on the machine that wrote it, and Roboflow
    begins each entry with `../`.
    """
    folder = description.parent
    for path in (folder / root / place, folder / place, folder / place.removeprefix("../")):
        if path.is_dir():
            return images_below(path)
        if path.is_file():
            return [path.parent / line.strip() for line in read_text(path).splitlines() if line.strip()]
    return []


def _yolo_split(pictures: list[Path]) -> dict[Path, list[Box]]:
    """Read the boxes of each picture. A picture without a label file has no objects."""
    if not pictures:
        raise InputError("a folder of the detection data has no pictures. Add some, or remove it.", ("path",))
    return {each: _yolo_boxes(file) if (file := _label_file(each)).is_file() else [] for each in pictures}


def _label_file(picture: Path) -> Path:
    parts = list(picture.with_suffix(".txt").parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts)


def _yolo_boxes(file: Path) -> list[Box]:
    """Read a YOLO label file. Each line has a class, then a box's centre and size or a polygon's points."""
    boxes = []
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if not line.strip():
            continue
        try:
            label, *values = map(float, line.split())
        except ValueError:
            label, values = -1, []
        is_box, is_polygon = len(values) == 4, len(values) >= 6 and len(values) % 2 == 0
        if (
            label < 0
            or label % 1
            or not (is_box or is_polygon)
            or not all(-_MARGIN <= x <= 1 + _MARGIN for x in values)
        ):
            raise InputError(
                f"{file}, line {number}: expected a class number, and then x, y, width and height as shares of the "
                f"picture, from 0 to 1. Found '{line.strip()[:60]}'.",
                ("path",),
            )
        xs, ys = values[0::2], values[1::2]
        if is_box:
            xs, ys = ([centre - side / 2, centre + side / 2] for centre, side in (xs, ys))
        boxes.append((min(xs), min(ys), max(xs), max(ys), int(label), False))
    return list(dict.fromkeys(boxes))


# COCO's format


def _is_coco_file(path: Path) -> bool:
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    content = path.read_bytes()
    return content.lstrip(b"\xef\xbb\xbf \r\n\t")[:1] == b"{" and all(
        key in content for key in (b'"images"', b'"annotations"', b'"categories"')
    )


def _coco_files_in(root: Path) -> dict[str, Path]:
    """Return each split's COCO file, looking in the folder itself, in annotations/ and in the splits' folders."""
    folders = [each for each in subfolders(root) if each.name == "annotations" or _split_named(each.name)]
    files = [each for folder in (root, *folders) for each in entries(folder) if "keypoints" not in each.name]
    found: dict[str, Path] = {}
    for file in filter(_is_coco_file, files):
        split = _split_named(file.stem) or (file.parent != root and _split_named(file.parent.name)) or "train"
        if found.setdefault(split, file) != file:
            raise InputError(f"both {found[split]} and {file} label the {split} split. Name one of them.", ("path",))
    return found


def _coco(files: dict[str, Path]) -> LabelledPictures:
    found = LabelledPictures({}, is_coco=True)
    for split, file in files.items():
        try:
            content = json.loads(file.read_bytes())
            found.names |= {int(each["id"]): str(each["name"]) for each in content["categories"]}
            found.splits[split] = _coco_split(file, content)
        except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise InputError(f"{file} is not in COCO's format for boxes: {problem}.", ("path",)) from None
    return found


def _coco_split(file: Path, content: dict[str, Any]) -> dict[Path, list[Box]]:
    pictures = {each["id"]: each for each in content["images"]}
    boxes: dict[Any, list[Box]] = {number: [] for number in pictures}
    for each in content["annotations"]:
        (x, y, width, height), picture = map(float, each["bbox"]), pictures[each["image_id"]]
        wide, high = picture["width"], picture["height"]
        corners = x / wide, y / high, (x + width) / wide, (y + height) / high
        boxes[each["image_id"]].append((*corners, int(each["category_id"]), bool(each.get("iscrowd"))))
    names = {number: each["file_name"].replace("\\", "/") for number, each in pictures.items()}
    folder = _folder_of_pictures(file, list(names.values()))
    present = {folder / name: boxes[number] for number, name in names.items() if (folder / name).is_file()}
    if missing := len(names) - len(present):
        log.warning(
            f"{missing:,} of the {len(names):,} pictures that {file.name} lists are not in {folder}, and are left out."
        )
    return present


def _folder_of_pictures(file: Path, names: list[str]) -> Path:
    """Find the folder of a COCO file's pictures. The file doesn't name it, so the usual places are tried."""
    roots = [file.parent, file.parent.parent] if file.parent.name == "annotations" else [file.parent]
    inner = [each for root in roots for each in subfolders(root)]
    places = [*roots, *inner, *(each for folder in inner if folder.name == "images" for each in subfolders(folder))]
    places.sort(key=lambda place: _split_named(place.name) != _split_named(file.stem))
    for place in places:
        if any(is_image(place / name) and (place / name).is_file() for name in names):
            return place
    raise InputError(f"the pictures that {file} lists are neither beside it nor in a folder beside it.", ("path",))
