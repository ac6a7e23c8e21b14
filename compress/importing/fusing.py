"""Translation fusion for what exporters decompose: activations, LayerNorm, attention and a layer's bias.

Pruning and quantization need these as single operators. The fused nodes are read only by the translator, so they need
not exist in the file's opset.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor
from torch.nn import functional as F

from compress.exporting.passes import Rewrite, constant_of, insert, producer, sole_reader
from compress.importing.operators import TRANSLATIONS

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Erf", "Tanh", "Sigmoid", "HardSigmoid", "Softplus", "Relu")
_ACTIVATIONS: list[tuple[str, dict[str, Any], Callable[[Tensor], Tensor]]] = [
    ("Gelu", {}, F.gelu),
    ("Gelu", {"approximate": "tanh"}, partial(F.gelu, approximate="tanh")),
    ("HardSwish", {}, F.hardswish),
    ("HardSigmoid", {"alpha": 1 / 6}, F.hardsigmoid),
    ("Swish", {}, F.silu),
    ("Mish", {}, F.mish),
]
_MOST_PARTS = 12
"""The most operators that are fused into one activation. The longest decomposition, tanh GELU, has nine."""
_TOLERANCE, _FLOAT16_TOLERANCE = 5e-6, 2e-3


def fuse(model: ir.Model, has_float16: bool, kept: set[ir.Node]) -> None:
    """Apply all fusions in place. The `kept` nodes are skipped, as ONNX Runtime will run them in the file's opset."""
    activations = FuseActivations(_FLOAT16_TOLERANCE if has_float16 else _TOLERANCE)
    for fusion in (activations, FuseLayerNorms(), FuseAttention(), FoldIntoLayers()):
        fusion.kept = kept
        ir.passes.Sequential(fusion, common.RemoveUnusedNodesPass(), common.NameFixPass())(model)


class _Fusion(Rewrite):
    """The base class of fusions. They rewrite only the main graph, as branches and loops run in ONNX Runtime."""

    in_subgraphs = False
    kept: Collection[ir.Node] = ()

    def rewrite(self, node: ir.Node) -> None:
        if node not in self.kept:
            self.fuse(node)

    def fuse(self, node: ir.Node) -> None:
        raise NotImplementedError


def _replace(old: ir.Value, new: ir.Value) -> None:
    new.shape, new.type = old.shape, old.type
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def _scalar(value: ir.Value | None) -> float | None:
    constant = constant_of(value)
    return float(constant.item()) if constant is not None and constant.size == 1 else None


def _rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def _other_input(node: ir.Node, known: ir.Value) -> ir.Value | None:
    return node.inputs[1] if node.inputs[0] is known else node.inputs[0]


