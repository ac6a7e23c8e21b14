"""Rules that propagate channel labels through layers and arithmetic."""

from dataclasses import replace
from operator import getitem

import numpy as np
import torch
from torch import Tensor, fx

from compress.core.modules import tensor_at
from compress.graph.coupling import Labels
from compress.graph.flow import Channels, Flow, Value, shape
from compress.graph.node_facts import facts_of
from compress.graph.operators import (
    layer_type,
    operator_name,
    operator_of,
    shape_of,
    source_of,
    tensor_names,
    weight_name,
)


def stored_tensor(flow: Flow, node: fx.Node) -> Value:
    """Label a stored vector that is used in arithmetic, such as a layer scale, so that it is cut with its channels."""
    name = str(node.target)
    uses = [user for user in node.users if operator_of(user, flow.model).kind != "size"]
    if name not in flow.canonical or not (uses := [user for user in uses if tensor_names(user, flow.model) is None]):
        return None
    long_axes = [dim for dim, size in enumerate(shape(node)) if size > 1]
    if len(shape(node)) == 2 and all(looks_up_rows(user) for user in uses):
        long_axes = [1]  # such as a bias for each attention head, by relative position
    if len(long_axes) != 1:
        flow.frozen[flow.canonical[name]] = flow.reason(uses[0], f"reads {name} directly")
        return None
    labels = flow.coupling.fresh(shape(node)[long_axes[0]])
    flow.attach(name, long_axes[0], "follower", labels)
    return Channels(long_axes[0], labels, stays_zero=False)


def looks_up_rows(node: fx.Node) -> bool:
    """Return whether the node indexes a tensor with a tensor of integers."""
    index = facts_of(node.args[1])["value"] if node.target is getitem and isinstance(node.args[1], fx.Node) else None
    return isinstance(index, Tensor) and index.dtype != torch.bool


def embedding(flow: Flow, node: fx.Node) -> Value:
    """Label an embedding's columns so that they are cut with their channels, unless another layer shares the weight."""
    name = weight_name(node, flow.model, ["embedding"])
    if name is None or list(flow.canonical.values()).count(flow.canonical[name]) > 1:
        return unknown(flow, node, "shares its weight")
    labels = flow.coupling.fresh(shape(node)[-1])
    flow.attach(name, 1, "follower", labels)
    return Channels(len(shape(node)) - 1, labels, stays_zero=False)


