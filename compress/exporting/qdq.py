"""Stand-ins for the quantizers, which export as the standard QDQ operators that runtimes fuse into integer kernels."""

from collections import defaultdict
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from compress.config.targets import TARGETS, Target
from compress.core.inputs import Inputs
from compress.core.state import QUANTIZERS
from compress.exporting.packed_layers import PackedLayer
from compress.graph.capture import capture
from compress.graph.first_token import narrow_to_first_token
from compress.graph.folding import by_key
from compress.graph.hooks import hooks_of
from compress.graph.node_facts import facts_of
from compress.graph.operators import source_of
from compress.graph.parts import parts_of
from compress.graph.rewritten import Rewritten
from compress.quantization.quantized import quantizers_of
from compress.quantization.quantizers import ActivationQuantizer, QuantizedLayer, in_groups, spread
from compress.quantization.rounders import WeightRounder

WIDEN = "Widen"
"""A placeholder for a cast of stored integers to floats, which torch's exporter would compute and store."""
_BY_OUTPUT = ("weight", "scale", "zero_point", "bias", "bias_scale")


def _onnx(
    operator: str, inputs: list[Any], dtype: torch.dtype = torch.float32, shape: Any = None, **attributes: Any
) -> Tensor:
    return torch.onnx.ops.symbolic(
        operator, inputs, attributes, dtype=dtype, shape=inputs[0].shape if shape is None else shape
    )


def _dequantized(
    stored: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int = 0, block: int | None = None
) -> Tensor:
    attributes: dict[str, Any] = ({"axis": axis} if scale.ndim else {}) | ({"block_size": block} if block else {})
    return _onnx("DequantizeLinear", [stored, scale, *([] if zero_point is None else [zero_point])], **attributes)


def _reciprocal(smoothing: Tensor) -> Tensor:
    """Return 1 / smoothing. That was chosen to be a bfloat16, so rounding to one undoes the division's error."""
    return smoothing.reciprocal().bfloat16().float()


class _Activation(nn.Module):
    scale: Tensor
    zero_point: Tensor
    unsmoothing: Tensor | None

    def __init__(self, quantizer: ActivationQuantizer) -> None:
        super().__init__()
        grid = quantizer.grid
        self.register_buffer("scale", quantizer.scale.detach())
        self.register_buffer("zero_point", quantizer.zero_point.to(torch.int8 if grid.lowest < 0 else torch.uint8))
        self.register_buffer("unsmoothing", None if quantizer.smoothing is None else _reciprocal(quantizer.smoothing))
        # QuantizeLinear saturates at the ends of a byte only.
        ends = [float((end - quantizer.zero_point) * self.scale) for end in (grid.lowest, grid.highest)]
        self.clip = ends if grid.highest - grid.lowest < 255 else None

    def forward(self, x: Tensor, again: bool = False) -> Tensor:
        x = x if self.unsmoothing is None or again else x * self.unsmoothing
        x = x.clamp(*self.clip) if self.clip and not again else x
        integers = _onnx("QuantizeLinear", [x, self.scale, self.zero_point], self.zero_point.dtype)
        return _dequantized(integers, self.scale, self.zero_point)


class _SiLU(nn.Module):
    scale: Tensor
    zero_point: Tensor

    def __init__(self, target: Target) -> None:
        super().__init__()
        kind = torch.int8 if target.signed_activations else torch.uint8
        self.register_buffer("scale", torch.tensor(1 / 255))
        self.register_buffer("zero_point", torch.tensor(torch.iinfo(kind).min, dtype=kind))

    def forward(self, x: Tensor) -> Tensor:
        gate = _onnx("QuantizeLinear", [x.sigmoid(), self.scale, self.zero_point], self.zero_point.dtype)
        return x * _dequantized(gate, self.scale, self.zero_point)