class FuseActivations(_Fusion):
    """Fuses elementwise operators into an activation if they give the same values on a grid of test points.

    Matching the operators themselves would not work, because every exporter decomposes activations differently.
    """

    def __init__(self, tolerance: float) -> None:
        super().__init__()
        far = torch.tensor([10.0, 30, 100, 1000, 10000], dtype=torch.float64)
        self.tolerance, self.grid = tolerance, torch.cat([-far, torch.linspace(-8, 8, 257, dtype=torch.float64), far])

    def fuse(self, node: ir.Node) -> None:
        for source in node.inputs:
            if source is not None and source.dtype == ir.DataType.FLOAT and source.const_value is None:
                self._fuse_after(source, node)

    def _fuse_after(self, source: ir.Value, first: ir.Node) -> None:
        curves: dict[ir.Value, Tensor] = {source: self.grid}
        pending, found = [first], None
        while pending and len(curves) <= _MOST_PARTS:
            node = pending.pop()
            if node.outputs[0] in curves or (curve := self._curve(node, curves, source)) is None:
                continue
            curves[node.outputs[0]] = curve
            pending += [*source.consumers(), *node.outputs[0].consumers()]
            if len(curves) > 2 and (node.outputs[0].uses() or node.outputs[0].is_graph_output()):
                found = self._match(node, curve) or found
        if found:
            node, operator, options = found
            _replace(node.outputs[0], insert(node, operator, source, **options))

    def _curve(self, node: ir.Node, curves: dict[ir.Value, Tensor], source: ir.Value) -> Tensor | None:
        """Return a node's values on the grid, or None unless it is elementwise on known curves and scalars."""
        if node.domain or node.graph is not source.graph or node.op_type not in (*_ELEMENTWISE, "Clip"):
            return None
        operands: list[Any] = []
        for value in node.inputs:
            is_scalar = _scalar(value) is not None and constant_of(value).ndim <= (_rank(source) or 0)
            if not (value is None or value in curves or is_scalar):
                return None
            operands.append(curves[value] if value in curves else _scalar(value))
        options = {name: option.value for name, option in node.attributes.items()}
        curve: Tensor = TRANSLATIONS[node.op_type].function(*operands, **options)
        return curve

    def _match(self, node: ir.Node, curve: Tensor) -> tuple[ir.Node, str, dict[str, Any]] | None:
        errors = [((curve - known(self.grid)) / (1 + curve.abs())).abs().max() for _, _, known in _ACTIVATIONS]
        best = int(torch.stack(errors).nan_to_num(1).argmin())
        return (node, *_ACTIVATIONS[best][:2]) if errors[best] <= self.tolerance else None


class FuseLayerNorms(_Fusion):
    """Finds (x - mean) / sqrt(variance + epsilon) * weight + bias, over the last axis."""

    def fuse(self, node: ir.Node) -> None:
        centred: Any = producer(node.inputs[0], "Sub") if node.op_type == "Div" else None
        root = centred and producer(node.inputs[1], "Sqrt")
        shifted = root and producer(root.inputs[0], "Add")
        if not shifted or self._averaged(centred.inputs[1]) is not centred.inputs[0]:
            return
        variance, epsilon = sorted(shifted.inputs, key=lambda value: _scalar(value) is not None)
        square, scaled = producer(self._averaged(variance), "Pow", "Mul"), sole_reader(node, "Mul")
        if not (square and scaled) or _scalar(epsilon) is None or square.inputs[0] is not centred.outputs[0]:
            return
        is_square = _scalar(square.inputs[1]) == 2 if square.op_type == "Pow" else square.inputs[1] is square.inputs[0]
        weight, source = self._vector(_other_input(scaled, node.outputs[0])), centred.inputs[0]
        if not is_square or weight is None:
            return
        last, operands = scaled, [weight]
        if added := sole_reader(scaled, "Add"):
            bias = self._vector(_other_input(added, scaled.outputs[0]))
            last, operands = (last, operands) if bias is None else (added, [weight, bias])
        _replace(last.outputs[0], insert(last, "LayerNormalization", source, *operands, epsilon=_scalar(epsilon)))

    @staticmethod
    def _averaged(value: ir.Value | None) -> ir.Value | None:
        """Return what this value is the mean of, over the last axis."""
        mean = producer(value, "ReduceMean")
        if not mean or len(mean.inputs) < 2 or not mean.attributes.get_int("keepdims", 1):
            return None
        is_last = _scalar(mean.inputs[1]) in (-1, (_rank(mean.inputs[0]) or 0) - 1)
        return mean.inputs[0] if is_last else None

    @staticmethod
    def _vector(value: ir.Value | None) -> Any:
        constant = constant_of(value)
        return None if constant is None or constant.ndim != 1 or constant.size == 1 else constant


