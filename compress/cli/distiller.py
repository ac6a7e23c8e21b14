"""The verbs for Distiller's command lines and schedules."""

import argparse
import math
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from compress.cli.models import sensitivity, summary
from compress.cli.options import (
    SET,
    Verb,
    count,
    option,
    out,
    overrides,
    path,
    positive,
    verb,
)
from compress.cli.recipes import run
from compress.config.reader import parse_file
from compress.config.recipe import to_yaml
from compress.core.files import require_destination, unused_paths, write_file
from compress.distiller.flags import QE_MODES, recipe_for
from compress.distiller.schedules import is_distiller, load_schedule
from compress.errors import InputError
from compress.pipeline import launch
from compress.pipeline.recipes import load_recipe
from compress.reporting.tables import report_text

_REFUSED = {
    "--thinnify": "Put a thinning extension after the pruner in the schedule.",
    "--qe-dynamic": "Ranges are fixed in the ONNX file. Leave it out, and they are measured.",
    "--qe-calibration": "Leave it out: --quantize-eval measures the statistics that it needs.",
    "--qe-bits-accum": "Integer kernels accumulate in 32 bits.",
    "--qe-no-clip-layers": "Use --qe-config-file, with clip_acts: NONE under overrides.",
    "--qe-scale-approx-bits": "ONNX stores scales as floats.",
    "--qe-lapq": "Use a recipe with the quantize policy, whose rounding makes up for its errors.",
    "--confusion": "Compute it from model.onnx.",
    "--param-hist": "Leave it out.",
    "--masks-sparsity": "The summary verb shows each layer's sparsity.",
    "--effective-train-size": "Use --set data.limit=N.",
    "--effective-valid-size": "Use --set data.limit=N.",
    "--effective-test-size": "Use --set data.limit=N.",
    "--earlyexit_thresholds": "Write the early exits as a task of your own.",
    "--earlyexit_lossweights": "Write the early exits as a task of your own.",
    "--greedy": "The search verb finds a schedule for a budget.",
    "--amc": "The search verb finds a schedule for a budget.",
}


