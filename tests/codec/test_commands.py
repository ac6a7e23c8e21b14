import re
import shutil
import sys

import pytest
from PIL import Image

from compress.codec.rendering import picture_psnr
from compress.codec.rivals import rival_scores
from compress.data.images import open_image, save_png, to_image, to_pixels
from tests.codec.helpers import FIXTURES, cat


def test_encode_reports_the_file_that_decode_reads(cli, tmp_path):
    save_png(cat(), tmp_path / "cat.png")
    status, out, _ = cli("encode", "cat.png", "--bpp", 4, "--seconds", 0.01)
    assert status == 0
    assert all(name in out for name in ("JPEG ", "JPEG 2000", "WebP"))
    assert cli("decode", "cat.siren", "-o", "back.png")[0] == 0
    size, bpp, psnr = map(float, re.search(r"^\.siren +(\S+) +(\S+) +(\S+)", out, re.MULTILINE).groups())
    assert size == (tmp_path / "cat.siren").stat().st_size
    assert bpp == pytest.approx(8 * size / (24 * 36), abs=1e-4)
    assert bpp <= 4
    assert psnr == pytest.approx(picture_psnr(cat(), to_pixels(open_image(tmp_path / "back.png"))), abs=0.01)


@pytest.mark.parametrize(("mode", "decoded"), [("RGBA", "RGB"), ("LA", "L")])
def test_what_is_transparent_turns_white_and_the_user_is_told(cli, mode, decoded):
    image = to_image(cat(6, 10)).convert(mode)
    image.putalpha(0)
    image.save("clear.png")
    assert "transparent pixels become white" in cli("encode", "clear.png", "--bpp", 20, "--steps", 60)[2]
    cli("decode", "clear.siren", "-o", "back.png", "--scale", 2.5)
    with Image.open("back.png") as back:
        assert (back.mode, back.size) == (decoded, (25, 15))
        assert to_pixels(back).min() >= 250


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("encode --bpp 1", "name a picture"),
        ("encode a.png", "--bpp"),
        ("encode a.png --bpp nan", "above 0"),
        ("encode a.png --bpp 0.001", "the minimum is"),
        ("encode a.png --bpp 9 -o a.png", "the input itself"),
        ("encode a.png --bpp 9 -o .", "is a folder"),
        ("encode a.png --bpp 9 -o a.png/b.siren", "not a folder"),
        ("encode a.siren --bpp 9 -o b.siren", "cannot read the image"),
        ("encode --from a.png -o b.siren", "cannot load"),
        ("decode missing.siren", "cannot read missing.siren"),
        ("decode a.png -o b.png", "a.png: this is not a .siren file"),
        ("decode a.siren", "may be the original"),
        ("decode a.siren -o a.siren", "the input itself"),
        ("decode a.siren -o b.jpg", "lossless"),
        ("decode a.siren -o b.png --scale 1e300", "smaller --scale"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(cli, tmp_path, command, message):
    save_png(cat(), tmp_path / "a.png")
    shutil.copy(FIXTURES / "spectrum.siren", "a.siren")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, _, err = cli(*command.split())
    assert status == 2
    assert message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("command", [("encode", "a.png", "--bpp", 1), ("decode", FIXTURES / "bands.siren")])
def test_a_missing_extra_is_named(cli, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "constriction", None)
    status, _, err = cli(*command)
    assert status == 2
    assert "pip install constriction" in err


def test_rivals_get_the_same_size_or_show_their_smallest():
    picture = cat(128, 192)
    assert all(0.85 * 3000 < score.bytes <= 3000 and score.psnr > 25 for score in rival_scores(picture, 3000).values())
    assert all(score.bytes > 40 for score in rival_scores(picture, 40).values())
    assert rival_scores(cat(1, 17_000, 1), 500)["WebP"] is None
