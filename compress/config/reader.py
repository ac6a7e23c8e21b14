"""A safe YAML reader that keeps line numbers, accepts common text encodings and explains common typos."""

import re
from pathlib import Path
from typing import Any

import yaml

from compress.config.text import read_text
from compress.errors import InputError, Key

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000
WHOLE_NUMBER = re.compile(r"^[-+]?\d[\d_]{0,30}$")
NUMBER = re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?$")

_TAG = "tag:yaml.org,2002:"
_TOO_MANY = f"there are more than {MAX_VALUES:,} values, which is the limit"
_BACKSLASH = r"between double quotes a backslash starts an escape. Write a path as 'C:\data' or as C:/data."


class _Loader(yaml.SafeLoader):
    """A size-limited loader that reads numbers as YAML 1.2 does: `1e-4` is a number, but `2:4` and dates are text."""

    depth = values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        self.values += index is not None  # a mapping's key has no index, and is not counted
        if self.depth > MAX_DEPTH or self.values > MAX_VALUES:
            problem = f"nesting is limited to {MAX_DEPTH} levels" if self.depth > MAX_DEPTH else _TOO_MANY
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=yaml.Mark("", 0, self.line, 0, None, 0))
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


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
        self._values = -1  # the root is not counted
        if max(text.count(","), text.count("- ")) > MAX_VALUES:  # parsing up to the limit would take seconds
            raise InputError(f"{_TOO_MANY}.", place=source)
        try:
            self._loader = _Loader(text)
            root = self._loader.get_single_node()
            self.data: Any = None if root is None else self._construct(root, (), 0)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, text) from None
        except yaml.YAMLError:
            raise InputError("this is not a text file. Save it as UTF-8 YAML.", place=source) from None

    def _syntax_error(self, error: yaml.MarkedYAMLError, text: str) -> InputError:
        lines, line = text.splitlines(), error.problem_mark.line if error.problem_mark else 0
        message = f"invalid YAML: {' '.join(filter(None, (error.context, error.problem)))}."
        if "expected ':'" in message or "mapping values" in message or "block end" in message:
            # YAML reads `epochs:4` as the start of a string, and fails only on the next line that has content.
            written = [(n, words) for n, s in enumerate(lines[: line + 1]) if (words := s.split("#")[0].strip("- "))]
            for number, words in written[-2:]:
                if slip := typing_slip(words):
                    return InputError(slip, place=f"{self.source}:{number + 1}")
        if "\t" in "".join(lines[line : line + 1]):
            message = "this line has a tab, which YAML forbids here. Use spaces."
        elif "character '`'" in message:
            message = "YAML has no backticks. Remove them, as they belong to the page that this was copied from."
        elif "double-quoted" in message and "escape" in message:
            message = _BACKSLASH
        elif "alias" in message:
            message += ' A glob that starts with * needs quotes: "*.conv1".'
        return InputError(message, place=f"{self.source}:{line + 1}")

    def _error(self, message: str, key: Key, node: yaml.Node) -> InputError:
        return InputError(message, key, f"{self.source}:{node.start_mark.line + 1}")

    def _construct(self, node: yaml.Node, key: Key, depth: int) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise self._error(f"aliases expand past {MAX_VALUES:,} values or {MAX_DEPTH} levels.", (), node)
        if node.tag.removeprefix(_TAG) not in ("map", "seq", "str", "int", "float", "bool", "null"):
            raise self._error(f"the tag {node.tag} is not allowed. Write plain values.", key, node)
        self.lines.setdefault(key, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self._construct(item, (*key, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._construct_mapping(node, key, depth + 1)
        if re.match(r"[A-Za-z]:[\x00-\x1f]", node.value):  # "C:\temp" is valid YAML, with a tab in it
            raise self._error(_BACKSLASH, key, node)
        try:
            return self._loader.construct_object(node)
        except (ValueError, KeyError):
            raise self._error(f"'{node.value}' does not fit its tag {node.tag}.", key, node) from None

    def _construct_mapping(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for index, (name, value) in enumerate(node.value):
            if name.tag == f"{_TAG}merge":
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(base, yaml.MappingNode):
                        raise self._error("<< merges mappings only.", key, name)
                    merged = self._construct(base, key, depth) | merged
                continue
            if not isinstance(name, yaml.ScalarNode):
                raise self._error("a key must be a plain name.", key, name)
            if node.flow_style and value.value == "":
                # Between braces, `lr: 0,05` and `lr:0.05` are valid YAML that ends in a key without a value.
                before = node.value[index - 1][1].value if index else ""
                if slip := typing_slip(name.value) or typing_slip(f"{before},{name.value}"):
                    raise self._error(slip, key, name)
            child = (*key, name.value)
            if name.value in own:
                message = f"duplicate key, first given on line {self.lines[child]}. Keep one of them."
                self.repeated.append(self._error(message, child, name))
            self.lines[child] = name.start_mark.line + 1
            own[name.value] = self._construct(value, child, depth)
        return merged | own


def parse_file(path: Path) -> Parsed:
    # Text pasted from a web page often has no-break spaces, as indentation and after a key.
    text = read_text(path, MAX_BYTES).replace(":\u00a0", ": ")
    return Parsed(re.sub(r"(?m)^[ \u00a0]+", lambda indent: " " * len(indent[0]), text), str(path))


def typing_slip(text: object) -> str | None:
    """Return an error message for a number with a comma or a `key:value` without a space, and otherwise None."""
    if re.fullmatch(r"[-+]?\d+(,\d+)+(e-?\d+)?%?", str(text)):
        return f"{text} has a comma. Write decimals with a point (0.05), and thousands without a separator (1000)."
    if glued := re.fullmatch(r"([A-Za-z_]\w+):([^\s:].*)", str(text)):
        return f"a colon needs a space after it. Write {glued[1]}: {glued[2]}"
    return None