class FuseAttention(_Fusion):
    """Finds softmax(q · kᵀ · scale + mask) · v, for tensors of (batch, heads, tokens, width)."""

    def fuse(self, node: ir.Node) -> None:
        if node.op_type != "Softmax" or node.attributes.get_int("axis", -1) not in (-1, 3):
            return
        weights = self._without_nan_guard(node)
        mixed = sole_reader(weights, "MatMul")
        if not mixed or mixed.inputs[0] is not weights.outputs[0]:
            return
        scores, masks = self._without_masks(node.inputs[0])
        scores, scale = self._without_scale(scores)
        if not (product := producer(scores, "MatMul")):
            return
        (query, query_scale), (turned_key, key_scale) = map(self._without_scale, product.inputs)
        operands = query, turned_key, mixed.inputs[1]
        if any(_rank(each) != 4 or constant_of(each) is not None for each in operands):
            return
        if len({each.shape[1] for each in operands if isinstance(each.shape[1], int)}) > 1:
            return  # Some heads are broadcast.
        inputs = [query, self._turned_back(turned_key, mixed), mixed.inputs[1]]
        if masks:
            inputs.append(self._bias(masks, mixed))
        _replace(mixed.outputs[0], insert(mixed, "Attention", *inputs, scale=scale * query_scale * key_scale))

    @staticmethod
    def _without_nan_guard(softmax: ir.Node) -> ir.Node:
        """Return the Where that follows the softmax to replace NaN, or the softmax itself if there is none.

        torch exports this guard so that a fully masked query gets zeros.
        """
        readers = {reader.op_type: reader for reader in softmax.outputs[0].consumers()}
        is_guarded = readers.keys() == {"IsNaN", "Where"} and readers["Where"].inputs[0] is readers["IsNaN"].outputs[0]
        return readers["Where"] if is_guarded and _scalar(readers["Where"].inputs[1]) == 0 else softmax

    @classmethod
    def _without_masks(cls, scores: Any) -> tuple[Any, list[tuple[ir.Node, int]]]:
        """Return the scores before all masks, and the masking nodes, each with the position of the scores in it."""
        if not (node := producer(scores, "Add", "Where")):
            return scores, []
        for position in (0, 1) if node.op_type == "Add" else (1, 2):
            filler = _scalar(node.inputs[3 - position]) if node.op_type == "Where" else -np.inf
            inner, masks = cls._without_masks(node.inputs[position])
            if filler is not None and filler <= -1e4 and producer(cls._without_scale(inner)[0], "MatMul"):
                return inner, [*masks, (node, position)]
        return scores, []

    @staticmethod
    def _without_scale(value: Any) -> tuple[Any, float]:
        scale = 1.0
        while (node := producer(value, "Mul", "Div")) and (factor := _scalar(node.inputs[1])):
            value, scale = node.inputs[0], scale * (factor if node.op_type == "Mul" else 1 / factor)
        return value, scale

    @staticmethod
    def _turned_back(turned_key: Any, before: ir.Node) -> ir.Value:
        """Return the key, given the key with its last two axes transposed."""
        turn = producer(turned_key, "Transpose")
        order = list(turn.attributes.get_ints("perm", [3, 2, 1, 0])) if turn else [0, 1, 2, 3]
        source, order = turn.inputs[0] if turn else turned_key, [*order[:2], order[3], order[2]]
        key: ir.Value = source if order == [0, 1, 2, 3] else insert(before, "Transpose", source, perm=order)
        key.shape = ir.Shape([turned_key.shape[axis] for axis in (0, 1, 3, 2)])
        return key

    @staticmethod
    def _bias(masks: list[tuple[ir.Node, int]], before: ir.Node) -> ir.Value:
        """Return what the masks add to the scores."""
        total = None
        for node, position in masks:
            if node.op_type == "Add":
                bias = node.inputs[1 - position]
            else:
                flags: Any = node.inputs[0]
                while (wider := producer(flags, "Expand", "Cast")) and wider.inputs[0].dtype == ir.DataType.BOOL:
                    flags = wider.inputs[0]  # Attention broadcasts the mask by itself.
                sides = [np.float32(0), node.inputs[3 - position]]
                bias = insert(before, "Where", flags, *(sides if position == 1 else sides[::-1]))
            total = bias if total is None else insert(before, "Add", total, bias)
        assert total
        return total


