"""Show where a training step's time and memory go, and what would help.

With --sweep, compare arrangements at one batch size:
  nncompress profile --recipe agp --sweep train.precision=fp32,bf16 --sweep train.accumulate=1,4"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from compress.cli import options
from compress.errors import InputError
from compress.pipeline.recipes import load_recipe
from compress.pipeline.sweep import Overrides, label, parse_sweep
from compress.reporting.tables import table
from compress.training.distributed.environment import worker_count

_USUAL_SWEEP: list[Overrides] = [
    [("train.precision", precision), ("train.accumulate", parts), ("train.activation_checkpointing", segments)]
    for precision, parts, segments in (
        ("fp32", 1, None),
        ("bf16", 1, None),
        ("fp32", 4, None),
        ("fp32", 1, 4),
        ("bf16", 4, 4),
    )
]


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_recipe(parser, required=True)
    options.add_workers(parser)
    parser.add_argument(
        "--steps", type=options.count, default=10, help="how many steps to time, after a warm-up (default: 10)"
    )
    parser.add_argument("--at", metavar="TIME", help="profile this point of the schedule, as in 80%%, not its start")
    parser.add_argument("--trace", type=options.path, metavar="FILE", help="also write a Chrome trace")
    parser.add_argument(
        "--sweep",
        action="append",
        nargs="?",
        default=[],
        metavar="KEY=a,b,c",
        help="compare these values; alone, the usual precision, accumulation and checkpointing arrangements",
    )


def main(args: argparse.Namespace) -> None:
    overrides = options.overrides(args)
    points = (
        []
        if not args.sweep
        else _USUAL_SWEEP
        if args.sweep == [None]
        else parse_sweep([text or "" for text in args.sweep])
    )
    for point in points or [[]]:
        load_recipe(args.recipe, [*overrides, *point])
    if points and (args.trace or worker_count() > 1):
        raise InputError("--trace and several workers profile one arrangement. Leave out --sweep.")
    if not points:
        _print_one(*_measure(args.recipe, overrides, args.steps, args.at, args.trace))
        return
    rows = []
    for point in points:
        # A process's peak memory never falls, so each arrangement gets a new one.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            result, _ = pool.submit(_measure, args.recipe, [*overrides, *point], args.steps, args.at, None).result()
        peak = result.peak_bytes if result.device_peak_bytes is None else result.device_peak_bytes
        rows.append(
            [label(point).replace("train.", ""), 1000 * result.step_seconds, result.examples_per_second, peak / 2**20]
        )
    print(table(["arrangement", "ms a step", "images a second", "peak MB"], rows))


def _measure(*arguments: Any) -> tuple[Any, str]:
    from compress.pipeline.profiles import profile_recipe

    return profile_recipe(*arguments)


def _print_one(result: Any, advice: str) -> None:
    total = sum(result.phases.values())
    rows = [
        ["data wait" if name == "data" else name, f"{1000 * s:.3f}", f"{s / total:.0%}"]
        for name, s in result.phases.items()
    ]
    print(table(["phase", "ms a step", "share"], rows))
    print(f"\nA step takes {1000 * result.step_seconds:.3g} ms and an epoch {result.epoch_seconds:.3g} s: ", end="")
    print(f"{result.examples_per_second:,.0f} images a second.")
    print(f"Peak memory: {result.peak_bytes / 2**20:,.0f} MB, net of imports.")
    if result.busy_share is not None:
        print(
            f"The GPU is busy {result.busy_share:.0%} of the time, with a peak of "
            f"{result.device_peak_bytes / 2**20:,.0f} MB."
        )
    if result.bytes_sent is not None:
        print(f"Each of the {worker_count()} workers sends {result.bytes_sent:,.0f} bytes a step.")
    print(advice)
