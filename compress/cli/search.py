"""Find a schedule that meets a budget, run it, and check the exported file. Only the validation split decides."""

import argparse
import json
import logging
import shlex
from pathlib import Path

from compress.cli import options
from compress.config.recipe import Recipe
from compress.core.files import write_file
from compress.errors import InputError
from compress.pipeline.folder import locked, new_folder, require_no_run
from compress.pipeline.recipes import load_recipe
from compress.pipeline.sweep import SHARED_BY_STAGES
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
        "--max-drop", type=options.finite, metavar="POINTS", help="how much of the validation metric may be lost"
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
    if loaded.recipe.teacher or loaded.recipe.control:
        log.warning("The search distills from the baseline, so the recipe's teacher and control have no effect.")

    from compress.optimizing.budget import Search
    from compress.pipeline.baselines import trained_baseline

    folder = args.out or new_folder(f"{loaded.name}-search")
    with locked(folder):
        _claim(folder, loaded.recipe)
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
        found = "These are the closest results" if rows else "Nothing was measured in the time"
        print(f"The budget was not met. {found}. Loosen it or allow more --seconds; --out {folder} keeps the baseline.")
        return 1
    again = ["nncompress", "--recipe", str(folder / "recipe.yaml"), "--set", f"schedule={folder / 'schedule.yaml'}"]
    print(f"The model is {folder / 'model.onnx'}. After editing its schedule, run it with: {shlex.join(again)}")
    return 0


def _claim(folder: Path, recipe: Recipe) -> None:
    """An earlier search that failed or was stopped leaves its baseline to this one."""
    require_no_run(folder)
    if taken := [path for path in (folder / "schedule.yaml", folder / "report.html") if path.exists()]:
        raise InputError(f"the search would overwrite {taken[0]}. Choose another --out.")
    if not recipe.pretrain:
        return
    record = folder / "baseline" / "trained-from.json"
    settings = {key: recipe.as_data()[key] for key in (*SHARED_BY_STAGES, "model", "pretrain")}
    if any(record.parent.glob("*.ckpt")) and not (record.exists() and record.read_text() == json.dumps(settings)):
        raise InputError(f"{record.parent} holds the baseline of another recipe. Choose another --out.")
    write_file(record, json.dumps(settings))


def _promote(attempt: Path) -> None:
    """Make the search's folder an ordinary finished run. The report goes last, as it marks one."""
    files = [path for path in attempt.iterdir() if path.is_file() and not path.name.startswith(".")]
    for path in sorted(files, key=lambda path: path.name == "report.json"):
        write_file(attempt.parent / path.name, path.read_bytes())
