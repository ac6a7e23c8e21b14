"""A torch.fx tracer that also handles branches on shapes, and submodules that can't be traced."""

import contextlib
import dataclasses
import random
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from compress.core.heap import release_freed_memory
from compress.core.inputs import by_name, cloned, map_tensors, tensors_in
from compress.core.internals import version_of
from compress.core.layers import type_of
from compress.errors import first_line
from compress.graph.attention import attention_weights, is_masked, module_result, spell_out
from compress.graph.node_facts import facts_of
from compress.graph.operators import operator_name
from compress.graph.parts import Call, Part, ancestors, is_plain, runner_for
from compress.graph.proxy import Proxy, guard, overwritten, seeing_through_proxies
from compress.graph.stand_ins import known_callers_of_len

CONSTANT = "_tensor_constant"
"""The prefix of the attribute names under which torch.fx stores constant tensors on the model."""
_BYTES_WORTH_RELEASING = 100_000_000
_RANDOM_DEPTH_MODULES = ("DropPath", "StochasticDepth")
_SIZED_BY_VALUES = ("item", "tolist", "nonzero", "argwhere", "unique", "maskedselect", "nms", "equal", "allclose")


class Untraceable(Exception):
    def __init__(self, path: str, reason: str) -> None:
        super().__init__(reason)
        self.path, self.reason = path, reason


