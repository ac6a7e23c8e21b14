"""Choosing a model's weights by the globs of `targets` and `exclude`."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from compress.core.layers import layer_name, layers_of
from compress.errors import InputError, suggest


def usual_weights(model: nn.Module) -> list[str]:
    """Return the names of the weights that are pruned by default: all but embedding and recurrent weights."""
    return [name for name, layer in layers_of(model).items() if layer.type.kind not in ("embedding", "recurrent")]


def match_parameters(model: nn.Module, globs: Sequence[str], key: str, usual: Sequence[str] | None = None) -> list[str]:
    """Return the names of the parameters that the globs match, directly or through a module that contains them.

    A glob picks among the `usual` ones (conv and linear weights). Only if it matches none of those can it match other
    matrices, such as recurrent and embedding weights, or any parameter by its exact name.
    """
    parameters = dict(model.named_parameters())
    spellings: dict[int, set[str]] = {}
    for alias, parameter in model.named_parameters(remove_duplicate=False):
        parts = [part for part in alias.split(".") if part != "_orig_mod"]
        spellings.setdefault(id(parameter), set()).update(".".join(parts[: end + 1]) for end in range(len(parts)))
    usual = usual_weights(model) if usual is None else usual
    chosen: set[str] = set()
    for index, glob in enumerate(globs):
        hits = {
            name
            for name, parameter in parameters.items()
            if any(fnmatchcase(spelling, glob) for spelling in spellings[id(parameter)])
        }
        hits = hits.intersection(usual) or {name for name in hits if parameters[name].ndim > 1 or name == glob}
        if not hits:
            raise InputError(f"'{glob}' matches no weight. {suggest(glob, map(layer_name, usual))}", (key, index))
        chosen |= hits
    return [name for name in parameters if name in chosen]


def select_parameters(
    model: nn.Module, targets: Sequence[str], exclude: Sequence[str], usual: Sequence[str] | None = None
) -> list[str]:
    usual = usual_weights(model) if usual is None else usual
    excluded = match_parameters(model, exclude, "exclude", usual)
    names = match_parameters(model, targets, "targets", usual) if targets else usual
    if not (chosen := [name for name in names if name not in excluded]):
        reason = "`exclude` removes every target" if exclude else "the model has no such layer"
        raise InputError(f"nothing is left to act on: {reason}.")
    return chosen
