"""The table of ONNX operators that are translated into torch's functions. A new operator is one row.

A row's function takes the node's inputs by position and its attributes by name, as opset 18 and later define them.
A node runs in ONNX Runtime instead if the function lacks one of its attributes, or if `accepts` returns False. A
function that is built into torch has no signature to check, so wrap it in a lambda.

Whether channels can be pruned through the torch function is another matter, which `graph/operators.py` decides for all
models alike.
"""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional as F

from compress.exporting.passes import constant_of
from compress.importing import windows
from compress.importing.reading import TORCH_TYPES

Numbers = Any
"""A Python number, or a list of them. They may be the symbolic sizes of a tracer."""
_ENDLESS = 2**31 - 1
"""Exporters write a number of at least this size for a slice that runs to the end."""


@dataclass(frozen=True)
class Translation:
    function: Callable[..., Any]
    numbers: tuple[int, ...] = ()
    """The positions of the inputs that the function takes as Python numbers, such as a shape or axes."""
    takes_scalars: bool = False
    """Whether a constant with a single value may be passed as a number, as in `x * 0.5`."""
    needs_device: bool = False
    """Whether the function makes a tensor from numbers. It then gets an extra first tensor, for its device."""
    outputs: int | None = 1
    """The most outputs that the function gives, or None for any number."""
    accepts: Callable[[ir.Node], bool] = lambda node: True

    def translates(self, node: ir.Node) -> bool:
        """Return whether the function supports this node's inputs, attributes and outputs."""
        try:
            inspect.signature(self.function).bind(*[None] * self.needs_device, *node.inputs, **node.attributes)
        except TypeError:
            return False
        return len(node.outputs) <= (self.outputs or len(node.outputs)) and self.accepts(node)


def _unary(function: Callable[[Tensor], Tensor]) -> Translation:
    return Translation(lambda x: function(x))


def _binary(function: Callable[[Any, Any], Tensor]) -> Translation:
    return Translation(lambda left, right: function(left, right), takes_scalars=True)


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Translation:
    return Translation(lambda *operands: reduce(function, operands))


def _rank(x: Tensor) -> int:
    return int(x.dim())


def _is(number: Any, value: int) -> bool:
    """Return whether `number` is a plain int equal to `value`, without forcing a symbolic size to a concrete one."""
    return type(number) is int and number == value


def _is_float(operand: Any) -> bool:
    return type(operand) is float or (hasattr(operand, "dtype") and operand.dtype.is_floating_point)


def dtype_of(code: int) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, ir.DataType(code).numpy().name)
    return dtype


def _with_dtype(result: Tensor, like: Tensor) -> Tensor:
    return result if result.dtype == like.dtype else result.to(like.dtype)


# Arithmetic


def _divide(left: Any, right: Any) -> Any:
    return left / right if _is_float(left) or _is_float(right) else torch.div(left, right, rounding_mode="trunc")


def _power(base: Any, exponent: Any) -> Any:
    return _with_dtype(base**exponent, base) if hasattr(base, "dtype") else base**exponent


def _clip(x: Tensor, low: Numbers = None, high: Numbers = None) -> Tensor:
    low, high = (each[0] if isinstance(each, list) else each for each in (low, high))
    if type(low) is float and low == 0 and (high is None or high == 6):
        return F.relu(x) if high is None else F.relu6(x)
    return x if low is None and high is None else x.clamp(low, high)


def _hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if beta != 0.5:
        return (x * alpha + beta).clamp(0, 1)
    return F.hardsigmoid(x if math.isclose(6 * alpha, 1, rel_tol=1e-6) else x * (6 * alpha))


