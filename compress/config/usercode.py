"""Users' own code, named as `file.py:name` or `package.module:name`."""

import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from compress.errors import InputError, suggest

_files: dict[str, Path] = {}
"""Maps the module name of each imported user file to its path."""


def names_code(name: str) -> bool:
    """Tell whether a name has the form `file.py:name` or `package.module:name`."""
    return re.fullmatch(r"(.+\.py|[\w.]+):[A-Za-z_]\w*", name) is not None


def resolve(name: str) -> Callable[..., Any]:
    """Import and return the function or class that `file.py:name` or `package.module:name` refers to."""
    source, _, attribute = name.rpartition(":")
    module = _import_file(Path(source).expanduser().resolve()) if source.endswith(".py") else _import_module(source)
    found: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(found):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{source} defines no function or class '{attribute}'. {suggest(attribute, public)}")
    return found


def _import_module(name: str) -> ModuleType:
    # `python -m compress` finds modules in the working folder, so the other entry points must too.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"there is no module '{name}'. Install it, or name a file as path/to/file.py:name.") from None


class ImportedFiles:
    """A marker that, when unpickled, imports the user's files again under the same module names.

    Later objects in the pickle may need those modules, which a spawned worker lacks, unlike a forked one.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _import_files, (_files,)


def _import_files(files: Mapping[str, Path]) -> ImportedFiles:
    for name, path in files.items():
        if path.is_file():
            _import_file(path, name)
    return ImportedFiles()


def _import_file(path: Path, name: str | None = None) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path} does not exist. A path in a recipe is relative to that recipe.")
    name = name or f"{path.stem}_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that the file can import its neighbours
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    _files[name] = path
    return sys.modules[name]


def check_arguments(name: str, factory: Callable[..., Any], args: Mapping[str, Any]) -> None:
    """Raise InputError if `args` don't fit the factory's signature.

    Checking before the call reports a wrong argument as bad input, while an error inside the factory keeps its
    traceback.
    """
    signature = inspect.signature(factory)
    try:
        signature.bind(**args)
    except TypeError as error:
        if "unexpected" in str(error) and (unknown := [key for key in args if key not in signature.parameters]):
            hint = suggest(unknown[0], signature.parameters)
            raise InputError(f"{name} has no such argument. {hint}", ("args", unknown[0])) from None
        raise InputError(f"{name} can't be called with {dict(args)}: {error}.", ("args",)) from None
