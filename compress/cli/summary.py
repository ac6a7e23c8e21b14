"""Show a model's layers: shape, parameters, sparsity and multiply-accumulates."""

import argparse

from compress.cli import options
from compress.config.models import known_model
from compress.errors import InputError
from compress.pipeline.recipes import load_recipe
from compress.reporting.tables import layer_rows, table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a run's folder, a checkpoint, or a model's name")
    options.add_recipe(parser)
    options.add_trust(parser)


def main(args: argparse.Namespace) -> None:
    if bool(args.model) == bool(args.recipe):
        raise InputError("name one model: a run's folder, a checkpoint, a model's name, or --recipe.")
    is_stored = args.model and options.path(args.model).exists()
    if is_stored and args.set:
        raise InputError("--set changes a recipe, and a checkpoint is shown as it is.")
    loaded = None if is_stored else load_recipe(args.recipe or _recipe_for(args.model), options.overrides(args))

    from compress.pipeline.experiment import Experiment
    from compress.pipeline.results import describe_layers
    from compress.pipeline.stored import checkpoint_path
    from compress.training import checkpoint

    if loaded:
        with loaded.document.locating():
            experiment = Experiment(loaded.recipe)
        model, example = experiment.initial.model, experiment.example
    else:
        stored = checkpoint.read(checkpoint_path(options.path(args.model)))
        model, example = checkpoint.rebuild(stored, trust_code=args.trust_code), checkpoint.example_for(stored)
    layers = describe_layers(model, example)
    header, rows = layer_rows(layers)
    params, weights, nonzeros, macs = (
        sum(layer[key] for layer in layers) for key in ("params", "weights", "nonzeros", "macs")
    )
    total = ["total", "", f"{params:,}", f"{1 - nonzeros / max(weights, 1):.2%}", f"{macs:,}"]
    print(table(header, [*rows, total + [""] * (len(header) - len(total))], left=2))
    print(f"For one input of shape {list(example.shape[1:])}.")


def _recipe_for(name: str) -> dict[str, object]:
    """Random data of the size that the model is usually given."""
    try:
        name = known_model(name)
    except ValueError as error:
        raise InputError(f"there is no file {name}, and {error}") from None
    if name in ("siren", "lenet5"):
        return {"task": "siren" if name == "siren" else "classification", "model": {"name": name}}
    usual = {"size": 224, "classes": 1000} if name.startswith(("timm/", "torchvision/")) else {}
    return {"model": {"name": name}, "data": {"name": "random", "limit": 8, **usual}}
