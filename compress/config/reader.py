"""A safe YAML reader that keeps line numbers and takes files as people save them."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from compress.errors import InputError, Key

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000
WHOLE_NUMBER = re.compile(r"^[-+]?\d[\d_]{0,30}$")
NUMBER = re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?$")

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Reads numbers as YAML 1.2 does: `1e-4` is one, while `2:4` and dates are text."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nesting is limited to {MAX_DEPTH} levels", problem_mark=self.mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def mark(self) -> yaml.Mark:
        return yaml.Mark("", self.index, self.line, self.column, None, 0)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, form) for tag, form in resolvers if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(f"{_TAG}int", WHOLE_NUMBER, list("-+0123456789"))
_Loader.add_implicit_resolver(f"{_TAG}float", NUMBER, list("-+.0123456789"))
_Loader.add_constructor(f"{_TAG}int", lambda _, node: int(node.value.replace("_", "")))


class Parsed:
    """The values of one YAML text, the line of each key, and the keys that it repeats."""

    def __init__(self, text: str, source: str) -> None:
        self.source = source
        self.lines: dict[Key, int] = {}
        self.repeated: list[InputError] = []
        self._values = 0
        try:
            self._loader = _Loader(text)
            root = self._loader.get_single_node()
            self.data: Any = None if root is None else self._construct(root, (), 0)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, text) from None
        except yaml.YAMLError:
            raise InputError("this is not a text file. Save it as UTF-8 YAML.", place=source) from None

    def _syntax_error(self, error: yaml.MarkedYAMLError, text: str) -> InputError:
        line = error.problem_mark.line if error.problem_mark else 0
        message = f"invalid YAML: {' '.join(filter(None, (error.context, error.problem)))}."
        if "\t" in "".join(text.splitlines()[line : line + 1]):
            message = "this line has a tab, which YAML forbids here. Use spaces."
        elif "alias" in message:
            message += ' A glob that starts with * needs quotes: "*.conv1".'
        return InputError(message, place=f"{self.source}:{line + 1}")

    def _error(self, message: str, key: Key, node: yaml.Node) -> InputError:
        return InputError(message, key, f"{self.source}:{node.start_mark.line + 1}")

    def _construct(self, node: yaml.Node, key: Key, depth: int) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise self._error(
                f"aliases expand past the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels.", (), node
            )
        if node.tag.removeprefix(_TAG) not in ("map", "seq", "str", "int", "float", "bool", "null"):
            raise self._error(f"the tag {node.tag} is not allowed. Write plain values.", key, node)
        self.lines.setdefault(key, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self._construct(item, (*key, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._construct_mapping(node, key, depth + 1)
        try:
            return self._loader.construct_object(node)
        except (ValueError, KeyError):
            raise self._error(f"'{node.value}' does not fit its tag {node.tag}.", key, node) from None

    def _construct_mapping(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for name, value in node.value:
            if name.tag == f"{_TAG}merge":
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(base, yaml.MappingNode):
                        raise self._error("<< merges mappings only.", key, name)
                    merged = self._construct(base, key, depth) | merged
                continue
            if not isinstance(name, yaml.ScalarNode):
                raise self._error("a key must be a plain name.", key, name)
            child = (*key, name.value)
            if name.value in own:
                message = f"duplicate key, first given on line {self.lines[child]}. Keep one of them."
                self.repeated.append(self._error(message, child, name))
            self.lines[child] = name.start_mark.line + 1
            own[name.value] = self._construct(value, child, depth)
        return merged | own


def parse_file(path: Path) -> Parsed:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"the file is over the limit of {MAX_BYTES:,} bytes. Is it really YAML?", place=str(path))
    return Parsed(_decode(content), str(path))


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in content[:2]:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")  # what older Windows editors save
    # Text pasted from a web page often has no-break spaces, as indentation and after a key.
    text = text.replace(":\u00a0", ": ")
    return re.sub(r"(?m)^[ \u00a0]+", lambda indent: " " * len(indent[0]), text)
