"""Turning a float32 graph into float16, apart from its inputs, its outputs and what float16 can't hold.

float16 begins at the layers with weights, and spreads to the operators that read their results. Arithmetic that
depends on no weight, such as that on positions, stays in float32.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import DataType
from onnx_ir.passes.common import RemoveUnusedNodesPass

from compress.core.inputs import Inputs, resize_batch, split_batch
from compress.exporting.runtime import OnnxModel

KEPT_KEY = "float32_operators"
"""The metadata key that counts the operators which stay in float32 because of their values' range."""
_LARGEST = float(np.finfo(np.float16).max) / 4
"""A value may be at most this large on the calibration data, which leaves room for inputs that go further."""
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
"""A tensor whose values are all below this would lose precision in float16, as the epsilon of a norm would."""
_MASKING = 1e9
"""A constant at least this large is taken for an attention mask value."""
_LAYERS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Gather", "Einsum", "LSTM", "GRU", "RNN")
_SQUARES_INSIDE = ("ReduceL2", "ReduceSumSquare", "LpNormalization", "InstanceNormalization")
"""These operators square their inputs internally, so they may overflow in values that the graph does not show."""
_ENDS_MASKING = ("Softmax", "LogSoftmax", "Sigmoid", "Exp", *_LAYERS)
_INPUTS_AT_ONCE = 2
"""Calibration runs only this many inputs at a time, since all their activations are held in memory."""


def convert_to_float16(model: ir.Model, calibration: Iterable[Inputs]) -> dict[str, int]:
    """Convert the graph in place. Return how many operators of each type stay in float32 for their values' range."""
    converter = _Converter(model, _largest_values(model, calibration))
    for node in list(model.graph):
        converter.visit(node)
    RemoveUnusedNodesPass()(model)
    return dict(converter.kept)


def _largest_values(model: ir.Model, calibration: Iterable[Inputs]) -> dict[str, float]:
    """Return the largest finite magnitude of each float32 value of the graph, by its name."""
    proto = ir.to_proto(model)
    shown = {output.name for output in proto.graph.output}
    hidden = (name for node in proto.graph.node for name in node.output if name and name not in shown)
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in hidden)
    file, largest = OnnxModel(proto.SerializeToString()), dict[str, float]()

    def observe(values: Iterable[tuple[str, object]]) -> None:
        for name, value in values:
            if isinstance(value, np.ndarray) and value.dtype == np.float32:
                magnitude = float(np.abs(value).max(where=np.isfinite(value), initial=0))
                largest[name] = max(largest.get(name, 0), magnitude)

    observe((name, value.const_value.numpy()) for name, value in model.graph.initializers.items() if value.const_value)
    for batch in calibration:
        for piece in split_batch(batch, file.fixed_batch or _INPUTS_AT_ONCE):
            feed = file.feed(resize_batch(piece, file.fixed_batch) if file.fixed_batch else piece)
            observe([*feed.items(), *zip(file.output_names, file.session.run(None, feed), strict=True)])
    return largest


class _Converter:
    """Converts nodes to float16, in order. Their results are cast back to float32, and converted readers skip that."""

    def __init__(self, model: ir.Model, largest: dict[str, float]) -> None:
        self.graph, self.opset, self.largest = model.graph, model.opset_imports[""], largest
        self.kept: Counter[str] = Counter()
        self._halves: dict[ir.Value, ir.Value] = {}
        """The float16 form of each float32 value that has one."""
        self._computed_in_float16: set[ir.Value] = set()
        self._masks: set[ir.Value] = set()
        """The values that can hold a masking constant, even if the calibration data had nothing to mask."""

    def visit(self, node: ir.Node) -> None:
        floats = [value for value in node.inputs if value is not None and value.name in self.largest]
        if node.op_type not in _ENDS_MASKING and any(map(self._is_mask, floats)):
            self._masks.update(node.outputs)
        if node.domain or not self._is_reached(node, floats):
            return
        schema = onnx.defs.get_schema(node.op_type, self.opset)
        types = {each.type_param_str for each in schema.type_constraints if "tensor(float16)" in each.allowed_type_strs}
        inputs = {
            index: kind
            for index, value in enumerate(node.inputs)
            if value in floats and (kind := _type_at(schema.inputs, index)) in types
        }
        outputs = [
            value for index, value in enumerate(node.outputs) if _type_at(schema.outputs, index) in inputs.values()
        ]
        if not inputs or any(each.type == ir.AttributeType.GRAPH for each in node.attributes.values()):
            return
        if node.op_type in _SQUARES_INSIDE or not all(map(self._fits, [*floats, *outputs])):
            self.kept[node.op_type] += 1
            return
        for index in inputs:
            node.replace_input_with(index, self._half_of(node.inputs[index], node))
        for value in outputs:
            self._cast_back(value, node)

    def _is_reached(self, node: ir.Node, floats: list[ir.Value]) -> bool:
        if node.op_type in _LAYERS and any(map(_is_weight, floats)):
            return True
        if node.op_type.startswith("Sequence") or node.op_type.endswith("Sequence"):
            return False
        # A divisor in float32 may be a norm that only its epsilon keeps from zero.
        if node.op_type == "Div" and not (floats and (floats[-1].is_initializer() or floats[-1] in self._halves)):
            return False
        return any(value in self._computed_in_float16 for value in floats)

    def _is_mask(self, value: ir.Value) -> bool:
        return value in self._masks or (value.is_initializer() and self.largest[str(value.name)] >= _MASKING)

    def _fits(self, value: ir.Value) -> bool:
        largest = self.largest.get(str(value.name), 0)
        return value not in self._masks and (largest == 0 or _SMALLEST <= largest <= _LARGEST)

    def _half_of(self, value: ir.Value | None, reader: ir.Node) -> ir.Value:
        assert value is not None
        if value not in self._halves:
            name = f"{value.name}_float16"
            if value.const_value is not None and value.is_initializer():
                tensor = ir.tensor(value.const_value.numpy().astype(np.float16), name=name)
                self.graph.register_initializer(half := ir.val(name, const_value=tensor))
            else:
                self.graph.insert_before(reader, cast := ir.node("Cast", [value], {"to": DataType.FLOAT16}))
                (half := cast.outputs[0]).name = name
            self._halves[value] = half
        return self._halves[value]

    def _cast_back(self, half: ir.Value, node: ir.Node) -> None:
        """Cast a result back to float32. The cast takes its name, shape and readers, so graph outputs stay the same."""
        name, cast = half.name, ir.node("Cast", [None], {"to": DataType.FLOAT})
        restored = cast.outputs[0]
        half.name, half.dtype = f"{name}_float16", DataType.FLOAT16
        restored.name, restored.dtype, restored.shape = name, DataType.FLOAT, half.shape
        self.graph.insert_after(node, cast)
        half.replace_all_uses_with(restored, replace_graph_outputs=True)
        cast.replace_input_with(0, half)
        self._halves[restored] = half
        self._computed_in_float16.add(restored)


def _type_at(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> str:
    """Return the type variable of an input or output. The last parameter stands for all that follow it."""
    return str(parameters[min(index, len(parameters) - 1)].type_str)


def _is_weight(value: ir.Value) -> bool:
    return value.is_initializer() and value.const_value is not None and len(value.const_value.shape) > 1
