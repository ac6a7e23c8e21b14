"""The verbs of the image codec."""

import argparse
import logging
import time
from argparse import Namespace

from compress.cli.options import (
    count,
    option,
    out,
    path,
    positive,
    verb,
)
from compress.core.files import replacing, require_destination, write_file
from compress.core.ownership import claim, numbered_paths
from compress.errors import InputError, import_extra

log = logging.getLogger(__name__)
_DEFAULT_SECONDS = 120.0
_LOSSLESS = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".bmp": "BMP", ".ppm": "PPM", ".pgm": "PPM"}


def _length_options(parser: argparse.ArgumentParser) -> None:
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=positive, help=f"the time to take; default: {_DEFAULT_SECONDS:g}")
    length.add_argument("--steps", type=count, help="train this many steps instead, for a repeatable file")


@verb(
    "encode",
    "compress a picture into a .siren file",
    option("image", type=path, nargs="?", help="the picture; with --from, by default the run's"),
    out("FILE", "default: beside the input"),
    option("--bpp", type=positive, help="the most bits a pixel, by the size of the whole file"),
    _length_options,
    option("--seed", type=int, help="seeds the first weights and the order of the pixels; default: 0"),
    option(
        "--from",
        dest="trained",
        type=path,
        metavar="CHECKPOINT",
        help="encode a trained siren model without further training",
    ),
)
def encode(args: Namespace) -> None:
    """Compress a picture into a .siren file, and compare that with JPEG, JPEG 2000 and WebP at the same size."""
    deadline = time.monotonic() + (args.seconds or _DEFAULT_SECONDS)
    if not args.trained and not args.image:
        raise InputError("name a picture to encode, or a trained network with --from.")
    if not args.trained and not args.bpp:
        raise InputError("give the rate in bits a pixel, as in --bpp 0.15.")
    if args.trained and (args.seconds or args.steps or args.seed is not None):
        log.warning("--from trains nothing, so --seconds, --steps and --seed have no effect.")
    source = args.trained or args.image
    beside = source / "best.ckpt" if source.is_dir() else source
    import_extra("constriction", "codec")
    if not beside.is_file():
        raise InputError(f"{beside} does not exist.")
    out = args.out or numbered_paths(beside.parent, beside.stem, ".siren")[0]
    require_destination(out, args.image, args.trained)

    from compress.codec.pictures import code_trained, comparison, fit_picture

    if args.trained:
        content, picture = code_trained(args.trained, args.image, args.bpp)
    else:
        content, picture = fit_picture(args.image, args.bpp, deadline, args.steps, args.seed or 0)
    if args.out is None:
        claim(out.parent, [out.name])
    write_file(out, content)
    print(f"Wrote {out}, {len(content):,} bytes.")
    print(comparison(content, picture))


@verb(
    "decode",
    "turn a .siren file back into a picture",
    option("file", type=path, help="a .siren file"),
    out("FILE", "default: a new PNG beside the file"),
    option("--scale", type=positive, default=1.0, help="a factor for the height and the width; default: 1"),
)
def decode(args: Namespace) -> None:
    """Turn a .siren file back into a picture, at any scale."""
    from compress.codec.container import read

    network = read(args.file)
    out = args.out or args.file.with_suffix(".png")
    require_destination(out, args.file)
    if args.out is None and out.exists():
        raise InputError(f"{out} exists, and may be the original. Name the file to write, with -o.")
    if (kind := _LOSSLESS.get(out.suffix.lower())) is None:
        raise InputError(f"{out} does not name a lossless format. End it in one of {', '.join(_LOSSLESS)}.")

    from compress.codec.rendering import render
    from compress.core.heap import keep_freed_memory
    from compress.data.images import to_image

    keep_freed_memory()
    with replacing(out) as scratch:
        image = to_image(render(network, args.scale))
        image.save(scratch, kind)
    print(f"Wrote {out}, {image.width}×{image.height} pixels.")
