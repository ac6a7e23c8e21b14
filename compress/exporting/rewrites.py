"""Passes that tidy an exported graph."""

import string
from itertools import count, product
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from compress.config.targets import Target
from compress.exporting.decoder_passes import DropIdleReshapes, FuseResidualNorms, MergeProjections, has_fused_attention
from compress.exporting.fusable import (
    AttendOverTokens,
    IntegerGates,
    KeepFloatLayers,
    MaskEachQuery,
    NarrowGroups,
    ShareTiedTables,
)
from compress.exporting.passes import Rewrite, constant_of
from compress.exporting.qdq import WIDEN


class RestoreGlobalPools(Rewrite):
    """Turns a ReduceMean over all spatial axes back into GlobalAveragePool, since ReduceMean has no integer kernel."""

    def rewrite(self, node: ir.Node) -> None:
        if node.op_type != "ReduceMean" or not node.attributes.get_int("keepdims", 1):
            return
        source, axes = node.inputs[0], constant_of(node.inputs[-1])
        rank = len(source.shape or ()) if source else 0
        if rank > 2 and axes is not None and sorted(axes.ravel() % rank) == list(range(2, rank)):
            node.op_type = "GlobalAveragePool"
            node.resize_inputs(1)
            node.attributes.clear()


class Widen(ir.passes.InPlacePass):
    """Replaces each `WIDEN` placeholder with a Cast to float."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        for node in model.graph.all_nodes():
            if (node.domain, node.op_type) == ("nncompress", WIDEN):
                node.domain, node.op_type = "", "Cast"
                node.attributes.add(ir.AttrInt64("to", ir.DataType.FLOAT))
        model.opset_imports.pop("nncompress", None)
        return ir.passes.PassResult(model, modified=True)


class DropNotes(Rewrite):
    """Removes the exporter's metadata, the shapes of inner values, and attributes that have their default values.

    The metadata holds local paths, and together these take more space than a small model's weights.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        annotated: list[Any] = [model, graph, *graph.inputs, *graph.initializers.values()]
        for item in annotated:
            item.metadata_props.clear()
        for node in graph.all_nodes():
            node.metadata_props.clear()
            for value in node.outputs:
                value.metadata_props.clear()
                if not value.is_graph_output():
                    value.type = value.shape = None
        model.producer_name, model.producer_version = "nncompress", None
        model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", graph.opset_imports[""])])
        return super().call(model)

    def rewrite(self, node: ir.Node) -> None:
        for name, option in onnx.defs.get_schema(node.op_type, self.opset).attributes.items():
            if (
                option.default_value.name
                and name in node.attributes
                and node.attributes[name].value == ir.serde.deserialize_attribute(option.default_value).value
            ):
                del node.attributes[name]


class ShortenNames(ir.passes.InPlacePass):
    """Gives inner values short names and removes the nodes' names, which outweigh the weights in a tiny model."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        values = [*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)]
        taken = {value.name for value in (*graph.inputs, *values)}
        short = ("".join(letters) for length in count(1) for letters in product(string.ascii_letters, repeat=length))
        for value in values:
            if value.name and not value.is_graph_output():
                value.name = next(name for name in short if name not in taken)
        for node in graph.all_nodes():
            node.name = None
        return ir.passes.PassResult(model, modified=True)


def tidy(model: ir.Model, target: Target, shares_weights: bool, has_cache: bool = False) -> ir.Model:
    # Each call of a shared layer, as in ALBERT, has been exported with its own copy of the integers.
    share_weights = [common.DeduplicateHashedInitializersPass()] if shares_weights else []
    for_runtime: list[Any] = [IntegerGates(), KeepFloatLayers(), AttendOverTokens()] if target.is_onnx_runtime else []
    if has_cache:
        for_runtime += [DropIdleReshapes(), MergeProjections()]
    if has_fused_attention(model):  # Such a file needs ONNX Runtime anyway.
        for_runtime.append(FuseResidualNorms())
    passes = [
        RestoreGlobalPools(),
        *for_runtime,
        MaskEachQuery(),
        NarrowGroups(),
        *share_weights,
        ShareTiedTables(),
        common.RemoveUnusedNodesPass(),
        Widen(),
        DropNotes(),
    ]
    return ir.passes.Sequential(*passes)(model).model
