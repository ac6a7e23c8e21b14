"""Pointing a copied model's replaced `forward` functions at the copy."""

from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch import nn


def rebind_forwards(original: nn.Module, copy: nn.Module) -> nn.Module:
    """Makes each `forward` that was set on an instance run the copy's modules, and returns the copy.

    deepcopy shares functions, so a wrapper such as `model.forward = lambda x: inner(x)` would go on running the
    original, and any edit of the copy would have no effect.
    """
    copies: dict[int, Any] = {id(old): new for old, new in zip(original.modules(), copy.modules(), strict=True)}
    for module in copy.modules():
        if "forward" in vars(module):
            vars(module)["forward"] = _rebound(module.forward, copies)
    return copy


def _rebound(value: Any, copies: dict[int, Any]) -> Any:
    """Return the value with the original's modules replaced by their copies, or itself if it refers to none."""
    if isinstance(value, MethodType):
        parts = [value.__func__, value.__self__]
        return MethodType(*new) if (new := _changed(parts, copies)) else value
    if isinstance(value, partial):
        function, *rest = _changed([value.func, *value.args, *value.keywords.values()], copies) or [None]
        keywords = dict(zip(value.keywords, rest[len(value.args) :], strict=False))
        return partial(function, *rest[: len(value.args)], **keywords) if function else value
    if isinstance(value, FunctionType) and id(value) not in copies:
        copies[id(value)] = value  # This ends the recursion if the function refers to itself.
        copies[id(value)] = _rebound_function(value, copies)
    return copies.get(id(value), value)


def _changed(values: list[Any], copies: dict[int, Any]) -> list[Any] | None:
    rebound = [_rebound(value, copies) for value in values]
    return rebound if any(new is not old for new, old in zip(rebound, values, strict=True)) else None


def _rebound_function(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """Return the function with the modules in its closure, default arguments and globals replaced by their copies."""

    def replacements(named: dict[Any, Any]) -> dict[Any, Any]:
        return {key: new for key, old in named.items() if (new := _rebound(old, copies)) is not old}

    cells, held = list(function.__closure__ or ()), {}
    for index, cell in enumerate(cells):
        with suppress(ValueError):  # The variable has no value yet.
            held[index] = cell.cell_contents
    used = {name: function.__globals__[name] for name in _names_in(function.__code__) & function.__globals__.keys()}
    # Functions that were imported can't refer to this model, and following them would walk through whole libraries.
    used = {
        name: value
        for name, value in used.items()
        if not isinstance(value, FunctionType) or value.__globals__ is function.__globals__
    }
    defaults, keywords = dict(enumerate(function.__defaults__ or ())), function.__kwdefaults__ or {}
    new_held, new_used = replacements(held), replacements(used)
    new_defaults, new_keywords = replacements(defaults), replacements(keywords)
    if not (new_held or new_used or new_defaults or new_keywords):
        return function
    rebound = FunctionType(
        function.__code__,
        function.__globals__ | new_used if new_used else function.__globals__,
        function.__name__,
        tuple((defaults | new_defaults).values()),
        tuple(CellType(new_held[index]) if index in new_held else cell for index, cell in enumerate(cells)),
    )
    rebound.__kwdefaults__ = keywords | new_keywords
    vars(rebound).update(vars(function))
    return rebound


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*inner)
