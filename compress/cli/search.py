"""Find a schedule that meets a budget, run it, and check the exported file. Only the validation split decides."""

import argparse
import logging
from pathlib import Path

from compress.cli import options
from compress.errors import InputError
from compress.files import write_file
from compress.pipeline.folder import locked, new_folder, require_no_run
from compress.recipe import load_recipe
from compress.reporting.tables import table

log = logging.getLogger(__name__)
_LIMITS = ("bytes", "macs", "latency_ms")


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_recipe(parser, required=True)
    parser.add_argument("--max-bytes", type=options.positive, metavar="N", help="the size of model.onnx")
    parser.add_argument("--max-macs", type=options.positive, metavar="N", help="multiply-accumulates for one input")
    parser.add_argument(
        "--max-latency-ms", type=options.positive, metavar="MS", help="on one thread, at export.latency_batch"
    )
    parser.add_argument(
        "--max-drop", type=float, metavar="POINTS", help="how much of the validation metric may be lost"
    )
    parser.add_argument(
        "--seconds", type=options.positive, default=1800, help="the time limit, after any pretraining (default: 1800)"
    )
    parser.add_argument("--out", type=options.path, metavar="DIR", help="default: a new folder under runs/")


def main(args: argparse.Namespace) -> int:
    if not (limits := {key: limit for key in _LIMITS if (limit := getattr(args, f"max_{key}"))}):
        raise InputError("give a budget: --max-bytes, --max-macs or --max-latency-ms.")
    loaded = load_recipe(args.recipe, options.overrides(args))
    if loaded.recipe.schedule:
        log.info("The search writes its own schedule, in the place of the recipe's.")

    from compress.pipeline.baselines import trained_baseline
    from compress.search.budget import Search

    folder = args.out or new_folder(f"{loaded.name}-search")
    with locked(folder):
        for earlier in (folder, folder / "baseline", folder / "attempt-1"):
            require_no_run(earlier)
        if loaded.recipe.pretrain:
            (folder / "baseline").mkdir(exist_ok=True)
        search = Search(*trained_baseline(loaded, folder / "baseline"), folder, limits, args.max_drop)
        winner = search.run(args.seconds)
        if winner:
            _promote(folder / winner.name)
    rows = [
        [a.name, *(a.figures.get(key) for key in _LIMITS), a.drop, "yes" if a.meets_budget else "no"]
        for a in search.attempts
    ]
    print(
        table(
            ["", *_LIMITS, "validation drop", "meets the budget"],
            [["budget", *map(limits.get, _LIMITS), args.max_drop, ""], *rows],
        )
    )
    if winner is None:
        print("The budget was not met. These are the closest results. Loosen it, or allow more --seconds.")
        return 1
    print(f"The model is {folder / 'model.onnx'}, and its schedule {folder / 'schedule.yaml'}")
    return 0


def _promote(attempt: Path) -> None:
    """Make the search's folder an ordinary finished run. The report goes last, as it marks one."""
    files = [path for path in attempt.iterdir() if path.is_file() and not path.name.startswith(".")]
    for path in sorted(files, key=lambda path: path.name == "report.json"):
        write_file(attempt.parent / path.name, path.read_bytes())
