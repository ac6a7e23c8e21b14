"""The base of every settings class, shared value types, and readable validation errors."""

import re
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ErrorDetails

from compress.config.reader import NUMBER, WHOLE_NUMBER, typing_slip
from compress.errors import InputError, Key, suggest


def _share(value: Any) -> Any:
    if isinstance(value, str) and (percent := re.fullmatch(r"\s*(\d+\.?\d*)\s*%\s*", value)):
        return float(f"{percent[1]}e-2")
    if isinstance(value, int | float) and 1 < value < 100:
        raise ValueError(f"{value} is not between 0 and 1. For a percentage write {value}% or {value / 100:g}.")
    return value


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list) else [value]


def _globs(value: Any) -> Any:
    # The layers of an nn.Sequential are called 0, 1, ...
    return [str(item) if type(item) in (int, float) else item for item in _listed(value) or []]


Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_share)]
Sparsity = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_share)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
PositiveCount = Annotated[int, Field(ge=1), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Globs = Annotated[list[str], BeforeValidator(_globs)]
OneOrMany = BeforeValidator(_listed)


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = dict(data)
        for name, value in data.items():
            if name not in cls.model_fields:
                if cls.model_config["extra"] == "forbid":
                    raise InputError(f"unknown key. {suggest(name, cls.model_fields)}", (name,))
                if slip := typing_slip(value):
                    raise InputError(slip, (name,))
                data[name] = _unquoted(value)
            elif _takes_only_numbers(cls.model_fields[name].annotation):
                data[name] = _unquoted(value)
            elif isinstance(value, str) and (choices := list(_choices(cls.model_fields[name].annotation))):
                spelled = {_letters(choice): choice for choice in choices}
                if _letters(value) not in spelled:
                    message = typing_slip(value) or f"'{value}' is not a choice. {suggest(value, choices)}"
                    raise InputError(message, (name,))
                data[name] = spelled[_letters(value)]
        return data

    @classmethod
    def parse(cls, data: Any) -> Self:
        """Validate the data, and raise the first problem as an InputError that carries its key."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            # A union gives one error per alternative. The one with the deepest key is the most specific.
            problems = [_explain(details, data) for details in error.errors()]
            first = problems[0].key
            raise max((p for p in problems if p.key[: len(first)] == first), key=lambda p: len(p.key)) from None

    def refuse(self, reason: str, *names: str) -> None:
        """Raise if one of these keys differs from its default, since it would be ignored."""
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].get_default(call_default_factory=True):
                raise InputError(f"has no meaning {reason}. Remove it.", (name,))


class AsWritten(GenerateJsonSchema):
    """A JSON schema generator that also accepts the short forms that users may write, such as `90%`."""

    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        """Add the spellings that a validator turns into the field's type."""
        plain = super().function_before_schema(schema)
        converter = getattr(schema["function"]["function"], "__name__", "")
        others = {
            "_share": ["string"],
            "_listed": ["string", "number"],
            "_globs": ["string", "number"],
            "_square": ["integer"],
            "_bare_name": ["string"],
        }
        return {"anyOf": [plain, {"type": others[converter]}]} if converter in others else plain


def _unquoted(value: Any) -> Any:
    """Convert strings that look like numbers into numbers. PyYAML reads `1e-4` as text, and people quote numbers."""
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    if not isinstance(value, str) or not NUMBER.fullmatch(value):
        return value
    return (int if WHOLE_NUMBER.fullmatch(value) else float)(value.replace("_", ""))


def _takes_only_numbers(annotation: Any) -> bool:
    if get_origin(annotation) is Annotated:
        return _takes_only_numbers(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType, list):
        return all(map(_takes_only_numbers, get_args(annotation)))
    return annotation in (int, float, NoneType)


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def _choices(annotation: Any) -> Iterator[str]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    else:
        for alternative in get_args(annotation):
            yield from _choices(alternative)


def _explain(details: ErrorDetails, data: Any) -> InputError:
    key: Key = ()
    for part in details["loc"]:  # pydantic mixes the names of union members into the path
        if (isinstance(data, dict) and part in data) or (isinstance(data, list) and isinstance(part, int)):
            key, data = (*key, part), data[part]  # type: ignore[index]
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        return InputError(cause.message, (*key, *cause.key))
    if cause and details["input"] is not None:
        return InputError(str(cause), key)
    if details["type"] == "missing":
        return InputError("this key is required.", (*key, details["loc"][-1]))
    if details["input"] is None:
        return InputError("has no value. Give one, or remove the key.", key)
    if slip := typing_slip(details["input"]):
        return InputError(slip, key)
    expected = "should be a mapping of keys to values" if details["type"] == "model_type" else details["msg"]
    return InputError(f"{expected.removeprefix('Input ')}, but is {repr(details['input'])[:80]}.", key)
