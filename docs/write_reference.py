"""Write reference.md and recipe.schema.json from the settings classes."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from compress.config.recipe import Recipe
from compress.config.schema import Settings

INTRODUCTION = """\
# Recipe and schedule reference

[Methods](methods.md) explains times, globs and the policies. For completion in an editor, start a recipe with
`# yaml-language-server: $schema=` and the path of [recipe.schema.json](recipe.schema.json).
"""


def parts_of(annotation: Any) -> Iterator[Any]:
    yield annotation
    for inner in () if get_origin(annotation) is Literal else get_args(annotation):
        yield from parts_of(inner)


def sections(kind: type[Settings], title: str, seen: dict[type, str]) -> Iterator[str]:
    seen[kind], rows, nested = title, [], []
    for name, field in kind.model_fields.items():
        parts, meaning = list(parts_of(field.annotation)), " ".join((field.description or "").split())
        if choices := [choice for part in parts if get_origin(part) is Literal for choice in get_args(part)]:
            if bool in parts:
                choices += ["true", "false"]
            meaning += f" One of {', '.join(f'`{choice}`' for choice in dict.fromkeys(choices))}."
        for inner in (
            part for part in parts if isinstance(part, type) and issubclass(part, Settings) and part.model_fields
        ):
            if inner not in seen:
                seen[inner] = name if title in ("recipe", "schedule.policies") else f"{title}.{name}"
                nested.append(inner)
            meaning += f" See [{seen[inner]}](#{seen[inner].replace('.', '')})."
        plain = (
            ""
            if field.default_factory or field.default in (None, [], {})
            else f"`{json.dumps(field.default, default=str)}`"
        )
        default = "required" if field.is_required() else plain.replace('"', "")
        rows.append(f"| `{name}` | {default} | {meaning.strip().replace('|', '&#124;')} |\n")
    note = f"{kind.__doc__}\n\n" if kind.__doc__ else ""
    yield f"\n## {title}\n\n{note}| key | default | meaning |\n|---|---|---|\n{''.join(rows)}"
    for inner in nested:
        yield from sections(inner, seen[inner], seen)


def generated() -> dict[str, str]:
    reference = INTRODUCTION + "".join(sections(Recipe, "recipe", {}))
    return {"reference.md": reference, "recipe.schema.json": json.dumps(Recipe.json_schema(), indent=1) + "\n"}


if __name__ == "__main__":
    for file, text in generated().items():
        Path(__file__).with_name(file).write_text(text, encoding="utf-8")
