"""Finding a model's coupled channels from its graphs."""

from collections.abc import Callable

from torch import fx, nn

from compress.graph import layer_rules, shape_rules
from compress.graph.capture import opaque_modules
from compress.graph.coupling import Coupling
from compress.graph.flow import Channels, Flow, Value
from compress.graph.node_facts import facts_of, key_of
from compress.graph.operators import operator_of
from compress.graph.rewritten import Graphs

_RULES: dict[str, Callable[[Flow, fx.Node], Value]] = {
    "placeholder": lambda flow, node: None,
    "size": lambda flow, node: None,
    "get_attr": layer_rules.stored_tensor,
    "conv": layer_rules.weighted_layer,
    "transposed_conv": layer_rules.weighted_layer,
    "linear": layer_rules.weighted_layer,
    "embedding": layer_rules.embedding,
    "batch_norm": layer_rules.per_channel_layer,
    "instance_norm": layer_rules.per_channel_layer,
    "prelu": layer_rules.per_channel_layer,
    "layer_norm": layer_rules.layer_norm,
    "mixing_norm": layer_rules.mixing_norm,
    "pointwise": layer_rules.pointwise,
    "sum": layer_rules.broadcast,
    "product": layer_rules.broadcast,
    "broadcast": layer_rules.broadcast,
    "matmul": layer_rules.matmul,
    "spatial": layer_rules.spatial,
    "resample": layer_rules.spatial,
    "pad": layer_rules.spatial,
    "reduce": layer_rules.reduce,
    "along": layer_rules.reduce,
    "glu": layer_rules.glu,
    "reshape": shape_rules.reshape,
    "expand": shape_rules.expand,
    "permute": shape_rules.permute,
    "cat": shape_rules.cat,
    "stack": shape_rules.stack,
    "split": shape_rules.split,
    "unbind": shape_rules.unbind,
    "index": shape_rules.index,
    "channel_shuffle": shape_rules.channel_shuffle,
    "pixel_shuffle": shape_rules.pixel_shuffle,
}


def find_coupling(model: nn.Module, graphs: Graphs) -> Coupling:
    """Find the channels that must be removed together.

    Both graphs are walked, because a head that runs only in training couples channels too.
    """
    coupling = Coupling()
    flow = Flow(model, coupling, opaque_modules(graphs))
    for flow.mode, graph in graphs.items():
        for node in graph.nodes:
            rule = _RULES.get(operator_of(node, model).kind, layer_rules.unknown)
            value = rule(flow, node) if node.all_input_nodes or node.op == "get_attr" else None
            if isinstance(value, Channels) and len(value.labels) < 2:
                # A single channel broadcasts like a scalar, and can't be removed anyway.
                coupling.pin(value.labels, "it has a single channel")
                value = None
            flow.values[node] = value
            if isinstance(value, Channels) and flow.mode == "eval" and "key" in facts_of(node):
                coupling.activations[key_of(node)] = (value.dim, value.labels)
    for slot in coupling.slots.values():
        if slot.tensor in flow.frozen:
            coupling.pin(slot.labels, flow.frozen[slot.tensor])
    return coupling
