"""Drawing the splits that a data set lacks, and saying what it then consists of."""

import torch
from torch import Tensor

from compress.config.data import DataSettings
from compress.core.devices import derive_seed, seeded
from compress.data.sources import Collection, Split
from compress.errors import InputError

_LARGEST_HOLDOUT = 5000
_FEWEST_THAT_MEAN_MUCH = 30


def complete_splits(collection: Collection, settings: DataSettings) -> dict[str, Split]:
    splits = {name: Split(source, torch.arange(len(source))) for name, source in collection.splits.items()}
    train, generator = splits["train"], seeded("splits", settings.split_seed)
    rest, count = torch.randperm(len(train), generator=generator), round(settings.holdout * len(train))
    draws = _draws(collection.files, settings) if collection.files and settings.split_by == "name" else None
    for name in ("validation", "test"):
        if name in splits:
            continue
        if draws is not None:  # from opposite ends, so that a file's split depends on no other file
            distances = draws if name == "validation" else 1 - draws
            rest, count = rest[distances[rest].argsort()], int((distances[rest] < settings.holdout).sum())
        count = max(1, min(count, _LARGEST_HOLDOUT))
        splits[name], rest = Split(train.source, rest[:count].sort().values), rest[count:]
    if len(rest) < 1:
        raise InputError(f"{len(train)} examples are too few for training, validation and test splits.", ("path",))
    splits["train"] = Split(train.source, rest.sort().values)
    for split in splits.values():
        if settings.limit and len(split) > settings.limit:
            kept = torch.randperm(len(split), generator=generator)[: settings.limit]
            split.numbers = split.numbers[kept.sort().values]
    if settings.evaluation_limit:
        limit_evaluation(splits, settings.evaluation_limit)
    return splits


def limit_evaluation(splits: dict[str, Split], limit: int) -> None:
    for split in (splits["validation"], splits["test"]):
        kept = torch.randperm(len(split), generator=seeded("evaluation"))[:limit]
        split.numbers = split.numbers[kept.sort().values]


def _draws(names: list[str], settings: DataSettings) -> Tensor:
    """A number in 0..1 for each name."""
    hashes = [derive_seed("splits", settings.split_seed, name) % 2**31 for name in names]
    return torch.tensor(hashes, dtype=torch.float64) / 2**31


def describe(splits: dict[str, Split], labels: list[str] | None, passed_over: list[str]) -> str:
    """The plan's lines about the data."""
    sizes = {name: len(splits[name]) for name in ("train", "validation", "test")}
    lines = [f"Examples: {', '.join(f'{size:,} {name}' for name, size in sizes.items())}."]
    if labels:
        lines.append(f"Classes: {len(labels):,} ({_first(labels, 8)}).")
    if passed_over:
        lines.append(f"Files passed over: {len(passed_over):,} ({_first(passed_over, 3)}).")
    if small := [name for name in ("validation", "test") if sizes[name] < _FEWEST_THAT_MEAN_MUCH]:
        lines.append(f"Too small to mean much: the {' and the '.join(small)} split. Add data, or raise data.holdout.")
    return "\n".join(lines)


def _first(names: list[str], count: int) -> str:
    return ", ".join(names[:count] + ["..."] * (len(names) > count))
