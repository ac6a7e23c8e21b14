"""Capture of a model's training and evaluation graphs, with the shape of every value."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

from compress.core.inputs import Inputs, resize_batch, tensors_in
from compress.core.layers import type_of
from compress.core.modules import explaining_refusals, preserve_state, relative_error, tolerance_for
from compress.core.probes import probe, runs_on
from compress.core.state import Patches
from compress.errors import InputError, first_line
from compress.graph.attention import module_result
from compress.graph.hooks import modules_changed_by_hooks
from compress.graph.node_facts import facts_of
from compress.graph.operators import operator_name, operator_of
from compress.graph.parts import Call, feed_of, feeds, graph_of, parts_of, record_calls, runner_for
from compress.graph.patches import apply_patches
from compress.graph.proxy import guard
from compress.graph.rewritten import Graphs, Rewritten
from compress.graph.tracer import CONSTANT, Untraceable, trace, without_data

_MODES = ("eval", "train")
_WITHOUT_A_GRAPH = (
    "Element, kernel, block and N:M pruning and distillation need no graph and still work. "
    "To get one, move the layers into submodules, which are then traced one by one."
)


def capture(model: nn.Module, example: Inputs, to_run: bool = False) -> Graphs:
    """Trace the model in both modes, because tracing freezes `self.training`. The graphs are copies, free to edit.

    Set `to_run` if the graphs will run in place of the model's code. The evaluation graph is then checked on inputs
    other than the example, and a module whose graph fails that check keeps running its own code.
    """
    batch = resize_batch(example, 2)
    if rewritten := Rewritten.of(model):
        graphs = {mode: graph_of(graph.nodes) for mode, graph in rewritten.graphs.items()}
        _record_shapes(model, graphs, batch)
        return graphs
    calls, hooked, untraceable = _first_calls(model, batch), modules_changed_by_hooks(model, batch), dict[str, str]()
    while parts := [
        c for c in calls if c.path not in untraceable and (not c.path or c.path in hooked or c.caller in untraceable)
    ]:
        try:
            graphs = {mode: _trace_parts(model, parts, mode, hooked | untraceable) for mode in _MODES}
            if to_run:
                others = probe(model, example)
                _require_faithful(model, graphs["eval"], others if runs_on(model, others) else probe(model, example, 2))
            return graphs
        except Untraceable as obstacle:
            path = obstacle.path
            while path and path in untraceable:
                path = path.rpartition(".")[0]
            untraceable[path] = obstacle.reason
            untraceable |= _failing_alike(model, calls, obstacle, hooked | untraceable)
    raise InputError(f"cannot trace {type(model).__name__}.forward ({untraceable['']}). {_WITHOUT_A_GRAPH}")


def _failing_alike(
    model: nn.Module, calls: list[Call], obstacle: Untraceable, opaque: dict[str, str]
) -> dict[str, str]:
    """Return the other modules of the failed one's class that fail at the same line, each with the reason.

    Tracing each of them alone is far quicker than finding them one by one, with a trace of the whole model for each.
    """
    found, kind = {}, type(model.get_submodule(obstacle.path))
    for call in calls:
        if call.path in opaque or type(model.get_submodule(call.path)) is not kind:
            continue
        try:
            for mode in _MODES:
                _trace_parts(model, [call], mode, opaque)
        except Untraceable as own:
            if (own.path, own.reason) == (call.path, obstacle.reason):
                found[call.path] = own.reason
    return found


def _first_calls(model: nn.Module, batch: Inputs) -> list[Call]:
    """Return the first call of the model, and of each module that contains a layer."""
    paths = [path for path, module in model.named_modules() if not path or any(map(type_of, module.modules()))]
    with explaining_refusals(model, batch):
        calls = record_calls(model, batch, paths, keeps_results=False)
    first: dict[str, Call] = {}
    for call in calls:
        first.setdefault(call.path, call)
    return list(first.values())


def _trace_parts(model: nn.Module, calls: list[Call], mode: str, opaque: dict[str, str]) -> fx.Graph:
    """Trace these calls into one graph, and give each node a `key` that is the same in every trace."""
    with preserve_state(model, training=mode == "train"), torch.no_grad(), constants_as_buffers(model):
        graph = graph_of([node for call in calls for node in trace(model, call, opaque).nodes])
    seen: Counter[str] = Counter()
    for node in graph.nodes:
        scope = facts_of(node)["scopes"][-1]
        name = "x" if node.op == "placeholder" else operator_name(node, model)
        key = scope if node.op == "call_module" or node.target is module_result else f"{scope}:{name}"
        facts_of(node)["key"] = f"{key}#{seen[key]}" if seen[key] else key
        facts_of(node)["is_layer"] = operator_of(node, model).kind in ("conv", "linear")
        seen[key] += 1
    facts_of(next(iter(graph.nodes)))["opaque_modules"] = opaque
    return graph


@contextmanager
def constants_as_buffers(model: nn.Module) -> Iterator[None]:
    """Turn the constants that torch.fx leaves on the model into non-persistent buffers, so that `.to()` moves them."""
    before = set(vars(model))
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for now, earlier in attributes:  # remove the proxies that a forward pass has stored on its module
            now.update({name: earlier.get(name) for name, value in now.items() if _holds_proxy(value)})
        for name in set(vars(model)) - before:
            if isinstance(constant := getattr(model, name), Tensor) and name.startswith(CONSTANT):
                delattr(model, name)
                model.register_buffer(name, constant, persistent=False)


def _holds_proxy(value: Any) -> bool:
    return any(map(_holds_proxy, value)) if isinstance(value, list | tuple) else isinstance(value, fx.Proxy)


def _require_faithful(model: nn.Module, graph: fx.Graph, inputs: Inputs) -> None:
    """Raise `Untraceable` unless each part's graph gives the same outputs as its code on these inputs."""
    parts = parts_of(graph)
    for call in record_calls(model, inputs, parts):
        nodes, values = parts[call.path], dict[fx.Node, Any]()
        try:
            with preserve_state(model), torch.no_grad():
                values |= feed_of(model, nodes, call)
                [(_, result)] = deque(_run(model, nodes, values), maxlen=1)
        except Exception as error:  # a frozen size can fail in any operator
            path = facts_of(next(node for node in nodes if node not in values))["scopes"][-1]
            raise Untraceable(
                path, f"its traced graph fails on inputs other than the example: {first_line(error)}"
            ) from error
        traced, own = ([output.nan_to_num() for output in tensors_in(side)] for side in (result, call.result))
        if relative_error(traced, own) > tolerance_for(own):
            raise Untraceable(call.path, "its graph gives other outputs than its code")


