"""A commented starting recipe and schedule, checked against the model and its data."""

import json
import os
from pathlib import Path

from compress.config.models import LIBRARIES
from compress.config.reader import Parsed
from compress.config.recipe import Recipe
from compress.core.files import write_file
from compress.errors import InputError
from compress.pipeline.launch import dry_run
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


def write_scaffold(out: Path, data: str, model: str | None, weights: str | None, task: str | None) -> str:
    """Returns the plan of the recipe that it has written."""
    if existing := [path for name in ("recipe.yaml", "schedule.yaml") if (path := out / name).exists()]:
        raise InputError(f"{existing[0]} exists, and is never overwritten. Choose another folder with --out.")
    path = Path(data).expanduser()
    is_picture = path.is_file()
    model = model or ("siren" if is_picture else "lenet5")
    weights = weights or ("pretrained" if model.startswith(LIBRARIES) else "none")
    names = {
        "task": task or ("siren" if is_picture else "classification"),
        "model": model,
        "weights": None if weights.lower() in ("none", "null") else weights,
        "data": "image" if is_picture else "folder" if path.is_dir() else data,
        "path": data if path.exists() else None,
    }
    if is_picture:
        amounts = {"batch": 4096, "pretrain": 100, "epochs": 100, "optimizer": "{name: muon, lr: 1e-3}"}
    else:
        amounts = {"batch": 32, "pretrain": 5, "epochs": 5, "optimizer": "{name: adamw, lr: 1e-3, weight_decay: 0.01}"}
    kinds = ["elements"] if is_picture else list(_POLICIES)
    schedule, plan = _schedule_that_fits(_RECIPE.format(**_quoted(names, Path()), **amounts), kinds)
    write_file(out / "schedule.yaml", schedule)
    write_file(out / "recipe.schema.json", json.dumps(Recipe.json_schema(), indent=1))
    write_file(out / "recipe.yaml", _RECIPE.format(**_quoted(names, out), **amounts))
    return plan


def _quoted(names: dict[str, str | None], folder: Path) -> dict[str, str]:
    """As YAML text, with files relative to the recipe's folder."""

    def relocated(key: str, value: str) -> str:
        file, colon, attribute = value.rpartition(":") if ".py:" in value else (value, "", "")
        if colon or key == "path" or (key == "weights" and value != "pretrained"):
            return os.path.relpath(Path(file).expanduser().resolve(), folder.resolve()) + colon + attribute
        return value

    return {key: json.dumps(value and relocated(key, value), ensure_ascii=False) for key, value in names.items()}


def _schedule_that_fits(recipe: str, kinds: list[str]) -> tuple[str, str]:
    """Its text and its plan. Filter pruning and int8 need a graph, so a model that has none does without them."""
    text = "policies:\n" + "".join(_POLICIES[kind] for kind in kinds)
    try:
        return text, dry_run(load_recipe(Parsed(recipe, "").data | {"schedule": Parsed(text, "").data}))
    except InputError as error:
        if error.key[:1] != ("schedule",) or kinds == ["elements"]:
            raise
        dropped = "filters" if "filters" in kinds else "int8"
        text, plan = _schedule_that_fits(recipe, [kind for kind in kinds if kind != dropped])
        return text, f"Leaving out {dropped}: {error.message}\n{plan}"
