"""Drawing the splits that a data set lacks, and describing the result."""

import torch
from torch import Tensor

from compress.config.data import DataSettings
from compress.core.devices import derive_seed, seeded
from compress.data.sources import Collection, Split
from compress.errors import InputError

_LARGEST_HOLDOUT = 5000
_FEWEST_THAT_MEAN_MUCH = 30


def complete_splits(collection: Collection, settings: DataSettings) -> dict[str, Split]:
    """Return all three splits. Missing ones are held out from `train`, and the size limits are applied."""
    splits = {name: Split(source, torch.arange(len(source))) for name, source in collection.splits.items()}
    train, generator = splits["train"], seeded("splits", settings.split_seed)
    rest, count = _shuffled(train, generator), round(settings.holdout * len(train))
    draws = _draws(collection.files, settings) if collection.files and settings.split_by == "name" else None
    for name in ("validation", "test"):
        if name in splits:
            continue
        if draws is not None:  # The splits take opposite ends of the hash range, so no file affects another's.
            distances = draws if name == "validation" else 1 - draws
            rest, count = rest[distances[rest].argsort()], int((distances[rest] < settings.holdout).sum())
        count = max(1, min(count, _LARGEST_HOLDOUT))
        taken = _whole_groups(train, rest, count)
        splits[name], rest = Split(train.source, rest[:taken].sort().values), rest[taken:]
    if len(rest) < 1:
        in_groups = "" if train.groups is None else f" in {len(train.groups.unique())} queries or pairs"
        raise InputError(
            f"{len(train)} examples{in_groups} are too few for training, validation and test splits.", ("path",)
        )
    splits["train"] = Split(train.source, rest.sort().values)
    for split in splits.values():
        if settings.limit and len(split) > settings.limit:
            _limit(split, settings.limit, generator)
    if settings.evaluation_limit:
        limit_evaluation(splits, settings.evaluation_limit)
    return splits


def limit_evaluation(splits: dict[str, Split], limit: int) -> None:
    for split in (splits["validation"], splits["test"]):
        _limit(split, limit, seeded("evaluation"))


def _limit(split: Split, limit: int, generator: torch.Generator) -> None:
    order = _shuffled(split, generator)
    split.numbers = split.numbers[order[: _whole_groups(split, order, limit)].sort().values]


def _shuffled(split: Split, generator: torch.Generator) -> Tensor:
    """Return the split's positions in a random order, in which each group's examples stay together."""
    if (groups := split.groups) is None:
        return torch.randperm(len(split), generator=generator)
    return torch.randperm(int(groups.max()) + 1, generator=generator)[groups].argsort(stable=True)


def _whole_groups(split: Split, order: Tensor, count: int) -> int:
    """Raise a count of the first positions in `order` until it cuts no group in two."""
    if (groups := split.groups) is None or count >= len(order):
        return count
    return count + int((groups[order[count:]] == groups[order[count - 1]]).sum())


def _draws(names: list[str], settings: DataSettings) -> Tensor:
    """Hash each name, with the split seed, to a number in [0, 1)."""
    hashes = [derive_seed("splits", settings.split_seed, name) % 2**31 for name in names]
    return torch.tensor(hashes, dtype=torch.float64) / 2**31


def describe(splits: dict[str, Split], labels: list[str] | None, passed_over: list[str]) -> str:
    """Return the lines that describe the data in a run's plan."""
    sizes = {name: len(splits[name]) for name in ("train", "validation", "test")}
    lines = [f"Examples: {', '.join(f'{size:,} {name}' for name, size in sizes.items())}."]
    if labels:
        lines.append(f"Classes: {len(labels):,} ({_first(labels, 8)}).")
    if passed_over:
        lines.append(f"Files passed over: {len(passed_over):,} ({_first(passed_over, 3)}).")
    if small := [name for name in ("validation", "test") if sizes[name] < _FEWEST_THAT_MEAN_MUCH]:
        lines.append(
            f"Too small for a reliable metric: the {' and the '.join(small)} split. Add data, or raise data.holdout."
        )
    return "\n".join(lines)


def _first(names: list[str], count: int) -> str:
    return ", ".join([*names[:count], "..."] if len(names) > count else names)
