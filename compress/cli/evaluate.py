"""Measure a checkpoint or an ONNX file, on the data that it was made with or on a recipe's."""

import argparse

from compress.cli import options
from compress.reporting.tables import table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=options.path, help="a run's folder, a checkpoint or an ONNX file")
    options.add_recipe(parser)
    parser.add_argument("--split", choices=("test", "validation", "train"), default="test")
    options.add_trust(parser)


def main(args: argparse.Namespace) -> None:
    overrides = options.overrides(args)

    from compress.pipeline.stored import evaluate_onnx, experiment_for

    if args.model.suffix.lower() == ".onnx":
        metrics = evaluate_onnx(args.model, args.recipe, overrides, args.split, args.trust_code)
    else:
        experiment = experiment_for(args.model, args.recipe, overrides, args.trust_code)
        metrics = experiment.evaluate(experiment.initial.model, args.split)
    print(table([f"{args.split} split", "value"], metrics.items()))