class _Layer(nn.Module):
    """The stand-in for one layer, or for several linear layers that read the same value, with concatenated outputs."""

    weight: Tensor
    scale: Tensor
    zero_point: Tensor | None
    bias: Tensor | None
    bias_scale: Tensor | None
    unsmoothing: Tensor | None

    def __init__(
        self, layers: list[QuantizedLayer | WeightRounder], source: _Activation | None, target: Target
    ) -> None:
        super().__init__()
        layer, forms = layers[0], [layer.integer_form() for layer in layers]
        joined = [field for field in _BY_OUTPUT if len(forms) > 1 and getattr(forms[0], field) is not None]
        sides: dict[str, Any] = {field: torch.cat([getattr(each, field) for each in forms]) for field in joined}
        form = forms[0]._replace(**sides)
        self.operation, self.source, self.group_size, self.dynamic = (
            layer.operation,
            source,
            form.group_size,
            layer.dynamic,
        )
        self.widens = target.is_onnx_runtime and not (source or layer.dynamic or isinstance(layer, WeightRounder))
        self.axis = int(
            self.operation.kind == "transposed_conv"
            or (self.operation.kind == "linear" and (layer.dynamic or bool(form.group_size)))
        )
        zero_point = form.zero_point
        if isinstance(layer, WeightRounder) and not target.symmetric_only:  # Its integers may be off centre.
            rows = form.weight.reshape(form.scale.numel(), -1)
            zero_point = zero_point.flatten().clamp(-128 - rows.amin(1), 127 - rows.amax(1)).view_as(zero_point)
        integers = form.weight + spread(zero_point, form.group_size, form.weight)
        fits = layer.grid.bits < 32 and integers.min() >= -128 and integers.max() <= 127  # or else floats are stored
        stored = integers.to(torch.int8) if fits else form.dequantized()[0]
        self.axis *= self.operation.groups == 1

        def laid_out(values: Tensor) -> Tensor:
            if self.group_size:
                return (values.t() if self.axis else values).contiguous()
            return values.flatten().clone() if values.ndim and self.operation.kind != "embedding" else values.clone()

        self.register_buffer("weight", (stored.transpose(0, 1) if self.axis else stored).contiguous())
        self.register_buffer("scale", laid_out(form.scale))
        self.register_buffer("zero_point", laid_out(zero_point).to(torch.int8) if zero_point.any() or source else None)
        has_bias = form.bias is not None and self.operation.kind != "embedding" and (source or form.bias.any())
        self.register_buffer(
            "bias",
            form.bias.to(torch.float32 if form.bias_scale is None else torch.int32, copy=True) if has_bias else None,
        )
        self.register_buffer(
            "bias_scale", None if form.bias_scale is None else form.bias_scale.reshape(self.scale.shape)
        )
        self.register_buffer("unsmoothing", None if form.smoothing is None or source else _reciprocal(form.smoothing))

    def forward(self, x: Tensor) -> Tensor:
        if self.operation.kind == "embedding" and not self.weight.is_floating_point():
            return self._look_up(x)
        bias = (
            self.bias
            if self.bias is None or self.bias_scale is None
            else _dequantized(self.bias, self.bias_scale, None)
        )
        x = x if self.unsmoothing is None else x * self.unsmoothing
        if self.operation.kind == "linear" and self.axis:
            product = x @ self._floats() if self.group_size else self._integer_product(x)
            return product if bias is None else product + bias
        if self.axis:
            return self.operation.transposed(x, self._floats(), bias)
        if self.operation.kind != "linear" or x.ndim == 2 or not self.source:
            return self.operation(x, self._floats(), bias, partial(self.source, again=True) if self.source else None)
        # As a two-dimensional Gemm, the product and its bias fuse into one integer operator.
        rows = self.source(x.reshape(-1, x.shape[-1]), again=True)
        return self.operation(rows, self._floats(), bias).reshape(*x.shape[:-1], len(self.weight))

    def _floats(self) -> Tensor:
        if self.weight.is_floating_point():
            return self.weight
        if not self.widens or self.group_size:
            return _dequantized(
                self.weight, self.scale, self.zero_point, 0 if self.group_size else self.axis, self.group_size
            )
        # A runtime folds a cast and a product once at load time, but would run DequantizeLinear at every call.
        shape = [-1 if axis == self.axis else 1 for axis in range(self.weight.ndim)]
        steps = _onnx(f"nncompress::{WIDEN}", [self.weight])
        return (steps if self.zero_point is None else steps - self.zero_point.view(shape).float()) * self.scale.view(
            shape
        )

    def _integer_product(self, x: Tensor) -> Tensor:
        kinds = [torch.uint8, torch.float32, torch.uint8]
        integers, scale, zero_point = torch.onnx.ops.symbolic_multi_out(
            "DynamicQuantizeLinear", [x], dtypes=kinds, shapes=[x.shape, (), ()]
        )
        operands = [integers, self.weight, zero_point, *([] if self.zero_point is None else [self.zero_point])]
        sums = _onnx("MatMulInteger", operands, torch.int32, (*x.shape[:-1], self.weight.shape[1]))
        return sums.float() * (scale * self.scale)

    def _look_up(self, tokens: Tensor) -> Tensor:
        """Look up the tokens' rows as integers, and dequantize only those."""

        def rows_of(table: Tensor) -> Tensor:
            return F.embedding(tokens, table).float() if table.ndim else table.float()

        def by_group(values: Tensor) -> Tensor:
            return values[..., None] if self.group_size else values

        steps = in_groups(rows_of(self.weight), self.group_size) if self.group_size else rows_of(self.weight)
        steps = steps if self.zero_point is None else steps - by_group(rows_of(self.zero_point))
        rows = steps * by_group(rows_of(self.scale))
        return rows.flatten(-2)[..., : self.weight.shape[1]] if self.group_size else rows


