"""Recording the ATen calls of a step, and repeating them on the same memory without the Python that made them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from compress.core.inputs import tensors_in
from compress.core.internals import TorchDispatchMode, tree_map_only, written_arguments

_aten = torch.ops.aten


@dataclass(frozen=True)
class _View:
    """A tensor's dtype, offset, shape and strides within a numbered block of memory."""

    block: int
    dtype: torch.dtype
    geometry: tuple[Any, ...]


class Recording(TorchDispatchMode):
    """Records ATen calls so that they can be replayed. The calls also take effect while they are recorded."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device = device
        self.obstacle: str | None = None
        """Why a CUDA graph can't hold these calls."""
        self.written: dict[int, tuple[Tensor, Tensor]] = {}
        """Each block that outlives the step and was written to, with a copy of what it held before."""
        self._calls: list[tuple[Any, Any, list[int]]] = []
        self._blocks: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self._last_use: list[int] = []
        self._outside: dict[int, Tensor] = {}
        self._literals: dict[int, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.obstacle = self.obstacle or self._obstacle_in(func, args, kwargs)
        if self.obstacle or func.namespace == "profiler":
            return func(*args, **kwargs)
        if func is _aten.lift_fresh.default:  # torch.tensor(...), whose values have come from the host
            literal, block = args[0].clone(), self._block(args[0])
            self._outside[source := self._block(literal)], self._literals[source] = literal, literal.tolist()
            self._calls.append((_aten.clone.default, ((self._view(literal),), {}), [block]))
            return func(*args)
        views, written = tree_map_only(Tensor, self._view, (args, kwargs)), written_arguments(func, args, kwargs)
        for tensor in tensors_in(written):
            if (block := self._block(tensor)) in self._outside and block not in self.written:
                whole = tensor.new_empty(0).set_(tensor.untyped_storage())
                self.written[block] = whole, whole.clone()
        result, known = func(*args, **kwargs), len(self._last_use)
        blocks = [self._block(tensor) for tensor in tensors_in(result) if tensor.layout == torch.strided]
        if written or any(block >= known for block in blocks):  # a view computes nothing
            self._calls.append((func, views, blocks))
        return result

    def _obstacle_in(self, func: Any, args: Sequence[Any], kwargs: Any) -> str | None:
        tensors = tensors_in((args, kwargs))
        places = {tensor.device.type for tensor in tensors} | (
            {kwargs["device"].type} if kwargs.get("device") else set()
        )
        if any(tensor.layout != torch.strided for tensor in tensors):
            return f"{func} takes a sparse tensor"
        if places - {self.device.type}:  # a constant on the host is harmless, and so are attention's seeds
            copies = len(places) > 1 and func.name() in ("aten::copy_", "aten::_to_copy")
            draws = len(places) == 1 and torch.Tag.nondeterministic_seeded in func.tags
            writes = any(tensor.device != self.device for tensor in tensors_in(written_arguments(func, args, kwargs)))
            return f"{func} works on the host's memory" if copies or draws or writes else None
        if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            return f"{func} draws from a generator of its own"
        if func in (_aten.index.Tensor, _aten.index_put.default, _aten.index_put_.default):
            fills = len(args) > 2 and args[2].numel() == 1
            reads = not fills and any(index.dtype == torch.bool for index in tensors_in(args[1]))
        else:
            reads = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
        return f"{func} reads a tensor's value on the host" if reads else None

    def _block(self, tensor: Tensor) -> int:
        block = self._blocks.setdefault(tensor.untyped_storage(), len(self._last_use))
        self._last_use[block : block + 1] = [len(self._calls)]
        return block

    def _view(self, tensor: Tensor) -> _View:
        if tensor.untyped_storage() not in self._blocks:
            self._outside[self._block(tensor)] = tensor.detach()
        return _View(self._block(tensor), tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))

    def __len__(self) -> int:
        return len(self._calls)

    def difference(self, other: "Recording") -> str | None:
        """Describe how two recordings differ, which would make a replay wrong. Return None if they match."""
        for own, theirs in zip(self._calls, other._calls, strict=False):
            if repr(own) != repr(theirs):
                return f"a Python value changes the call of {own[0]} from step to step"
        if len(self) != len(other) or repr(self._literals) != repr(other._literals):
            return "a Python value changes the operators or their constants from step to step"
        for block, tensor in self._outside.items():
            if block not in self._literals and tensor.data_ptr() != other._outside[block].data_ptr():
                return f"a tensor of shape {list(tensor.shape)} is replaced at each step, not changed in place"
        return None

    def undo(self) -> None:
        for whole, before in self.written.values():
            whole.copy_(before)

    @torch.no_grad()
    def replay(self) -> None:
        memory = dict(self._outside)
        released: dict[int, list[int]] = {}
        for block, index in enumerate(self._last_use):
            released.setdefault(index, []).append(block)

        def tensor_at(view: _View) -> Tensor:
            owner = memory[view.block]
            return owner.new_empty(0, dtype=view.dtype).set_(owner.untyped_storage(), *view.geometry)

        for index, (func, views, blocks) in enumerate(self._calls):
            if index > 0:
                for block in released.get(index - 1, ()):
                    memory.pop(block, None)
            args, kwargs = tree_map_only(_View, tensor_at, views)
            memory.update(zip(blocks, tensors_in(func(*args, **kwargs)), strict=True))
