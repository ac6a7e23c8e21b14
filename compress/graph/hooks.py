"""Support for users' forward hooks.

A module whose hook changes a value is not traced. All other hooks are called by the graph itself.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import fx, nn

from compress.core.inputs import Inputs, tensors_in
from compress.core.internals import forward_hooks, forward_pre_hooks, takes_keywords, version_of
from compress.core.modules import predict
from compress.errors import InputError
from compress.graph.node_facts import facts_of


def modules_changed_by_hooks(model: nn.Module, inputs: Inputs) -> dict[str, str]:
    """Return the paths of the modules whose hooks return a value or modify one in place, each with the reason."""
    found: dict[str, str] = {}

    def watched(path: str, hook: Callable[..., Any], module: nn.Module, *values: Any) -> Any:
        versions = list(map(version_of, tensors_in(values)))
        result = hook(module, *values)
        if result is not None or versions != list(map(version_of, tensors_in(values))):
            found[path] = f"its hook {getattr(hook, '__name__', type(hook).__name__)} changes what it takes or gives"
        return result

    tables = [(path, table) for path, module in model.named_modules() if path for table in hooks_of(module) if table]
    with ExitStack() as undo:
        for path, table in tables:
            undo.callback(table.update, dict(table))
            table.update({number: partial(watched, path, hook) for number, hook in table.items()})
        if tables:
            predict(model, inputs)
    return found


def hooks_of(module: nn.Module) -> tuple[dict[int, Callable[..., Any]], ...]:
    return forward_pre_hooks(module), forward_hooks(module)


def absorbed_modules(graph: fx.Graph) -> list[str]:
    """Return the paths of the modules that are inlined in a part's graph, and so are never called themselves."""
    own = facts_of(graph.output_node())["part"].path
    called = {node.target for node in graph.nodes if node.op == "call_module"}
    paths = [path for node in graph.nodes for path in (*facts_of(node)["scopes"], *facts_of(node).get("ends", ()))]
    return [path for path in dict.fromkeys(paths) if path not in ("", own, *called)]


def call_hooks(graph: fx.Graph, path: str, module: nn.Module) -> None:
    """Make a graph call the hooks of a module that it has inlined. The module must take and return one tensor."""
    ends = [node for node in graph.nodes if path in facts_of(node).get("ends", ())]
    inside = [node for node in graph.nodes if path in facts_of(node)["scopes"]]
    taken = {
        source for node in inside for source in node.all_input_nodes if source not in inside and source.op != "get_attr"
    }
    if not ends or (forward_pre_hooks(module) and (len(ends) > 1 or len(taken) != 1)):
        raise InputError(
            f"{path} has a hook, but is now part of a graph that can't call it there. Register the hook on a module "
            "that takes and gives one tensor, or on the model."
        )
    arguments = tuple(taken) if len(ends) == len(taken) == 1 else ()
    if forward_pre_hooks(module):
        hooked = _insert(graph, inside[0], path, _run_pre_hooks, *arguments)
        arguments[0].replace_all_uses_with(hooked, lambda user: user in inside)
        arguments = (hooked,)
    if forward_hooks(module):
        for end in ends:
            users, hooked = list(end.users), _insert(graph, end.next, path, _run_forward_hooks, arguments, end)
            for user in users:
                user.replace_input_with(end, hooked)


def _insert(graph: fx.Graph, before: fx.Node, path: str, function: Callable[..., Any], *args: Any) -> fx.Node:
    with graph.inserting_before(before):
        module = graph.create_node("get_attr", path)
        hooked = graph.call_function(function, (module, *args))
    neighbour = args[-1] if function is _run_forward_hooks else before
    facts_of(module)["scopes"] = facts_of(hooked)["scopes"] = facts_of(neighbour)["scopes"]
    return hooked


def _run_pre_hooks(module: nn.Module, value: Any) -> Any:
    for number, hook in forward_pre_hooks(module).items():
        if takes_keywords(module, number):
            replaced = (hook(module, (value,), {}) or [None])[0]
        else:
            replaced = hook(module, (value,))
        value = value if replaced is None else tensors_in(replaced)[0]
    return value


def _run_forward_hooks(module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    for number, hook in forward_hooks(module).items():
        replaced = hook(module, args, *[{}] * takes_keywords(module, number), output)
        output = output if replaced is None else replaced
    return output
