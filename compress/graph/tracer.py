"""Tracing with torch.fx, made to get past branches on shapes and modules that can't be traced."""

import inspect
import random
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from compress.core.inputs import tensors_in
from compress.core.layers import type_of
from compress.errors import first_line
from compress.graph.attention import attention_weights, spell_out
from compress.graph.operators import operator_name, operator_of

_RANDOM_DEPTH_MODULES = ("DropPath", "StochasticDepth")


class Untraceable(Exception):
    def __init__(self, path: str, reason: str) -> None:
        super().__init__(reason)
        self.path, self.reason = path, reason


class _Proxy(fx.Proxy):
    """Answers Python's questions about shapes from the example. Questions about values stay untraceable."""

    tracer: "_Tracer"

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim"):
            return self.tracer.create_proxy("call_function", getattr, (self, name), {})
        return super().__getattr__(name)

    def __bool__(self) -> bool:
        return bool(self._known())

    def __index__(self) -> int:
        return int(self._known())

    def __float__(self) -> float:
        return float(self._known())

    def __len__(self) -> int:
        return len(self.tracer.value_of(self.node))

    def __iter__(self) -> Iterator[fx.Proxy]:
        return iter([self[index] for index in range(len(self))])  # type: ignore[index]

    def _known(self) -> Any:
        value = self.tracer.value_of(self.node)
        if tensors_in(value):
            raise fx.proxy.TraceError("the code branches on a tensor's values")
        return value


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, example: Tensor, opaque: Mapping[str, str]) -> None:
        super().__init__()
        self.example, self.opaque = example, opaque
        self.paths = [""]
        self.values: dict[fx.Node, Any] = {}
        self.evaluating = False

    def proxy(self, node: fx.Node) -> fx.Proxy:
        node.meta["scopes"] = tuple(self.paths)
        return _Proxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if module_qualified_name in self.opaque or type(m).__name__ in _RANDOM_DEPTH_MODULES or _is_library_layer(m):
            return True
        return super().is_leaf_module(m, module_qualified_name)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        """Pass the example alone, so that further arguments of `forward` keep their defaults."""
        return inspect.unwrap(root_fn), [self.root, self.create_proxy("placeholder", "x", (), {})]

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        return attr_val if self.evaluating else super().getattr(attr, attr_val, parameter_proxy_cache)

    def call_module(
        self, m: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self.evaluating:
            return forward(*args, **kwargs)
        try:
            path = self.path_of_module(m)
        except NameError:  # made inside forward, as in nn.ReLU()(x)
            return m.forward(*args, **kwargs)
        self.paths.append(path)
        try:
            before = _random_marks()
            if path not in self.opaque and (equivalent := spell_out(m, args, kwargs)):
                result = equivalent()
            elif self.is_leaf_module(m, path):
                result = self.create_proxy("call_module", path, args, kwargs)
                result.node.meta["opaque"] = self.opaque.get(path)
                return result
            else:
                result = type(m).forward(m, *args, **kwargs)
            self.require_no_draws(before, path)
        except Untraceable:
            raise
        except Exception as error:
            raise Untraceable(path, _blame(error)) from error
        finally:
            self.paths.pop()
        if isinstance(result, fx.Proxy):
            result.node.meta.setdefault("ends", []).append(path)
        return result

    def require_no_draws(self, before: object, path: str) -> None:
        if _random_marks() != before:
            raise Untraceable(path, "it draws random numbers in Python, which a graph would freeze")

    def value_of(self, wanted: fx.Node) -> Any:
        """Run what has been traced so far on the example."""
        runner = fx.Interpreter(self.root, garbage_collect_values=False, graph=self.graph)
        runner.env, runner.args_iter = self.values, iter([self.example.clone()])
        self.evaluating = True
        try:
            with torch.random.fork_rng([]):
                for node in self.graph.nodes:
                    if node not in self.values:
                        self.values[node] = runner.run_node(node)
        finally:
            self.evaluating = False
        return self.values[wanted]


def trace(model: nn.Module, example: Tensor, opaque: Mapping[str, str]) -> fx.Graph:
    """The graph of the model's present mode. Each node gets a `key` that is the same in every trace."""
    try:
        tracer, before = _Tracer(example, opaque), _random_marks()
        graph = tracer.trace(model)
        tracer.require_no_draws(before, "")
    except Untraceable:
        raise
    except Exception as error:
        raise Untraceable("", _blame(error)) from error
    seen: Counter[str] = Counter()
    for node in list(graph.nodes):
        node.type = None
        if node.target is attention_weights and not node.users:
            graph.erase_node(node)
            continue
        scope = node.meta.setdefault("scopes", ("",))[-1]
        key = scope if node.op == "call_module" else f"{scope}:{operator_name(node, model)}"
        node.meta["key"] = f"{key}#{seen[key]}" if seen[key] else key
        node.meta["is_layer"] = operator_of(node, model).kind in ("conv", "linear")
        seen[key] += 1
    return graph


def _is_library_layer(module: nn.Module) -> bool:
    return (layer := type_of(module)) is not None and type(module) in layer.modules


def _random_marks() -> tuple[object, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[2], torch.get_rng_state().numpy().tobytes()


def _blame(error: Exception) -> str:
    """The cause, with the last line of the model's own code that ran."""
    machinery = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent) + "/")
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if not frame.filename.startswith(machinery)), frames[-1])
    return f"{Path(frame.filename).name}, line {frame.lineno}, `{frame.line}`: {first_line(error)}"
