"""Arithmetic on shapes, which stays in Python numbers so that tracing and export see sizes as sizes.

The numbers are held in NumPy arrays of objects, as they may be the symbolic sizes of a tracer.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Sizes = NDArray[np.object_]


def as_sizes(numbers: Any) -> Sizes:
    """Wrap a number or a nested list. NumPy's own constructor would ask a symbolic size for its value."""
    if isinstance(numbers, np.ndarray):
        return numbers
    if isinstance(numbers, list):
        return np.stack(list(map(as_sizes, numbers))) if numbers else np.empty(0, object)
    wrapped = np.empty((), object)
    wrapped[()] = numbers
    return wrapped


def _elementwise(function: Callable[..., Any]) -> Callable[..., Sizes]:
    def apply(*operands: Sizes) -> Sizes:
        broadcast = np.broadcast_arrays(*operands)
        results = [function(*numbers) for numbers in zip(*(each.flat for each in broadcast), strict=True)]
        return as_sizes(results).reshape(broadcast[0].shape)

    return apply


def _shape(x: Any, *, start: int = 0, end: int | None = None) -> Sizes:
    return as_sizes([x.size(axis) for axis in range(int(x.dim()))[start:end]])


def _divide(left: Any, right: Any) -> Any:
    """Divide integers, rounding towards zero as ONNX does. Symbolic sizes are never negative, so `//` suits them."""
    return math.trunc(left / right) if type(left) is type(right) is int else left // right


def _remainder(left: Sizes, right: Sizes, *, fmod: int = 0) -> Sizes:
    """Return the remainders, which have the sign of the dividend with `fmod`, and else that of the divisor."""
    return _elementwise((lambda a, b: a - b * _divide(a, b)) if fmod else operator.mod)(left, right)


def _slice(sizes: Sizes, starts: Sizes, ends: Sizes, axes: Sizes | None = None, steps: Sizes | None = None) -> Sizes:
    index = [slice(None)] * sizes.ndim
    for position, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = slice(starts[position], ends[position], None if steps is None else steps[position])
    return sizes[tuple(index)]


def _reshape(sizes: Sizes, shape: Sizes, *, allowzero: int = 0) -> Sizes:
    return sizes.reshape([size if size or allowzero else sizes.shape[axis] for axis, size in enumerate(shape)])


def _product(sizes: Sizes, axes: Sizes | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Sizes:
    return as_sizes(np.prod(sizes, None if axes is None else tuple(axes), keepdims=bool(keepdims)))


SIZE_OPERATORS: dict[str, Callable[..., Sizes]] = {
    "Shape": _shape,
    "Size": lambda x: as_sizes(x.numel()),
    "Identity": lambda sizes: sizes,
    "Cast": lambda sizes, **_: sizes,
    "Gather": lambda sizes, index, axis=0: as_sizes(sizes.take(index.astype(np.int64), axis)),
    "Slice": _slice,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Unsqueeze": lambda sizes, axes: np.expand_dims(sizes, tuple(axes.flat)),
    "Squeeze": lambda sizes, axes=None: sizes.squeeze(None if axes is None else tuple(axes.flat)),
    "Reshape": _reshape,
    "Transpose": lambda sizes, perm=None: sizes.transpose(perm),
    "ReduceProd": _product,
    "Add": _elementwise(operator.add),
    "Sub": _elementwise(operator.sub),
    "Mul": _elementwise(operator.mul),
    "Div": _elementwise(_divide),
    "Mod": _remainder,
    "Neg": _elementwise(operator.neg),
    "Equal": _elementwise(lambda left, right: bool(left == right)),
    "Where": _elementwise(lambda flag, left, right: left if flag else right),
}
"""The operators that can run on sizes. `Shape` and `Size` read a tensor, and all others read sizes."""
INDEXING = ("Gather", "Slice", "Unsqueeze", "Squeeze", "Reshape", "ReduceProd")
"""These operators need constants for all inputs but the first."""
