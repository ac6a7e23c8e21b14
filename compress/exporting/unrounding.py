"""A quantized file without the rounding of its activations. No rounding can flip then, so it can be checked tightly."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from compress.exporting.passes import Rewrite, constant_of, insert, producer


class _Unround(Rewrite):
    def rewrite(self, node: ir.Node) -> None:
        if node.op_type == "DequantizeLinear" and (rounding := producer(node.inputs[0], "QuantizeLinear")):
            value = rounding.inputs[0]
            if constant_of(rounding.inputs[1]) != constant_of(node.inputs[1]):  # a hard-sigmoid, which saturates
                value = insert(node, "Div", insert(node, "Clip", value, np.float32(0), np.float32(6)), np.float32(6))
            node.outputs[0].replace_all_uses_with(value, replace_graph_outputs=True)
        elif node.op_type == "MatMulInteger" and (rounding := producer(node.inputs[0], "DynamicQuantizeLinear")):
            weight, *zero_point = (insert(node, "Cast", each, to=ir.DataType.FLOAT) for each in node.inputs[1::2])
            weight = insert(node, "Sub", weight, *zero_point) if zero_point else weight
            node.outputs[0].replace_all_uses_with(insert(node, "MatMul", rounding.inputs[0], weight))
            rounding.outputs[1].replace_all_uses_with(insert(rounding, "Identity", np.float32(1)))


def without_activation_rounding(content: bytes) -> bytes:
    passes = ir.passes.Sequential(_Unround(), common.RemoveUnusedNodesPass(), common.NameFixPass())
    return bytes(ir.to_proto(passes(ir.from_proto(onnx.load_from_string(content))).model).SerializeToString())
