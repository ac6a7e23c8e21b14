"""The verbs that look at a model or at finished runs."""

import tempfile
from argparse import Namespace
from pathlib import Path

from compress.cli.options import (
    SET,
    TRUST,
    option,
    out,
    overrides,
    path,
    recipe,
    verb,
)
from compress.config.document import parse_assignment
from compress.config.models import is_onnx_file
from compress.config.pruning import PruneSettings
from compress.core.files import require_destination, unused_paths
from compress.core.ownership import claim_numbered
from compress.errors import InputError
from compress.pipeline.comparison import compare_runs
from compress.pipeline.folder import DEPLOY, new_folder
from compress.pipeline.recipes import load_recipe, recipe_for_model
from compress.reporting.tables import table


@verb(
    "summary",
    "show a model's layers: shape, parameters, sparsity, MACs",
    option("model", nargs="?", help="a run's folder, a checkpoint, an ONNX file or a model's name"),
    recipe(),
    SET,
    TRUST,
)
def summary(args: Namespace) -> None:
    """Show a model's layers: shape, parameters, sparsity and multiply-accumulates."""
    if bool(args.model) == bool(args.recipe):
        raise InputError("name one model: a run's folder, a checkpoint, a model's name, or --recipe.")
    is_stored = args.model and (path(args.model).exists() or is_onnx_file(args.model))
    if is_stored and args.set:
        raise InputError("--set changes a recipe, and a checkpoint is shown as it is.")
    loaded = None if is_stored else load_recipe(args.recipe or recipe_for_model(args.model), overrides(args))

    from compress.pipeline.stored import model_summary

    print(model_summary(loaded or path(args.model), args.trust_code))


@verb(
    "evaluate",
    "measure a checkpoint or an ONNX file",
    option("model", type=path, help="a run's folder, a checkpoint or an ONNX file"),
    recipe(),
    SET,
    option("--split", choices=("test", "validation", "train"), default="test"),
    TRUST,
)
def evaluate(args: Namespace) -> None:
    """Measure a checkpoint or an ONNX file, on the data that it was made with or on a recipe's."""
    changes = overrides(args)

    from compress.pipeline.stored import evaluate_stored

    metrics = evaluate_stored(args.model, args.recipe, changes, args.split, args.trust_code)
    print(table([f"{args.split} split", "value"], metrics.items()))


@verb(
    "export",
    "write a checked ONNX file from a run or a checkpoint",
    option("model", type=path, help="a run's folder or a checkpoint"),
    option("--rank", type=int, metavar="N", help="which of the tracker's entries; 1 is the best"),
    out("FILE", "default: beside the checkpoint"),
    option(
        "--deploy", nargs="?", const=True, type=path, metavar="DIR", help="write the folder to ship, and not one file"
    ),
    SET,
    TRUST,
)
def export(args: Namespace) -> None:
    """Write a checked ONNX file from a run or a checkpoint."""
    keys = {}
    for address, value in overrides(args):
        if not address.startswith("export."):
            raise InputError("only the keys of `export` apply here, as in export.pack=false.", (address,), "--set")
        keys[address.removeprefix("export.")] = value
    beside = args.model / "best.ckpt" if args.model.is_dir() else args.model
    stem = beside.stem if args.rank is None else f"rank{args.rank}"
    if args.out is None and not beside.is_file():
        raise InputError(f"{beside} does not exist. Name a run's folder or a checkpoint.")
    if args.deploy:
        _deploy(args, beside, keys)
        return
    out = args.out or claim_numbered(beside.parent, stem, ".onnx")[0]
    require_destination(out, beside)

    from compress.pipeline.stored import export_stored

    for check in export_stored(args.model, args.rank, out, keys, args.trust_code):
        print(f"passed: {check.name} ({check.detail})")
    print(f"Wrote {out}, {out.stat().st_size:,} bytes.")


def _deploy(args: Namespace, stored: Path, keys: dict[str, object]) -> None:
    """Write the deployment folder for `export --deploy`.

    The default is a new folder, since the user may have edited the model card in the run's own deploy/.
    """
    folder = next(unused_paths(stored.parent / DEPLOY))
    if args.out and args.deploy is not True:
        raise InputError("--deploy and --out both name the folder to write. Give one of them.")
    if (folder := args.out or (folder if args.deploy is True else args.deploy)).is_file():
        raise InputError(f"{folder} is a file. Name a folder for --deploy.")

    from compress.pipeline.stored import deploy_stored

    for check in deploy_stored(args.model, args.rank, folder, keys, args.trust_code):
        print(f"passed: {check.name} ({check.detail})")
    print(f"Wrote {folder}. Its README.md says how to use it.")


@verb(
    "sensitivity",
    "measure the metric against sparsity, layer by layer",
    option("model", nargs="?", type=path, help="a run's folder or a checkpoint (default: the recipe's baseline)"),
    recipe(),
    SET,
    option("--pattern", default="element", help="element, filter, channel, kernel or block"),
    option("--criterion", default="l1"),
    option("--sparsities", default="0,0.2,0.4,0.6,0.8,0.9", metavar="a,b,c"),
    out("DIR", "the folder for the CSV file and the plot (default: under runs/)"),
    TRUST,
)
def sensitivity(args: Namespace) -> None:
    """Measure the validation metric against sparsity for each layer or channel group, without retraining."""
    if not (args.model or args.recipe):
        raise InputError("name a run's folder or a checkpoint, or give --recipe.")
    keys = {"pattern": args.pattern, "criterion": args.criterion}
    amounts = parse_assignment(f"sparsities=[{args.sparsities}]", "--sparsities")[1] or [None]
    sparsities = [PruneSettings.parse(keys | {"sparsity": amount}).sparsity or 0 for amount in amounts]
    loaded = None if args.model else load_recipe(args.recipe, overrides(args))

    from compress.optimizing.sensitivity_analysis import sensitivity_curves, write_sensitivity
    from compress.pipeline.running import trained_baseline
    from compress.pipeline.stored import experiment_for

    if loaded:
        with tempfile.TemporaryDirectory() as scratch:
            run, model, _ = trained_baseline(loaded, Path(scratch))
        experiment = run.experiment
    else:
        experiment = experiment_for(args.model, args.recipe, overrides(args), args.trust_code)
        model = experiment.initial.model
    curves = sensitivity_curves(experiment, model, sparsities, **keys)
    folder = args.out or new_folder("sensitivity")
    print(write_sensitivity(folder, curves, sparsities, args.pattern, experiment.task.metric))


@verb(
    "compare",
    "set several runs side by side",
    option("runs", nargs="+", type=path, help="folders of runs or sweeps"),
    out("DIR", "where compare.csv and compare.png go", Path()),
)
def compare(args: Namespace) -> None:
    """Set several finished runs side by side, as a table and a plot of size against the metric."""
    print(compare_runs(args.runs, args.out))
