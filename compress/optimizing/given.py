"""Placeholders that a stored recipe names for a model and data passed in Python. Loading them raises an error."""

from typing import NoReturn

from compress.errors import InputError

MODEL, DATA = f"{__name__}:model", f"{__name__}:data"


def model() -> NoReturn:
    raise _was_passed("model", "Open its checkpoint with compress.load(path, model=a_new_instance)")


def data() -> NoReturn:
    raise _was_passed("data", "Give a recipe that names data")


def _was_passed(what: str, fix: str) -> InputError:
    return InputError(f"this run's {what} was passed to compress.optimize in Python. {fix}, or optimize again.")