def trace_without_example(model: nn.Module) -> fx.Graph:
    """Return a graph without shapes that shows which module reads which. Any branch on an input makes it fail."""
    if rewritten := Rewritten.of(model):
        return rewritten.graphs["eval"]
    try:
        with preserve_state(model), constants_as_buffers(model):
            return fx.Tracer().trace(model)
    except Exception as error:  # the model's code may fail on a proxy in any way
        raise InputError(f"cannot trace {type(model).__name__} without an example: {first_line(error)}") from error


def install_thinned(model: nn.Module, graphs: Graphs, patches: Patches, example: Inputs) -> None:
    """Patch the sizes in graphs that were captured before thinning, and install them in the thinned model.

    A guard that now fails on the example was checking a layer's width, so it is disabled.
    """
    apply_patches(graphs, patches)
    guards = {node: node.args for graph in graphs.values() for node in graph.nodes if node.target is guard}
    for node, args in guards.items():
        node.args = (args[0], args[0], args[2])
    Rewritten.install(model, graphs, patches)
    if not runs_on(model, example):
        Rewritten.install(model, graphs, patches, everywhere=True)
    if guards and Rewritten.of(model):
        _record_shapes(model, graphs, resize_batch(example, 2))
        for node, args in guards.items():
            node.args = args if facts_of(node.all_input_nodes[0])["value"] == args[1] else node.args
        Rewritten.install(model, graphs)


def _record_shapes(model: nn.Module, graphs: Graphs, batch: Inputs) -> None:
    for mode, graph in graphs.items():
        with preserve_state(model, training=mode == "train"), torch.no_grad():
            for node, value in _run(model, graph.nodes, feeds(model, graph, batch)[0]):
                facts_of(node)["value"] = without_data(value)


def _run(model: nn.Module, nodes: Iterable[fx.Node], values: dict[fx.Node, Any]) -> Iterator[tuple[fx.Node, Any]]:
    """Yield each node with its value. A value is replaced by None after its last use, which frees its memory."""
    runner, nodes = runner_for(model, values), list(nodes)
    last_user = {source: node for node in nodes for source in node.all_input_nodes}
    for node in nodes:
        values[node] = values[node] if node.op == "placeholder" else runner.run_node(node)
        values |= {source: None for source in node.all_input_nodes if last_user[source] is node}
        yield node, values[node]


def opaque_modules(graphs: Graphs) -> dict[str, str]:
    """Return the paths of the modules that are not traced and run their own code, each with the reason."""
    found: dict[str, str] = facts_of(next(iter(graphs["eval"].nodes)))["opaque_modules"]
    return found
