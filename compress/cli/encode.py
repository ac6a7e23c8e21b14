"""Compress a picture into a .siren file, and compare that with JPEG, JPEG 2000 and WebP at the same size."""

import argparse
import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING

from compress.cli import options
from compress.core.files import write_file
from compress.errors import InputError, import_extra

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)
_DEFAULT_SECONDS = 120.0
_EXIT_SECONDS = 2.5
_MARGIN = 0.02
_COMPARING_SECONDS_PER_PIXEL = 1.5e-6


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", type=options.path, nargs="?", help="the picture; with --from, by default the run's")
    parser.add_argument("-o", "--out", type=options.path, metavar="FILE", help="default: beside the input")
    parser.add_argument("--bpp", type=options.positive, help="the most bits a pixel, by the size of the whole file")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=options.positive, help=f"the time to take; default: {_DEFAULT_SECONDS:g}")
    length.add_argument("--steps", type=options.count, help="train this many steps instead, for a repeatable file")
    parser.add_argument("--seed", type=int, help="of the first weights and the order of the pixels; default: 0")
    parser.add_argument(
        "--from", dest="trained", type=options.path, metavar="CHECKPOINT", help="code a trained siren model as it is"
    )


def main(args: argparse.Namespace) -> None:
    deadline = time.monotonic() + (args.seconds or _DEFAULT_SECONDS)
    out = _destination(args)
    import_extra("constriction", "codec")
    content, picture = _code_trained(args) if args.trained else _fit(args, deadline)
    write_file(out, content)
    print(f"Wrote {out}, {len(content):,} bytes.")
    print(_comparison(content, picture))


def _destination(args: argparse.Namespace) -> Path:
    """Whatever is wrong with the arguments has to show before minutes of training, not after."""
    if not args.trained and not args.image:
        raise InputError("name a picture to encode, or a trained network with --from.")
    if not args.trained and not args.bpp:
        raise InputError("give the rate in bits a pixel, as in --bpp 0.15.")
    if args.trained and (args.seconds or args.steps or args.seed is not None):
        log.warning("--from trains nothing, so --seconds, --steps and --seed have no effect.")
    source = args.trained or args.image
    out: Path = args.out or (source / "best.ckpt" if source.is_dir() else source).with_suffix(".siren")
    if any(out.resolve() == given.resolve() for given in (args.image, args.trained) if given):
        raise InputError(f"{out} is the input itself. Name another file to write, with -o.")
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give the name of a file to write.")
    if not (folder := next(parent for parent in out.absolute().parents if parent.exists())).is_dir():
        raise InputError(f"{folder} is not a folder. Name another file to write, with -o.")
    return out


def _fit(args: argparse.Namespace, deadline: float) -> tuple[bytes, "Tensor"]:
    from PIL import Image

    from compress.codec.encoder import encode
    from compress.data.images import open_image, to_pixels

    picture = to_pixels(open_image(args.image))
    if args.image.is_file():  # a pipe can't be read twice
        with Image.open(args.image) as file:
            if file.has_transparency_data:
                log.warning("A .siren file has no alpha channel, so what is transparent is laid on white.")
    left = deadline - time.monotonic()
    afterwards = min(_EXIT_SECONDS + _COMPARING_SECONDS_PER_PIXEL * picture[0].numel(), left / 3)
    return encode(picture, args.bpp, left * (1 - _MARGIN) - afterwards, args.steps, args.seed or 0), picture


def _code_trained(args: argparse.Namespace) -> tuple[bytes, "Tensor"]:
    from compress.codec.rendering import picture_psnr
    from compress.codec.trained import encode_trained, load_trained

    trained = load_trained(args.trained, args.image)
    content = encode_trained(trained, args.bpp)
    if trained.picture is None:
        log.warning("The run's picture is gone, so PSNR is against the network's own. Name the picture to change that.")
        return content, trained.render()
    log.info(f"Before coding, the network's weights give {picture_psnr(trained.picture, trained.render()):.2f} dB.")
    return content, trained.picture


def _comparison(content: bytes, picture: "Tensor") -> str:
    from compress.codec.container import unpack
    from compress.codec.rendering import picture_psnr, render
    from compress.codec.rivals import Score, rival_scores
    from compress.reporting.tables import table

    own = Score(len(content), picture_psnr(picture, render(unpack(content))))
    rows: list[list[object]] = []
    for name, score in {".siren": own, **rival_scores(picture, own.bytes)}.items():
        if score is None:
            rows.append([name, None, None, None, "can't write this picture"])
        else:
            note = "its smallest file" if score.bytes > own.bytes else "better" if score.psnr > own.psnr else ""
            rows.append([name, score.bytes, f"{8 * score.bytes / picture[0].numel():.4f}", f"{score.psnr:.2f}", note])
    return table(["format", "bytes", "bpp", "PSNR (dB)", ""], rows)
