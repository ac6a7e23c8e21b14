"""How a verb is declared, and the options that several verbs share."""

import argparse
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import getdoc
from pathlib import Path
from typing import Any

from compress.config.document import Overrides, parse_assignment

Option = Callable[[argparse.ArgumentParser], object]
Action = Callable[[Namespace], int | None]


@dataclass(frozen=True)
class Verb:
    """A subcommand of the command line."""

    name: str
    purpose: str
    options: Sequence[Option]
    action: Action
    """The function that runs the verb and returns the exit status. Its docstring heads the verb's --help."""

    def parse(self, arguments: Sequence[str], epilog: str | None = None) -> Namespace:
        parser = argparse.ArgumentParser(
            prog=f"nncompress {self.name}".strip(),
            description=getdoc(self.action),
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        for add_to in self.options:
            add_to(parser)
        return parser.parse_args(arguments)


def verb(name: str, purpose: str, *options: Option) -> Callable[[Action], Verb]:
    """Return a decorator that turns a function into a Verb."""
    return lambda action: Verb(name, purpose, options, action)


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


def option(*names: str, **keys: Any) -> Option:
    """Return a function that adds this argument to a parser."""
    return lambda parser: parser.add_argument(*names, **keys)


def recipe(required: bool = False) -> Option:
    return option("--recipe", required=required, help="a recipe's file, or the name of a shipped one such as agp")


def out(metavar: str, help: str, default: Path | None = None) -> Option:
    return option("-o", "--out", type=path, default=default, metavar=metavar, help=help)


SET = option("--set", action="append", default=[], metavar="KEY=VALUE", help="as in train.epochs=4; repeatable")
WORKERS = option("--workers", dest="processes", type=count, default=1, metavar="N", help="train in N local processes")
TRUST = option("--trust-code", action="store_true", help="run the code that a checkpoint or a hub model names")


def overrides(args: Namespace) -> Overrides:
    return [parse_assignment(text) for text in args.set]
