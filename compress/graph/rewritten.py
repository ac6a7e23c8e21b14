"""Running edited graphs in place of a model's own `forward`.

The model keeps its identity, class and parameter names, so optimizers, masks and checkpoints don't notice.
"""

import copy
import inspect
import operator
import re
from collections.abc import Callable
from functools import partial
from itertools import product
from keyword import iskeyword
from typing import Any, NamedTuple

from torch import fx, nn

from compress.core.state import Patches, state_of
from compress.graph.hooks import absorbed_modules, call_hooks, hooks_of
from compress.graph.node_facts import facts_of
from compress.graph.parts import Part, graph_of, parts_of, subgraph, tensors_for
from compress.graph.proxy import assigned
from compress.graph.recompute import Regions, recompute, regions_of

Graphs = dict[str, fx.Graph]
"""A model's graphs by mode, which is "eval" or "train"."""


class _Generated(NamedTuple):
    function: Callable[..., Any]
    part: Part
    absorbed: list[nn.Module]
    hooks: list[int]
    """The numbers of hooks that the `absorbed` modules had when the code was generated."""


class Rewritten:
    """Holds the graphs installed in a model, and generates and runs the code of the parts at `paths`."""

    def __init__(self, model: nn.Module, graphs: Graphs, paths: list[str]) -> None:
        self.model, self.graphs, self.paths = model, graphs, paths
        self._functions: dict[tuple[str, bool], _Generated] = {}
        self._recomputed: Regions = ()

    @staticmethod
    def of(model: nn.Module) -> "Rewritten | None":
        rewritten: Rewritten | None = state_of(model).rewritten
        return rewritten

    @staticmethod
    def install(model: nn.Module, graphs: Graphs, patches: Patches | None = None, everywhere: bool = False) -> None:
        """Replace the `forward` of each part that has an `edited` node by its graph, or of all parts if `everywhere`.

        The other parts keep their own code, which is not limited to calls like the traced one.
        """
        state, nodes = state_of(model), [parts_of(graph) for graph in graphs.values()]
        if everywhere:
            for path in nodes[0]:
                facts_of(nodes[0][path][-1])["edited"] = True
        if edited := [
            path for path in nodes[0] if any(facts_of(node).get("edited") for parts in nodes for node in parts[path])
        ]:
            state.patches = {
                mode: (state.patches or {}).get(mode, {}) | (patches or {}).get(mode, {}) for mode in graphs
            }
            state.rewritten = Rewritten(model, graphs, edited)
            for path in edited:
                state.replace_forward(model.get_submodule(path), partial(state.rewritten.run, path))

    @staticmethod
    def uninstall(model: nn.Module) -> None:
        state = state_of(model)
        if state.rewritten:
            for path in state.rewritten.paths:
                state.replace_forward(model.get_submodule(path), None)
        state.rewritten = state.patches = None

    def recompute_in(self, regions: Regions) -> None:
        self._recomputed, self._functions = regions, {}

    def run(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        module = self.model.get_submodule(path)
        generated = self._functions.get((path, module.training))
        if generated is None or generated.hooks != _hook_counts(generated.absorbed):
            generated = self._generate(path, module.training)
        return generated.function(self.model, *tensors_for(module, generated.part, args, kwargs))

    def prepare(self) -> None:
        """Generate the code now, which torch.compile and the exporter could not do while they trace."""
        for path, training in product(self.paths, (False, True)):
            self._generate(path, training)

    def _generate(self, path: str, training: bool) -> _Generated:
        graph = graph_of(parts_of(self.graphs["train" if training else "eval"])[path])
        absorbed = {inner: self.model.get_submodule(inner) for inner in absorbed_modules(graph)}
        for inner, module in absorbed.items():
            hooks = [hook for table in hooks_of(module) for hook in table.values()]
            if not all(map(_collects_attention_weights, hooks)):
                call_hooks(graph, inner, module)
        if training and self._recomputed:
            _outline_recomputed(graph, regions_of(graph, self._recomputed), self.model)
        modules, part = list(absorbed.values()), facts_of(graph.output_node())["part"]
        self._functions[path, training] = _Generated(as_function(graph), part, modules, _hook_counts(modules))
        return self._functions[path, training]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rewritten":
        # Installed graphs are never edited, so copies share them.
        duplicate = memo[id(self)] = Rewritten(self.model, self.graphs, self.paths)
        duplicate.model = copy.deepcopy(self.model, memo)
        return duplicate

    def __reduce__(self) -> Any:
        raise TypeError(
            "a model whose graph was rewritten can't be pickled whole. Use compress.save(model, example, path) and "
            "compress.load(path, model=a_new_instance)."
        )


def _collects_attention_weights(hook: Callable[..., Any]) -> bool:
    """Whether this is one of the hooks that transformers leaves on attention layers once hidden states were asked for.

    Such a hook acts only in a call with `output_attentions`, so a graph that was traced without that can skip it.
    """
    if not inspect.isfunction(hook) or hook.__module__ != "transformers.utils.output_capturing":
        return False
    return str(inspect.getclosurevars(hook).nonlocals.get("key")).endswith("attentions")


def _hook_counts(modules: list[nn.Module]) -> list[int]:
    return [len(table) for module in modules for table in hooks_of(module)]


def as_function(graph: fx.Graph) -> Callable[..., Any]:
    """Compile a graph into a Python function.

    Paths of modules and tensors that are not plain names are passed as data, so that they can't inject code.
    """
    for node in [node for node in graph.nodes if node.op in ("call_module", "get_attr")]:
        if not re.fullmatch(r"[\w.]+", path := str(node.target), re.ASCII) or any(map(iskeyword, path.split("."))):
            with graph.inserting_before(node):
                lookup = graph.create_node("get_attr", "get_submodule")
            node.op, node.target, node.args = (
                "call_function",
                _call if node.op == "call_module" else _fetch,
                (lookup, path, *node.args),
            )
    code = graph.python_code(root_module="self")
    namespace = dict(code.globals)
    exec(compile(code.src, "<rewritten forward>", "exec"), namespace)
    function: Callable[..., Any] = namespace["forward"]
    return function


def _outline_recomputed(graph: fx.Graph, regions: list[list[fx.Node]], model: nn.Module) -> None:
    """Replace each region of the graph by one call that runs it with activation checkpointing."""
    for region in regions:
        members = set(region)
        inputs = list(
            dict.fromkeys(source for node in region for source in node.all_input_nodes if source not in members)
        )
        outputs = [node for node in region if not members.issuperset(node.users)]
        inner = subgraph(inputs, region, outputs)
        for source in inner.find_nodes(op="placeholder"):
            if any(_overwrites_input(user, model) for user in source.users):
                with inner.inserting_after(source):
                    copied = inner.call_method("clone", (source,))  # the second pass needs the original
                source.replace_all_uses_with(copied, lambda user, copied=copied: user is not copied)
        with graph.inserting_before(region[-1].next):
            call = graph.call_function(_recomputing(partial(as_function(inner), model), model), tuple(inputs))
            for index, node in enumerate(outputs):
                result = graph.call_function(operator.getitem, (call, index))
                node.replace_all_uses_with(result, lambda user, members=members: user not in members)  # type: ignore[misc]
        for node in reversed(region):
            graph.erase_node(node)


def _overwrites_input(node: fx.Node, model: nn.Module) -> bool:
    if node.op == "call_module":
        return bool(getattr(model.get_submodule(str(node.target)), "inplace", False))
    return (
        bool(node.kwargs.get("inplace"))
        or node.target is assigned
        or getattr(node.target, "__name__", str(node.target)).endswith("_")
    )


def _recomputing(function: Callable[..., Any], model: nn.Module) -> Callable[..., Any]:
    def recomputed(*inputs: Any) -> Any:
        return recompute(function, model, *inputs)

    return recomputed


def _fetch(get_submodule: Callable[[str], nn.Module], path: str) -> Any:
    owner, _, name = path.rpartition(".")
    return getattr(get_submodule(owner), name)


def _call(get_submodule: Callable[[str], nn.Module], path: str, /, *args: Any, **kwargs: Any) -> Any:
    return get_submodule(path)(*args, **kwargs)