class FoldIntoLayers(_Fusion):
    """Turns a product with a stored matrix into a `Linear` node, and folds the scales and biases after a layer."""

    def fuse(self, node: ir.Node) -> None:
        weight = constant_of(node.inputs[1]) if len(node.inputs) > 1 else None
        if weight is None or weight.dtype != np.float32:
            return
        if node.op_type in ("MatMul", "Gemm") and weight.ndim == 2:
            self._make_linear(node, weight)
        if node.op_type in ("Linear", "Conv", "ConvTranspose"):
            while self._fold_next(node):
                pass

    def _make_linear(self, node: ir.Node, weight: Any) -> None:
        """The node keeps ONNX's layout of the weight, so that a weight which several layers share stays shared."""
        options = {name: option.value for name, option in node.attributes.items()}
        has_outputs_first = bool(options.get("transB"))
        bias = constant_of(node.inputs[2]) if len(node.inputs) > 2 else np.zeros(1, np.float32)
        is_per_output = bias is not None and bias.size in (1, bias.shape[-1] if bias.ndim else 1)
        is_batched = node.op_type == "Gemm" and _rank(node.inputs[0]) not in (None, 2)
        if is_batched or options.get("transA") or options.get("alpha", 1) != 1 or not is_per_output:
            return
        node.op_type = "Linear"
        node.attributes.clear()
        node.attributes.add(ir.AttrInt64("output_axis", 0 if has_outputs_first else 1))
        if len(node.inputs) > 2:
            outputs = weight.shape[0 if has_outputs_first else 1]
            _set_constant(node, 2, np.broadcast_to(bias.ravel() * np.float32(options.get("beta", 1)), outputs))

    def _fold_next(self, layer: ir.Node) -> bool:
        """Fold the layer's only reader into it, if that adds or multiplies a constant for each output channel."""
        reader = sole_reader(layer, "Add") or sole_reader(layer, "Mul")
        constant = constant_of(_other_input(reader, layer.outputs[0])) if reader else None
        stored, weight = layer.inputs[1], constant_of(layer.inputs[1])
        bias = constant_of(layer.inputs[2]) if len(layer.inputs) > 2 and layer.inputs[2] else np.float32(0)
        if constant is None or bias is None or stored is None:
            return False
        axis = layer.attributes.get_int("output_axis", int(layer.op_type == "ConvTranspose")) or 0
        if layer.op_type == "ConvTranspose" and layer.attributes.get_int("group", 1) != 1:
            return False
        outputs, rank = weight.shape[axis], (_rank(layer.outputs[0]) or 1) if weight.ndim == 2 else weight.ndim
        per_channel = (outputs, *[1] * (weight.ndim - 2))
        fits = constant.size == 1 or (constant.size == outputs and constant.shape[-len(per_channel) :] == per_channel)
        if not fits or constant.ndim > rank or (reader.op_type == "Mul" and len(stored.uses()) > 1):
            return False
        values = np.broadcast_to(constant.ravel(), outputs)
        if reader.op_type == "Mul":
            _set_constant(layer, 1, weight * values.reshape([-1 if each == axis else 1 for each in range(weight.ndim)]))
        _set_constant(layer, 2, bias * values if reader.op_type == "Mul" else bias + values)
        reader.outputs[0].replace_all_uses_with(layer.outputs[0], replace_graph_outputs=True)
        reader.graph.remove(reader, safe=True)
        return True


def _set_constant(node: ir.Node, position: int, values: Any) -> None:
    assert node.graph is not None
    node.resize_inputs(max(len(node.inputs), position + 1))
    old = node.inputs[position]
    if old is not None and len(old.uses()) == 1 and old.is_initializer():
        old.const_value, old.shape = ir.tensor(np.ascontiguousarray(values)), None
        return
    name = f"{node.outputs[0].name}/folded_{position}_{len(node.graph.initializers)}"
    node.graph.register_initializer(new := ir.Value(name=name, const_value=ir.tensor(np.ascontiguousarray(values))))
    node.replace_input_with(position, new)
