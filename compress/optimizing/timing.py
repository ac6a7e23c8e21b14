"""Per-layer latency in ONNX Runtime on this machine, at the layer's real shape and at narrower widths."""

import math
import time
from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import fx, nn

from compress.core.modules import tensor_at
from compress.exporting.latency import latencies_ms
from compress.graph.operation import Operation
from compress.graph.operators import shape_of, source_of
from compress.pruning.allocation import Vector

KERNEL_WIDTH = 8
"""Kernels process this many channels at once, so widths between its multiples save no time."""
INT8_DEPTHWISE_WIDTH = 16
"""int8 depthwise convolutions are fast only at multiples of this width: 88 channels take 265 µs, and 96 take 146."""
_SHARES = (1 / 8, 1 / 2, 1)
_TRACED_BATCH = 2
_MOST_SWEEPS, _SECONDS_TO_SWEEP = 4, 6


class LatencyTable:
    """A latency lookup table. Each layer is timed alone at 3 output × 3 input widths, and interpolated between."""

    def __init__(
        self, model: nn.Module, nodes: Mapping[str, fx.Node], batch: int, in_integers: bool, steps: int = 0
    ) -> None:
        """A layer that was traced with `steps` tokens belongs to a decoder, and runs once for each of them."""
        calls = np.ones(len(nodes))
        self.layers, self._grids = list(nodes), np.zeros((2, len(nodes), len(_SHARES)))
        cases: list[tuple[Any, ...]] = []
        for layer, (name, node) in enumerate(nodes.items()):
            operation, shape = Operation.of_node(node, model), shape_of(source_of(node)) or ()
            outputs, inputs = operation.outputs_first(tensor_at(model, name)).shape[:2]
            is_depthwise, widths = inputs == 1 < operation.groups, (outputs, inputs * operation.groups)
            if is_depthwise:
                multiple = INT8_DEPTHWISE_WIDTH if in_integers else KERNEL_WIDTH
            else:
                multiple = math.lcm(KERNEL_WIDTH, operation.groups)
            grids = [_narrower(width, multiple) for width in widths]
            self._grids[:, layer] = np.array(grids) / np.array(widths)[:, None]
            rows = max(1, math.prod(shape[:1] if operation.kernel else shape[:-1]) * batch // _TRACED_BATCH)
            if not operation.kernel and shape[1:-1] == (steps,):
                rows, calls[layer] = batch, steps
            extent = (rows, *shape[2:]) if operation.kernel else (rows,)
            for wide, deep in product(*grids):
                deep, groups = (wide, wide) if is_depthwise else (deep, operation.groups)
                cases.append((operation, extent, wide, deep, groups, in_integers))
        times = _time_layers(cases).reshape(len(nodes), len(_SHARES), len(_SHARES)) * calls[:, None, None]
        # A wider layer that was timed as faster is noise, and would make narrowing look like a loss.
        self._times = np.maximum.accumulate(np.maximum.accumulate(times, 1), 2)

    def milliseconds(self, outputs: Vector, inputs: Vector) -> Vector:
        """Return each layer's time, with these shares of its widths."""
        shares, grids = np.array([outputs, inputs])[..., None], self._grids
        ramps = np.clip((shares - grids[..., :-1]) / np.maximum(np.diff(grids), 1e-9), 0, 1)
        hats = -np.diff(ramps, prepend=1, append=0)
        return np.asarray(np.einsum("li,lij,lj->l", hats[0], self._times, hats[1]))


def _narrower(width: int, multiple: int) -> list[int]:
    return [min(width, math.ceil(share * width / multiple) * multiple) for share in _SHARES]


def _time_layers(cases: list[tuple[Any, ...]]) -> Vector:
    """Return each case's mean latency over several sweeps, as a shared core's speed can change by half in seconds."""
    times: dict[tuple[Any, ...], list[float]] = {case: [] for case in cases}
    deadline = time.monotonic() + _SECONDS_TO_SWEEP
    for _ in range(_MOST_SWEEPS):
        for case, samples in times.items():
            samples.append(_time_layer(*case))
        if time.monotonic() > deadline:
            break
    return np.array([np.mean(times[case]) for case in cases])


def _time_layer(
    operation: Operation, extent: tuple[int, ...], outputs: int, inputs: int, groups: int, in_integers: bool
) -> float:
    shape = (outputs, inputs // groups, *operation.kernel) if operation.kernel else (inputs, outputs)
    weight = np.random.default_rng(0).integers(-64, 64, shape, np.int8)
    tensors = {"w": weight if in_integers else weight.astype(np.float32)}
    nodes = _convolution(operation, groups, in_integers) if operation.kernel else _product(in_integers)
    if in_integers:
        tensors |= {"scale": np.array(0.01, np.float32), "u": np.array(0, np.uint8), "s": np.array(0, np.int8)}
    in_bytes = in_integers and bool(operation.kernel)
    x = torch.ones(*extent, inputs, dtype=torch.uint8) if in_bytes else torch.ones(extent[0], inputs, *extent[1:])
    kind = onnx.TensorProto.UINT8 if in_bytes else onnx.TensorProto.FLOAT
    ends = [helper.make_tensor_value_info("x", kind, x.shape)], [helper.make_tensor_value_info("y", kind, None)]
    graph = helper.make_graph(nodes, "layer", *ends, [numpy_helper.from_array(v, k) for k, v in tensors.items()])
    file = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    return latencies_ms([file.SerializeToString()], x, seconds=0)[0]


def _product(in_integers: bool) -> list[onnx.NodeProto]:
    if not in_integers:
        return [helper.make_node("MatMul", ["x", "w"], ["y"])]
    return [
        helper.make_node("DynamicQuantizeLinear", ["x"], ["bytes", "step", "zero"]),
        helper.make_node("MatMulInteger", ["bytes", "w", "zero"], ["sums"]),
        helper.make_node("Cast", ["sums"], ["floats"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Mul", ["step", "scale"], ["both"]),
        helper.make_node("Mul", ["floats", "both"], ["y"]),
    ]


def _convolution(operation: Operation, groups: int, in_integers: bool) -> list[onnx.NodeProto]:
    """Return the ONNX nodes that time a convolution. A transposed one is timed as a plain one with stride 1."""
    rank, spans = len(operation.kernel), np.multiply(operation.dilation, np.subtract(operation.kernel, 1)).tolist()
    keys: dict[str, object] = {
        "group": groups,
        "strides": (1,) * rank if operation.output_padding else operation.stride,
        "dilations": operation.dilation,
        "pads": spans * 2 if operation.output_padding else np.transpose(operation.padding).flatten().tolist(),
    }
    if in_integers:  # In a real file these run channels-last, so the runtime cancels these transposes.
        operands = ["first", "scale", "u", "w", "scale", "s", "scale", "u"]
        nodes = [
            helper.make_node("Transpose", ["x"], ["first"], perm=[0, rank + 1, *range(1, rank + 1)]),
            layer := helper.make_node("QLinearConv", operands, ["result"]),
            helper.make_node("Transpose", ["result"], ["y"], perm=[0, *range(2, rank + 2), 1]),
        ]
    else:
        nodes = [layer := helper.make_node("Conv", ["x", "w"], ["y"])]
    layer.attribute.extend(helper.make_attribute(*item) for item in keys.items())
    return nodes
