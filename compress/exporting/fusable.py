"""Passes that rewrite a quantized graph into patterns that ONNX Runtime runs with the intended kernels."""

from typing import Any

import numpy as np
import onnx_ir as ir

from compress.exporting.passes import Rewrite, constant_of, insert, producer, sole_reader

_MOVES = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Flatten")


class KeepFloatLayers(Rewrite):
    """Keeps a float layer in float by putting a Sum of one operand before it.

    ONNX Runtime would otherwise quantize a float layer that follows a DequantizeLinear.
    """

    def rewrite(self, node: ir.Node) -> None:
        if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul") or producer(
            node.inputs[1], "DequantizeLinear"
        ):
            return
        source = node.inputs[0]
        while move := producer(source, *_MOVES):
            source = move.inputs[0]
        if producer(source, "DequantizeLinear"):
            node.replace_input_with(0, insert(node, "Sum", node.inputs[0]))


class IntegerGates(Rewrite):
    """Rewrites quantized HardSigmoid and HardSwish with Add, which has an integer kernel.

    hardsigmoid(x) = clip(x + 3, 0, 6) / 6. Quantizing the sum clips it, and dequantizing at a sixth of the scale
    divides it.
    """

    def rewrite(self, node: ir.Node) -> None:
        is_swish = node.op_type == "HardSwish"
        if not (
            is_swish or (node.op_type == "HardSigmoid" and np.isclose(node.attributes.get_float("alpha", 0.2), 1 / 6))
        ):
            return
        source, result = producer(node.inputs[0], "DequantizeLinear"), sole_reader(node, "QuantizeLinear")
        if not (source and result):
            return
        kind = constant_of(result.inputs[2]).dtype
        lowest = np.array(np.iinfo(kind).min, kind)
        if not is_swish and constant_of(result.inputs[2]) != lowest:
            return
        scale = np.float32(1 / 255) if is_swish else constant_of(result.inputs[1])
        if 255 * scale > 1.0001:  # The sum would saturate above 6, and the gate would rise above 1.
            return
        three = insert(node, "DequantizeLinear", lowest + kind.type(1), np.float32(3), lowest)
        shifted = insert(node, "Add", node.inputs[0], three)
        if is_swish:
            gate = insert(
                node, "DequantizeLinear", insert(node, "QuantizeLinear", shifted, 6 * scale, lowest), scale, lowest
            )
            result.replace_input_with(0, insert(node, "Mul", node.inputs[0], gate))
        else:
            result.outputs[0].replace_all_uses_with(insert(node, "QuantizeLinear", shifted, 6 * scale, lowest))


class AttendOverTokens(Rewrite):
    """Passes (batch, tokens, width) tensors to Attention, which splits the heads itself and so saves copies."""

    def rewrite(self, node: ir.Node) -> None:
        if node.op_type != "Attention" or not all(
            splits := [self._split_into_heads(value) for value in node.inputs[:3]]
        ):
            return
        if any(value is not None and _is_returned(value) for value in node.inputs[1:3]):
            return  # These keys and values go into a cache, and will be read from there.
        heads = [value.shape[1] if value and value.shape else None for value in node.inputs[:2]]
        joined = node
        while (reshape := sole_reader(joined, "Reshape")) and reshape.outputs[0].shape == node.outputs[0].shape:
            joined = reshape
        turned = sole_reader(joined, "Transpose")
        merged = sole_reader(turned, "Reshape") if turned and _swaps_heads(turned) else None
        if merged and _splits_width(merged.outputs[0], merged.inputs[0]) and all(isinstance(n, int) for n in heads):
            options = {name: option.value for name, option in node.attributes.items()}
            options |= {"q_num_heads": heads[0], "kv_num_heads": heads[1]}
            inputs = [*(split.inputs[0] for split in splits), *node.inputs[3:]]
            merged.outputs[0].replace_all_uses_with(insert(node, "Attention", *inputs, **options))

    @staticmethod
    def _split_into_heads(value: ir.Value | None) -> Any:
        turned = producer(value, "Transpose")
        split = producer(turned.inputs[0], "Reshape") if turned and _swaps_heads(turned) else None
        return split if split and _splits_width(split.inputs[0], split.outputs[0]) else None


class MaskEachQuery(Rewrite):
    """Expands an attention mask to one row per query, as ONNX Runtime requires. torch lets all queries share a row."""

    def rewrite(self, node: ir.Node) -> None:
        mask = node.inputs[3] if node.op_type == "Attention" and len(node.inputs) > 3 else None
        if mask is not None and mask.shape is not None and mask.shape[-2:-1] in ((), (1,)):
            queries = insert(node, "Shape", node.inputs[0], start=-2, end=-1)
            rows = insert(node, "Concat", queries, np.ones(1, np.int64), axis=0)
            node.replace_input_with(3, insert(node, "Expand", mask, rows))


def _is_returned(value: ir.Value) -> bool:
    return value.is_graph_output() or any(reader.outputs[0].is_graph_output() for reader in value.consumers())


def _splits_width(tokens: ir.Value, heads: ir.Value) -> bool:
    return tokens.shape is not None and heads.shape is not None and tokens.shape[:-1] == heads.shape[:2]


def _swaps_heads(transpose: ir.Node) -> bool:
    return list(transpose.attributes.get_ints("perm", ())) == [0, 2, 1, 3]


class NarrowGroups(Rewrite):
    """Stores grouped weights as INT4 if they fit, a type that torch can't export.

    MatMulNBits runs with the bit width that the weights are stored in.
    """

    def rewrite(self, node: ir.Node) -> None:
        if node.op_type == "DequantizeLinear" and "block_size" in node.attributes:
            stored = [value for value in node.inputs[::2] if value is not None and value.dtype == ir.DataType.INT8]
            if all(constant_of(value).min() >= -8 and constant_of(value).max() <= 7 for value in stored):
                for value in stored:
                    value.const_value = ir.tensor(constant_of(value).astype(ir.DataType.INT4.numpy()))
                    value.dtype = ir.DataType.INT4


class ShareTiedTables(Rewrite):
    """Makes a tied embedding read the output layer's matrix, transposed at load time, so that it is stored once."""

    def rewrite(self, node: ir.Node) -> None:
        table = constant_of(node.inputs[0]) if node.op_type == "Gather" else None
        if table is None or table.ndim != 2 or node.graph is None:
            return
        for other in node.graph.initializers.values():
            if other is not node.inputs[0] and (values := constant_of(other)).size == table.size > 1:
                values = values.astype(table.dtype, copy=False) if other.dtype == ir.DataType.INT4 else values
                turned = values.shape != table.shape or not np.array_equal(values, table)
                if (
                    values.dtype == table.dtype
                    and (not turned or np.array_equal(values.T.reshape(-1, table.shape[1]), table))
                    and other.uses()
                ):
                    shared = (
                        other if other.dtype != ir.DataType.INT4 else insert(node, "Cast", other, to=ir.DataType.INT8)
                    )
                    shared = insert(node, "Transpose", shared) if turned and values.ndim == 2 else shared
                    node.replace_input_with(
                        0, insert(node, "Reshape", shared, np.array(table.shape)) if values.ndim < 2 else shared
                    )
                    return
