"""The `optimize` and `search` verbs, which find a schedule automatically. Both run the same search."""

import logging
import time
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compress.cli.options import SET, TRUST, count, finite, option, out, overrides, path, positive, recipe, verb
from compress.config.answer import KINDS, answer_overrides
from compress.config.exporting import timing_overrides
from compress.config.spelling import assignment, shell_words
from compress.errors import InputError
from compress.pipeline import launch
from compress.pipeline.folder import DEPLOY, holds_search, new_folder
from compress.pipeline.recipes import load_recipe
from compress.reporting.tables import report_text

if TYPE_CHECKING:
    from compress.optimizing.conclusion import Outcome

log = logging.getLogger(__name__)
_MAX_BYTES = option("--max-bytes", type=positive, metavar="N", help="the size of model.onnx")
_OUT = out("DIR", "default: a new folder under runs/")
_USUAL_SECONDS = 600


@verb(
    "optimize",
    "find the fastest ONNX file that loses at most a point of the metric",
    option(
        "model",
        nargs="?",
        help="an ONNX file, a hub id, timm/NAME, torchvision/NAME, file.py:factory, a folder or a run",
    ),
    option("data", nargs="?", help="a folder of images, a table, an .npz file, boxes' labels or a data set's name"),
    option("--weights", metavar="FILE", help="default: the model's pretrained ones"),
    option("--inputs", nargs="+", metavar="COLUMN", help="a table's input columns (default: inferred)"),
    option("--target", metavar="COLUMN", help="a table's column to predict (default: inferred)"),
    option(
        "--answer", metavar="KIND", help=f"what the outputs mean: {', '.join(KINDS)} (default: read from the model)"
    ),
    option("--max-drop", type=finite, metavar="POINTS", help="what the metric may lose (default: 1, without a limit)"),
    option("--speedup", type=positive, metavar="X", help="over the float file"),
    _MAX_BYTES,
    option("--batch", type=count, metavar="N", help="time at this batch size (default: by the inputs' size)"),
    option("--threads", type=count, metavar="N", help="time with this many threads (default: 1)"),
    option("--seconds", type=positive, help=f"the time limit (default: {_USUAL_SECONDS})"),
    SET,
    _OUT,
    option("--resume", type=path, metavar="DIR", help="resume the search in this folder, for --seconds more"),
    TRUST,
)
def optimize(args: Namespace) -> int:
    """Make the fastest ONNX file within --max-drop or, with --speedup or --max-bytes, the most accurate one that meets
    them. Only validation data decides, and labels are not needed.

    Try: nncompress optimize timm/resnet18.a1_in1k my-photos/"""
    started = time.monotonic()
    if args.resume:
        given = {key for key, value in vars(args).items() if value is not False and value not in (None, [])}
        if given - {"resume", "seconds", "trust_code"}:
            raise InputError("--resume continues a search as it was started, so it takes nothing else but --seconds.")
        return resume(args.resume, args.seconds)
    if args.data is None:
        raise InputError("name a model and its data, as in: nncompress optimize timm/resnet18.a1_in1k my-photos/")
    settings = [*answer_overrides(args.answer), *timing_overrides(args.batch, args.threads), *overrides(args)]
    folder, seconds = args.out or new_folder("optimize"), args.seconds or _USUAL_SECONDS
    log.info(f"[{seconds:.0f} s left] Loading the model and the data.")

    from compress.optimizing.defaults import Request, recipe_for
    from compress.optimizing.goal import Goal
    from compress.optimizing.search import search_recipe

    request = Request(args.model, args.data, args.weights, args.inputs, args.target, settings, args.trust_code)
    loaded, like = recipe_for(request, folder, seconds)
    goal = Goal(args.max_drop, {"bytes": args.max_bytes} if args.max_bytes else {}, args.speedup)
    return _show(folder, search_recipe(loaded, folder, goal, seconds, time.monotonic() - started, like))


@verb(
    "search",
    "find and run a schedule that meets a budget, for a recipe",
    recipe(required=True),
    SET,
    _MAX_BYTES,
    option("--max-macs", type=positive, metavar="N", help="multiply-accumulates for one input"),
    option("--max-latency-ms", type=positive, metavar="MS", help="at export.latency_batch and latency_threads"),
    option("--max-drop", type=finite, metavar="POINTS", help="how much of the validation metric may be lost"),
    option("--seconds", type=positive, default=1800, help="the time limit, after any pretraining (default: 1800)"),
    _OUT,
    TRUST,
)
def search(args: Namespace) -> int:
    """Search like optimize, with a recipe's model, data and training. Only the validation split decides."""
    limits = {key: limit for key in ("bytes", "macs", "latency_ms") if (limit := getattr(args, f"max_{key}"))}
    if not limits and args.max_drop is None:
        raise InputError("give a budget: --max-bytes, --max-macs, --max-latency-ms or --max-drop.")
    loaded = load_recipe(args.recipe, overrides(args))

    from compress.optimizing.goal import Goal
    from compress.optimizing.search import search_recipe

    folder = args.out or new_folder(f"{loaded.name}-search")
    return _show(folder, search_recipe(loaded, folder, Goal(args.max_drop, limits), args.seconds))


def resume(folder: Path, seconds: float | None = None) -> int:
    """Continue a search or a run. A finished search is only shown, unless it is given more seconds."""
    if seconds and not holds_search(folder):
        raise InputError(f"--seconds extends a search, and {folder} holds none.")
    if not holds_search(folder) or (not seconds and (folder / "report.json").exists()):
        return show_run(folder, launch.resume(folder))

    from compress.optimizing.search import resume_search

    return _show(folder, resume_search(folder, seconds))


def _show(folder: Path, outcome: "Outcome") -> int:
    if outcome.report is None:
        print(f"\n{outcome.table}\n{outcome.failure}")
        return 1
    schedule = assignment("schedule", folder / "schedule.yaml")
    again = shell_words("nncompress", "--recipe", folder / "recipe.yaml", "--set", schedule)
    return show_run(folder, outcome.report, f"To change the result, edit schedule.yaml and run it with: {again}")


def show_run(folder: Path, report: dict[str, Any], *remarks: str) -> int:
    if report:  # only the first worker has it
        files = [f"The model is {folder / 'model.onnx'}, and the report {folder / 'report.html'}"]
        if (folder / DEPLOY / "README.md").exists():
            files.append(f"The folder to ship is {folder / DEPLOY}")
        print(f"\n{report_text(report, *remarks, *files)}")
    return 0
