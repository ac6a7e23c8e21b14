"""What a `.siren` file holds, and how large that may be. Nothing here needs torch, so a bad file is refused at once."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from compress.errors import InputError

Integers = NDArray[np.int32]
Floats = NDArray[np.float32]

MAX_MAGNITUDE = 2047
MAX_SIDE = 65_535
MAX_PIXELS = 100_000_000
MAX_LAYERS = 256
MAX_UNITS = 4096
MAX_FREQUENCIES = 128
MAX_PARAMETERS = 20_000_000
MAX_PRODUCTS = 30_000_000_000_000


@dataclass(frozen=True)
class Spectrum:
    """The encoder's positional encoding: sines and cosines of `count` frequencies.

    The frequencies range from ½ to `top` cycles along the picture's longer side.
    """

    count: int
    top: int

    @property
    def inputs(self) -> int:
        return 4 * self.count


@dataclass(frozen=True)
class Bands:
    """The `siren` model's positional encoding: each coordinate in -1..1, and its sine and cosine at each frequency."""

    values: tuple[float, ...]

    @property
    def count(self) -> int:
        return len(self.values)

    @property
    def inputs(self) -> int:
        return 2 + 4 * self.count


@dataclass(frozen=True)
class Layout:
    """The picture's size and the network's shape. `units` has the width of each sine layer."""

    height: int
    width: int
    channels: int
    encoding: Spectrum | Bands
    units: tuple[int, ...]

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The shape of each layer's weight matrix, followed by that of one row with the biases of all sine layers."""
        sizes = [self.encoding.inputs, *self.units, self.channels]
        return [*((outputs, inputs) for inputs, outputs in pairwise(sizes)), (1, sum(self.units))]

    @property
    def parameters(self) -> int:
        return sum(rows * columns for rows, columns in self.shapes)

    def check_limits(self) -> None:
        require_within("pixels in height", self.height, MAX_SIDE)
        require_within("pixels in width", self.width, MAX_SIDE)
        require_within("pixels", self.pixels, MAX_PIXELS)
        require_within("sine layers", len(self.units), MAX_LAYERS)
        for units in self.units:
            require_within("units in a layer", units, MAX_UNITS)
        require_within("frequencies", self.encoding.count, MAX_FREQUENCIES, int(isinstance(self.encoding, Spectrum)))
        require_within("parameters", self.parameters, MAX_PARAMETERS)
        require_within("multiplications to decode", self.parameters * self.pixels, MAX_PRODUCTS)


class LimitError(InputError):
    """A size is outside the format's limits. The caller adds the advice, since it knows where the size came from."""


def require_within(what: str, value: int, most: int, least: int = 1) -> None:
    if not least <= value <= most:
        raise LimitError(f"{value:,} {what}, and the format's limit is {least} to {most:,}")


@dataclass(frozen=True, eq=False)
class Matrix:
    """A quantized matrix: integers times a step, per matrix or per row. The steps are values of `step_values`."""

    integers: Integers
    steps: Floats

    @property
    def values(self) -> Floats:
        return self.integers.astype(np.float32) * self.steps[:, None]


@dataclass(frozen=True, eq=False)
class Network:
    """The quantized SIREN that a file holds.

    Each layer computes sin(Wx + b), with ω folded in. The last is linear, has `offset` as its bias, and outputs 0..1.
    """

    layout: Layout
    matrices: list[Matrix]
    offset: tuple[float, ...]


def step_values(codes: ArrayLike) -> Floats:
    """Decode quantization steps from unsigned 16-bit floats, with 5 bits of exponent and 11 of mantissa."""
    exponent, mantissa = np.divmod(np.asarray(codes, np.int32), 2048)
    steps: Floats = np.ldexp(2048.0 + mantissa, exponent - 37).astype(np.float32)
    return steps


def step_codes(steps: ArrayLike) -> Integers:
    """Encode quantization steps as the nearest 16-bit codes. This is the inverse of `step_values`."""
    fraction, exponent = np.frexp(np.maximum(np.atleast_1d(steps).astype(np.float64), 2.0**-26))
    codes: Integers = ((exponent + 24) * 2048 + np.rint(fraction * 4096)).clip(1, 65_535).astype(np.int32)
    return codes


def rounded(values: Floats, steps: ArrayLike, shrink: float = 0.0) -> Matrix:
    """Quantize to the nearest matrix that a file can hold, after moving each value `shrink` steps towards zero."""
    stored = step_values(step_codes(steps))
    magnitudes = np.rint(np.abs(values) / stored[:, None] - shrink).clip(0, MAX_MAGNITUDE)
    return Matrix((magnitudes * np.sign(values)).astype(np.int32), stored)


def byte_budget(bpp: float, pixels: int, minimum: int) -> int:
    """Return the most bytes that `bpp` bits per pixel allow. Raise if that is less than `minimum`."""
    if not 0 < bpp < math.inf:
        raise InputError(f"the rate must be above 0 bits a pixel, but is {bpp}.")
    budget = int(min(bpp * pixels / 8, 2**40))
    if budget < minimum:
        least = 8 * minimum / pixels
        unit = 10.0 ** (math.floor(math.log10(least)) - 2)
        raise InputError(
            f"{bpp:g} bits a pixel leave {budget:,} bytes for this picture, and the minimum is {minimum:,} bytes. "
            f"Use --bpp {math.ceil(least / unit + 1e-6) * unit:.3g} or more."
        )
    return budget
