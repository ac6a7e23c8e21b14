"""How messages spell an option: as a flag on the command line, and as an argument in Python."""

import json
import os
import re
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_ON_COMMAND_LINE = ContextVar("on_command_line", default=False)
_IN_PYTHON = {
    "set": "overrides",
    "answer": "`answer` (--answer on the command line)",
    "trust_code": "trust_code=True",
    "weights": "the override model.weights",
}
"""The Python spelling of the options that are not simply a keyword argument of the same name."""


@contextmanager
def on_command_line() -> Iterator[None]:
    """Make messages spell options as command-line flags in this context."""
    token = _ON_COMMAND_LINE.set(True)
    try:
        yield
    finally:
        _ON_COMMAND_LINE.reset(token)


def option(name: str) -> str:
    """Spell an option such as `max_drop` as the user who reads the message would type it."""
    return f"--{name.replace('_', '-')}" if _ON_COMMAND_LINE.get() else _IN_PYTHON.get(name, f"`{name}`")


def key_or_option(name: str) -> str:
    """Spell a key of the `data` block that some verbs also take as a flag."""
    return f"--{name} or data.{name}" if _ON_COMMAND_LINE.get() else f"data.{name}"


def setting(key: str, value: str | float) -> str:
    """Spell the override of a recipe's key."""
    if _ON_COMMAND_LINE.get():
        return shell_words("--set", assignment(key, value))
    return f"overrides={json.dumps({key: value}, ensure_ascii=False)}"


def assignment(key: str, value: str | float | Path) -> str:
    """Return the argument of --set. Its value is read as YAML, in which a `#` or a `:` needs quotes."""
    is_plain = re.fullmatch(r"[\w./-]+", str(value))
    return f"{key}={value if is_plain else json.dumps(str(value), ensure_ascii=False)}"


def shell_words(*words: str | Path) -> str:
    """Join words into a command line, quoted for the user's shell."""
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)([str(word) for word in words])


def resuming(folder: Path) -> str:
    """Return the arguments that resume the run in a folder.

    Python callers get the whole command, because there is no Python function for resuming.
    """
    program = [] if _ON_COMMAND_LINE.get() else ["nncompress"]
    return shell_words(*program, "--resume", folder)
