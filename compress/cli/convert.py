"""Rewrite a Distiller schedule as one of ours. It needs no model."""

import argparse

from compress.cli import options
from compress.config.reader import parse_file
from compress.config.recipe import to_yaml
from compress.core.files import write_file
from compress.distiller.schedules import load_schedule
from compress.distiller.translation import is_distiller
from compress.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=options.path, help="a Distiller schedule")
    parser.add_argument("-o", "--out", type=options.path, metavar="FILE", help="default: print it")


def main(args: argparse.Namespace) -> None:
    if not is_distiller(parse_file(args.file).data):
        raise InputError(f"{args.file} is not a Distiller schedule: it has no pruners, quantizers or the like.")
    if args.out and args.out.resolve() == args.file.resolve():
        raise InputError(f"{args.out} is the input itself. Name another file to write.")
    text = to_yaml(load_schedule(args.file)[0].model_dump(exclude_defaults=True))
    if args.out:
        write_file(args.out, text)
    print(f"Wrote {args.out}" if args.out else text.rstrip())
