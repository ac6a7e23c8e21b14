"""Range coding of weights. The tables come from integer arithmetic alone, so every machine builds the same ones."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from compress.codec.network import MAX_MAGNITUDE, Integers
from compress.errors import import_extra

TOTAL = 1 << 24
"""The sum of a table's frequencies, which is the range coder's precision."""
_SYMBOLS = 2 * MAX_MAGNITUDE + 1
_SCALES = 64
_SHAPES = ((1, 4), (1, 32), (2, 1), (2, 2), (2, 3), (2, 5), (2, 9), (2, 32))
"""The choices of (e, p) in the density (1 + (k / scale)^e / p)^-p, from Cauchy to nearly Laplace and Gaussian."""


class Prior(NamedTuple):
    """The probability model of one matrix's integers.

    Zero has its own probability, since pruning and L1 make it far more common than its neighbours.
    """

    code: int
    """The 16-bit code, from the high end: 7 bits for the share of zeros, 3 for the tail's shape, 6 for its scale."""
    bits: float
    """The estimated size of the coded matrix, in bits."""


def _tail(code: int) -> tuple[int, int, int]:
    """Decode a tail's code into (e, p, 32 * scale). The tail is the distribution of the nonzero values."""
    shape, scale = divmod(code, _SCALES)
    return *_SHAPES[shape], (4 + scale % 4) << (scale // 4)


@functools.lru_cache(maxsize=512)
def frequencies(code: int) -> NDArray[np.int64]:
    """Return a prior's frequency table for -MAX_MAGNITUDE..MAX_MAGNITUDE. Entries are at least 1 and sum to TOTAL."""
    zeros, tail = divmod(code, len(_SHAPES) * _SCALES)
    e, p, scale = _tail(tail)
    inverses = [(p * scale**e + (32 * k) ** e) ** p for k in range(1, MAX_MAGNITUDE + 1)]
    weights = [(inverses[0] << 32) // inverse for inverse in inverses]
    one_side, total = (TOTAL - _SYMBOLS) * (255 - 2 * zeros) // 512, sum(weights)
    side = [1 + one_side * weight // total for weight in weights]
    return np.array([*reversed(side), TOTAL - 2 * sum(side), *side], np.int64)


@functools.cache
def _tail_bits() -> NDArray[np.float64]:
    """Return the bits that a nonzero value and its sign cost, indexed by [magnitude - 1, tail].

    Floating point is safe here, because the table only guides the encoder's choice of a prior.
    """
    e, p, scale = np.array([_tail(code) for code in range(len(_SHAPES) * _SCALES)], np.float64).T
    density = (1 + (32 * np.arange(1, MAX_MAGNITUDE + 1)[:, None] / scale) ** e / p) ** -p
    bits: NDArray[np.float64] = -np.log2(density / density.sum(0) / 2 + 1 / TOTAL)
    return bits


def best_prior(integers: Integers) -> Prior:
    """Return the prior that codes these integers in the fewest estimated bits."""
    counts = np.bincount(np.abs(integers).ravel(), minlength=2).astype(np.float64)
    zeros = min(int(128 * counts[0] / integers.size), 127)
    share = (zeros + 0.5) / 128
    # Unlike @, einsum wakes no BLAS threads, which would then compete with torch's.
    tails = np.einsum("k,kt->t", counts[1:], _tail_bits()[: len(counts) - 1])
    bits = tails.min() - counts[0] * np.log2(share) - (integers.size - counts[0]) * np.log2(1 - share)
    return Prior(zeros * len(tails) + int(tails.argmin()), float(bits))


def streams() -> Any:
    """Import and return `constriction.stream`, which is an optional dependency."""
    return import_extra("constriction", "codec").stream


def _model(code: int) -> Any:
    # constriction gives each symbol a frequency of 1, and divides the rest of TOTAL in proportion to these values.
    # They sum to exactly that rest, so nothing is rounded.
    return streams().model.Categorical((frequencies(code) - 1).astype(np.float64), perfect=False)


def encode_integers(matrices: Sequence[Integers], priors: Sequence[int]) -> bytes:
    coder = streams().queue.RangeEncoder()
    for integers, prior in zip(matrices, priors, strict=True):
        coder.encode(integers.ravel() + MAX_MAGNITUDE, _model(prior))
    return bytes(coder.get_compressed().astype("<u4").tobytes())


def decode_integers(payload: bytes, shapes: Sequence[tuple[int, int]], priors: Sequence[int]) -> list[Integers]:
    coder = streams().queue.RangeDecoder(np.frombuffer(payload, "<u4").astype(np.uint32))
    return [
        coder.decode(_model(prior), rows * columns).reshape(rows, columns) - MAX_MAGNITUDE
        for (rows, columns), prior in zip(shapes, priors, strict=True)
    ]
