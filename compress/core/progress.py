"""A progress bar, with the time left, for work that takes a while."""

import logging
import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def shows_bars() -> bool:
    return sys.stderr.isatty() and logging.getLogger("compress").level <= logging.INFO


def progress(items: Sequence[Item], action: str, costs: Sequence[float] | None = None) -> Iterator[Item]:
    """Yield the items while showing a progress bar, unless the work is quick. `costs` are their relative durations."""
    costs, layout = costs or [1.0] * len(items), "{desc}: {percentage:3.0f}%|{bar}| {remaining} left"
    with tqdm(desc=action, total=sum(costs), disable=not shows_bars(), leave=False, delay=2, bar_format=layout) as bar:
        for item, cost in zip(items, costs, strict=True):
            yield item
            bar.update(cost)
