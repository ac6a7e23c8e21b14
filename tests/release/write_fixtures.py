"""Writes tests/fixtures/release-1. It is written for commit 6b62fc9, and runs in a checkout of that commit:

python -m tests.release.write_fixtures FOLDER
"""

import contextlib
import io
import json
import pkgutil
import shutil
import sys
import tempfile
from pathlib import Path

import torch

import compress
from compress.cli import VERBS, main
from tests.helpers import Killed, killed_at, tiny_recipe, train_only
from tests.release.interface import flags_in, keys_of, parameters_of

THIN = [{"prune": {"pattern": "filter", "sparsity": 0.5}}, {"thin": {}}]
AGP = {"prune": {"sparsity": 0.5, "ramp": "cubic"}, "end": 3}
RULES = [{"match": ".*", "weight_bits": 6, "output": {"bits": 8, "clip": "average"}}]
BY_EPOCH = [
    {"mask": {"tensors": {"conv2.weight": 0.5}, "group": "filter"}, "epochs": [0]},
    {"shrink": {"remove": "filters"}, "epochs": [1]},
    {"mask": {"tensors": {"fc1.weight": 0.6}, "initial_sparsity": 0.1}, "start": 1},
    {"mask": {"tensors": {"conv1.weight": 0.2}, "method": "splice", "forward_only": True, "dense_copy": True}},
    {"penalize": {"tensors": {"fc2.weight": 1e-3}, "zero_by": "max"}},
    {"learning_rate": {"curve": "exponential", "gamma": 0.8}},
]
FUNCTIONS = {
    "": "run load save prune thin quantize export Scheduler models.build",
    "Scheduler.": "loss step finish observe state_dict load_state_dict",
    "Task.": "loss prepare measure summarize",
    "codec.": "container.unpack encoder.encode rendering.render",
    "distiller.": "file_config dict_config CompressionScheduler KnowledgeDistillationPolicy DistillationLossWeights",
    "distiller.KnowledgeDistillationPolicy.": "forward",
    "distiller.CompressionScheduler.": "on_epoch_begin on_minibatch_begin before_backward_pass on_minibatch_end "
    "before_parameter_optimization on_epoch_end add_policy mask_all_weights quantize state_dict load_state_dict",
}
ATTRIBUTES = (
    "InputError CheckError CompressError Task.metric Task.higher_is_better Scheduler.sparsity "
    "distiller.CompressionScheduler.zeros_mask_dict"
)


def own(name):
    return {"name": f"tests.release.models:{name}", "args": {}}


def few_bits(method):
    return {"fake_quantize": {"method": method, "weight_bits": 4, "activation_bits": 4}}


RUNS = {
    "literal": tiny_recipe(*THIN, AGP, model=own("LiteralSize"), train={"ema": 0.9}),
    "heads": tiny_recipe(*THIN, model=own("RowTransformer"), train={"optimizer": {"name": "muon"}}),
    "qat": tiny_recipe(*THIN, {"quantize": {"method": "qat"}, "start": 1}, model=own("LiteralSize")),
    "ptq": tiny_recipe(AGP, {"quantize": {}}),
    "rules": tiny_recipe({"quantize": {"rules": RULES, "equalize": False}}),
    "epochs": tiny_recipe(*BY_EPOCH),
    **{method: tiny_recipe(few_bits(method)) for method in ("dorefa", "pact", "wrpn", "linear")},
}


def write_run(recipe, folder, inputs):
    """A run killed in its 8th step, with the model that an unbroken one ends on as `finished.ckpt`."""
    recipe["train"] |= {"checkpoint_every": "1 steps"}
    recipe["track"] = {"keep": 1}
    folder.mkdir(parents=True)
    with contextlib.suppress(Killed), killed_at(7):
        train_only(recipe, folder)
    with tempfile.TemporaryDirectory() as whole:
        train_only(recipe, Path(whole))
        shutil.copy(Path(whole, "best.ckpt"), folder / "finished.ckpt")
    with torch.no_grad():
        return {name: compress.load(folder / f"{name}.ckpt", trust_code=True)(inputs) for name in ("last", "finished")}


def write_sweep(folder):
    """Its first point is finished, and its second not begun."""
    sizes = ["model.args.widths=[2,2,4]", "data.limit=64", "pretrain.epochs=1", "train.epochs=2", "track.keep=1"]
    main(["--recipe=agp", "--sweep=seed=0,1", f"--out={folder}", *(f"--set={size}" for size in sizes)])
    shutil.rmtree(folder / "1-seed=1")
    for path in (*folder.rglob(".lock"), *folder.rglob("*.html"), folder / "sweep.csv"):
        path.unlink()


def help_of(verb):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*verb.split(), "--help"])
    return text.getvalue()


def offered_names(functions_by_owner, models):
    schema = json.loads(Path("docs/recipe.schema.json").read_text())
    functions = [f"compress.{owner}{name}" for owner, names in functions_by_owner.items() for name in names.split()]
    return {
        "functions": {name: parameters_of(pkgutil.resolve_name(name)) for name in functions},
        "attributes": [f"compress.{name}" for name in ATTRIBUTES.split()],
        "flags": {verb: flags_in(help_of(verb)) for verb in ("", *VERBS)},
        "keys": sorted(set(keys_of(schema, schema["$defs"]))),
        "models": {name: sum(p.numel() for p in compress.models.build(name).parameters()) for name in models},
    }


if __name__ == "__main__":
    root, inputs = Path(sys.argv[1]), torch.randn(4, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    outputs = {name: write_run(recipe, root / name, inputs) for name, recipe in RUNS.items()}
    torch.save({"inputs": inputs, **outputs}, root / "outputs.pt")
    write_sweep(root / "sweep")
    built_in = pkgutil.resolve_name("compress.models.settings.BUILT_IN")
    (root / "names.json").write_text(json.dumps(offered_names(FUNCTIONS, built_in), indent=0))
