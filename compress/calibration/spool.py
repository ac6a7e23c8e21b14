"""Storing tensors for later: in memory up to a limit, and on the disk beyond it."""

import tempfile
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compress.core.inputs import tensors_in


class Spool:
    """Stores values in memory while they fit in `room` bytes, and otherwise in temporary files."""

    def __init__(self, room: int) -> None:
        self.room, self._numbers = room, count()

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="nncompress-")

    def keep(self, value: Any) -> Callable[[], Any]:
        """Store the value, and return a function that loads it. Dropping that function frees the space."""
        size = sum(tensor.nbytes for tensor in tensors_in(value) if not isinstance(tensor, nn.Parameter))
        if size > self.room:
            torch.save(value, path := Path(self._folder.name, f"{next(self._numbers)}.pt"))
            weakref.finalize(load := partial(self._load, path), path.unlink, missing_ok=True)
            return load

        def held() -> Any:
            return value

        self._reserve(size)
        weakref.finalize(held, self._reserve, -size)
        return held

    def _reserve(self, size: int) -> None:
        self.room -= size

    def _load(self, path: Path) -> Any:
        return torch.load(path, weights_only=False)  # it was written a moment ago, in a private folder
