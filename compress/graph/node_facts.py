"""What capturing records about each node of a graph. It is kept in `node.meta`, which torch.fx copies with the node."""

from typing import Any, TypedDict, cast

from torch import fx


class NodeFacts(TypedDict, total=False):
    value: Any
    """The node's value on the example, with a meta tensor (a shape and a dtype) in place of each tensor."""
    scopes: tuple[str, ...]
    """The paths of the modules that were running, from the outermost to the innermost."""
    key: str
    """A name that is the same in every trace, such as `layer1.0:add#1`. Nodes that are added later have none."""
    is_layer: bool
    """Whether the node was a convolution or a linear layer when it was traced."""
    ends: list[str]
    """The paths of the inlined modules that return this value."""
    opaque: str | None
    """For a module that runs its own code, why it was not traced."""
    is_written_through: bool
    """Whether the value is a view that the model's code writes into."""
    converted_at: object
    """For a guard, the Python instruction that asked for the number."""
    edited: bool
    """Whether the node differs from the model's code, so that the graph must run in place of that code."""
    kind: str
    """For a quantizer's node, the kind of operator that it stands for."""
    part: Any
    """On an output node, the `Part` that it ends."""
    opaque_modules: dict[str, str]
    """On the graph's first node, the reason for each module that was not traced, by its path."""


def facts_of(node: fx.Node) -> NodeFacts:
    return cast(NodeFacts, node.meta)


def key_of(node: fx.Node) -> str:
    """Return the node's key, or an empty string if it was added after capturing."""
    return facts_of(node).get("key", "")
