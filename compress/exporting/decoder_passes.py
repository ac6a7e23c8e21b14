"""Passes that remove the copies and the small operators which would cost a decoder time at every step."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx_ir as ir

from compress.exporting.packed_layers import RUNTIME_DOMAIN
from compress.exporting.passes import Rewrite, constant_of, insert, producer

_SKIP_NORM = "SkipSimplifiedLayerNormalization"


def has_fused_attention(decoder: ir.Model) -> bool:
    return any(node.op_type == "GroupQueryAttention" for node in decoder.graph)


class DropIdleReshapes(Rewrite):
    """Removes chains of Reshape that end in the shape that they began with.

    They arise where heads are split off and joined again between operators that take all heads of a token together.
    """

    def rewrite(self, node: ir.Node) -> None:
        if node.op_type != "Reshape" or (result := node.outputs[0]).is_graph_output() or result.shape is None:
            return
        source = node.inputs[0]
        while source is not None and source.shape != result.shape and (earlier := producer(source, "Reshape")):
            source = earlier.inputs[0]
        if source is not None and source.shape == result.shape and not any(map(_is_unknown, result.shape)):
            result.replace_all_uses_with(source)


def _is_unknown(size: Any) -> bool:
    return not isinstance(size, int) and size.value is None


class MergeProjections(ir.passes.InPlacePass):
    """Merges layers that read the same value, such as q, k and v, into one MatMulNBits, which quantizes it once."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        siblings: dict[Any, list[ir.Node]] = defaultdict(list)
        for node in model.graph:
            if node.op_type == "MatMulNBits":
                layout = [node.attributes.get_int(name) for name in ("bits", "block_size")]
                siblings[node.inputs[0], *layout, *(value is None for value in node.inputs)].append(node)
        for nodes in siblings.values():
            if len(nodes) > 1:
                self._merge(nodes)
        return ir.passes.PassResult(model, modified=True)

    @staticmethod
    def _merge(nodes: list[ir.Node]) -> None:
        first, sizes = nodes[0], [node.attributes["N"].as_int() for node in nodes]
        operands = zip(*(node.inputs[1:] for node in nodes), strict=True)
        joined = [None if each[0] is None else np.concatenate(list(map(constant_of, each))) for each in operands]
        attributes = {name: each.value for name, each in first.attributes.items()} | {"N": sum(sizes)}
        product = insert(first, "MatMulNBits", first.inputs[0], *joined, **attributes)
        split = producer(insert(first, "Split", product, np.array(sizes), axis=-1), "Split")
        producer(product, "MatMulNBits").domain = RUNTIME_DOMAIN
        split.resize_outputs(len(nodes))
        for node, part in zip(nodes, split.outputs, strict=True):
            part.name, node.outputs[0].name = node.outputs[0].name, None
            part.shape = node.outputs[0].shape
            node.outputs[0].replace_all_uses_with(part)


class FuseResidualNorms(Rewrite):
    """Fuses a residual sum and the RMS norm after it into ONNX Runtime's SkipSimplifiedLayerNormalization."""

    def rewrite(self, node: ir.Node) -> None:
        total = producer(node.inputs[0], "Add") if node.op_type == "RMSNormalization" else None
        if total is None or node.attributes.get_int("axis", -1) != -1 or node.outputs[0].is_graph_output():
            return
        shape = total.outputs[0].shape
        if shape is None or len(shape) != 3 or any(each.shape != shape for each in total.inputs):
            return
        if constant_of(node.inputs[1]) is None or total.outputs[0].is_graph_output():
            return
        epsilon = node.attributes.get_float("epsilon", 1e-5)
        normalized = insert(total, _SKIP_NORM, *total.inputs, constant_of(node.inputs[1]), epsilon=epsilon)
        fused = producer(normalized, _SKIP_NORM)
        fused.domain = RUNTIME_DOMAIN
        fused.resize_outputs(4)
        fused.outputs[1].name = fused.outputs[2].name = ""  # These are statistics for training.
        for old, new in ((node.outputs[0], normalized), (total.outputs[0], fused.outputs[3])):
            new.name, new.shape, old.name = old.name, old.shape, None
            old.replace_all_uses_with(new)
