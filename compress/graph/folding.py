"""Finding the batch norms and ReLUs that can be folded into the layer before them."""

from collections import Counter

from torch import Tensor, fx, nn

from compress.core.modules import tensor_at
from compress.core.norms import batch_norm_gain
from compress.graph.node_facts import facts_of, key_of
from compress.graph.operators import (
    argument,
    operator_name,
    operator_of,
    shape_of,
    source_of,
    tensor_names,
    weight_name,
)
from compress.graph.rewritten import Graphs


def readers(node: fx.Node, model: nn.Module) -> list[fx.Node]:
    """Return the users of a value, except those that only ask for its shape."""
    return [user for user in node.users if operator_of(user, model).kind != "size"]


def is_identity(node: fx.Node, model: nn.Module) -> bool:
    """Return whether the node is an identity in evaluation mode, as dropout is."""
    operator = operator_of(node, model)
    return operator.kind == "pointwise" and operator.keeps_grid and operator_name(node, model) != "relu"


def weight_uses(graph: fx.Graph, model: nn.Module) -> Counter[int]:
    """Count how often the graph uses each weight, by the tensor's `id`."""
    names = [(tensor_names(node, model) or {}).get("weight") for node in graph.nodes]
    # A weight may also be read directly, as a tied decoder reads the encoder's.
    names += [
        str(node.target)
        for node in graph.nodes
        if node.op == "get_attr" and any(tensor_names(user, model) is None for user in readers(node, model))
    ]
    return Counter(id(tensor_at(model, name)) for name in names if name)


def foldable_norms(graphs: Graphs, model: nn.Module) -> dict[str, str]:
    """Map each layer's key to its batch norm's key, wherever folding leaves the float result unchanged."""
    in_evaluation, in_training = (_foldable(graphs[mode], model) for mode in ("eval", "train"))
    return {layer: norm for layer, norm in in_evaluation.items() if in_training.get(layer) == norm}


def _foldable(graph: fx.Graph, model: nn.Module) -> dict[str, str]:
    uses, found = weight_uses(graph, model), {}
    for norm in graph.nodes:
        if operator_of(norm, model).kind != "batch_norm" or "running_var" not in (tensor_names(norm, model) or {}):
            continue
        layer = source_of(norm)
        if name := weight_name(layer, model, ("conv", "transposed_conv", "linear")):
            weight = tensor_at(model, name)
            same_axis = len(shape_of(layer) or ()) == weight.ndim
            if same_axis and readers(layer, model) == [norm] and uses[id(weight)] == 1:
                found[key_of(layer)] = key_of(norm)
    return found


def node_tensors(node: fx.Node, model: nn.Module) -> dict[str, Tensor]:
    """Return the stored tensors that a layer or a norm reads, by their roles, such as `weight`."""
    return {role: tensor_at(model, name) for role, name in (tensor_names(node, model) or {}).items()}


def gain_of_norm(norm: fx.Node, model: nn.Module) -> Tensor:
    """Return the factor that a batch norm's node applies to each channel in evaluation."""
    tensors = node_tensors(norm, model)
    return batch_norm_gain(tensors.get("weight"), tensors["running_var"], argument(norm, model, 7, "eps", 1e-5))


def through_relu(node: fx.Node, model: nn.Module) -> fx.Node:
    """Return the ReLU that is this value's only reader, skipping identities, or else the value itself."""
    current = node
    while len(users := readers(current, model)) == 1:
        current = users[0]
        if operator_name(current, model) in ("relu", "relu6") and operator_of(current, model).kind == "pointwise":
            return current
        if not is_identity(current, model):
            break
    return node


def by_key(graph: fx.Graph) -> dict[str, fx.Node]:
    return {key_of(node): node for node in graph.nodes if "key" in facts_of(node)}


def shortcut_beside(node: fx.Node, model: nn.Module, end: fx.Node | None = None) -> fx.Node | None:
    """Return the earlier value that a layer's output is added to. `end` is a batch norm that follows the layer."""
    end = end or node
    while len(users := readers(end, model)) == 1 and is_identity(users[0], model):
        end = users[0]
    others = [other for user in users for other in user.all_input_nodes if other is not end]
    is_sum = len(users) == len(others) == 1 and operator_name(users[0], model) in ("add", "iadd")
    fits = is_sum and others[0] < node and others[0].op != "get_attr" and shape_of(others[0]) == shape_of(node)
    return others[0] if fits else None
