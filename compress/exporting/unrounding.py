"""Copying a quantized file without its activation rounding. No rounding can flip then, so checks can be strict."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from compress.core.bundle import encoder_path, onnx_files
from compress.exporting.packed_layers import FLOAT_INPUTS
from compress.exporting.passes import Rewrite, constant_of, insert, producer
from compress.exporting.saving import Content


class _Unround(Rewrite):
    def rewrite(self, node: ir.Node) -> None:
        if node.op_type == "DequantizeLinear" and (rounding := producer(node.inputs[0], "QuantizeLinear")):
            if all(part is not None and not part.ndim for each in (rounding, node) for part in _grid_of(each)):
                node.outputs[0].replace_all_uses_with(_clipped(rounding, node), replace_graph_outputs=True)
        elif node.op_type == "MatMulInteger" and (rounding := producer(node.inputs[0], "DynamicQuantizeLinear")):
            weight, *zero_point = (insert(node, "Cast", each, to=ir.DataType.FLOAT) for each in node.inputs[1::2])
            weight = insert(node, "Sub", weight, *zero_point) if zero_point else weight
            node.outputs[0].replace_all_uses_with(insert(node, "MatMul", rounding.inputs[0], weight))
            rounding.outputs[1].replace_all_uses_with(insert(rounding, "Identity", np.float32(1)))


def _clipped(quantize: ir.Node, dequantize: ir.Node) -> ir.Value:
    """Compute what a QDQ pair does, apart from rounding, so that a wrong scale or zero point in either still shows."""
    (scale, zero_point), (read_scale, read_zero_point) = _grid_of(quantize), _grid_of(dequantize)
    limits = np.iinfo(zero_point.dtype)
    low, high = (np.float32((end - int(zero_point)) * scale) for end in (limits.min, limits.max))
    value = insert(dequantize, "Clip", quantize.inputs[0], low, high)
    if read_scale != scale:  # `IntegerGates` writes a hard-sigmoid this way.
        value = insert(dequantize, "Mul", value, np.float32(read_scale / scale))
    if read_zero_point != zero_point:
        value = insert(dequantize, "Add", value, np.float32((int(zero_point) - int(read_zero_point)) * read_scale))
    return value


def _grid_of(node: ir.Node) -> tuple[Any, Any]:
    scale, *zero_point = map(constant_of, node.inputs[1:])
    return scale, zero_point[0] if zero_point else np.uint8(0)


def without_activation_rounding(content: Content) -> Content:
    """Return a copy without activation rounding. On the disk it lies beside the file, and shares its external data."""
    if isinstance(content, bytes):
        return bytes(ir.to_proto(_unrounded(onnx.load_from_string(content))).SerializeToString())
    copy = content.with_suffix(".unrounded.onnx")
    for file in onnx_files(content):
        model = ir.to_proto(_unrounded(onnx.load(file, load_external_data=False), file.parent))
        (copy if file == content else encoder_path(copy)).write_bytes(model.SerializeToString())
    return copy


def _unrounded(proto: onnx.ModelProto, folder: Path | None = None) -> ir.Model:
    model = ir.from_proto(proto)
    if folder:
        ir.external_data.set_base_dir(model.graph, folder)
    for node in model.graph.all_nodes():
        if node.op_type == "MatMulNBits":
            node.attributes.add(ir.AttrInt64("accuracy_level", FLOAT_INPUTS))
    return ir.passes.Sequential(_Unround(), common.RemoveUnusedNodesPass(), common.NameFixPass())(model).model