class Tracer(fx.Tracer):
    """A tracer that also runs each operator on the example, so that every node has a concrete value."""

    proxy_buffer_attributes = True

    def __init__(self, call: Call, opaque: Mapping[str, str]) -> None:
        super().__init__()
        self.call, self.opaque, self.paths = call, opaque, ["", call.path] if call.path else [""]
        self.values: dict[fx.Node, Any] = {}
        self.depend_on_values: set[fx.Node] = set()
        """The nodes whose size or Python value depends on a tensor's values, as with `nonzero` or `item`."""
        self._superseded: dict[int, fx.Node] = {}
        self._overwritten: dict[fx.Node, fx.Node] = {}
        self._evaluating = False

    def trace(self, root: Any, concrete_args: Any = None) -> fx.Graph:
        """Trace, and then free the example's activations, which a reference cycle would keep in memory.

        The heap is trimmed too: the nodes lie between the freed blocks, so the next trace would reuse few of them.
        """
        try:
            return super().trace(root, concrete_args)
        finally:
            held = sum(value.nbytes for value in self.values.values() if isinstance(value, Tensor))
            self.values.clear()
            if held > _BYTES_WORTH_RELEASING:
                release_freed_memory()

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return Proxy(node, self)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        """Pass only the example's arguments, so that the other parameters of `forward` keep their defaults."""
        module = self.root.get_submodule(self.call.path)
        args, kwargs = cloned((self.call.args, self.call.kwargs))
        proxies = {}
        for index, tensor in enumerate(tensors_in(by_name(module, args, kwargs))):
            node = self.graph.placeholder(f"x{index or ''}")
            self._keep(node, tensor)
            proxies[id(tensor)] = self.proxy(node)
        args, kwargs = map_tensors(lambda tensor: proxies[id(tensor)], (args, kwargs))

        def run() -> Any:
            equivalent = spell_out(module, args, kwargs)
            return self._as_returned(equivalent() if equivalent else type(module).forward(module, *args, **kwargs))

        return run, []

    def _as_returned(self, value: Any) -> Any:
        """Prepare a result for the graph's output, keeping mapping types that torch.fx would turn into dicts.

        A cache object, such as a decoder's KV cache, is replaced by None.
        """
        if isinstance(value, Mapping):
            items = {key: self._as_returned(item) for key, item in value.items()}
            if type(value) is dict:
                return items
            return self.create_proxy(
                "call_function", type(value), *(((), items) if dataclasses.is_dataclass(value) else ((items,), {}))
            )
        if isinstance(value, list | tuple):
            return getattr(type(value), "_make", type(value))([self._as_returned(item) for item in value])
        if is_plain(value) or isinstance(value, fx.Proxy) or dataclasses.is_dataclass(value):
            return value
        if type(value).__name__.endswith("Cache"):
            return None
        raise fx.proxy.TraceError(f"it returns a {type(value).__name__}, which a graph can't rebuild")

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **options: Any) -> fx.Node:
        args, kwargs = fx.node.map_arg((args, kwargs), self._current)
        node = super().create_node(kind, target, args, kwargs, *rest, **options)
        operands = [self.values[source] for source in node.all_input_nodes if isinstance(self.values[source], Tensor)]
        versions = list(map(version_of, operands))
        self._keep(node, self._evaluate(node))
        for operand, version in zip(operands, versions, strict=True):
            if version_of(operand) != version:
                self._note_write(operand, node)
        return node

    def _evaluate(self, node: fx.Node) -> Any:
        self._evaluating = True
        try:
            with torch.random.fork_rng([]):
                return runner_for(self.root, self.values).run_node(node)
        finally:
            self._evaluating = False

    def _keep(self, node: fx.Node, value: Any) -> None:
        self.values[node] = value
        facts_of(node).update({"scopes": tuple(self.paths), "value": without_data(value)})
        name = operator_name(node, self.root) if node.op in ("call_function", "call_method") else ""
        arguments = fx.node.map_arg([*node.args, *node.kwargs.values()], self.values.__getitem__)
        if is_sized_by_values(name, arguments) or not self.depend_on_values.isdisjoint(node.all_input_nodes):
            self.depend_on_values.add(node)

    def supersede(self, tensor: Any, node: fx.Node) -> None:
        """Make later readers of this tensor read `node` instead."""
        if isinstance(tensor, Tensor):
            self._superseded[id(tensor)] = node

    def _note_write(self, written: Tensor, writer: fx.Node) -> None:
        """Record an in-place write, so that later readers of that memory depend on `writer` in the graph."""
        memory = written.untyped_storage().data_ptr()
        for node, value in self.values.items():
            if isinstance(value, Tensor) and value.untyped_storage().data_ptr() == memory and node is not writer:
                if node.op == "get_attr" and str(node.target).startswith(CONSTANT):
                    raise fx.proxy.TraceError("it writes into a tensor of a fixed size, which a graph would keep")
                if value is not self.values[writer]:
                    self._overwritten[node] = writer
        if self.values[writer] is written:
            self.supersede(written, writer)

    def _current(self, node: fx.Node) -> fx.Node:
        while (later := self._superseded.get(id(self.values[node]), node)) is not node:
            node = later
        if (writer := self._overwritten.pop(node, None)) is None:
            return node
        for view in ancestors(self.graph, [writer]):
            if view > node:
                facts_of(view)["is_written_through"] = True
        marked = self.graph.call_function(overwritten, (node, writer))
        self._keep(marked, self.values[node])
        self.supersede(self.values[node], marked)
        return marked

    def record_guard(self, answered: Proxy, converted_at: object) -> None:
        value = self.values[answered.node]
        if _may_vary(answered.node):
            arguments = (answered.node, value, _own_line(traceback.extract_stack()))
            facts_of(self.create_node("call_function", guard, arguments, {}))["converted_at"] = converted_at

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if module_qualified_name in self.opaque or type(m).__name__ in _RANDOM_DEPTH_MODULES or _is_library_layer(m):
            return True
        return super().is_leaf_module(m, module_qualified_name)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        return attr_val if self._evaluating else super().getattr(attr, attr_val, parameter_proxy_cache)

    def call_module(
        self, m: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._evaluating:
            return forward(*args, **kwargs)
        try:
            path = self.path_of_module(m)
        except NameError:  # made inside forward, as in nn.ReLU()(x)
            return m.forward(*args, **kwargs)
        self.paths.append(path)
        try:
            with _blaming(path):
                if path not in self.opaque and (equivalent := spell_out(m, args, kwargs)):
                    result = equivalent()
                    if is_masked(m, args, kwargs):
                        result = self.create_proxy("call_function", module_result, (result,), {})
                elif self.is_leaf_module(m, path):
                    result = self.create_proxy("call_module", path, args, kwargs)
                    facts_of(result.node)["opaque"] = self.opaque.get(path)
                    return result
                else:
                    result = type(m).forward(m, *args, **kwargs)
        finally:
            self.paths.pop()
        if isinstance(result, fx.Proxy):
            facts_of(self._current(result.node)).setdefault("ends", []).append(path)
        return result


def trace(model: nn.Module, call: Call, opaque: Mapping[str, str]) -> fx.Graph:
    """Trace one module's `forward` in its current mode. The nodes' paths are relative to `model`, not that module."""
    callers, constants = known_callers_of_len(), set(vars(model))
    with _blaming(call.path), seeing_through_proxies(model):
        if not is_plain((call.args, call.kwargs)):
            raise fx.proxy.TraceError("it takes objects that tracing can't look into")
        graph = Tracer(call, opaque).trace(model)
    if known_callers_of_len() > callers:  # Another file has called len(x). Retrace to keep that size symbolic.
        for name in vars(model).keys() - constants:
            if name.startswith(CONSTANT):
                delattr(model, name)
        return trace(model, call, opaque)
    for node in reversed(graph.nodes):
        node.type = None
        if node.target is attention_weights and not node.users:
            graph.erase_node(node)
    facts_of(graph.output_node())["part"] = Part.of(model, call)
    return graph


@contextlib.contextmanager
def _blaming(path: str) -> Iterator[None]:
    """Raise `Untraceable` for this module if the enclosed code fails or draws random numbers outside the graph."""
    marks = _random_marks()
    try:
        yield
    except Untraceable:
        raise
    except Exception as error:
        raise Untraceable(
            path, f"{_own_line(traceback.extract_tb(error.__traceback__))}: {first_line(error)}"
        ) from error
    if _random_marks() != marks:
        raise Untraceable(path, "it draws random numbers in Python, which a graph would freeze")


def _may_vary(node: fx.Node) -> bool:
    """Return whether a value depends on a size of the input, and not only on ranks, devices and stored tensors."""
    if isinstance(facts_of(node)["value"], Tensor):
        return node.op != "get_attr"
    about = node.args[1] if node.target is getattr else node.target
    return about not in ("ndim", "dim", "device") and any(map(_may_vary, node.all_input_nodes))


def is_sized_by_values(operator: str, arguments: list[Any]) -> bool:
    """Return whether a call's result has a size or Python value that depends on a tensor's values."""
    picks = operator == "getitem" and any(index.dtype == torch.bool for index in tensors_in(arguments[1:]))
    return picks or operator in _SIZED_BY_VALUES or (operator == "where" and len(arguments) == 1)


def without_data(value: Any) -> Any:
    """Return a nested value with each tensor replaced by a meta tensor of the same shape and dtype."""
    if isinstance(value, Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    if isinstance(value, list | tuple):
        return tuple(without_data(item) for item in value)
    if isinstance(value, dict):
        return {key: without_data(item) for key, item in value.items()}
    return value if is_plain(value) or isinstance(value, slice) else None


def _is_library_layer(module: nn.Module) -> bool:
    return (layer := type_of(module)) is not None and type(module) in layer.modules


def _random_marks() -> tuple[object, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[2], torch.get_rng_state().numpy().tobytes()


def _own_line(frames: traceback.StackSummary) -> str:
    """Describe the last line of the model's own code in this stack."""
    machinery = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/", contextlib.__file__)
    frame = next((frame for frame in reversed(frames) if not frame.filename.startswith(machinery)), frames[-1])
    return f"{Path(frame.filename).name}, line {frame.lineno}, `{frame.line}`"
