import struct
from bisect import bisect_right

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compress.codec import container, entropy
from compress.codec.container import estimate_bytes, pack, unpack
from compress.codec.network import MAX_MAGNITUDE, step_codes, step_values
from compress.codec.rendering import render
from compress.data.images import open_image, to_pixels
from compress.errors import InputError
from tests.codec.helpers import FIXTURES, random_network, sealed

VALID = (FIXTURES / "spectrum.siren").read_bytes()


@pytest.mark.parametrize("name", ["spectrum", "bands"])
def test_version_1_files_keep_their_pixels(name):
    pixels, expected = render(container.read(FIXTURES / f"{name}.siren")), open_image(FIXTURES / f"{name}.png")
    differences = (pixels.int() - to_pixels(expected)).abs()
    assert differences.max() <= 1
    assert differences.float().mean() < 0.01


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_a_network_survives_its_file(seed):
    network = random_network(seed)
    content = pack(network)
    back = unpack(content)
    assert (back.layout, back.offset) == (network.layout, network.offset)
    for got, wanted in zip(back.matrices, network.matrices, strict=True):
        assert np.array_equal(got.integers, wanted.integers)
        assert np.array_equal(got.steps, wanted.steps)
    assert estimate_bytes(network) == pytest.approx(len(content), abs=8)


def test_each_step_code_stands_for_its_own_value():
    codes = np.arange(1, 2**16)
    assert np.array_equal(step_codes(step_values(codes)), codes)
    assert step_codes([0, 1e9]).tolist() == [1, 2**16 - 1]


def range_decoded(payload, table, count):
    """The decoder of docs/codec.md, in Python's integers."""
    words = iter([*struct.unpack(f"<{len(payload) // 4}I", payload), 0, 0])
    starts, span, point = [0, *np.cumsum(table).tolist()], 2**64 - 1, next(words) << 32 | next(words)
    for _ in range(count):
        unit = span >> 24
        symbol = bisect_right(starts, point // unit) - 1
        point, span = point - unit * starts[symbol], unit * int(table[symbol])
        if span < 2**32:
            point, span = point << 32 | next(words), span << 32
        yield symbol - MAX_MAGNITUDE


@settings(max_examples=20)
@given(st.integers(0, 2**16 - 1), st.lists(st.integers(-MAX_MAGNITUDE, MAX_MAGNITUDE), min_size=1, max_size=60))
def test_the_coder_uses_exactly_the_integer_tables(prior, values):
    table = entropy.frequencies(prior)
    assert table.sum() == entropy.TOTAL
    assert table.min() >= 1
    payload = entropy.encode_integers([np.array(values, np.int32)], [prior])
    assert list(range_decoded(payload, table, len(values))) == values


@pytest.mark.parametrize("distribution", ["laplace", "normal"])
@pytest.mark.parametrize("density", [0.2, 1])
def test_weights_cost_little_more_than_their_entropy(distribution, density):
    random = np.random.default_rng(0)
    integers = (getattr(random, distribution)(0, 5, 20_000) * (random.random(20_000) < density)).round().astype("i4")
    counts = np.unique(integers, return_counts=True)[1]
    bound = -(counts * np.log2(counts / counts.sum())).sum()
    assert 8 * len(entropy.encode_integers([integers], [entropy.best_prior(integers).code])) < 1.02 * bound


def test_every_truncation_and_every_altered_byte_is_refused():
    for index in range(len(VALID)):
        for content in (VALID[:index], VALID[:index] + bytes([VALID[index] ^ 16]) + VALID[index + 1 :]):
            with pytest.raises(InputError):
                unpack(content)


def header(height=8, width=8, count=1, units=(4,), flags=1):
    return sealed(b"SIRN\1" + bytes([flags]) + container._varints(height, width, count, 4, len(units), *units))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a .siren file"),
        (b"\x89PNG\r\n\x1a\n" + bytes(40), "not a .siren file"),
        (b"SIRN\2" + VALID[5:], "version 2.*Upgrade"),
        (sealed(b"SIRN\0" + VALID[5:-4]), "version 0"),
        (VALID + b"\0", "checksum"),
        (sealed(VALID[:-5]), "cut short"),
        (header(), "ends inside its header"),
        (header(flags=128), "flags"),
        (header(height=0), "0 pixels in height"),
        (header(width=2**31), "pixels in width.*65,535"),
        (header(width=2**60), "five bytes"),
        (header(60_000, 60_000), "pixels.*100,000,000"),
        (header(count=10**6), "frequencies.*128"),
        (header(units=()), "0 sine layers"),
        (header(units=(4,) * 300), "sine layers.*256"),
        (header(units=(10**6,)), "units.*4,096"),
        (header(units=(4096,) * 3), "parameters.*20,000,000"),
        (header(9000, 9000, units=(4096,) * 2), "multiplications"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(content, message):
    with pytest.raises(InputError, match=message):
        unpack(content)


@settings(max_examples=200)
@given(st.dictionaries(st.integers(5, 60), st.integers(0, 255), max_size=4), st.integers(0, 40))
def test_a_valid_checksum_over_nonsense_is_refused_or_within_the_limits(edits, cut):
    body = bytearray(VALID[: len(VALID) - 4 - 4 * cut])
    for index, byte in edits.items():
        body[index % len(body)] = byte
    try:
        network = unpack(sealed(bytes(body)))
    except InputError as error:
        assert "damaged" in str(error) or "version" in str(error)
    else:
        network.layout.check_limits()
        assert [matrix.values.shape for matrix in network.matrices] == network.layout.shapes
        assert all(np.isfinite(matrix.values).all() for matrix in network.matrices)
