"""Conversion of ONNX nodes with stored weights into torch's own layers, which makes them compressible."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from torch import nn

from compress.exporting.passes import constant_of
from compress.importing.windows import are_even, window_sides

LAYER_CLASSES: dict[str, type[nn.Module]] = {
    name: getattr(nn, name)
    for name in (
        *(f"{kind}{rank}d" for kind in ("Conv", "ConvTranspose", "BatchNorm", "InstanceNorm") for rank in (1, 2, 3)),
        *("Linear", "Embedding", "LayerNorm", "RMSNorm", "PReLU"),
    )
}
"""The only layer classes that a checkpoint may name."""


@dataclass
class Layer:
    kind: str
    """The class, as a key of `LAYER_CLASSES`."""
    arguments: dict[str, Any]
    tensors: dict[str, NDArray[Any] | None]
    source: int = 0
    """The position of the node's input that the layer is applied to."""
    padding: dict[str, Any] = field(default_factory=dict)
    """The attributes of a padding that has to come before the layer."""


def layer_for(node: ir.Node) -> Layer | None:
    """Return the layer that computes what the node does, if there is one."""
    if (
        node.domain
        or node.op_type not in _LAYERS
        or any(each.uses() or each.is_graph_output() for each in node.outputs[1:])
    ):
        return None
    stored = [each for each in node.inputs[1:] if each] if node.op_type != "Gather" else [node.inputs[0]]
    constants = list(map(constant_of, stored))
    if any(each is None or each.dtype != np.float32 or not each.size for each in constants):
        return None
    options = {name: option.value for name, option in node.attributes.items()}
    options = {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()}
    source = node.inputs[0]
    return _LAYERS[node.op_type](options, None if source is None else source.shape, *constants)


def _linear(options: dict[str, Any], shape: Any, weight: Any, bias: Any = None) -> Layer:
    weight = weight.T if options["output_axis"] else weight
    arguments = {"in_features": weight.shape[1], "out_features": len(weight), "bias": bias is not None}
    return Layer("Linear", arguments, {"weight": weight, "bias": bias})


def _window(options: dict[str, Any], weight: Any) -> dict[str, Any]:
    ones = [1] * (weight.ndim - 2)
    usual = {"strides": ones, "dilations": ones, "pads": None, "auto_pad": "NOTSET"}
    return {name: options.get(name, value) for name, value in usual.items()} | {"kernel_shape": list(weight.shape[2:])}


def _convolution_arguments(window: dict[str, Any], groups: int, bias: Any) -> dict[str, Any]:
    arguments = {"kernel_size": window["kernel_shape"], "stride": window["strides"], "dilation": window["dilations"]}
    return arguments | {"groups": groups, "bias": bias is not None}


def _convolution(options: dict[str, Any], shape: Any, weight: Any, bias: Any = None) -> Layer | None:
    if weight.ndim not in (3, 4, 5):
        return None
    window, groups = _window(options, weight), options.get("group", 1)
    arguments = {"in_channels": weight.shape[1] * groups, "out_channels": len(weight)}
    arguments |= _convolution_arguments(window, groups, bias)
    layer = Layer(f"Conv{weight.ndim - 2}d", arguments, {"weight": weight, "bias": bias})
    sizes = list(shape or ())[2:]
    depends_on_size = window["auto_pad"].startswith("SAME") and set(window["strides"]) != {1}
    is_known = not depends_on_size or (sizes and all(isinstance(size, int) for size in sizes))
    if is_known and are_even(sides := window_sides(sizes, **window)):
        arguments["padding"] = [before for before, _ in sides]
    else:
        layer.padding = window
    return layer


