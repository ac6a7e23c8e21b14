"""Reading the arguments of an instance in a Distiller schedule, such as a pruner, and translating its tensor names."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from compress.errors import InputError, suggest

log = logging.getLogger(__name__)
Keys = dict[str, Any]
Value = TypeVar("Value")
NUMBER = (int, float)
_REQUIRED: Any = object()
_KINDS = {
    dict: "a mapping",
    list: "a list",
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
}
_MOVED_IN_TORCHVISION = (
    (r"(fpn\.(?:inner|layer)_blocks\.\d)(?=\.(weight|bias)$)", r"\1.0"),
    (r"(rpn\.head\.conv)(?=\.(weight|bias)$)", r"\1.0.0"),
    (r"(?<=mask_head\.)mask_fcn(\d)\b", lambda found: f"{int(found[1]) - 1}.0"),
)


def without_module(name: str) -> str:
    """Remove the `module` that DataParallel adds to a name: at its start or, in AlexNet and VGG, after `features`."""
    return f".{name}".replace(".module.", ".", 1)[1:]


def tensor_name(name: Any) -> str:
    """Translate a Distiller parameter name: remove `module`, and follow torchvision's renaming of detector layers."""
    plain = without_module(str(name))
    for old, new in _MOVED_IN_TORCHVISION:
        plain = re.sub(old, new, plain)
    return plain


class Arguments:
    """A mapping of arguments that checks their types and records which were read, so unknown ones can be reported."""

    def __init__(self, given: Any) -> None:
        if not isinstance(given, dict):
            raise InputError(f"should be a mapping of keys to values, but is {given!r:.80}.")
        self.given, self.asked = {str(key): value for key, value in given.items()}, list[str]()

    def take(self, key: str, kind: type | tuple[type, ...] = object, default: Any = _REQUIRED) -> Any:
        """Return the value of `key`, which must be of type `kind`. A null value counts as missing."""
        self.asked.append(key)
        if (value := self.given.get(key)) is None:
            if default is _REQUIRED:
                others = [name for name in self.given if name not in self.asked]
                instead = f" Given instead: {', '.join(others)}." if others else ""
                raise InputError(f"this key is required.{instead}", (key,))
            return default
        if not isinstance(value, kind):
            wanted = _KINDS[kind[-1] if isinstance(kind, tuple) else kind]
            raise InputError(f"should be {wanted}, but is {value!r:.80}.", (key,))
        return value

    def bits(self, key: str, default: int | None) -> int | None:
        """Return a bit width, or None for float. Unlike in `take`, null means float and does not select the default."""
        bits: int | None = self.take(key, int, None if key in self.given else default)
        return bits

    def choice(self, key: str, table: Mapping[str, Value], default: Any = _REQUIRED) -> Value:
        return choose(self.take(key, str, default), table, key)

    def weights(self) -> list[str]:
        names = self.take("weights", (str, list))
        return [tensor_name(name) for name in ([names] if isinstance(names, str) else names)]

    def by_tensor(self, key: str) -> Keys:
        return {tensor_name(name): value for name, value in self.take(key, dict).items()}

    def refuse(self, key: str, harmless: Any, fix: str) -> None:
        """Raise if `key` is given with any value but `harmless`."""
        if self.take(key, object, harmless) != harmless:
            raise InputError(f"this is not supported. {fix}", (key,))

    @property
    def unknown(self) -> list[str]:
        return [key for key in self.given if key not in self.asked]

    def finish(self) -> None:
        """Raise if any argument has not been read."""
        for key in self.unknown:
            raise InputError(f"unknown argument. {suggest(key, dict.fromkeys(self.asked))}", (key,))


Translator = Callable[[Arguments], list[Keys]]
"""Translates an instance into a list of policy settings: several if its tensors have different kinds of groups."""


def unsupported(fix: str) -> Translator:
    """Return a translator that rejects its class, with `fix` as the advice."""

    def refuse(args: Arguments) -> list[Keys]:
        raise InputError(f"{args.given['class']} is not supported. {fix}", ("class",))

    return refuse


def choose(value: Any, table: Mapping[str, Value], *key: str) -> Value:
    if not isinstance(value, str) or value not in table:
        spelled = {name.lower(): name for name in table}
        hint = re.sub(r"\w+", lambda word: spelled.get(word[0], word[0]), suggest(value, spelled))
        raise InputError(f"'{value}' is not a choice. {hint}", key)
    return table[value]