def _gemm(
    a: Tensor, b: Tensor, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    product = (a.transpose(-1, -2) if transA else a) @ (b.transpose(-1, -2) if transB else b)
    product = product if alpha == 1 else alpha * product
    return product if c is None else product + beta * c


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
) -> Tensor:
    if has_tokens_first := _rank(query) == 3:
        query, key, value = (
            x.reshape(x.size(0), x.size(1), heads, int(x.size(2)) // heads).transpose(1, 2)
            for x, heads in ((query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads))
        )
    grouped: dict[str, Any] = {"enable_gqa": True} if q_num_heads != kv_num_heads else {}
    mixed = F.scaled_dot_product_attention(query, key, value, mask, is_causal=bool(is_causal), scale=scale, **grouped)
    return mixed.transpose(1, 2).flatten(2) if has_tokens_first else mixed


def _is_plain_attention(node: ir.Node) -> bool:
    """Return whether `_attention` can translate this node.

    torch takes no mask together with `is_causal`, and must be told if heads share their keys.
    """
    query, key, _, mask = (*node.inputs, None)[:4]
    if not (query and key and query.shape and key.shape) or (mask and node.attributes.get_int("is_causal")):
        return False
    heads = query.shape[1], key.shape[1]
    shares_keys = all(isinstance(count, int) for count in heads) and heads[0] != heads[1]
    has_short_mask = mask and mask.shape and mask.shape.is_static(-1) and mask.shape[-1] not in (1, key.shape[-2])
    return not has_short_mask and (len(query.shape) == 3 or not shares_keys)


def _reduction(function: Callable[[Tensor, list[int], bool], Tensor]) -> Translation:
    def apply(x: Tensor, axes: Numbers = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        return _with_dtype(function(x, axes or list(range(_rank(x))), bool(keepdims)), x)

    def accepts(node: ir.Node) -> bool:
        axes, source = constant_of((*node.inputs, None)[1]), node.inputs[0]
        does_nothing = node.attributes.get_int("noop_with_empty_axes") and (axes is None or not axes.size)
        return not does_nothing and not (source and source.shape and 0 in list(source.shape))

    return Translation(apply, numbers=(1,), accepts=accepts)


def _mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if keep and _rank(x) == 4 and sorted(axis % 4 for axis in axes) == [2, 3]:
        return windows.global_average_pool(x)
    return (x if _is_float(x) else x.float()).mean(axes, keep)


def _position_of(function: Callable[..., Tensor]) -> Translation:
    return Translation(
        lambda x, *, axis=0, keepdims=1, select_last_index=0: function(x, axis, bool(keepdims)),
        accepts=lambda node: not node.attributes.get_int("select_last_index"),
    )


# Moving values


def _reshape(x: Tensor, shape: Numbers, *, allowzero: int = 0) -> Tensor:
    return x.reshape([x.size(axis) if _is(size, 0) and not allowzero else size for axis, size in enumerate(shape)])


def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if axis == 1 < _rank(x):
        return x.flatten(1)
    return x.reshape(math.prod(x.size(each) for each in range(_rank(x))[:axis]), -1)


def _squeeze(x: Tensor, axes: Numbers = None) -> Tensor:
    if axes is None:
        return x.squeeze()
    for axis in sorted((axis % _rank(x) for axis in axes), reverse=True):
        x = x.squeeze(axis)
    return x


def _unsqueeze(x: Tensor, axes: Numbers) -> Tensor:
    axes = axes if isinstance(axes, list) else [axes]
    for axis in sorted([axis % (_rank(x) + len(axes)) for axis in axes]):
        x = x.unsqueeze(axis)
    return x


def _concat(*parts: Tensor, axis: int, batch_axis: int | None = None) -> Tensor:
    """Concatenate tensors, after broadcasting them along `batch_axis` if that is given.

    It is given where a file with a fixed batch size joins a constant, such as a class token, to each example.
    """
    if batch_axis is not None:
        count: Any = 1
        for part in parts:
            count = torch.sym_max(count, part.size(batch_axis))
        sizes = [count if each == batch_axis else -1 for each in range(_rank(parts[0]))]
        parts = tuple(part.expand(sizes) for part in parts)
    return torch.cat(parts, axis)


def _split(x: Tensor, sizes: Numbers = None, *, axis: int = 0, num_outputs: int = 0) -> Sequence[Tensor]:
    return x.chunk(num_outputs, axis) if sizes is None else x.split(sizes, axis)


def _slice(x: Tensor, starts: Numbers, ends: Numbers, axes: Numbers = None, steps: Numbers = None) -> Tensor:
    index = [slice(None)] * _rank(x)
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        if step < 0:  # torch slices only forwards.
            x, start, end, step = x.flip(axis), -start - 1, -end - 1, -step
        is_endless = type(end) is int and end >= _ENDLESS
        index[axis] = slice(None if _is(start, 0) else start, None if is_endless else end, None if step == 1 else step)
    return x[tuple(index)]


def _gather(x: Tensor, index: Any, *, axis: int = 0) -> Tensor:
    axis %= _rank(x)
    if not hasattr(index, "dtype"):
        return x[(*[slice(None)] * axis, index)]
    picked = x.index_select(axis, _counted_from_start(index, x.size(axis)).reshape(-1))
    if _rank(index) == 1:
        return picked
    sizes = [x.size(each) for each in range(_rank(x))]
    return picked.reshape([*sizes[:axis], *(index.size(each) for each in range(_rank(index))), *sizes[axis + 1 :]])


def _counted_from_start(index: Tensor, size: int) -> Tensor:
    return torch.where(index < 0, index + size, index).long()


def _expand(x: Tensor, shape: Numbers) -> Tensor:
    """Expand as ONNX does. It broadcasts both ways, so a 1 in `shape` keeps the tensor's own size."""
    new_axes = len(shape) - _rank(x)
    sizes = [-1 if axis >= new_axes and _is(size, 1) else size for axis, size in enumerate(shape)]
    return x.expand([-1] * -new_axes + sizes)


def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


def _triangle(x: Tensor, diagonal: Numbers = 0, *, upper: int = 1) -> Tensor:
    diagonal = diagonal[0] if isinstance(diagonal, list) else diagonal
    return x.triu(diagonal) if upper else x.tril(diagonal)


# Making tensors


def _filled(like: Tensor, shape: Numbers, *, value: Any = ("float32", 0.0)) -> Tensor:
    return like.new_full(shape, value[1], dtype=getattr(torch, value[0]))


def _range(like: Tensor, start: Numbers, limit: Numbers, step: Numbers, *, dtype: str = "int64") -> Tensor:
    return torch.arange(start, limit, step, dtype=getattr(torch, dtype), device=like.device)


def tensor_of_sizes(like: Tensor, sizes: Numbers, *, dtype: str) -> Tensor:
    if isinstance(sizes, list) and sizes:
        return torch.stack([tensor_of_sizes(like, each, dtype=dtype) for each in sizes])
    if isinstance(sizes, list):
        return like.new_zeros(0, dtype=getattr(torch, dtype))
    return like.new_full((), sizes, dtype=getattr(torch, dtype))


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in ("Abs", "Neg", "Exp", "Log", "Sqrt", "Reciprocal", "Erf")},
    **{name: getattr(torch, name.lower()) for name in ("Sin", "Cos", "Tan", "Atan", "Tanh", "Sigmoid")},
    **{name: getattr(torch, name.lower()) for name in ("Floor", "Ceil", "Round", "Sign", "IsNaN")},
    **{name: getattr(F, name.lower()) for name in ("Relu", "HardSwish", "Mish", "Softplus", "Softsign")},
    "Not": torch.logical_not,
    "Identity": lambda x: x,
}
_BINARY: dict[str, Callable[[Any, Any], Tensor]] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": _divide, "Pow": _power},
    **{"Equal": operator.eq, "Less": operator.lt, "Greater": operator.gt},
    **{"LessOrEqual": operator.le, "GreaterOrEqual": operator.ge},
}
TRANSLATIONS: dict[str, Translation] = {
    **{name: _unary(function) for name, function in _UNARY.items()},
    **{name: _binary(function) for name, function in _BINARY.items()},
    "And": _variadic(torch.logical_and),
    "Or": _variadic(torch.logical_or),
    "Xor": _variadic(torch.logical_xor),
    "Min": _variadic(torch.minimum),
    "Max": _variadic(torch.maximum),
    "Sum": _variadic(operator.add),
    "MatMul": _variadic(operator.matmul),
    "Mod": Translation(
        lambda left, right, *, fmod=0: torch.fmod(left, right) if fmod else torch.remainder(left, right)
    ),
    "Where": Translation(lambda flags, left, right: torch.where(flags, left, right)),
    "Clip": Translation(_clip, numbers=(1, 2)),
    "Elu": Translation(lambda x, *, alpha=1.0: F.elu(x, alpha)),
    "LeakyRelu": Translation(lambda x, *, alpha=0.01: F.leaky_relu(x, alpha)),
    "PRelu": Translation(lambda x, slope: torch.where(x < 0, x * slope, x)),
    "Gelu": Translation(lambda x, *, approximate="none": F.gelu(x, approximate=approximate)),
    "Swish": Translation(lambda x, *, alpha=1.0: F.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x)),
    "HardSigmoid": Translation(_hard_sigmoid),
    "Softmax": Translation(lambda x, *, axis=-1: x.softmax(axis)),
    "LogSoftmax": Translation(lambda x, *, axis=-1: x.log_softmax(axis)),
    "Dropout": Translation(lambda x, ratio=None, *, seed=0: x, numbers=(1,)),
    "Cast": Translation(
        lambda x, *, to, saturate=1, round_mode="up": x.to(dtype_of(to)),
        accepts=lambda node: ir.DataType(node.attributes["to"].value).numpy().name in TORCH_TYPES,
    ),
    "Gemm": Translation(_gemm),
    "Einsum": Translation(lambda *operands, equation: torch.einsum(equation, *operands)),
    "Attention": Translation(_attention, accepts=_is_plain_attention),
    "ReduceMean": _reduction(_mean),
    "ReduceSum": _reduction(lambda x, axes, keep: x.sum(axes, keep)),
    "ReduceMax": _reduction(lambda x, axes, keep: x.amax(axes, keep)),
    "ReduceMin": _reduction(lambda x, axes, keep: x.amin(axes, keep)),
    "ReduceL2": _reduction(lambda x, axes, keep: torch.linalg.vector_norm(x.float(), 2, axes, keep)),
    "ReduceSumSquare": _reduction(lambda x, axes, keep: (x * x).sum(axes, keep)),
    "ArgMax": _position_of(torch.argmax),
    "ArgMin": _position_of(torch.argmin),
    "CumSum": Translation(
        lambda x, axis, *, exclusive=0, reverse=0: _with_dtype(
            x.cumsum(axis[0] if isinstance(axis, list) else axis), x
        ),
        numbers=(1,),
        accepts=lambda node: not any(option.value for option in node.attributes.values()),
    ),
    "Reshape": Translation(_reshape, numbers=(1,)),
    "Flatten": Translation(_flatten),
    "Squeeze": Translation(_squeeze, numbers=(1,)),
    "Unsqueeze": Translation(_unsqueeze, numbers=(1,)),
    "Transpose": Translation(lambda x, *, perm=None: x.permute(perm or list(range(_rank(x)))[::-1])),
    "Concat": Translation(_concat),
    "Split": Translation(_split, numbers=(1,), outputs=None),
    "Slice": Translation(_slice, numbers=(1, 2, 3, 4)),
    "Gather": Translation(_gather, takes_scalars=True),
    "GatherElements": Translation(lambda x, index, *, axis=0: x.gather(axis, _counted_from_start(index, x.size(axis)))),
    "Expand": Translation(_expand, numbers=(1,)),
    "Tile": Translation(lambda x, repeats: x.repeat(repeats), numbers=(1,)),
    "Trilu": Translation(_triangle, numbers=(1,)),
    "DepthToSpace": Translation(_depth_to_space),
    "ConstantOfShape": Translation(_filled, numbers=(0,), needs_device=True),
    "Range": Translation(_range, numbers=(0, 1, 2), needs_device=True),
    "Pad": Translation(windows.pad, numbers=(1, 2, 3), accepts=windows.is_plain_pad),
    "Resize": Translation(windows.resize, numbers=(1, 2, 3), accepts=windows.is_plain_resize),
    "MaxPool": Translation(windows.max_pool, accepts=windows.is_plain_pool),
    "AveragePool": Translation(windows.average_pool, accepts=windows.is_plain_pool),
    "GlobalAveragePool": Translation(windows.global_average_pool),
    "GlobalMaxPool": Translation(lambda x: x.amax(list(range(2, _rank(x))), True)),
    # The translator adds the last two by itself. They are not ONNX's.
    "PadForWindow": Translation(windows.pad_for_window),
    "TensorOfSizes": Translation(tensor_of_sizes, numbers=(0,), needs_device=True),
}
