"""Write a checked ONNX file from a run or a checkpoint."""

import argparse

from compress.cli import options
from compress.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=options.path, help="a run's folder or a checkpoint")
    parser.add_argument("--rank", type=int, metavar="N", help="which of the tracker's entries; 1 is the best")
    parser.add_argument("-o", "--out", type=options.path, metavar="FILE", help="default: beside the checkpoint")
    options.add_set(parser)
    options.add_trust(parser)


def main(args: argparse.Namespace) -> None:
    keys = {}
    for address, value in options.overrides(args):
        if not address.startswith("export."):
            raise InputError("only the keys of `export` apply here, as in export.pack=false.", (address,), "--set")
        keys[address.removeprefix("export.")] = value
    beside = args.model / "best.ckpt" if args.model.is_dir() else args.model
    out = args.out or beside.with_name(f"{beside.stem if args.rank is None else f'rank{args.rank}'}.onnx")
    if out.resolve() == beside.resolve():
        raise InputError(f"{out} is the input itself. Name a checkpoint to export, and another file to write.")

    from compress.pipeline.stored import export_stored

    for check in export_stored(args.model, args.rank, out, keys, args.trust_code):
        print(f"passed: {check.name} ({check.detail})")
    print(f"Wrote {out}, {out.stat().st_size:,} bytes.")