@torch.no_grad()
def use_onnx_operators(model: nn.Module, example: Inputs, has_cache: bool = False) -> None:
    """Replace the quantizers with stand-ins. These compute nothing outside the exporter, so pass a copy of the model.

    A model that is exported with a KV cache must go on running its own code, so its graph is not streamlined.
    """
    quantizers = quantizers_of(model)
    keeps_code = has_cache or quantizers.runs_within_own_code
    siblings = (
        _streamline(model, example) if any(layer.dynamic for layer in quantizers.layers) and not keeps_code else []
    )
    target = TARGETS[quantizers.placement["target"]]
    activations = {q: _Activation(q) for q in quantizers.activations if isinstance(q, ActivationQuantizer)}
    groups = [*([layer] for layer in quantizers.layers), *siblings]
    merged = {layer for group in siblings for layer in group}

    def stand_in(group: list[Any]) -> nn.Module:
        if len(group) == 1 and group[0] in merged:
            return nn.Identity()
        if has_cache and target.is_onnx_runtime and getattr(group[0], "group_size", None):
            return PackedLayer(group[0])
        return _Layer(group, activations.get(group[0].source), target)

    quantizers.layers = nn.ModuleList(map(stand_in, groups))
    quantizers.silu = _SiLU(target)
    quantizers.activations = nn.ModuleList(
        activations.get(quantizer, quantizer) for quantizer in quantizers.activations
    )


def _streamline(model: nn.Module, example: Inputs) -> list[list[Any]]:
    """Narrow the last block to the first token where possible, and merge projections of one value, as q, k and v.

    Return the layers of each merged projection. The graph expects the merged ones after the model's own layers.
    """
    with (quantizers := quantizers_of(model)).only():  # Rounding takes seconds, and changes no graph.
        graphs = capture(model, example, to_run=True)
    if list(parts_of(graph := graphs["eval"])) != [""]:
        return []
    narrow_to_first_token(graph, model)
    nodes, readers = by_key(graph), defaultdict[Any, dict[fx.Node, QuantizedLayer]](dict)
    for (key, entry), layer in zip(quantizers.placement["layers"].items(), quantizers.layers, strict=True):
        has_hooks = any(hooks_of(layer.tensors["weight"][0]))
        if layer.dynamic and layer.per_channel and not (entry["tied"] or has_hooks):
            readers[source_of(nodes[key]), layer.grid, layer.group_size][nodes[key]] = layer
    siblings = [group for group in readers.values() if len(group) > 1]
    for index, group in enumerate(siblings, len(quantizers.layers)):
        first = next(iter(group))
        with graph.inserting_before(first):
            merged = graph.call_module(f"{QUANTIZERS}.layers.{index}", (source_of(first),))
            pieces = graph.call_function(torch.split, (merged, [len(layer.weight) for layer in group.values()], -1))
        for node in (merged, pieces):
            facts_of(node).update({"scopes": facts_of(first)["scopes"], "edited": True})
        for position, node in enumerate(group):
            node.op, node.target, node.args, node.kwargs = "call_function", getitem, (pieces, position), {}
    Rewritten.install(model, graphs)
    return [list(group.values()) for group in siblings]
