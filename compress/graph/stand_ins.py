"""Versions of `len` and `isinstance` that keep sizes symbolic while a model is traced or exported.

Python turns whatever `__len__` returns into a plain number, so no class can keep `len(x)` free. Instead, the files that
call `len` on a tensor get another function of that name for the duration of the trace.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Namespace = dict[str, Any]
_callers_of_len: dict[int, Namespace] = {}
"""The globals of each file that has been seen to call `len` on a tensor, by the dict's `id`."""


def note_caller_of_len(frame: FrameType | None) -> None:
    if frame and not str(frame.f_globals.get("__name__")).startswith(("torch.", "compress.graph.")):
        _callers_of_len[id(frame.f_globals)] = frame.f_globals


def known_callers_of_len() -> int:
    return len(_callers_of_len)


class LenWatcher(TorchFunctionMode):
    """Notes the files that call `len` on a tensor while a model runs."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__len__:
            frame: FrameType | None = sys._getframe()
            while frame and frame.f_code is not Tensor.__len__.__code__:
                frame = frame.f_back
            note_caller_of_len(frame and frame.f_back)
        return func(*args, **kwargs or {})


def _symbolic_len(value: Any) -> Any:
    return value.size(0) if isinstance(value, Tensor) and value.ndim else len(value)


@contextmanager
def free_lengths() -> Iterator[None]:
    """Keep `len(tensor)` symbolic during torch.export. The model must have run under a `LenWatcher` first."""
    with _shadowing_builtins({"len": _symbolic_len}, list(_callers_of_len.values())):
        yield


@contextmanager
def standing_in(model: nn.Module, stand_ins: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Replaces builtins in the files of the model's classes, and in those that are known to call `len` on a tensor."""
    homes = {type(module).__module__ for module in model.modules()}
    spaces = [vars(sys.modules[home]) for home in homes if home in sys.modules and not home.startswith("torch.")]
    with _shadowing_builtins(stand_ins, [*spaces, *_callers_of_len.values()]):
        yield


@contextmanager
def _shadowing_builtins(stand_ins: Mapping[str, Callable[..., Any]], spaces: list[Namespace]) -> Iterator[None]:
    added = []
    for space in spaces:
        for name in stand_ins.keys() - space.keys():
            space[name] = stand_ins[name]
            added.append((space, name))
    try:
        yield
    finally:
        for space, name in added:
            del space[name]
