"""Measure the validation metric against sparsity for each layer or channel group, without retraining."""

import argparse
import tempfile
from pathlib import Path

from compress.cli import options
from compress.config.document import parse_assignment
from compress.config.pruning import PruneSettings
from compress.core.files import write_csv, write_file
from compress.errors import InputError
from compress.pipeline.folder import new_folder
from compress.pipeline.recipes import load_recipe
from compress.reporting.tables import table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", type=options.path, help="a run's folder or a checkpoint (default: the recipe's baseline)"
    )
    options.add_recipe(parser)
    parser.add_argument("--pattern", default="element", help="element, filter, channel, kernel or block")
    parser.add_argument("--criterion", default="l1")
    parser.add_argument("--sparsities", default="0,0.2,0.4,0.6,0.8,0.9", metavar="a,b,c")
    parser.add_argument(
        "-o", "--out", type=options.path, metavar="DIR", help="for the CSV and the plot (default: under runs/)"
    )
    options.add_trust(parser)


def main(args: argparse.Namespace) -> None:
    if not (args.model or args.recipe):
        raise InputError("name a run's folder or a checkpoint, or give --recipe.")
    keys = {"pattern": args.pattern, "criterion": args.criterion}
    amounts = parse_assignment(f"sparsities=[{args.sparsities}]", "--sparsities")[1] or [None]
    sparsities = [PruneSettings.parse(keys | {"sparsity": amount}).sparsity or 0 for amount in amounts]
    loaded = None if args.model else load_recipe(args.recipe, options.overrides(args))

    from compress.optimizing.sensitivity import sensitivity
    from compress.pipeline.baselines import trained_baseline
    from compress.pipeline.stored import experiment_for
    from compress.reporting import plots

    if loaded:
        with tempfile.TemporaryDirectory() as scratch:
            experiment, model, _ = trained_baseline(loaded, Path(scratch))
    else:
        experiment = experiment_for(args.model, args.recipe, options.overrides(args), args.trust_code)
        model = experiment.initial.model
    curves, metric = sensitivity(experiment, model, sparsities, **keys), experiment.task.metric
    folder = args.out or new_folder("sensitivity")
    rows = [[name, *point] for name, values in curves.items() for point in zip(sparsities, values, strict=True)]
    write_csv(folder / "sensitivity.csv", ["layer", "sparsity", metric], rows)
    short = {
        name.partition(" + ")[0] + f" and {name.count(' + ')} coupled" * (" + " in name): values
        for name, values in curves.items()
    }
    lines = {name: (sparsities, values) for name, values in short.items()}
    figure = plots.line_plot(lines, f"{args.pattern} sparsity", f"validation {metric}", large=True)
    write_file(folder / "sensitivity.png", plots.render(figure, "png"))
    print(
        table(
            [f"validation {metric}", *(f"{100 * s:g}%" for s in sparsities)], [[name, *v] for name, v in short.items()]
        )
    )
    print(f"Wrote {folder / 'sensitivity.csv'} and {folder / 'sensitivity.png'}")
