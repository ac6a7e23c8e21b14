"""Raw settings, with the file and line that each came from."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, Self

from compress.config.reader import Parsed, parse_file
from compress.config.spelling import option
from compress.errors import InputError, Key, dotted

log = logging.getLogger(__name__)
Overrides = list[tuple[str, Any]]


@dataclass(frozen=True)
class Origin:
    """Where a value was written: `place` is shown in errors, and relative paths are resolved against `folder`."""

    place: str
    folder: Path = field(default_factory=Path.cwd)


@dataclass
class Document:
    """Unvalidated settings, with the origin of each key."""

    data: Any
    origins: dict[Key, Origin]

    @classmethod
    def read(cls, source: str | Path | Mapping[str, Any], may_repeat: Callable[[Any], bool] = lambda _: False) -> Self:
        """Read a YAML file or copy a mapping.

        A duplicate key is an error, unless `may_repeat` accepts the file's content. Then the last value wins.
        """
        if isinstance(source, Mapping):
            return cls(_plain(source), {(): Origin("")})
        path = Path(source).expanduser()
        parsed = parse_file(path)
        if parsed.repeated and not may_repeat(parsed.data):
            raise parsed.repeated[0]
        for repeat in parsed.repeated:
            log.warning(f"{repeat} The last one is used.")
        if not isinstance(parsed.data, dict):
            raise InputError("expected `key: value` lines, but the file has none.", place=str(path))
        folder = path.resolve().parent
        return cls(parsed.data, {key: Origin(f"{path}:{line}", folder) for key, line in parsed.lines.items()})

    def origin(self, key: Key) -> Origin:
        """Return the origin of `key` or, if it has none, that of its nearest ancestor."""
        return next(self.origins[key[:end]] for end in range(len(key), -1, -1) if key[:end] in self.origins)

    def get(self, key: Key) -> Any:
        value = self.data
        for part in key:
            try:
                value = value[part] if isinstance(value, dict | list) else None  # type: ignore[index]
            except (LookupError, TypeError):
                return None
        return value

    def find(self, pattern: str) -> list[Key]:
        """Return the keys that match a dotted pattern, in which * stands for any list index."""
        keys: list[Key] = [()]
        for part in pattern.split("."):
            if part == "*":
                lists = [(key, self.get(key)) for key in keys]
                keys = [(*key, index) for key, items in lists if isinstance(items, list) for index in range(len(items))]
            else:
                keys = [(*key, part) for key in keys if self.get((*key, part)) is not None]
        return keys

    def graft(self, key: Key, other: "Document") -> None:
        """Replace the value at `key` with another document's data and origins."""
        self.get(key[:-1])[key[-1]] = other.data
        self.origins = {old: origin for old, origin in self.origins.items() if old[: len(key)] != key}
        self.origins.update({(*key, *inner): origin for inner, origin in other.origins.items()})

    def override(self, address: str, value: Any) -> None:
        """Set the value at a dotted address such as `train.epochs`, creating any missing mappings on the way."""
        origin = Origin(option("set"))
        key: Key = ()
        for part in address.split("."):
            parent = self.get(key)
            if parent is None:
                self.graft(key, Document({}, {(): origin}))
            elif not isinstance(parent, dict | list):
                raise InputError(
                    f"{dotted(key)} is the value {parent!r}, which has no '{part}'.", (address,), option("set")
                )
            if isinstance(parent, list) and not (part.isdecimal() and int(part) < len(parent)):
                message = f"{dotted(key)} is a list of {len(parent)}, counted from 0, so it has no '{part}'."
                raise InputError(message, (address,), option("set"))
            key = (*key, int(part) if isinstance(parent, list) else part)
        self.graft(key, Document(_plain(value), {(): origin}))

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Add the file and line of its key to any InputError that is raised in this context."""
        try:
            yield
        except InputError as error:
            if error.key and not error.place:
                error.place = self.origin(error.key).place
            raise


def parse_assignment(text: str, flag: str = "--set") -> tuple[str, Any]:
    """Split KEY=VALUE into the key and the value, which is parsed as YAML."""
    address, equals, value = text.partition("=")
    if equals and value.strip() == ",":  # a lone comma, as for data.decimal, is not valid YAML
        return address.strip(), ","
    if not equals or not address.strip():
        raise InputError(f"expected KEY=VALUE, as in train.epochs=4, but got '{text}'.", place=flag)
    parsed = Parsed(value, f"{flag} {address}")
    if parsed.repeated:
        raise parsed.repeated[0]
    return address.strip(), parsed.data


def _plain(value: Any) -> Any:
    """Return a copy of Python settings with YAML's types: dicts for mappings, lists for tuples, strings for paths."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, PurePath) else copy.copy(value)
