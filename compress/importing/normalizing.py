"""Bringing the files of all exporters into one form: one opset, float32, and constants folded."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript.version_converter import convert_version

from compress.errors import InputError, first_line
from compress.exporting.passes import Rewrite, insert, producer
from compress.exporting.simplifying import simplify

OPSET = 18
"""Older files are converted to this opset. Later opsets only add operators and types, so they stay as they are."""
_OTHER_FLOATS = (ir.DataType.FLOAT16, ir.DataType.DOUBLE)
_GROWING = ("ConstantOfShape", "Expand", "Tile")
_LARGEST_GROWN = 4096
"""A constant that such an operator repeats is folded only up to this size, so that the file does not grow."""


def normalize(model: ir.Model) -> None:
    with _quiet():
        ir.passes.Sequential(
            common.InlinePass(),
            common.RemoveInitializersFromInputsPass(),
            common.TopologicalSortPass(),
            common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        )(model)
        model.ir_version = max(model.ir_version, 8)
        _forget_inner_shapes(model)
        _convert_opset(model)
        _compute_in_float32(model)
        # Shapes and constants each reveal more of the other.
        for _ in range(2):
            common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
            simplify(model, _should_fold)
            ir.passes.Sequential(_UnwrapSoftmax(), common.RemoveUnusedNodesPass())(model)
        common.IdentityEliminationPass()(model)


def _forget_inner_shapes(model: ir.Model) -> None:
    """Clear the shapes of all nodes' outputs, and give each dynamic axis of the inputs its own name.

    Exporters record the shapes of their own example, even along dynamic axes, so only the inputs' can be trusted.
    """
    for node in model.graph:
        for value in node.outputs:
            value.shape = None
    for value in model.graph.inputs:
        sizes = enumerate(value.shape or ())
        # Paddle gives unrelated axes the same label, so each gets one of its own.
        value.shape = ir.Shape([n if isinstance(n, int) and n >= 0 else f"{value.name}_{axis}" for axis, n in sizes])


def _convert_opset(model: ir.Model) -> None:
    if (own := model.opset_imports.setdefault("", OPSET)) >= OPSET:
        return
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    old_resizes = own < 11
    convert_version(model, OPSET, fallback=True)
    if model.opset_imports[""] != OPSET:
        raise InputError(f"ONNX cannot convert the file from opset {own} to {OPSET}. Export it with a later opset.")
    if old_resizes:
        _KeepOldResizing()(model)


class _KeepOldResizing(Rewrite):
    """Restores how Resize and Upsample behaved up to opset 10, when they had no half-pixel offset.

    ONNX's version converter leaves them with the new default.
    """

    def rewrite(self, node: ir.Node) -> None:
        if node.op_type == "Resize":
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            if node.attributes.get_string("mode", "nearest") == "nearest":
                node.attributes.add(ir.AttrString("nearest_mode", "floor"))


class _UnwrapSoftmax(Rewrite):
    """Removes the Flatten and Reshape that the version converter puts around an old Softmax over the last axis."""

    def rewrite(self, node: ir.Node) -> None:
        softmax = producer(node.inputs[0], "Softmax", "LogSoftmax") if node.op_type == "Reshape" else None
        flatten = (
            softmax and softmax.attributes.get_int("axis", -1) in (-1, 1) and producer(softmax.inputs[0], "Flatten")
        )
        if not (softmax and flatten) or (source := flatten.inputs[0]).shape is None:
            return
        shape = producer(node.inputs[1], "Shape")
        is_restored = (shape and shape.inputs[0] is source and not shape.attributes) or node.outputs[
            0
        ].shape == source.shape
        if is_restored and flatten.attributes.get_int("axis", 1) in (-1, len(source.shape) - 1):
            result = insert(node, softmax.op_type, source)
            result.shape, result.type = source.shape, source.type
            node.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)


def _compute_in_float32(model: ir.Model) -> None:
    """Turn float16 and float64 into float32 throughout. The export restores the types of inputs and outputs."""
    for graph in model.graphs():
        for value in (*graph.inputs, *graph.initializers.values(), *(each for node in graph for each in node.outputs)):
            if value.const_value is not None and value.const_value.dtype in _OTHER_FLOATS:
                value.const_value = _as_float32(value.const_value)
            if value.dtype in _OTHER_FLOATS:
                value.dtype = ir.DataType.FLOAT
        for node in graph:
            for name, option in list(node.attributes.items()):
                if name in ("to", "dtype") and option.type == ir.AttributeType.INT and option.value in _OTHER_FLOATS:
                    node.attributes.add(ir.AttrInt64(name, ir.DataType.FLOAT))
                elif option.type == ir.AttributeType.TENSOR and option.value.dtype in _OTHER_FLOATS:
                    node.attributes.add(ir.AttrTensor(name, _as_float32(option.value)))


def _as_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def _should_fold(node: ir.Node) -> bool:
    shape = node.outputs[0].shape
    is_small = shape is not None and shape.is_static() and np.prod(shape.numpy()) <= _LARGEST_GROWN
    return node.op_type not in _GROWING or bool(is_small)


@contextmanager
def _quiet() -> Iterator[None]:
    """Suppress the libraries' log messages up to warnings, and turn their failures into one `InputError`."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    except (ir.passes.PassError, RuntimeError, ValueError) as error:
        raise InputError(
            f"the file's graph is not valid ({first_line(error.__cause__ or error)}). Check it with onnx.checker, and "
            "export it again."
        ) from error
    finally:
        logging.disable(earlier)
