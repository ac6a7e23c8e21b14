"""The operators that move a window over a picture: padding, pooling and resizing. `operators.py` has their rows.

Each `is_plain_` function tells whether torch computes exactly what ONNX defines for a node.
"""

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional as F

from compress.exporting.passes import constant_of, producer

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate"}
_LINEAR_MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}
Sides = list[tuple[Any, Any]]
"""The padding before and after each of a tensor's last axes."""


def _padded(x: Tensor, sides: Sides, mode: str = "constant", value: Any = None) -> Tensor:
    amounts = [amount for pair in reversed(sides) for amount in pair]
    return x if all(type(each) is int and each == 0 for each in amounts) else F.pad(x, amounts, mode, value)


def pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Tensor:
    sides: Sides = [(0, 0)] * int(x.dim())
    for position, axis in enumerate(axes or range(len(sides))):
        sides[axis] = pads[position], pads[position + len(pads) // 2]
    if mode == "constant":
        return _padded(x, sides, value=value[0] if isinstance(value, list) else value)
    return _padded(x, sides[2:] or sides[1:], _PAD_MODES[mode])


def is_plain_pad(node: ir.Node) -> bool:
    """Return whether torch can compute this Pad node.

    torch reflects and replicates only along the axes after the batch and the channels, or the last axis of a matrix.
    """
    source, pads = node.inputs[0], constant_of(node.inputs[1])
    if (mode := node.attributes.get_string("mode", "constant")) == "constant":
        return pads is None or bool((pads >= 0).all())
    if mode not in _PAD_MODES or pads is None or len(node.inputs) > 3 or not (source and source.dtype):
        return False
    sides = pads.reshape(2, -1)
    leading = sides[:, : 1 if sides.shape[1] == 2 else 2]
    return source.dtype.is_floating_point() and 2 <= sides.shape[1] <= 5 and not leading.any()


def window_sides(
    sizes: Sequence[Any], kernel_shape: list[int], strides: Any, dilations: Any, pads: Any, auto_pad: str
) -> Sides:
    """Return the padding of a convolution or a pool. The input's `sizes` matter only for SAME with a stride."""
    rank = len(kernel_shape)
    if not auto_pad.startswith("SAME"):
        return list(zip(pads[:rank], pads[rank:], strict=True)) if pads and auto_pad == "NOTSET" else [(0, 0)] * rank
    sides = []
    for axis, (kernel, stride) in enumerate(zip(kernel_shape, strides or [1] * rank, strict=True)):
        reach = (kernel - 1) * (dilations[axis] if dilations else 1)
        total = reach if stride == 1 else torch.sym_max(reach - (sizes[axis] - 1) % stride, 0)
        sides.append((total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2))
    return sides


def _sides_for(x: Tensor, kernel_shape: list[int], strides: Any, dilations: Any, pads: Any, auto_pad: str) -> Sides:
    sizes = [x.size(2 + axis) for axis in range(len(kernel_shape))] if auto_pad.startswith("SAME") else []
    return window_sides(sizes, kernel_shape, strides, dilations, pads, auto_pad)


def pad_for_window(x: Tensor, **window: Any) -> Tensor:
    """Pad a convolution's input by amounts that torch's layer can't take, as they differ between the two sides."""
    return _padded(x, _sides_for(x, **window))


def are_even(sides: Sides) -> bool:
    """Return whether the padding is symmetric and has no symbolic sizes."""
    return all(type(before) is type(after) is int and before == after for before, after in sides)


def _fit_torch_pool(sides: Sides, kernel_shape: list[int]) -> bool:
    return are_even(sides) and all(2 * side <= size for (side, _), size in zip(sides, kernel_shape, strict=True))


def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Tensor:
    sides, padding = _sides_for(x, kernel_shape, strides, dilations, pads, auto_pad), [0] * len(kernel_shape)
    if _fit_torch_pool(sides, kernel_shape):
        padding = [before for before, _ in sides]
    else:
        x = _padded(x, sides, value=-math.inf)
    pool = getattr(F, f"max_pool{len(kernel_shape)}d")
    ones = [1] * len(kernel_shape)
    pooled: Tensor = pool(x, kernel_shape, strides or ones, padding, dilations or ones, bool(ceil_mode))
    return pooled


def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    strides: Any = None,
    dilations: Any = None,
    pads: Any = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    sides = _sides_for(x, kernel_shape, strides, dilations, pads, auto_pad)

    def pooled(values: Tensor, padding: Any = 0) -> Tensor:
        pool, steps = getattr(F, f"avg_pool{len(kernel_shape)}d"), strides or [1] * len(kernel_shape)
        result: Tensor = pool(values, kernel_shape, steps, padding, bool(ceil_mode), bool(count_include_pad))
        return result

    if _fit_torch_pool(sides, kernel_shape):
        return pooled(x, [before for before, _ in sides])
    means = pooled(_padded(x, sides))
    return means if count_include_pad else means / pooled(_padded(x.new_ones([1, 1, *x.shape[2:]]), sides))


def is_plain_pool(node: ir.Node) -> bool:
    options = {name: option.value for name, option in node.attributes.items()}
    kernel, source = list(options["kernel_shape"]), node.inputs[0]
    if len(kernel) > 3 or (source and source.dtype not in (None, ir.DataType.FLOAT)):
        return False
    if node.op_type == "AveragePool" and set(options.get("dilations", [1])) != {1}:
        return False
    if options.get("ceil_mode"):  # Padding by hand would add windows that ONNX leaves out.
        is_explicit = not options.get("auto_pad", "").startswith("SAME")
        return is_explicit and _fit_torch_pool(
            window_sides([], kernel, None, None, options.get("pads"), "NOTSET"), kernel
        )
    return True


def global_average_pool(x: Tensor) -> Tensor:
    pooled: Tensor = getattr(F, f"adaptive_avg_pool{int(x.dim()) - 2}d")(x, 1)
    return pooled


def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    amounts = {"size": sizes[2:]} if sizes else {"scale_factor": scales[2:]}
    if mode == "nearest":
        return F.interpolate(x, **amounts)
    name = "bicubic" if mode == "cubic" else _LINEAR_MODES[int(x.dim())]
    return F.interpolate(x, **amounts, mode=name, align_corners=coordinate_transformation_mode == "align_corners")


def is_plain_resize(node: ir.Node) -> bool:
    options = {name: option.value for name, option in node.attributes.items()}
    mode, coordinates = options.get("mode", "nearest"), options.get("coordinate_transformation_mode", "half_pixel")
    unusual = options.get("antialias") or options.get("exclude_outside") or options.get("cubic_coeff_a", -0.75) != -0.75
    if unusual or options.get("keep_aspect_ratio_policy", "stretch") != "stretch" or not _resizes_last_axes(node):
        return False
    factors = _known_factors(node)
    is_whole = factors is not None and all(factor >= 1 and factor == int(factor) for factor in factors)
    if mode == "nearest":
        rounding = options.get("nearest_mode", "round_prefer_floor")
        is_centred = coordinates in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
        return (coordinates, rounding) == ("asymmetric", "floor") or (is_whole and is_centred)
    result = node.outputs[0].shape or ()
    if coordinates == "align_corners":
        return is_whole or len(node.inputs) > 3
    return coordinates == "half_pixel" or (coordinates == "pytorch_half_pixel" and 1 not in list(result)[2:])


def _known_factors(node: ir.Node) -> list[float] | None:
    scales = constant_of((*node.inputs, None, None)[2])
    if scales is not None and scales.size:
        return list(scales.tolist())
    before: Any = node.inputs[0] and node.inputs[0].shape
    after: Any = node.outputs[0].shape
    if before and after and all(isinstance(size, int) for size in (*before[1:], *after[1:])):
        return [1.0, *(new / old for old, new in zip(before[1:], after[1:], strict=True))]
    return None


def _resizes_last_axes(node: ir.Node) -> bool:
    """Tell whether the batch and the channels are known to stay as they are. In an NHWC file they may not."""
    source = node.inputs[0]
    if not (source and source.shape and len(source.shape) in _LINEAR_MODES and source.dtype == ir.DataType.FLOAT):
        return False
    if node.attributes.get_string("mode") == "cubic" and len(source.shape) != 4:
        return False
    if (factors := _known_factors(node)) is not None:
        return factors[:2] == [1, 1]
    if (result := node.outputs[0].shape) and result[1] == source.shape[1]:
        return True
    # Exporters build the sizes from the first two of the input's own shape.
    joined = producer((*node.inputs, None, None, None)[3], "Concat")
    kept = joined and producer(joined.inputs[0], "Slice")
    shape = kept and producer(kept.inputs[0], "Shape")
    bounds = [constant_of(each) for each in kept.inputs[1:3]] if shape else []
    return (
        bool(shape)
        and shape.inputs[0] is source
        and [each is not None and each.tolist() for each in bounds] == [[0], [2]]
    )
