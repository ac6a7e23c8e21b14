"""Pairing the classes that the data names with the outputs of a model."""

import logging
import re

from compress.errors import suggest

log = logging.getLogger(__name__)


def class_labels(found: list[str], given: int | list[str] | None, known: list[str] | None) -> list[str]:
    """Return a label for each output of the model.

    `found` are the data's classes, sorted. `given` is data.classes, and `known` are a trained model's labels.
    """
    if isinstance(given, list):
        return given
    are_indices = all(map(str.isdecimal, found))
    if not known or given not in (None, len(known)):
        return [str(number) for number in range(given)] if given and are_indices else found
    numbers = class_numbers(known, found)
    if not (unknown := [name for name in found if name not in numbers]):
        # Labels 0 and 1 for an ImageNet model are two new classes, not its tench and goldfish.
        if are_indices and not given and int(found[0]) <= 1 and int(found[-1]) <= len(found) < len(known) / 10:
            return found
        if found == [str(number) for number in range(1, len(known))] and numbers["1"] == 1 and found[1:]:
            log.warning(f"No row has the class 0, and 1 is taken as '{known[1]}'. data.classes sets the order.")
        return known
    if len(found) == len(known) or (given and len(found) < given and not are_indices):
        return _paired_with(known, found)
    if len(unknown) < len(found):
        log.warning(f"The model has no class '{unknown[0]}'. {suggest(unknown[0], known)}")
    return known if given and are_indices else found


def class_numbers(labels: list[str], found: list[str]) -> dict[str, int]:
    """Return the output that each of the data's classes stands for. Classes that fit no label are left out.

    A name matches the label of that name. A whole number matches the label that has it, as 4 matches "4 stars", if
    all of the data's numbers do. Otherwise whole numbers count the outputs from 0.
    """
    by_name = _match_names(labels, found)
    if len(by_name) == len(found) or not all(map(_is_integer, found)):
        return by_name
    in_labels = [re.findall(r"(?:^-)?\d+", label) for label in labels]
    by_number = {int(numbers[0]): index for index, numbers in enumerate(in_labels) if len(numbers) == 1}
    if len(by_number) == len(labels) and all(int(name) in by_number for name in found):
        return {name: by_number[int(name)] for name in found}
    if all(map(str.isdecimal, found)):
        return {name: int(name) for name in found if int(name) < len(labels)}
    return by_name


def _is_integer(name: str) -> bool:
    return name.removeprefix("-").isdecimal()


def _match_names(labels: list[str], found: list[str]) -> dict[str, int]:
    """Match names in any letter case, and whether spaces, hyphens or underscores separate their words."""
    matches: dict[str, int] = {}
    for spell in (lambda name: re.sub(r"\b[ -]+\b", " ", name.casefold().replace("_", " ")), str.casefold):
        outputs = {spell(label): index for index, label in enumerate(labels)}
        matches |= {name: outputs[spell(name)] for name in found if spell(name) in outputs}
    return matches


def _paired_with(known: list[str], found: list[str]) -> list[str]:
    """Return the model's labels, with the data's classes in the places of the outputs that they are paired with.

    A class gets the output of the same name, else one where either name abbreviates the other, else the next free one.
    """
    # Numbers that don't all fit are shifted or on another scale, so only their order counts.
    matches = {} if all(map(_is_integer, found)) else _match_names(known, found)
    paired = {index: name for name, index in matches.items()}
    guessed = [name for name in found if paired.get(matches.get(name, -1)) != name]
    remaining = []
    for name in guessed:
        alike = [index for index, label in enumerate(known) if index not in paired and _abbreviates(name, label)]
        if len(alike) == 1:
            paired[alike[0]] = name
        else:
            remaining.append(name)
    paired |= dict(zip([index for index in range(len(known)) if index not in paired], remaining, strict=False))
    outputs = {name: known[index] for index, name in paired.items()}
    pairs = ", ".join(f"{name} as {outputs[name]}" for name in guessed[:5])
    log.warning(f"Some classes are not the model's, and are taken in order: {pairs}. data.classes sets the order.")
    return [paired.get(index, label) for index, label in enumerate(known)]


def _abbreviates(one: str, other: str) -> bool:
    short, long = sorted((one.casefold(), other.casefold()), key=len)
    return len(short) >= 3 and long.startswith(short)
