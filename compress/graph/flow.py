"""The state of one pass that propagates channel labels through a graph."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import fx, nn

from compress.core.modules import stored_tensors
from compress.graph.coupling import PINNED, Coupling, Flags, Labels, Role, WrittenSize
from compress.graph.node_facts import facts_of, key_of
from compress.graph.operators import argument, operator_name, shape_of, source_of


@dataclass(frozen=True)
class Channels:
    """The labels along one axis of a value."""

    dim: int
    labels: Labels
    stays_zero: bool = True
    """Whether a channel is zero here if its filters and affine terms are zero."""

    def at(self, dim: int) -> "Channels":
        return replace(self, dim=dim)


Value = Channels | list[Channels | None] | None


class Flow:
    """Holds the labels of each node visited so far, and lets the operators' rules record constraints in `coupling`."""

    def __init__(self, model: nn.Module, coupling: Coupling, opaque: dict[str, str]) -> None:
        self.model, self.coupling, self.opaque = model, coupling, opaque
        self.mode = "eval"
        self.values: dict[fx.Node, Value] = {}
        self.frozen: dict[str, str] = {}
        """Tensors that must keep their shape, each with the reason."""
        stored = stored_tensors(model)
        first_names = {id(tensor): name for name, tensor in reversed(stored.items())}
        self.canonical = {name: first_names[id(tensor)] for name, tensor in stored.items()}

    def channels(self, node: Any) -> Channels | None:
        value = self.values.get(node) if isinstance(node, fx.Node) else None
        return value if isinstance(value, Channels) else None

    def incoming(self, node: fx.Node) -> Channels | None:
        return self.channels(source_of(node))

    def argument(self, node: fx.Node, position: int, name: str, default: Any = None) -> Any:
        return argument(node, self.model, position, name, default)

    def labels_along(self, source: fx.Node, dim: int, user: fx.Node) -> Labels:
        """Return the labels of one axis. Labels on any other axis are pinned, as a value has only one labelled axis."""
        found = self.channels(source)
        if found and found.dim == dim:
            return found.labels
        self.pin([source], user, "works along another axis")
        return np.full(shape(source)[dim], PINNED)

    def attach(self, tensor: str, dim: int, role: Role, labels: Labels, parts: int = 1) -> None:
        if tensor in self.canonical:
            self.coupling.attach(self.canonical[tensor], dim, role, labels, parts)
        else:
            self.coupling.pin(labels, f"{tensor} is not in the state dict")

    def written_size(self, node: fx.Node, labels: Labels, patch: Callable[[Flags], list[Any]]) -> None:
        """Record that the node has a hard-coded size, which must be patched when these channels are removed."""
        self.coupling.literals.append(WrittenSize(self.mode, key_of(node), labels, patch))

    def reason(self, node: fx.Node, problem: str) -> str:
        """Return the message that tells the user why this node pins channels."""
        if node.op == "output" or isinstance(node.target, type):
            if not (path := facts_of(node)["scopes"][-1]):
                return "its channels are outputs of the model"
            why = next(
                (
                    reason
                    for outer, reason in reversed(self.opaque.items())
                    if f".{path}.".startswith(f".{outer}.") or not outer
                ),
                "it is called from there",
            )
            return f"its channels leave {path} for code that is not traced ({why})"
        scope = facts_of(node)["scopes"][-1]
        if node.op == "call_module":
            return f"{scope} ({type(self.model.get_submodule(scope)).__name__}) {problem}"
        return f"{operator_name(node, self.model)} in {scope or 'the top module'} {problem}"

    def pin(self, sources: Iterable[fx.Node], user: fx.Node, problem: str) -> None:
        for source in sources:
            value = self.values.get(source)
            for channels in value if isinstance(value, list) else [value]:
                if channels:
                    self.coupling.pin(channels.labels, self.reason(user, problem))

    def block(self, node: fx.Node, problem: str) -> Value:
        """Pin the channels of all of a node's inputs."""
        self.pin(node.all_input_nodes, node, problem)
        return None


def shape(node: Any) -> tuple[int, ...]:
    return shape_of(node) or ()
