"""Finding the weights of a quantized model that are still large in its file.

It reads what the file stores, not what the quantizers were meant to do, so it finds them whatever the cause.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import nn

from compress.core.layers import layer_name
from compress.core.modules import tensor_at
from compress.core.state import QUANTIZERS
from compress.quantization.quantized import quantizers_of

Array = NDArray[Any]
_FEWEST_VALUES = 1024
_SMALLEST_SHARE = 0.001
"""A tensor is large if it has at least `_FEWEST_VALUES` values, and takes this share of the file's weight bytes."""
_INTEGERS = (ir.DataType.INT8, ir.DataType.INT4)


def large_weight_warnings(file: ir.Model, model: nn.Module) -> list[str]:
    graphs = [file.graph, *file.graph.subgraphs()]
    values = [value for graph in graphs for value in graph.initializers.values()]
    values += [node.outputs[0] for node in file.graph.all_nodes() if node.op_type == "Constant"]
    stored = [tensor for value in values if (tensor := ir.convenience.get_const_tensor(value)) is not None]
    total = sum(tensor.nbytes for tensor in stored)
    large = [each for each in stored if each.size >= _FEWEST_VALUES and each.nbytes >= _SMALLEST_SHARE * total]
    placement = quantizers_of(model).placement
    calls = Counter(entry["weight"] for entry in placement["layers"].values())
    warnings = []
    if in_float := _bytes_in_float([each.numpy() for each in large if each.dtype == ir.DataType.FLOAT], model, calls):
        warnings.append(
            f"These weights stay in float, and take {in_float.total() / total:.1%} of the file: {', '.join(in_float)}. "
            "Unless you excluded them, the model reads them in code that can't be quantized. Call them as layers of "
            "their own, such as nn.Linear."
        )
    needed = sum({id(weight := tensor_at(model, name)): weight.numel() for name in calls}.values())
    needed += sum(tensor_at(model, name).numel() for name in placement.get("recurrent", ()))
    # The allowance covers zero points, and the zeros that fill up a group or bridge a gap between sparse weights.
    if (written := sum(each.size for each in large if each.dtype in _INTEGERS)) > 1.1 * needed + _FEWEST_VALUES:
        shared = _shared_weights(model, calls) or list(calls)
        warnings.append(
            f"The file stores {written:,} integers for {needed:,} weights, so some of these are in it more than once: "
            f"{', '.join(map(layer_name, shared))}. A weight that is used in several ways needs a copy for each."
        )
    return warnings


def _shared_weights(model: nn.Module, calls: Mapping[str, int]) -> list[str]:
    uses = Counter[int]()
    for name, count in calls.items():
        uses[id(tensor_at(model, name))] += count
    return [name for name in calls if uses[id(tensor_at(model, name))] > 1]


def _bytes_in_float(stored: list[Array], model: nn.Module, quantized: Mapping[str, int]) -> Counter[str]:
    """Return how many bytes of these float tensors belong to each of the model's weights."""
    weights = {
        name: tensor.detach().numpy()
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if tensor.ndim > 1 and tensor.dtype == torch.float32 and tensor.numel() >= _FEWEST_VALUES
        if not name.startswith(QUANTIZERS)
    }
    extremes = {name: {weight.min(), weight.max()} - {0} for name, weight in weights.items()} if stored else {}
    found = Counter[str]()
    for values in stored:
        # The extremes of a weight survive transposing, joining with others and sparse packing.
        owners = [name for name, own in extremes.items() if own and all(end in values for end in own)]
        if not owners and values.squeeze().ndim > 1:
            owners = _altered_owners(values, weights, quantized)
        for name in owners:
            found[layer_name(name)] += values.nbytes // len(owners)
    return found


def _altered_owners(values: Array, weights: Mapping[str, Array], quantized: Mapping[str, int]) -> list[str]:
    """Return the weights that a tensor is a slice of, or else has the shape of, as after batch norm folding."""
    unquantized = {name: weight for name, weight in weights.items() if name not in quantized}
    if whole := [name for name, weight in unquantized.items() if values.min() in weight and values.max() in weight]:
        return whole
    alike = [name for name, weight in weights.items() if sorted(weight.shape) == sorted(values.shape)]
    return [name for name in alike if name in unquantized] or alike
