"""The verbs that write or run a recipe."""

import shlex
from argparse import Namespace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from compress.cli.options import (
    SET,
    TRUST,
    WORKERS,
    count,
    finite,
    option,
    out,
    overrides,
    path,
    positive,
    recipe,
    verb,
)
from compress.config.document import Overrides
from compress.config.sources import shipped
from compress.errors import InputError
from compress.pipeline import launch
from compress.pipeline.folder import new_folder
from compress.pipeline.recipes import load_recipe
from compress.pipeline.scaffold import write_scaffold
from compress.pipeline.sweep import Sweep, is_sweep, label, parse_sweep
from compress.reporting.tables import arrangements_text, profile_text, report_text, table
from compress.training.distributed.environment import worker_count

_LIMITS = ("bytes", "macs", "latency_ms")
_USUAL_KEYS = ("train.precision", "train.accumulate", "train.activation_checkpointing")
_USUAL_ARRANGEMENTS = (("fp32", 1, None), ("bf16", 1, None), ("fp32", 4, None), ("fp32", 1, 4), ("bf16", 4, 4))


def _version() -> str:
    try:
        return version("nncompress")
    except PackageNotFoundError:
        return "from a checkout"


@verb(
    "",
    "run a recipe",
    recipe(),
    SET,
    out("DIR", "the run's folder (default: a new one under runs/)"),
    option("--dry-run", action="store_true", help="check everything and print the plan, but train nothing"),
    option("--resume", type=path, metavar="DIR", help="continue the run or sweep in this folder"),
    option("--sweep", action="append", metavar="KEY=a,b,c", help="once for each value; repeat it for a grid"),
    WORKERS,
    TRUST,
    option("--version", action="version", version=f"nncompress {_version()}"),
)
def run(args: Namespace) -> int:
    """Run a recipe: train, compress, and export a smaller, checked ONNX file.

    Try: nncompress --recipe agp"""
    if worker_count() > 1 and (args.sweep or (args.resume and is_sweep(args.resume))):
        raise InputError("a sweep runs in one process. For several workers, start each run by itself.")
    if args.resume:
        if extra := [name for name in ("recipe", "set", "sweep", "out", "dry_run") if getattr(args, name)]:
            flag = extra[0].replace("_", "-")
            raise InputError(f"--resume continues a run exactly as it was started, so it takes no --{flag}.")
        if is_sweep(args.resume):
            return _run_sweep(Sweep.open(args.resume))
        return _show_run(args.resume, launch.resume(args.resume))
    if not args.recipe:
        raise InputError(f"give --recipe with a file or one of: {', '.join(shipped('recipes'))}. See --help for more.")
    points = [(point, load_recipe(args.recipe, overrides(args) + point)) for point in parse_sweep(args.sweep or [])]
    if not (args.sweep or args.dry_run):
        return _show_run(*launch.start(points[0][1], args.out))
    plans = [(f"{label(point)}: " if point else "") + launch.dry_run(loaded) for point, loaded in points]
    if not args.dry_run:
        return _run_sweep(Sweep.create(points, args.out))
    print("\n".join(plans))
    return 0


def _show_run(folder: Path, report: dict[str, Any]) -> int:
    if report:  # only the first worker has it
        print(f"\n{report_text(report)}\nThe model is {folder / 'model.onnx'}, and the report {folder / 'report.html'}")
    return 0


def _run_sweep(sweep: Sweep) -> int:
    header, rows, failures = sweep.run()
    print(f"\n{table(header, rows)}\nThe table is in {sweep.folder / 'sweep.csv'}")
    return int(failures > 0)


@verb(
    "init",
    "write a starting recipe and schedule for your model and data",
    option("--model", help="built in, torchvision/NAME, timm/NAME, transformers/NAME or file.py:factory"),
    option("--data", help="a folder of images, a table, a picture, a data set's name or file.py:factory"),
    option("--inputs", nargs="+", metavar="COLUMN", help="a table's input columns (default: inferred)"),
    option("--target", metavar="COLUMN", help="a table's column to predict (default: inferred)"),
    option("--weights", help="a file, `pretrained` (the default for library models) or `none`"),
    option("--task", help="classification, regression, segmentation, siren or file.py:Class (default: by the data)"),
    out("DIR", "default: the working folder", Path()),
    TRUST,
)
def init(args: Namespace) -> None:
    """Write a commented starting recipe and schedule for a model and its data, and check that they fit."""
    data = args.data or ("shapes" if args.task == "segmentation" else "fashion-mnist-sample")
    print(write_scaffold(args.out, data, args.model, args.weights, args.task, args.inputs, args.target))
    file = str(args.out / "recipe.yaml")
    print(f"Wrote {file} and {args.out / 'schedule.yaml'}. Run them with: nncompress --recipe {shlex.quote(file)}")


