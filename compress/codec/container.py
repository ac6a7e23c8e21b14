"""Reading and writing the `.siren` file format, which docs/codec.md describes."""

import math
import struct
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from compress.codec import entropy
from compress.codec.network import (
    MAX_FREQUENCIES,
    MAX_LAYERS,
    MAX_SIDE,
    Bands,
    Layout,
    LimitError,
    Matrix,
    Network,
    Spectrum,
    require_within,
    step_codes,
    step_values,
)
from compress.errors import InputError

MAGIC = b"SIRN"
VERSION = 1
MAX_FILE_BYTES = 1 << 26
_COLOUR, _BANDS = 1, 2
_STEP_FOR_EACH_ROW = 0
_CHECKSUM = 4
_CODER_SLACK = 4


def _varints(*numbers: int) -> bytes:
    content = bytearray()
    for number in numbers:
        while number > 127:
            content.append(number & 127 | 128)
            number >>= 7
        content.append(number)
    return bytes(content)


def _header(network: Network, priors: Sequence[int]) -> bytes:
    layout, encoding = network.layout, network.layout.encoding
    flags = _COLOUR * (layout.channels == 3) + _BANDS * isinstance(encoding, Bands)
    parts = [
        MAGIC + bytes([VERSION, flags]) + _varints(layout.height, layout.width, encoding.count),
        struct.pack(f"<{encoding.count}f", *encoding.values) if isinstance(encoding, Bands) else _varints(encoding.top),
        _varints(len(layout.units), *layout.units),
        struct.pack(f"<{layout.channels}e", *network.offset),
    ]
    for matrix, prior in zip(network.matrices, priors, strict=True):
        marker = [_STEP_FOR_EACH_ROW] if len(matrix.steps) > 1 else []
        words = [prior, *marker, *step_codes(matrix.steps).tolist()]
        parts.append(struct.pack(f"<{len(words)}H", *words))
    return b"".join(parts)


def pack(network: Network) -> bytes:
    integers = [matrix.integers for matrix in network.matrices]
    priors = [entropy.best_prior(each).code for each in integers]
    body = _header(network, priors) + entropy.encode_integers(integers, priors)
    return body + struct.pack("<I", zlib.crc32(body))


def estimate_bytes(network: Network) -> float:
    """Estimate `len(pack(network))` to within a few bytes. It is cheap enough to call during training."""
    priors = [entropy.best_prior(matrix.integers) for matrix in network.matrices]
    header = _header(network, [prior.code for prior in priors])
    return len(header) + sum(prior.bits for prior in priors) / 8 + _CODER_SLACK + _CHECKSUM


def boundary(holds: Callable[[float], bool], safe: float, bold: float, halvings: int = 16) -> float:
    """Bisect on a logarithmic scale for the value nearest to `bold` at which `holds` is true.

    If it is true for none of the values tried, return `safe`, which is not tested.
    """
    if holds(bold):
        return bold
    for _ in range(halvings):
        middle = math.sqrt(safe * bold)
        safe, bold = (middle, bold) if holds(middle) else (safe, middle)
    return safe


def _damaged(reason: str) -> InputError:
    return InputError(f"the file is damaged: {reason}. Use another copy, or encode the picture again.")


class _Reader:
    def __init__(self, content: bytes, position: int) -> None:
        self.content, self.position = content, position

    def take(self, kind: str, count: int = 1) -> tuple[Any, ...]:
        start, self.position = self.position, self.position + count * struct.calcsize(kind)
        if self.position > len(self.content):
            raise _damaged("it ends inside its header")
        values = struct.unpack_from(f"<{count}{kind}", self.content, start)
        if not all(map(math.isfinite, values)):
            raise _damaged("its header holds a number that is not finite")
        return values

    def varint(self) -> int:
        number = 0
        for shift in range(0, 35, 7):
            byte: int = self.take("B")[0]
            number |= (byte & 127) << shift
            if byte < 128:
                return number
        raise _damaged("its header holds a number of more than five bytes")

    def bounded(self, what: str, most: int, least: int = 1) -> int:
        require_within(what, number := self.varint(), most, least)
        return number

    def layout(self) -> Layout:
        (flags,) = self.take("B")
        if flags & ~(_COLOUR | _BANDS):
            raise _damaged("its header sets flags that have no meaning")
        height, width, count = self.varint(), self.varint(), self.bounded("frequencies", MAX_FREQUENCIES, 0)
        encoding = Bands(self.take("f", count)) if flags & _BANDS else Spectrum(count, self.bounded("cycles", MAX_SIDE))
        units = tuple(self.varint() for _ in range(self.bounded("sine layers", MAX_LAYERS)))
        layout = Layout(height, width, 3 if flags & _COLOUR else 1, encoding, units)
        layout.check_limits()
        return layout


def _checked_body(content: bytes) -> bytes:
    if not content or not MAGIC.startswith(content[: len(MAGIC)]):
        raise InputError("this is not a .siren file. Name one that `nncompress encode` wrote.")
    if len(content) <= len(MAGIC) + _CHECKSUM:
        raise _damaged("it is truncated")
    # The version is checked before the checksum, which a newer format may compute in another way.
    if (version := content[len(MAGIC)]) > VERSION:
        raise InputError(
            f"the file has format version {version}, and this nncompress reads up to {VERSION}. Upgrade nncompress."
        )
    if len(content) > MAX_FILE_BYTES:
        raise _damaged(f"it is longer than the format's limit of {MAX_FILE_BYTES:,} bytes")
    body = content[:-_CHECKSUM]
    if struct.pack("<I", zlib.crc32(body)) != content[-_CHECKSUM:]:
        raise _damaged("its checksum does not match, so it was truncated or altered")
    if version < 1:
        raise _damaged("there is no format version 0")
    return body


def unpack(content: bytes) -> Network:
    reader = _Reader(_checked_body(content), len(MAGIC) + 1)
    try:
        layout = reader.layout()
    except LimitError as error:
        raise _damaged(f"its header asks for {error}") from None
    offset, priors, steps = reader.take("e", layout.channels), [], []
    for rows, _ in layout.shapes:
        prior, step = reader.take("H", 2)
        priors.append(prior)
        steps.append(step_values(reader.take("H", rows) if step == _STEP_FOR_EACH_ROW else [step]))
    payload = reader.content[reader.position :]
    if not payload or len(payload) % 4:
        raise _damaged("its weights are cut short")
    try:
        integers = entropy.decode_integers(payload, layout.shapes, priors)
    except AssertionError:  # constriction raises this for an invalid stream
        raise _damaged("its weights can't be decoded") from None
    return Network(layout, [Matrix(*pair) for pair in zip(integers, steps, strict=True)], offset)


def read(path: Path) -> Network:
    try:
        with path.open("rb") as file:
            return unpack(file.read(MAX_FILE_BYTES + 1))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}. Name a .siren file.") from None
    except InputError as error:
        error.place = str(path)
        raise