class _Refuse(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        raise InputError(f"{option_string} has no equivalent here. {_REFUSED[str(option_string)]}")


def _classifier_options(parser: argparse.ArgumentParser) -> None:
    add, flag = parser.add_argument, "store_true"
    add("data", type=path, metavar="DATA_DIR", help="MNIST or CIFAR-10 if the arch says so, else ImageNet")
    add("-a", "--arch", type=str.lower, default="resnet18")
    add("--epochs", type=int, default=90)
    add("-b", "--batch-size", type=count, default=256)
    add("--lr", "--learning-rate", type=positive, default=0.1)
    add("--momentum", type=float, default=0.9)
    add("--weight-decay", "--wd", type=float, default=1e-4)
    add("-j", "--workers", type=int, help="processes that load ImageNet's files")
    add("-p", "--print-freq", type=count, default=10, help="steps between log lines")
    add("--validation-split", "--vs", "--valid-size", type=float, default=0.1)
    add("--compress", type=path, metavar="FILE", help="a schedule")
    add("--pretrained", action=flag)
    add("-e", "--evaluate", "--eval", action=flag, help="measure and export without training")
    add("--seed", type=int, default=0)
    add("--deterministic", "--det", action=flag, help="runs are always seeded")
    add("--gpus", metavar="ID")
    add("--cpu", action=flag)
    add("--load-serialized", action=flag, help="models are never wrapped in DataParallel")
    add("-n", "--name")
    add("-o", "--out-dir", type=path, default=Path("logs"), help="the run gets a new folder in this one")
    add("--num-best-scores", type=count, default=1)
    for name in ("--resume-from", "--resume", "--exp-load-weights-from"):
        add(name, type=path, metavar="FILE")
    add("--reset-optimizer", action=flag)
    add("--summary", choices=("sparsity", "compute", "model", "modules", "png", "png_w_params"), action="append")
    add("--export-onnx", nargs="?", const="model.onnx", metavar="FILE", help="as --evaluate, under this name")
    add("--act-stats", "--activation-stats", nargs="+", choices=("train", "valid", "test"), help="always collected")
    add("--sense", choices=("element", "filter", "channel"))
    add("--sense-range", type=float, nargs=3, metavar=("START", "STOP", "STEP"))
    add("--quantize-eval", "--qe", action="store_true")
    add("--qe-config-file", type=path, metavar="FILE")
    add("--qe-stats-file", metavar="FILE")
    add("--qe-mode", "--qem", choices=list(QE_MODES))
    add("--qe-bits-acts", "--qeba", type=int)
    add("--qe-bits-wts", "--qebw", type=int)
    add("--qe-clip-acts", "--qeca", type=str.lower, choices=("none", "avg", "n_std", "gauss", "laplace"))
    add("--qe-clip-n-stds", type=float)
    add("--qe-per-channel", "--qepc", action="store_true", default=None)
    add("--kd-teacher", metavar="ARCH")
    add("--kd-pretrained", action="store_true", default=None)
    add("--kd-resume", type=path, metavar="FILE")
    add("--kd-temp", "--kd-temperature", type=float)
    add("--kd-distill-wt", "--kd-dw", type=float)
    add("--kd-student-wt", "--kd-sw", type=float)
    add("--kd-teacher-wt", "--kd-tw", type=float)
    add("--kd-start-epoch", type=int)
    SET(parser)
    add("--dry-run", action=flag, help="save the recipe and print its plan, but train nothing")
    for name in _REFUSED:
        add(name, nargs="*", action=_Refuse, help=argparse.SUPPRESS)


@verb("distiller", "run the flags of Distiller's compress_classifier.py as a recipe", _classifier_options)
def classifier(args: Namespace) -> int | None:
    """Run the flags of Distiller's compress_classifier.py as a recipe, which is saved as recipe.yaml.

    Try: nncompress distiller DATA_DIR -a resnet20_cifar --epochs 60 --compress schedule.yaml"""
    args.evaluate = args.evaluate or bool(args.export_onnx)
    other, arguments = _other_verb(args)
    loaded = load_recipe(recipe_for(args), overrides(args))
    name = "___".join(filter(None, (args.name, time.strftime("%Y.%m.%d-%H%M%S"))))
    folder = next(unused_paths(args.out_dir / name))
    if other:
        write_file(folder / "recipe.yaml", loaded.recipe.as_yaml())
        arguments += ["--recipe", str(folder / "recipe.yaml")]
        if args.sense:
            arguments += ["-o", str(folder)]
        status = other.action(other.parse(arguments))
        print(f"The recipe is {folder / 'recipe.yaml'}")
        return status
    folder, report = launch.start(loaded, folder)
    model = folder / (args.export_onnx or "model.onnx")
    if model != folder / "model.onnx":
        write_file(model, (folder / "model.onnx").read_bytes())
    print("\n" + report_text(report, f"The model is {model}, and the recipe {folder / 'recipe.yaml'}"))
    return 0


def _other_verb(args: Namespace) -> tuple[Verb | None, list[str]]:
    """Return the verb that handles --summary, --sense or --dry-run, and its arguments. It is None for a normal run."""
    if sum(map(bool, (args.summary, args.sense, args.dry_run))) > 1:
        raise InputError("give only one of --summary, --sense and --dry-run.")
    if args.sense_range and not args.sense:
        raise InputError("--sense-range has no effect without --sense. Add that, or remove this.")
    if drawn := [kind for kind in args.summary or () if kind.startswith("png")]:
        raise InputError(f"--summary {drawn[0]} has no equivalent here. Open model.onnx in a graph viewer.")
    if args.sense:
        start, stop, step = args.sense_range or (0, 0.95, 0.05)
        if not (0 <= start < stop <= 1 and step > 0):
            raise InputError("--sense-range needs 0 <= START < STOP <= 1 and a STEP above 0.")
        levels = [f"{start + index * step:.6g}" for index in range(math.ceil((stop - start) / step - 1e-9))]
        return sensitivity, ["--pattern", args.sense, "--sparsities", ",".join(levels)]
    return (run, ["--dry-run"]) if args.dry_run else (summary if args.summary else None, [])


@verb(
    "convert",
    "rewrite a Distiller schedule as one of ours",
    option("file", type=path, help="a Distiller schedule"),
    out("FILE", "default: print it"),
)
def convert(args: Namespace) -> None:
    """Rewrite a Distiller schedule as one of ours. It needs no model."""
    if not is_distiller(parse_file(args.file).data):
        raise InputError(f"{args.file} is not a Distiller schedule: it has no pruners, quantizers or the like.")
    text = to_yaml(load_schedule(args.file)[0].model_dump(exclude_defaults=True))
    if args.out:
        require_destination(args.out, args.file)
        write_file(args.out, text)
    print(f"Wrote {args.out}" if args.out else text.rstrip())
