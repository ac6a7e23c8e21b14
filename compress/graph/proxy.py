"""The torch.fx proxies that a model's code runs on while it is traced. Each knows its value on the example."""

import operator
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

from compress.core.inputs import tensors_in
from compress.errors import InputError
from compress.graph.node_facts import facts_of
from compress.graph.stand_ins import note_caller_of_len, standing_in


class GuardError(InputError):
    """An input would take another path through the model's code than the example did."""


_guards_apply = True


@contextmanager
def ignoring_guards() -> Iterator[None]:
    """Disable guards, so that a graph takes the example's path on every input, as a file exported from it does."""
    global _guards_apply
    earlier, _guards_apply = _guards_apply, False
    try:
        yield
    finally:
        _guards_apply = earlier


def guard(value: Any, expected: Any, where: str) -> None:
    """Raise `GuardError` if a value that the model's code used, such as a size, differs from the traced one."""
    if _guards_apply and (bool(value) if isinstance(expected, bool) else value) != expected:
        raise GuardError(
            f"this model was traced with an example for which its code got {expected} at {where}, and this input gives "
            f"{value}. Compress it with an example of the sizes that it will be given."
        )


def assigned(target: Tensor, index: Any, value: Any) -> Tensor:
    """Perform `target[index] = value` as a function that a graph can call."""
    target[index] = value
    return target


def overwritten(value: Tensor, by: Any) -> Tensor:
    """Mark a value that has changed through an in-place write to another tensor that shares its memory."""
    return value


class Proxy(fx.Proxy):
    """A proxy that takes sizes from the example when Python needs a concrete number, and records a guard for them.

    Code that needs a tensor's values can't be traced.
    """

    tracer: Any

    def _example(self) -> Any:
        return self.tracer.values[self.node]

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._example(), name)
        if isinstance(self._example(), dict) and name in ("keys", "values", "items"):
            return getattr({key: self[key] for key in self._example()}, name)  # type: ignore[index]
        if callable(found):
            return super().__getattr__(name)
        if found is None or isinstance(found, torch.dtype | str | bool):
            return found
        return self.tracer.create_proxy("call_function", getattr, (self, name), {})

    def __bool__(self) -> bool:
        return bool(self._guarded())

    def __index__(self) -> int:
        return int(self._guarded(_calling_instruction()))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = None, kwargs: Any = None) -> Any:
        """Remove the guards that torch's argument parsing has just caused, and then record the call.

        torch converts sizes only to check that they are numbers, and passes the proxies on, so no guard is needed.
        """
        found: list[Proxy] = []
        fx.node.map_aggregate((args, kwargs), lambda item: found.append(item) if isinstance(item, Proxy) else None)
        instruction = _calling_instruction()
        for tracer in {item.tracer for item in found}:
            while facts_of(last := next(iter(reversed(tracer.graph.nodes)))).get("converted_at") == instruction:
                tracer.graph.erase_node(last)
        return super().__torch_function__(function, types, args, kwargs)

    def __float__(self) -> float:
        return float(self._guarded())

    def __len__(self) -> int:
        if not isinstance(self._example(), Tensor):
            return len(self._example())
        note_caller_of_len(sys._getframe(1))
        return operator.index(self.size(0))

    def __iter__(self) -> Iterator[Any]:
        keys = self._example() if isinstance(self._example(), dict) else None
        return iter([self[index] for index in range(len(self))] if keys is None else keys)  # type: ignore[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", assigned, (self, index, value), {})

    def __iadd__(self, other: Any) -> Any:
        return self._updated(operator.add(self, other))

    def __isub__(self, other: Any) -> Any:
        return self._updated(operator.sub(self, other))

    def __imul__(self, other: Any) -> Any:
        return self._updated(operator.mul(self, other))

    def __itruediv__(self, other: Any) -> Any:
        return self._updated(operator.truediv(self, other))

    def _updated(self, result: "Proxy") -> "Proxy":
        """Record the result of an in-place operator, so that every other reference to this tensor sees it too."""
        self.tracer.supersede(self._example(), result.node)
        return result

    def _guarded(self, converted_at: object = None) -> Any:
        if tensors_in(self._example()) or self.node in self.tracer.depend_on_values:
            raise fx.proxy.TraceError("the code branches on a tensor's values")
        self.tracer.record_guard(self, converted_at)
        return self._example()


def _calling_instruction() -> tuple[object, int]:
    frame = sys._getframe(2)
    return frame.f_code, frame.f_lasti


def _isinstance(value: Any, kinds: Any) -> bool:
    return isinstance(value, kinds) or (isinstance(value, Proxy) and isinstance(value._example(), kinds))


def _len(value: Any) -> Any:
    return value.size(0) if isinstance(value, Proxy) and isinstance(value._example(), Tensor) else len(value)


def seeing_through_proxies(model: nn.Module) -> AbstractContextManager[None]:
    """Temporarily give the model's code versions of `isinstance` and `len` that understand proxies.

    The proxy class itself can't answer `isinstance` for its value, or return a symbolic `len`.
    """
    return standing_in(model, {"isinstance": _isinstance, "len": _len})
