"""Data for a detector: pictures with their boxes, in the pixels and the class numbers of the model."""

from pathlib import Path

import torch
from torch import Tensor

from compress.config.data import DataSettings
from compress.config.spelling import setting
from compress.core.resizing import letterbox_size
from compress.data.box_labels import Box, LabelledPictures, has_boxes, read_boxes
from compress.data.declared import Declared
from compress.data.folders import with_images
from compress.data.images import size_and_mode, with_usual_format
from compress.data.layout import images_below
from compress.data.sources import Collection
from compress.errors import InputError, suggest


def detection_data(settings: DataSettings, model: Declared) -> Collection:
    path = Path(str(settings.path))
    if has_boxes(path):
        found = read_boxes(path)
    elif pictures := images_below(path):
        found = LabelledPictures({"train": {picture: [] for picture in pictures}})
    else:
        raise InputError(f"{path} has no pictures.", ("path",))
    is_labelled = any(boxes for split in found.splits.values() for boxes in split.values())
    sizes = {picture: size_and_mode(picture) for split in found.splits.values() for picture in split}
    settings = with_usual_format(settings, *zip(*sizes.values(), strict=True)).with_defaults({"crop_mode": "letterbox"})
    if is_labelled and (settings.crop_mode not in ("letterbox", "squash") or (settings.center_crop or 1) < 1):
        raise InputError("must be letterbox or squash for boxes, without a center_crop.", ("crop_mode",))

    labels, number_of = _classes(found, settings, model)
    most = max(len(boxes) for split in found.splits.values() for boxes in split.values())
    targets = {
        name: torch.stack([_rows(boxes, most, number_of, sizes[each][0], settings) for each, boxes in split.items()])
        for name, split in found.splits.items()
    }
    collection = Collection({}, labels, is_labelled, {"crop_mode": settings.crop_mode})
    return with_images(collection, {name: list(split) for name, split in found.splits.items()}, targets, settings)


def _classes(
    found: LabelledPictures, settings: DataSettings, model: Declared
) -> tuple[list[str] | None, dict[int, int]]:
    """Return the model's class names, and a map from the data's class numbers to the model's.

    Classes are matched by name if both sides have names, and otherwise by order.
    """
    used = {box[4] for split in found.splits.values() for boxes in split.values() for box in boxes}
    if unnamed := sorted(used - found.names.keys()) if found.names else []:
        raise InputError(f"a label has the class {unnamed[0]}, but the data names no such class.", ("path",))
    known = settings.classes if isinstance(settings.classes, list) else model.labels
    if known and found.names and not all(name.removeprefix("LABEL_").isdecimal() for name in known):
        numbers = {_letters(name): number for number, name in reversed(list(enumerate(known)))}
        if unknown := sorted(found.names[each] for each in used if _letters(found.names[each]) not in numbers):
            raise InputError(
                f"the model has no class '{unknown[0]}'. {suggest(unknown[0], known)} List the data's names in the "
                f"order of the model's classes, as in {setting('data.classes', '[cat, dog]')}.",
                ("classes",),
            )
        return known, {each: numbers[_letters(found.names[each])] for each in used}
    own = sorted(found.names.keys() | used)
    if model.has_background_class:
        number_of = {each: each if found.is_coco else each + 1 for each in own}
    else:
        number_of = {each: rank if found.is_coco else each for rank, each in enumerate(own)}
    named = {number: found.names[each] for each, number in number_of.items() if each in found.names}
    return [named.get(number, str(number)) for number in range(max(named) + 1)] if named else known, number_of


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _rows(
    boxes: list[Box], count: int, number_of: dict[int, int], size: tuple[int, int], settings: DataSettings
) -> Tensor:
    """Return `count` rows of (x1, y1, x2, y2, class, is_crowd) in input pixels. Padding rows have the class -1."""
    assert settings.size
    width, height = letterbox_size(size, settings.size) if settings.crop_mode == "letterbox" else settings.size[::-1]
    rows = [
        (x1 * width, y1 * height, x2 * width, y2 * height, number_of[n], crowd) for x1, y1, x2, y2, n, crowd in boxes
    ]
    return torch.tensor(rows + [(0, 0, 0, 0, -1, 0)] * (count - len(rows)), dtype=torch.float32).view(count, 6)