def weighted_layer(flow: Flow, node: fx.Node) -> Value:
    layer, names = layer_type(node, flow.model), tensor_names(node, flow.model)
    groups = flow.argument(node, 6, "groups", 1)
    if layer is None or names is None:
        return unknown(flow, node, "computes its weights")
    if layer.output_axis and groups > 1:
        return unknown(flow, node, "is a grouped transposed convolution")
    weight, source = tensor_at(flow.model, names["weight"]), source_of(node)
    dim = len(shape(source)) - (weight.ndim - 1)
    incoming = flow.labels_along(source, dim, node)
    if groups > 1 and groups == len(incoming):
        outgoing = np.repeat(incoming, len(weight) // groups)
        if node.op != "call_module":
            flow.written_size(node, incoming, lambda keep: ["groups", int(keep.sum())])
    else:
        outgoing = flow.coupling.fresh(weight.shape[layer.output_axis])
        flow.attach(names["weight"], layer.input_axis, "input", incoming, groups)
        if (found := flow.incoming(node)) and not found.stays_zero:
            flow.coupling.noisy.append(incoming)
        if groups > 1:
            flow.coupling.balances += [incoming.reshape(groups, -1), outgoing.reshape(groups, -1)]
    flow.attach(names["weight"], layer.output_axis, "filter", outgoing)
    if "bias" in names:
        flow.attach(names["bias"], 0, "affine", outgoing)
    return Channels(dim, outgoing)


def per_channel_layer(flow: Flow, node: fx.Node) -> Value:
    """Propagate labels through batch norm, instance norm or PReLU."""
    names, found = tensor_names(node, flow.model), flow.incoming(node)
    if names is None:
        return unknown(flow, node, "computes its weights")
    is_prelu = operator_of(node, flow.model).kind == "prelu"
    if is_prelu and tensor_at(flow.model, names["weight"]).numel() == 1:
        return found
    labels = flow.labels_along(source_of(node), 1, node)
    for role, name in names.items():
        flow.attach(name, 0, "affine" if role in ("weight", "bias") and not is_prelu else "follower", labels)
    return Channels(1, labels, stays_zero=bool(found and found.stays_zero) if is_prelu else "weight" in names)


def layer_norm(flow: Flow, node: fx.Node) -> Value:
    found, normalized = flow.incoming(node), flow.argument(node, 1, "normalized_shape")
    if found and found.dim < len(shape(node)) - np.size(normalized):
        flow.pin(node.all_input_nodes[1:], node, "averages over these channels")
        return replace(found, stays_zero=False)
    return mixing_norm(flow, node)


def mixing_norm(flow: Flow, node: fx.Node) -> Value:
    return unknown(flow, node, "averages over these channels")


def pointwise(flow: Flow, node: fx.Node) -> Value:
    found = flow.incoming(node)
    if any(shape(other) for other in node.all_input_nodes[1:]) and operator_name(node, flow.model).startswith("cl"):
        return broadcast(flow, node)  # clamp between tensors
    return found and replace(found, stays_zero=found.stays_zero and operator_of(node, flow.model).keeps_zero)


def broadcast(flow: Flow, node: fx.Node) -> Value:
    operands = [source for source in node.all_input_nodes if shape_of(source) is not None]
    joined = join_operands(flow, node, operands, len(shape(node)))
    stays_zero = [bool((found := flow.channels(given)) and found.stays_zero) for given in node.args]
    kind = operator_of(node, flow.model).kind
    if kind == "product":
        return joined and replace(joined, stays_zero=any(stays_zero))
    return joined and replace(joined, stays_zero=kind == "sum" and all(stays_zero))


def join_operands(flow: Flow, node: fx.Node, operands: list[fx.Node], rank: int) -> Channels | None:
    """Couple the channels of an elementwise operator's operands, which are aligned at their last axes."""
    labelled = [
        (found, found.dim + rank - len(shape(source))) for source in operands if (found := flow.channels(source))
    ]
    if not labelled:
        return None
    first, dim = labelled[0]
    if any(other_dim != dim for _, other_dim in labelled):
        flow.block(node, "mixes channels that lie along different axes")
        return None
    for source in operands:
        own_dim = dim - rank + len(shape(source))
        if found := flow.channels(source):
            flow.coupling.join(first.labels, found.labels)
        elif own_dim >= 0 and shape(source)[own_dim] > 1:
            flow.coupling.pin(first.labels, flow.reason(node, "combines them with channels of a fixed width"))
    return Channels(dim, first.labels, all(found.stays_zero for found, _ in labelled))


def matmul(flow: Flow, node: fx.Node) -> Value:
    """Propagate labels along the batch axes of a matrix product, which lets whole attention heads be removed."""
    operands = [source for source in node.all_input_nodes if shape_of(source) is not None]
    if any((found := flow.channels(source)) and found.dim >= len(shape(source)) - 2 for source in operands):
        return flow.block(node, "multiplies matrices along these channels")
    shared: list[fx.Node] = []
    if node.kwargs.get("enable_gqa"):  # a key/value head is removed with all the query heads that share it
        query, shared = operands[0], operands[1:3]
        for source in shared:
            heads, served = (flow.labels_along(each, len(shape(node)) - 3, node) for each in (source, query))
            flow.coupling.join(served.reshape(len(heads), -1), heads[:, None])
    joined = join_operands(flow, node, [source for source in operands if source not in shared], len(shape(node)))
    return joined and replace(joined, stays_zero=False)


def spatial(flow: Flow, node: fx.Node) -> Value:
    """Propagate labels through pooling, resampling and padding, which mix or extend only the trailing axes."""
    operator, found, rank = operator_of(node, flow.model), flow.incoming(node), len(shape(source_of(node)))
    if found is None:
        return None
    touched = {"resample": rank - 2, "spatial": operator.spatial}.get(operator.kind)
    if touched is None:
        amounts = flow.argument(node, 1, "padding" if node.op == "call_module" else "pad")
        touched = max(((index + 2) // 2 for index, amount in enumerate(amounts) if amount), default=0)
    if found.dim >= rank - touched or shape_of(node) is None:
        return flow.block(node, "works across these channels")
    return replace(found, stays_zero=found.stays_zero and operator.keeps_zero)


def reduce(flow: Flow, node: fx.Node) -> Value:
    """Propagate labels through a reduction or softmax over other axes. One over the channel axis pins them."""
    found, rank = flow.incoming(node), len(shape(source_of(node)))
    over = flow.argument(node, 1, "dim", None)
    over = flow.argument(node, 1, "axis", None) if over is None else over
    if len(node.args) > 1 and shape_of(node.args[1]) is not None:
        return broadcast(flow, node)  # torch.max(a, b)
    dims = [] if over is None else [dim % rank for dim in np.atleast_1d(over)]
    if found is None or not dims or found.dim in dims:
        return flow.block(node, "works across these channels")
    outputs = facts_of(node)["value"]
    kept_rank = (outputs[0] if isinstance(outputs, tuple) else outputs).ndim == rank
    dim = found.dim if kept_rank else found.dim - sum(int(other < found.dim) for other in dims)
    result = Channels(dim, found.labels, found.stays_zero and operator_of(node, flow.model).keeps_zero)
    return [result, result] if isinstance(outputs, tuple) else result


def glu(flow: Flow, node: fx.Node) -> Value:
    found = flow.incoming(node)
    if found is None or found.dim != flow.argument(node, 1, "dim", -1) % len(shape(node)):
        return found
    values: Labels
    values, gates = found.labels.reshape(2, -1)
    flow.coupling.join(values, gates)
    return replace(found, labels=values)


def unknown(flow: Flow, node: fx.Node, problem: str = "is not an operator whose channels are known") -> Value:
    """Pin the input channels of a node that no rule can handle, and keep the shapes of its stored tensors fixed."""
    if opaque := facts_of(node).get("opaque"):
        problem = f"can't be traced ({opaque})"
    if node.op == "call_module" and not opaque:  # what an opaque module calls has a graph of its own
        inside = [name for name in flow.canonical if name.startswith(f"{node.target}.")]
        flow.frozen.update({flow.canonical[name]: flow.reason(node, problem) for name in inside})
    for source in node.all_input_nodes:
        if source.op == "get_attr" and source.target in flow.canonical:
            flow.frozen[flow.canonical[str(source.target)]] = flow.reason(node, problem)
    return flow.block(node, problem)
