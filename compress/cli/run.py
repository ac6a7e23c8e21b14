"""Run a recipe: train, compress, and export a smaller, checked ONNX file.

Try: nncompress --recipe agp"""

import argparse
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from compress.cli import options
from compress.config.sources import shipped
from compress.errors import InputError
from compress.pipeline import launch
from compress.pipeline.recipes import LoadedRecipe, load_recipe
from compress.pipeline.sweep import Sweep, label, parse_sweep
from compress.reporting.tables import report_text, table
from compress.training.distributed.environment import worker_count


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_recipe(parser)
    parser.add_argument(
        "--out", type=options.path, metavar="DIR", help="the run's folder (default: a new one under runs/)"
    )
    parser.add_argument("--dry-run", action="store_true", help="check everything and print the plan, but train nothing")
    parser.add_argument("--resume", type=options.path, metavar="DIR", help="continue the run or sweep in this folder")
    options.add_sweep(parser)
    options.add_workers(parser)
    parser.add_argument("--version", action="version", version=f"nncompress {_version()}")


def _version() -> str:
    try:
        return version("nncompress")
    except PackageNotFoundError:
        return "from a checkout"


def main(args: argparse.Namespace) -> int:
    if worker_count() > 1 and (args.sweep or (args.resume and Sweep.manifest(args.resume).exists())):
        raise InputError("a sweep runs in one process. For several workers, start each run by itself.")
    if args.resume:
        if extra := [name for name in ("recipe", "set", "sweep", "out", "dry_run") if getattr(args, name)]:
            raise InputError(
                f"--resume continues a run exactly as it was started, so it takes no --{extra[0].replace('_', '-')}."
            )
        if Sweep.manifest(args.resume).exists():
            return _sweep(Sweep.open(args.resume))
        folder, report = args.resume, launch.resume(args.resume)
    elif not args.recipe:
        raise InputError(f"give --recipe with a file or one of: {', '.join(shipped('recipes'))}. See --help for more.")
    elif args.sweep:
        points = [
            (point, load_recipe(args.recipe, [*options.overrides(args), *point])) for point in parse_sweep(args.sweep)
        ]
        plans = [f"{label(point)}: {_plan(loaded)}" for point, loaded in points]
        if not args.dry_run:
            return _sweep(Sweep.create(points, args.out))
        print("\n".join(plans))
        return 0
    elif args.dry_run:
        print(_plan(load_recipe(args.recipe, options.overrides(args))))
        return 0
    else:
        folder, report = launch.start(load_recipe(args.recipe, options.overrides(args)), args.out)
    if report:  # only the first worker has it
        print(f"\n{report_text(report)}\nThe model is {folder / 'model.onnx'}, and the report {folder / 'report.html'}")
    return 0


def _plan(loaded: LoadedRecipe) -> str:
    from compress.pipeline.running import Run

    with loaded.document.locating():
        return Run(loaded.recipe, Path()).plan


def _sweep(sweep: Sweep) -> int:
    header, rows, failures = sweep.run()
    print(f"\n{table(header, rows)}\nThe table is in {sweep.folder / 'sweep.csv'}")
    return int(failures > 0)
