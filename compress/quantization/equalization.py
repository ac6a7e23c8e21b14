"""Cross-layer equalization, after "Data-Free Quantization" (Nagel 2019).

A channel can be scaled in the layer that writes it and scaled back in the layers that read it, if only ReLUs, sums and
pools lie between. That evens out the ranges of channels that share a quantizer, and leaves the float result unchanged.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx, nn

from compress.core.modules import tensor_at
from compress.core.placement import Placement
from compress.graph.folding import by_key, foldable_norms, gain_of_norm, node_tensors, readers, weight_uses
from compress.graph.node_facts import key_of
from compress.graph.operators import argument, layer_type, operator_of, shape_of, source_of, weight_name
from compress.graph.rewritten import Graphs

# Activations are equalized only partly, because a channel that was small in calibration is clipped if other inputs make
# it large.
_GENTLY = (0.25, 4.0)  # the exponent, and the largest factor
# Filters that share one weight scale are equalized fully, since uneven ranges cost them far more than that clipping.
_FULLY = (0.5, 30.0)


@dataclass
class _Stream:
    """Values that share their channels, with the layers that write and read them."""

    values: list[fx.Node] = field(default_factory=list)
    writers: list[fx.Node] = field(default_factory=list)
    readers: list[fx.Node] = field(default_factory=list)


@torch.no_grad()
def equalize(model: nn.Module, graphs: Graphs, placement: Placement, peaks: Mapping[str, Tensor]) -> None:
    """Rescale the weights in place to even out the channels' ranges. `peaks` has each channel's largest activation."""
    smoothed = {key for key, entry in placement["layers"].items() if entry.get("smoothed")}
    shared_scale = {entry["norm"] or key for key, entry in placement["layers"].items() if not entry["per_channel"]}
    for stream in _streams(model, graphs):
        spans = [peaks[key_of(node)] for node in stream.values if key_of(node) in peaks]
        if not smoothed.isdisjoint(map(key_of, stream.readers)):
            continue
        rows = [_written_range(model, node) for node in stream.writers if key_of(node) in shared_scale]
        spans, (exponent, largest) = spans + rows, _FULLY if rows else _GENTLY
        if spans and (span := torch.stack([s / s.max().clamp_min(1e-20) for s in spans]).amax(0)).isfinite().all():
            _rescale(model, stream, span.clamp_min(1e-20).pow(-exponent).clamp(max=largest))


def _streams(model: nn.Module, graphs: Graphs) -> list[_Stream]:
    """Return the streams that can be rescaled without changing the model's outputs."""
    uses, in_training = weight_uses(graphs["train"], model), by_key(graphs["train"])

    def is_own_layer(node: fx.Node, *kinds: str) -> bool:
        if not (name := weight_name(node, model, kinds)) or uses[id(weight := tensor_at(model, name))] != 1:
            return False
        if (layer := layer_type(node, model)) and layer.output_axis:
            return False
        return weight.ndim in (1, len(shape_of(node) or ()))  # so that the channels are axis 1

    def passes(node: fx.Node) -> bool:
        operator, after = operator_of(node, model), shape_of(node)
        operands = node.args if operator.kind == "sum" else node.all_input_nodes[:1]
        same = after is not None and all((shape_of(operand) or ())[:2] == after[:2] for operand in operands)
        return operator.scales and operator.kind != "permute" and same

    streams, seen = [], set(foldable_norms(graphs, model))
    for start in by_key(graphs["eval"]).values():
        if key_of(start) in seen or not is_own_layer(start, "conv", "linear", "batch_norm"):
            continue
        stream, closed = _Stream([start]), True
        for node in stream.values:  # grows as it is walked
            seen.add(key_of(node))
            users, twin = readers(node, model), in_training.get(key_of(node))
            closed &= twin is not None and len(readers(twin, model)) == len(users)
            neighbours = [user for user in users if passes(user)]
            stream.readers += [user for user in users if is_own_layer(user, "conv", "linear")]
            closed &= all(user in neighbours or user in stream.readers for user in users)
            if passes(node):
                neighbours += [source for source in node.all_input_nodes if shape_of(source) is not None]
            else:
                stream.writers.append(node)
                closed &= is_own_layer(node, "conv", "linear", "batch_norm")
            stream.values += [other for other in dict.fromkeys(neighbours) if other not in stream.values]
        if closed and stream.readers:
            streams.append(stream)
    return streams


def _written_range(model: nn.Module, writer: fx.Node) -> Tensor:
    """Return the largest absolute weight of each filter, with the batch norm folded in."""
    tensors = node_tensors(writer, model)
    if "running_var" not in tensors:
        return tensors["weight"].flatten(1).abs().amax(1)
    return _written_range(model, source_of(writer)) * gain_of_norm(writer, model).abs()


def _rescale(model: nn.Module, stream: _Stream, factors: Tensor) -> None:
    for writer in stream.writers:
        for role, tensor in node_tensors(writer, model).items():
            if role in ("weight", "bias"):
                tensor.mul_(factors.view(-1, *[1] * (tensor.ndim - 1)))
    for reader in stream.readers:
        weight = node_tensors(reader, model)["weight"]
        groups = argument(reader, model, 6, "groups", 1)
        columns = factors.view(groups, -1).repeat_interleave(len(weight) // groups, 0)
        weight.div_(columns.view(*columns.shape, *[1] * (weight.ndim - 2)))
