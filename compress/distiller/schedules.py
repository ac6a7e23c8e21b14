"""Loading a schedule, and translating one of Distiller's into our policies. It needs neither torch nor a model."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from compress.config.document import Document, Origin
from compress.config.schedule import PolicySpec, Schedule
from compress.config.sources import RecipeSource, read_source, resolve_paths
from compress.distiller.arguments import Arguments, Keys, Translator
from compress.distiller.pruners import EXTENSIONS, PRUNERS, REGULARIZERS, with_pruner_args, with_regularizer_args
from compress.distiller.quantizers import QUANTIZERS, find_statistics
from compress.distiller.rates import LR_SCHEDULERS
from compress.errors import InputError, Key, dotted, suggest, under

log = logging.getLogger(__name__)


class Family(NamedTuple):
    """A section of a Distiller schedule: our policy kind for it, and the translators of its classes and `args`."""

    kind: str
    classes: Mapping[str, Translator]
    with_args: Callable[[Keys, Arguments], Keys] = lambda keys, _: keys


FAMILIES = {
    "pruner": Family("mask", PRUNERS, with_pruner_args),
    "regularizer": Family("penalize", REGULARIZERS, with_regularizer_args),
    "quantizer": Family("fake_quantize", QUANTIZERS),
    "extension": Family("shrink", EXTENSIONS),
    "lr_scheduler": Family("learning_rate", LR_SCHEDULERS),
}
_SECTIONS = [f"{family}s" for family in FAMILIES]
Instances = dict[tuple[str, str], list[Keys]]


def load_schedule(source: RecipeSource) -> tuple[Schedule, Document]:
    """Load a schedule in our format or Distiller's, and return it with its document.

    The document has the schedule under the key `schedule`, as a recipe does.
    """
    document = Document.read({"schedule": None})
    document.graft(("schedule",), read_source(source, "schedules", Path(), is_distiller))
    with document.locating():
        translate_schedule(document)
    resolve_paths(document)
    with document.locating(), under("schedule"):
        return Schedule.parse(document.data["schedule"]), document


def translate_schedule(document: Document) -> None:
    """Replace a Distiller schedule in the document with its translation.

    Call this after applying overrides, because they address a Distiller schedule by its own keys.
    """
    if not is_distiller(written := document.get(("schedule",))):
        return
    with under("schedule"):
        entries = translate(written, document.origin(("schedule",)).folder)
    origins: dict[Key, Origin] = {(): document.origin(("schedule",))}
    origins |= {("policies", index): document.origin(("schedule", *key)) for index, (_, key) in enumerate(entries)}
    document.graft(("schedule",), Document({"policies": [entry for entry, _ in entries]}, origins))


def is_distiller(data: Any) -> bool:
    if not isinstance(data, dict):
        return False
    policies = data["policies"] if isinstance(data.get("policies"), list) else []
    names_instances = any(isinstance(policy, dict) and policy.keys() & FAMILIES.keys() for policy in policies)
    return names_instances or bool(data.keys() & _SECTIONS) or ("version" in data and not policies)


def translate(data: Keys, folder: Path) -> list[tuple[Keys, Key]]:
    """Translate a Distiller schedule into our policies, each paired with the key of the instance it came from."""
    top = Arguments(data)
    top.take("version", object, None)
    instances = _instances(top)
    entries = _outside_policies(instances, folder)
    policies = top.take("policies", list, []) if entries or "policies" in data else top.take("policies", list)
    for key in top.unknown:
        log.warning(f"The schedule's key '{key}' means nothing to Distiller. {suggest(key, top.asked)}")
    for index, policy in enumerate(policies):
        with under("policies", index):
            entries += _policy(Arguments(policy), instances, index)
    used = {key for _, key in entries}
    if unused := [name for family, name in instances if (f"{family}s", name) not in used]:
        log.warning(f"No policy names these instances, so they do nothing: {', '.join(unused)}.")
    # A quantizer acts from the moment that it is loaded, so a second policy for it adds nothing.
    quantizers = [entry for entry in entries if "fake_quantize" in entry[0]]
    entries = [entry for entry in entries if "fake_quantize" not in entry[0] or entry is quantizers[0]]
    return sorted(entries, key=lambda entry: "learning_rate" in entry[0])


def _instances(top: Arguments) -> Instances:
    instances = {}
    for family, (kind, classes, _) in FAMILIES.items():
        section = top.take(f"{family}s", dict, {})
        if family == "quantizer" and len(section) > 1:
            message = "a schedule has at most one quantizer. Use `overrides` for single layers."
            raise InputError(message, ("quantizers",))
        for name, given in section.items():
            with under(f"{family}s", name):
                args = Arguments(given)
                parts = args.choice("class", classes)(args)
                args.finish()
                for part in parts:
                    _validated({"quantize" if part.get("method") == "ptq" else kind: part})
            named = {"name": str(name)} if family in ("pruner", "regularizer") else {}
            instances[family, str(name)] = [named | part for part in parts]
    return instances


def _validated(entry: Keys) -> Keys:
    try:
        PolicySpec.parse(entry)
    except InputError as error:
        # The error's key is from the translation and is not in the user's file, so it goes into the message.
        where = dotted(error.key[1:] or error.key)
        raise InputError(f"{where}: {error.message}" if where else error.message) from None
    return entry


def _outside_policies(instances: Instances, folder: Path) -> list[tuple[Keys, Key]]:
    """Return the entry for a post-training quantizer, which is found by its class and needs no policy to name it."""
    entries: list[tuple[Keys, Key]] = []
    for (family, name), parts in instances.items():
        if parts and parts[0].get("method") == "ptq":
            with under(f"{family}s", name):
                statistics = find_statistics(parts[0]["statistics"], folder)
            entries.append(({"quantize": parts[0] | {"statistics": statistics}}, (f"{family}s", name)))
    return entries


def _policy(policy: Arguments, instances: Instances, index: int) -> list[tuple[Keys, Key]]:
    if len(families := [family for family in FAMILIES if family in policy.given]) != 1:
        raise InputError(f"in a Distiller schedule, a policy has exactly one of {', '.join(FAMILIES)}.")
    family, timing = families[0], _timing(policy)
    given = policy.take(family, dict)
    with under(family):
        reference = Arguments(given)
        name = str(reference.take("instance_name"))
        if (family, name) not in instances:
            known = [other for kind, other in instances if kind == family]
            raise InputError(f"`{family}s` has no '{name}'. {suggest(name, known)}", ("instance_name",))
        args = Arguments(reference.take("args", dict, {}))
        with under("args"):
            parts = [FAMILIES[family].with_args(part, args) for part in instances[family, name]]
    if ignored := [*policy.unknown, *reference.unknown, *args.unknown]:
        log.warning(
            f"In policy {index}, these keys mean nothing to Distiller and have no effect: {', '.join(ignored)}."
        )
    return [
        (_validated({FAMILIES[family].kind: part} | timing), (f"{family}s", name))
        for part in parts
        if part.get("method") != "ptq"
    ]


def _timing(policy: Arguments) -> Keys:
    keys = ("starting_epoch", "ending_epoch", "frequency")
    if epochs := policy.take("epochs", list, None):
        policy.asked += keys
        return {"epochs": epochs}
    start, end, every = (policy.take(key, int) for key in keys)
    if not 0 <= start < end:
        raise InputError(f"must come after starting_epoch, {start}, which counts from 0.", ("ending_epoch",))
    if not 0 < every <= end - start:
        raise InputError(f"must be between 1 and the window's {end - start} epochs.", ("frequency",))
    return {"start": start, "end": end, "every": every}