@verb(
    "profile",
    "show where a training step's time and memory go",
    recipe(required=True),
    SET,
    WORKERS,
    option("--steps", type=count, default=10, help="how many steps to time, after a warm-up (default: 10)"),
    option("--at", metavar="TIME", help="profile this point of the schedule, as in 80%%, not its start"),
    option("--trace", type=path, metavar="FILE", help="also write a Chrome trace"),
    option("--sweep", action="append", nargs="?", const="", metavar="KEY=a,b,c", help="compare these values"),
    TRUST,
)
def profile(args: Namespace) -> None:
    """Show where a training step's time and memory go, and what would help.

    With --sweep, compare arrangements at one batch size:
      nncompress profile --recipe agp --sweep train.precision=fp32,bf16 --sweep train.accumulate=1,4
    A bare --sweep compares the usual precision, accumulation and checkpointing arrangements."""
    usual: list[Overrides] = [list(zip(_USUAL_KEYS, values, strict=True)) for values in _USUAL_ARRANGEMENTS]
    fixed, points = overrides(args), usual if args.sweep == [""] else parse_sweep(args.sweep or [])
    for point in points:
        load_recipe(args.recipe, fixed + point)
    if args.sweep and (args.trace or worker_count() > 1):
        raise InputError("--trace and several workers profile one arrangement. Leave out --sweep.")

    from compress.pipeline.profiles import profile_apart, profile_recipe

    if args.sweep:
        names = [label(point).replace("train.", "") for point in points]
        results = [profile_apart(args.recipe, fixed + point, args.steps, args.at) for point in points]
        print(arrangements_text(zip(names, results, strict=True)))
    else:
        result, advice = profile_recipe(args.recipe, fixed, args.steps, args.at, args.trace)
        print(f"{profile_text(result, worker_count())}\n{advice}")


@verb(
    "search",
    "find and run a schedule that meets a budget",
    recipe(required=True),
    SET,
    option("--max-bytes", type=positive, metavar="N", help="the size of model.onnx"),
    option("--max-macs", type=positive, metavar="N", help="multiply-accumulates for one input"),
    option("--max-latency-ms", type=positive, metavar="MS", help="on one thread, at export.latency_batch"),
    option("--max-drop", type=finite, metavar="POINTS", help="how much of the validation metric may be lost"),
    option("--seconds", type=positive, default=1800, help="the time limit, after any pretraining (default: 1800)"),
    out("DIR", "default: a new folder under runs/"),
    TRUST,
)
def search(args: Namespace) -> int:
    """Find a schedule that meets a budget, run it, and check the exported file. Only the validation split decides."""
    if not (limits := {key: limit for key in _LIMITS if (limit := getattr(args, f"max_{key}"))}):
        raise InputError("give a budget: --max-bytes, --max-macs or --max-latency-ms.")
    loaded = load_recipe(args.recipe, overrides(args))

    from compress.optimizing.search import search_recipe

    folder = args.out or new_folder(f"{loaded.name}-search")
    attempts = search_recipe(loaded, folder, limits, args.max_drop, args.seconds)
    budget = ["budget", *map(limits.get, _LIMITS), args.max_drop, ""]
    rows = [[a.name, *map(a.figures.get, _LIMITS), a.drop, "yes" if a.meets_budget else "no"] for a in attempts]
    print(table(["", *_LIMITS, "validation drop", "meets the budget"], [budget, *rows]))
    if not any(attempt.meets_budget for attempt in attempts):
        found = "These are the closest results" if rows else "Nothing was measured in the time"
        print(f"The budget was not met. {found}. Loosen it or allow more --seconds; --out {folder} keeps the baseline.")
        return 1
    again = ["nncompress", "--recipe", str(folder / "recipe.yaml"), "--set", f"schedule={folder / 'schedule.yaml'}"]
    print(f"The model is {folder / 'model.onnx'}. After editing its schedule, run it with: {shlex.join(again)}")
    return 0