def _transposed_convolution(options: dict[str, Any], shape: Any, weight: Any, bias: Any = None) -> Layer | None:
    window, groups = _window(options, weight), options.get("group", 1)
    if weight.ndim not in (3, 4, 5) or "output_shape" in options or window["auto_pad"].startswith("SAME"):
        return None
    sides, extra = window_sides([], **window), options.get("output_padding", [0] * (weight.ndim - 2))
    if not are_even(sides) or any(amount >= stride for amount, stride in zip(extra, window["strides"], strict=True)):
        return None
    arguments = {"in_channels": len(weight), "out_channels": weight.shape[1] * groups, "output_padding": extra}
    arguments |= _convolution_arguments(window, groups, bias) | {"padding": [before for before, _ in sides]}
    return Layer(f"ConvTranspose{weight.ndim - 2}d", arguments, {"weight": weight, "bias": bias})


def _embedding(options: dict[str, Any], shape: Any, table: Any) -> Layer | None:
    if table.ndim != 2 or options.get("axis", 0) != 0:
        return None
    return Layer("Embedding", {"num_embeddings": len(table), "embedding_dim": table.shape[1]}, {"weight": table}, 1)


def _batch_norm(options: dict[str, Any], shape: Any, weight: Any, bias: Any, mean: Any, variance: Any) -> Layer | None:
    if len(shape or ()) not in (2, 3, 4, 5) or options.get("training_mode"):
        return None
    tensors = {"weight": weight, "bias": bias, "running_mean": mean, "running_var": variance}
    tensors["num_batches_tracked"] = np.array(0)
    arguments = {"num_features": len(weight), "eps": options.get("epsilon", 1e-5)}
    return Layer(f"BatchNorm{max(1, len(shape) - 2)}d", arguments, tensors)


def _instance_norm(options: dict[str, Any], shape: Any, weight: Any, bias: Any) -> Layer | None:
    if len(shape or ()) not in (3, 4, 5):
        return None
    arguments = {"num_features": len(weight), "eps": options.get("epsilon", 1e-5), "affine": True}
    return Layer(f"InstanceNorm{len(shape) - 2}d", arguments, {"weight": weight, "bias": bias})


def _covers_normalized_axes(options: dict[str, Any], shape: Any, weight: Any) -> bool:
    """Return whether a norm's weight has the shape of the normalized axes. ONNX broadcasts it, but torch doesn't."""
    axis = options.get("axis", -1)
    if shape is None:
        return bool(axis == -weight.ndim and 1 not in weight.shape)
    sizes = list(shape)[axis:]
    return len(sizes) == weight.ndim and all(
        size == own if isinstance(size, int) else own > 1 for size, own in zip(sizes, weight.shape, strict=True)
    )


def _layer_norm(options: dict[str, Any], shape: Any, weight: Any, bias: Any = None) -> Layer | None:
    if not _covers_normalized_axes(options, shape, weight) or (bias is not None and bias.shape != weight.shape):
        return None
    arguments = {"normalized_shape": list(weight.shape), "eps": options.get("epsilon", 1e-5), "bias": bias is not None}
    return Layer("LayerNorm", arguments, {"weight": weight, "bias": bias})


def _rms_norm(options: dict[str, Any], shape: Any, weight: Any) -> Layer | None:
    arguments = {"normalized_shape": list(weight.shape), "eps": options.get("epsilon", 1e-5)}
    return Layer("RMSNorm", arguments, {"weight": weight}) if _covers_normalized_axes(options, shape, weight) else None


def _prelu(options: dict[str, Any], shape: Any, slope: Any) -> Layer | None:
    per_channel = (slope.size, *[1] * (len(shape or ()) - 2))
    if len(shape or ()) < 2 or not (slope.size == 1 or slope.shape[-len(per_channel) :] == per_channel):
        return None
    return Layer("PReLU", {"num_parameters": slope.size}, {"weight": slope.ravel()})


_LAYERS: dict[str, Callable[..., Layer | None]] = {
    "Linear": _linear,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "Gather": _embedding,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "PRelu": _prelu,
}
"""Each function takes the node's attributes, its input's shape as far as that is known, and its stored tensors."""
LAYER_OPERATORS = tuple(name for name in _LAYERS if name != "Linear")
