"""Write a commented starting recipe and schedule for a model and its data, and check that they fit."""

import argparse
import json
import os
import shlex
from pathlib import Path

from compress.cli import options
from compress.config.models import LIBRARIES
from compress.config.reader import Parsed
from compress.config.recipe import Recipe
from compress.core.files import write_file
from compress.errors import InputError
from compress.pipeline.recipes import load_recipe

_RECIPE = """\
# yaml-language-server: $schema=recipe.schema.json
# Run it with: nncompress --recipe recipe.yaml      (--dry-run shows the plan first)
task: {task}
seed: 0
model:
  name: {model}
  weights: {weights}  # pretrained, a state dict, a checkpoint, or null
data:
  name: {data}
  path: {path}
  batch_size: {batch}
pretrain:  # trains the dense baseline first, with train's settings; remove it if the weights are trained on this data
  epochs: {pretrain}
train:  # fine-tunes while the schedule compresses
  epochs: {epochs}
  optimizer: {optimizer}
  lr_schedule: {{name: cosine, warmup: 10%}}
schedule: schedule.yaml
export:
  target: portable  # or vnni, arm, openvino, tensorrt
"""
_POLICIES = {
    "filters": """\
  # Removing filters makes the model faster. Widths in multiples of 8 suit the int8 kernels.
  - prune: {pattern: filter, sparsity: 0.25, criterion: l2, refit: true, round_to: 8}
  - thin: {}
""",
    "elements": """\
  # Removing single weights makes the file smaller.
  - prune: {sparsity: 0.5, ramp: cubic, scope: global}
    start: 20%
    end: 60%
""",
    "int8": """\
  # int8, after training. If it costs accuracy, add max_drop: 0.5 or use method: qat.
  - quantize: {method: ptq}
""",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="built in, torchvision/NAME, timm/NAME or file.py:factory")
    parser.add_argument(
        "--data",
        default="fashion-mnist-sample",
        help="a folder of class folders, a picture, a data set's name or file.py:factory",
    )
    parser.add_argument("--weights", help="a file, `pretrained` (the default for library models) or `none`")
    parser.add_argument("--task", help="classification, siren or file.py:Class (default: by the data)")
    parser.add_argument(
        "-o", "--out", type=options.path, default=Path(), metavar="DIR", help="default: the working folder"
    )


def main(args: argparse.Namespace) -> None:
    if existing := [path for name in ("recipe.yaml", "schedule.yaml") if (path := args.out / name).exists()]:
        raise InputError(f"{existing[0]} exists, and is never overwritten. Choose another folder with --out.")
    data = options.path(args.data)
    is_picture = data.is_file()
    model = args.model or ("siren" if is_picture else "lenet5")
    weights = args.weights or ("pretrained" if model.startswith(LIBRARIES) else "none")
    names = {
        "task": args.task or ("siren" if is_picture else "classification"),
        "model": model,
        "weights": None if weights.lower() in ("none", "null") else weights,
        "data": "image" if is_picture else "folder" if data.is_dir() else args.data,
        "path": args.data if data.exists() else None,
    }
    if is_picture:
        amounts = {"batch": 4096, "pretrain": 100, "epochs": 100, "optimizer": "{name: muon, lr: 1e-3}"}
    else:
        amounts = {"batch": 32, "pretrain": 5, "epochs": 5, "optimizer": "{name: adamw, lr: 1e-3, weight_decay: 0.01}"}
    schedule = _schedule_that_fits(_RECIPE.format(**_quoted(names, Path()), **amounts), is_picture)
    write_file(args.out / "schedule.yaml", schedule)
    write_file(args.out / "recipe.schema.json", json.dumps(Recipe.json_schema(), indent=1))
    write_file(args.out / "recipe.yaml", _RECIPE.format(**_quoted(names, args.out), **amounts))
    print(
        f"Wrote {args.out / 'recipe.yaml'} and {args.out / 'schedule.yaml'}. Run them with: "
        f"nncompress --recipe {shlex.quote(str(args.out / 'recipe.yaml'))}"
    )


def _quoted(names: dict[str, str | None], folder: Path) -> dict[str, str]:
    """As YAML text, with files relative to the recipe's folder."""

    def relocated(key: str, value: str) -> str:
        file, colon, attribute = value.rpartition(":") if ".py:" in value else (value, "", "")
        is_file = colon or key == "path" or (key == "weights" and value != "pretrained")
        return (
            f"{os.path.relpath(options.path(file).resolve(), folder.resolve())}{colon}{attribute}" if is_file else value
        )

    return {key: json.dumps(value and relocated(key, value), ensure_ascii=False) for key, value in names.items()}


def _schedule_that_fits(recipe: str, is_picture: bool) -> str:
    """Filter pruning and int8 need a graph, so a model that has none gets a schedule without them."""
    choices = [("elements",)] if is_picture else [tuple(_POLICIES), ("elements", "int8"), ("elements",)]
    for kinds in choices:
        text = "policies:\n" + "".join(_POLICIES[kind] for kind in kinds)
        loaded = load_recipe(Parsed(recipe, "").data | {"schedule": Parsed(text, "").data})

        from compress.pipeline.running import Run

        try:
            print(Run(loaded.recipe, Path()).plan)
        except InputError as error:
            if error.key[:1] != ("schedule",) or kinds == choices[-1]:
                raise
            print(f"Leaving out {kinds[0] if len(kinds) == 3 else 'int8'}: {error.message}")
        else:
            break
    return text
