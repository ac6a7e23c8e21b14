"""Options that several verbs share."""

import argparse
from pathlib import Path
from typing import Any

from compress.config.document import parse_assignment


def path(text: str) -> Path:
    return Path(text).expanduser()


def positive(text: str) -> float:
    if not 0 < (value := float(text)) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be above 0, but is {text}")
    return value


def finite(text: str) -> float:
    if not abs(value := float(text)) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be a finite number, but is {text}")
    return value


def count(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return value


def add_recipe(parser: argparse.ArgumentParser, required: bool = False) -> None:
    parser.add_argument("--recipe", required=required, help="a recipe's file, or the name of a shipped one such as agp")
    add_set(parser)


def add_set(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="replace a value, as in train.epochs=4; repeatable",
    )


def add_sweep(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sweep", action="append", default=[], metavar="KEY=a,b,c", help="once for each value; repeat it for a grid"
    )


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workers",
        dest="processes",
        type=count,
        default=1,
        metavar="N",
        help="train in N local processes, as torchrun would",
    )


def add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust-code", action="store_true", help="allow a checkpoint to import the code that it names")


def overrides(args: argparse.Namespace) -> list[tuple[str, Any]]:
    return [parse_assignment(text) for text in args.set]
