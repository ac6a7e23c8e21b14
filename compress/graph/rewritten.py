"""Edited graphs in the place of a model's own `forward`.

The model keeps its identity, class and parameter names, so optimizers, masks and checkpoints don't notice.
"""

import copy
import inspect
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx, nn

from compress.core.internals import forward_hooks
from compress.core.state import Patches, state_of
from compress.errors import InputError
from compress.graph.recompute import Regions, recompute, regions_of

Graphs = dict[str, fx.Graph]
"""By mode: "eval" and "train"."""


class Rewritten:
    def __init__(self, model: nn.Module, graphs: Graphs) -> None:
        self.model, self.graphs = model, graphs
        self._functions: dict[str, Callable[..., Any]] = {}
        self._recomputed: Regions = ()

    @staticmethod
    def of(model: nn.Module) -> "Rewritten | None":
        forward = vars(model).get("forward")
        return forward if isinstance(forward, Rewritten) else None

    @staticmethod
    def install(model: nn.Module, graphs: Graphs, patches: Patches | None = None) -> None:
        state = state_of(model)
        state.patches = {mode: (state.patches or {}).get(mode, {}) | (patches or {}).get(mode, {}) for mode in graphs}
        state.replace_forward(model, Rewritten(model, graphs))

    def recompute_in(self, regions: Regions) -> None:
        self._recomputed, self._functions = regions, {}

    def __call__(self, x: Any, *more: Any, **options: Any) -> Any:
        if more or options:
            raise InputError(
                "this model now runs a graph that was traced with its first argument alone. Pass only that."
            )
        mode = "train" if self.model.training else "eval"
        if mode not in self._functions:
            self.prepare()
        return self._functions[mode](self.model, x)

    # torch.export reads these from `forward`.
    __code__, __signature__ = __call__.__code__, inspect.signature(lambda x: x)

    def prepare(self) -> None:
        """Generate the code now, which torch.compile and the exporter could not do while they trace."""
        for mode, graph in self.graphs.items():
            graph = _with_forward_hooks(copy_graph(graph))
            if mode == "train" and self._recomputed:
                _outline_recomputed(graph, regions_of(graph, self._recomputed), self.model)
            self._functions[mode] = _as_function(graph)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rewritten":
        # Installed graphs are never edited, so copies share them.
        return Rewritten(copy.deepcopy(self.model, memo), self.graphs)

    def __reduce__(self) -> Any:
        raise TypeError(
            "a model whose graph was rewritten can't be pickled whole. Use compress.save(model, example, path) and "
            "compress.load(path, model=a_new_instance)."
        )


def copy_graph(graph: fx.Graph) -> fx.Graph:
    duplicate = fx.Graph()
    nodes: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        nodes[node] = duplicate.node_copy(node, nodes.__getitem__)
    return duplicate


def _as_function(graph: fx.Graph) -> Callable[..., Any]:
    code = graph.python_code(root_module="self")
    namespace = dict(code.globals)
    exec(compile(code.src, "<rewritten forward>", "exec"), namespace)
    function: Callable[..., Any] = namespace["forward"]
    return function


def _run_forward_hooks(module: nn.Module, output: Any) -> Any:
    for hook in forward_hooks(module).values():
        replaced = hook(module, (), output)
        output = output if replaced is None else replaced
    return output


def _with_forward_hooks(graph: fx.Graph) -> fx.Graph:
    """The graph is flat, so it calls the forward hooks of the modules that it has absorbed."""
    for node in list(graph.nodes):
        for path in reversed(node.meta.get("ends", ())):
            users = list(node.users)
            with graph.inserting_before(node.next):
                module = graph.create_node("get_attr", path)
                hooked = graph.call_function(_run_forward_hooks, (module, node))
            module.meta["scopes"] = hooked.meta["scopes"] = node.meta.get("scopes", ())
            for user in users:
                user.replace_input_with(node, hooked)
    return graph


def _outline_recomputed(graph: fx.Graph, regions: list[list[fx.Node]], model: nn.Module) -> None:
    for region in regions:
        members = set(region)
        inputs = list(
            dict.fromkeys(source for node in region for source in node.all_input_nodes if source not in members)
        )
        outputs = [node for node in region if not members.issuperset(node.users)]
        inner = fx.Graph()
        nodes = {source: inner.placeholder(f"input_{index}") for index, source in enumerate(inputs)}
        for source in inputs:
            if any(_overwrites_input(user, model) for user in members.intersection(source.users)):
                nodes[source] = inner.call_method("clone", (nodes[source],))  # the second pass needs the original
        for node in region:
            nodes[node] = inner.node_copy(node, nodes.__getitem__)
        inner.output(tuple(nodes[node] for node in outputs))
        with graph.inserting_before(region[-1].next):
            call = graph.call_function(_recomputing(partial(_as_function(inner), model), model), tuple(inputs))
            for index, node in enumerate(outputs):
                result = graph.call_function(operator.getitem, (call, index))
                node.replace_all_uses_with(result, lambda user, members=members: user not in members)  # type: ignore[misc]
        for node in reversed(region):
            graph.erase_node(node)


def _overwrites_input(node: fx.Node, model: nn.Module) -> bool:
    if node.op == "call_module":
        return bool(getattr(model.get_submodule(str(node.target)), "inplace", False))
    return bool(node.kwargs.get("inplace")) or getattr(node.target, "__name__", str(node.target)).endswith("_")


def _recomputing(function: Callable[..., Any], model: nn.Module) -> Callable[..., Any]:
    def recomputed(*inputs: Any) -> Any:
        return recompute(function, model, *inputs)

    return recomputed
