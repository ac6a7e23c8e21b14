"""Checking that a resumed run has the same recipe and data that it began with."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from typing import Any

import torch

from compress.config.recipe import Recipe
from compress.core.inputs import checksum, tensors_in
from compress.data.folders import ImageFiles
from compress.errors import InputError, Key, dotted
from compress.tasks.siren import ImageFitting
from compress.tasks.task import Task

_FREE = (
    *("device", "distributed.timeout", "export.*", "data.path", "data.workers", "data.memory_mb", "data.cache"),
    *("*train.log_every", "*train.checkpoint_every", "*train.tensorboard", "*train.compile", "*train.cuda_graph"),
    *("*train.accumulate", "*train.activation_checkpointing*", "*train.precision"),
)
"""These keys may change on resuming. They affect where and how a run computes, but not what."""
_LATER_THAN_PRETRAINING = ("train.*", "schedule", "schedule.*", "control")
_GENERATED = ("random", "shapes")
"""These synthetic data sets get no checksum of their tensors, since the last bits may depend on the CPU."""


def fingerprint(task: Task) -> dict[str, Any]:
    """Return each split's size, and checksums of its indices and of its tensors or its files' sizes and labels."""
    if isinstance(task, ImageFitting):
        return {"sizes": {}, "checksums": {"picture": checksum([task.image])}}
    checksums, splits = {}, task.data.splits if hasattr(task, "data") else {}
    for name, split in splits.items():
        checksums[f"{name} numbers"] = checksum([split.numbers])
        if name != "train" and split.source is splits["train"].source:
            continue
        if isinstance(files := getattr(split.source, "dataset", None), ImageFiles):
            sizes = torch.tensor([Path(path).stat().st_size for path in files.paths])
            checksums[f"{name} files"] = checksum([sizes, files.targets])
        elif task.settings.name not in _GENERATED and (held := tensors_in(vars(split.source))):
            checksums[f"{name} tensors"] = checksum(held)
    return {"sizes": {name: len(split) for name, split in splits.items()}, "checksums": checksums}


def require_unchanged(saved: Mapping[str, Any], header: Mapping[str, Any]) -> None:
    """Raise if the recipe or the data has changed since the run began.

    `saved` is a checkpoint in the run's folder, and `header` is what this process would write into one.
    """
    stage = saved["training"]["stage"] if "training" in saved else None
    if stage:  # a finished stage's file may be borrowed from another recipe of a sweep
        free = _FREE + _LATER_THAN_PRETRAINING * (stage in ("teacher", "pretrain"))
        before, now = Recipe.parse(saved["recipe"]).as_data(), header["recipe"]
        for key, old, new in _differences(before, now):
            trains_for_target = key == ("export", "target") and saved["structure"]["quantization"]
            was_left_open = key[0] == "data" and old is None and key[1] not in saved["recipe"]["data"]
            if trains_for_target or not (was_left_open or any(fnmatchcase(dotted(key), glob) for glob in free)):
                fix = "Change it back to resume, or start a new run with --recipe and another --out."
                raise InputError(f"was {old!r:.200} when this run began, and is {new!r:.200} now. {fix}", key)
    if change := _change_of_data(saved, header):
        message = f"has changed since this run began: {change}. Restore it to resume, or start a new run."
        raise InputError(message, ("data",))


def _differences(old: Any, new: Any, key: Key = ()) -> Iterator[tuple[Key, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), (*key, name))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(*pair, (*key, index))
    elif isinstance(old, str) and isinstance(new, str):
        if PureWindowsPath(old).name != PureWindowsPath(new).name:  # files may move; this takes either separator
            yield key, old, new
    elif old != new:
        yield key, old, new


def _change_of_data(saved: Mapping[str, Any], header: Mapping[str, Any]) -> str | None:
    old, new = (content["metadata"].get("labels") or [] for content in (saved, header))
    # Earlier releases gave timm's classes only numbers.
    were_unnamed = old == [str(number) for number in range(len(new))]
    if old and old != new and not were_unnamed:
        gone, come = ([name for name in these if name not in those][:5] for these, those in ((old, new), (new, old)))
        changes = [f"{verb} {', '.join(names)}" for verb, names in (("lost", gone), ("gained", come)) if names]
        return f"its classes have {' and '.join(changes) or 'another order'}"
    if not (before := saved.get("data")):  # version 1 has no fingerprint
        return None
    for name, size in header["data"]["sizes"].items():
        if size != before["sizes"][name]:
            return f"the {name} split had {before['sizes'][name]:,} examples, and has {size:,}"
    if any(before["checksums"].get(name, value) != value for name, value in header["data"]["checksums"].items()):
        return "there are as many examples, but their content, names or labels differ"
    return None
