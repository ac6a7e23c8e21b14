"""The errors that users see, each with its exit status."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

Key = tuple[str | int, ...]


class CompressError(Exception):
    """The run failed for a reason that the message explains."""

    exit_status = 1


class CheckError(CompressError):
    """A correctness check failed: a result differs from its reference."""


class Interrupted(CompressError):
    """A signal stopped the run after it had saved its state."""

    exit_status = 130


class InputError(CompressError, ValueError):
    """The input is invalid. `key` is the path of the setting at fault, and `place` is its file and line if known."""

    exit_status = 2

    def __init__(self, message: str, key: Key = (), place: str = "") -> None:
        super().__init__(message)
        self.message, self.key, self.place = message, key, place

    def __str__(self) -> str:
        return ": ".join(part for part in (self.place, dotted(self.key), self.message) if part)


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


@contextmanager
def under(*prefix: str | int) -> Iterator[None]:
    """Prepend `prefix` to the key of an `InputError` that is raised in the block and has no `place` yet."""
    try:
        yield
    except InputError as error:
        if not error.place:
            error.key = (*prefix, *error.key)
        raise


def suggest(given: object, choices: Iterable[str]) -> str:
    """Return a "Did you mean" hint with the closest valid choice, and list all choices if there are at most 20."""
    names = list(choices)
    nearest = difflib.get_close_matches(str(given).lower(), names, n=1, cutoff=0.5 if len(names) <= 20 else 0)
    hint = f"Did you mean '{nearest[0]}'?" if nearest else ""
    return f"{hint} Choices: {', '.join(names)}.".strip() if 0 < len(names) <= 20 else hint


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an `InputError` that says how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"this needs the '{extra}' extra, which is not installed. Run: pip install {module.partition('.')[0]}"
        ) from error
