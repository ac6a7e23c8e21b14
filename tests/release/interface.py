"""The public face as plain data, so that two versions can be compared."""

import inspect
import re


def parameters_of(function):
    found = inspect.signature(function).parameters.values()
    return [[parameter.name, parameter.kind.name, parameter.default is parameter.empty] for parameter in found]


def keys_of(schema, definitions, path=""):
    """The dotted address of each key in a JSON schema, and each choice as `address=choice`."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    yield from (f"{path}={choice}" for choice in schema.get("enum", ()))
    for inner in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        yield from keys_of(inner, definitions, path)
    for name, inner in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from keys_of(inner, definitions, f"{path}.{name}")


def flags_in(text):
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text.partition("options:")[2])))
