"""The verbs that write or run a recipe."""

from argparse import Namespace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from compress.cli.options import (
    SET,
    TRUST,
    WORKERS,
    count,
    option,
    out,
    overrides,
    path,
    recipe,
    verb,
)
from compress.cli.searches import resume, show_run
from compress.config.document import Overrides
from compress.config.sources import shipped
from compress.config.spelling import shell_words
from compress.errors import InputError
from compress.pipeline import launch
from compress.pipeline.recipes import load_recipe
from compress.pipeline.scaffold import write_scaffold
from compress.pipeline.sweep import Sweep, is_sweep, label, parse_sweep
from compress.reporting.tables import arrangements_text, profile_text, table
from compress.training.distributed.environment import worker_count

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
        return resume(args.resume)
    if not args.recipe:
        raise InputError(f"give --recipe with a file or one of: {', '.join(shipped('recipes'))}. See --help for more.")
    points = [(point, load_recipe(args.recipe, overrides(args) + point)) for point in parse_sweep(args.sweep or [])]
    if not (args.sweep or args.dry_run):
        return show_run(*launch.start(points[0][1], args.out))
    plans = [(f"{label(point)}: " if point else "") + launch.dry_run(loaded) for point, loaded in points]
    if not args.dry_run:
        return _run_sweep(Sweep.create(points, args.out))
    print("\n".join(plans))
    return 0


def _run_sweep(sweep: Sweep) -> int:
    header, rows, failures = sweep.run()
    print(f"\n{table(header, rows)}\nThe table is in {sweep.folder / 'sweep.csv'}")
    return int(failures > 0)


@verb(
    "init",
    "write a starting recipe and schedule for your model and data",
    option("--model", help="built in, an ONNX file, torchvision/NAME, timm/NAME, transformers/NAME or file.py:factory"),
    option("--data", help="a folder of images, a table, a picture, a data set's name or file.py:factory"),
    option("--inputs", nargs="+", metavar="COLUMN", help="a table's input columns (default: inferred)"),
    option("--target", metavar="COLUMN", help="a table's column to predict (default: inferred)"),
    option("--weights", help="a file, `pretrained` (the default for library models) or `none`"),
    option("--task", help="classification, regression, segmentation, siren or file.py:Class (default: by the data)"),
    SET,
    out("DIR", "default: the working folder", Path()),
    TRUST,
)
def init(args: Namespace) -> None:
    """Write a commented starting recipe and schedule for a model and its data, and check that they fit."""
    data = args.data or ("shapes" if args.task == "segmentation" else "fashion-mnist-sample")
    print(
        write_scaffold(args.out, data, args.model, args.weights, args.task, args.inputs, args.target, overrides(args))
    )
    file = str(args.out / "recipe.yaml")
    print(f"Wrote {file} and {args.out / 'schedule.yaml'}. Run them with: nncompress --recipe {shell_words(file)}")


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
        raise InputError("--trace and several workers profile a single configuration. Leave out --sweep.")

    from compress.pipeline.profiles import profile_apart, profile_recipe

    if args.sweep:
        names = [label(point).replace("train.", "") for point in points]
        results = [profile_apart(args.recipe, fixed + point, args.steps, args.at) for point in points]
        print(arrangements_text(zip(names, results, strict=True)))
    else:
        result, advice = profile_recipe(args.recipe, fixed, args.steps, args.at, args.trace)
        print(f"{profile_text(result, worker_count())}\n{advice}")
