"""Turn a .siren file back into a picture, at any scale."""

import argparse

from compress.cli import options
from compress.core.files import replacing
from compress.errors import InputError

_LOSSLESS = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".bmp": "BMP", ".ppm": "PPM", ".pgm": "PPM"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=options.path, help="a .siren file")
    parser.add_argument("-o", "--out", type=options.path, metavar="FILE", help="default: a new PNG beside the file")
    parser.add_argument("--scale", type=options.positive, default=1.0, help="of the height and the width; default: 1")


def main(args: argparse.Namespace) -> None:
    from compress.codec.container import read

    network = read(args.file)
    out = args.out or args.file.with_suffix(".png")
    if out.resolve() == args.file.resolve():
        raise InputError(f"{out} is the input itself. Name another file to write, with -o.")
    if args.out is None and out.exists():
        raise InputError(f"{out} exists, and may be the original. Name the file to write, with -o.")
    if (kind := _LOSSLESS.get(out.suffix.lower())) is None:
        raise InputError(f"{out} does not name a lossless format. End it in one of {', '.join(_LOSSLESS)}.")

    from compress.codec.rendering import render
    from compress.core.devices import keep_freed_memory
    from compress.data.images import to_image

    keep_freed_memory()
    with replacing(out) as scratch:
        image = to_image(render(network, args.scale))
        image.save(scratch, kind)
    print(f"Wrote {out}, {image.width}×{image.height} pixels.")
