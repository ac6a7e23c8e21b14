"""A commented starting recipe and schedule, checked against the model and its data."""

import json
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compress.config.answer import GENERATED_KINDS, KIND_OF_TASK, REGRESSION_KINDS
from compress.config.data import DataSettings
from compress.config.document import Overrides
from compress.config.models import HUB, LIBRARIES, is_onnx_file, with_hub_prefix
from compress.config.reader import Parsed
from compress.config.recipe import Recipe
from compress.core.files import write_file
from compress.core.ownership import claim, require_unclaimed
from compress.errors import InputError, under
from compress.pipeline.launch import dry_run
from compress.pipeline.recipes import load_recipe

if TYPE_CHECKING:
    from torch import nn

    from compress.data.declared import Declared
    from compress.pipeline.experiment import Experiment

log = logging.getLogger(__name__)
_READING_KEYS = ("inputs", "target", "encoding", "decimal")
"""The keys of the `data` block that say how a table is read."""
_PICTURE_KEYS = ("size", "mean", "std", "channel_order", "crop_mode", "fill")
_INIT_KEYS = (*(f"data.{key}" for key in (*_READING_KEYS, *_PICTURE_KEYS)), "answer.decode")
"""These are the keys that may be needed before the model runs at all, as for an ONNX file."""
_RECIPE = """\
# yaml-language-server: $schema=recipe.schema.json
# Run it with: nncompress --recipe recipe.yaml      (--dry-run shows the plan first)
{purpose}
seed: 0
model:
  name: {model}
  weights: {weights}  # pretrained, a state dict, a checkpoint, or null
data:
  name: {data}
  path: {path}
{columns}  batch_size: {batch}
{pretrain}train:  # fine-tunes while the schedule compresses
  epochs: {epochs}
  optimizer: {optimizer}
  lr_schedule: {{name: cosine, warmup: 10%}}
schedule: schedule.yaml
export:
  target: portable  # or vnni, arm, openvino, tensorrt
"""
_PRETRAIN = """\
pretrain:  # trains the dense baseline first, with train's settings; remove it if the weights are trained on this data
  epochs: {}
"""
_POLICIES = {
    "filters": """\
  # Removing filters makes the model faster. Widths in multiples of 8 suit the int8 kernels.
  - prune: {pattern: filter, sparsity: 0.25, criterion: l2, refit: true, round_to: 8}
  - thin: {}
""",
    "heads": """\
  # Removing attention heads and MLP units makes the model faster. What remains is refitted to make up for them.
  - prune: {pattern: filter, sparsity: 0.25, criterion: reconstruction, refit: true}
  - thin: {}
""",
    "elements": """\
  # Removing single weights makes the file smaller.
  - prune: {sparsity: 0.5, ramp: cubic, scope: global}
    start: 20%
    end: 60%
""",
    "groups": """\
  # int8 in groups, which a language model's outliers need. For half the size, add weight_bits: 4.
  - quantize: {method: ptq, group_size: 64, calibration_samples: 32}
""",
    "int8": """\
  # int8, after training. If it costs accuracy, add max_drop: 0.5 or use method: qat.
  - quantize: {method: ptq}
""",
}


def describe_data(
    data: str,
    inputs: list[str] | None,
    target: str | None,
    overrides: Overrides | None = None,
    model: "Declared | None" = None,
) -> tuple[str, dict[str, Any]]:
    """Return the task and the `data` block that a path or a data set's name suggests, and log the chosen columns.

    Any `overrides` that say how to read a table are applied.
    """
    from compress.data.box_labels import has_boxes
    from compress.data.described import describe_table, require_image
    from compress.data.layout import is_table

    path = Path(data).expanduser()
    is_arrays = path.suffix.lower() == ".npz"
    if is_arrays or has_boxes(path):
        if inputs or target:
            raise InputError(f"--inputs and --target name a table's columns, but {data} is not a table.")
        return "", {"name": "arrays" if is_arrays else "folder", "path": data}
    if is_table(path):
        return describe_table(data, inputs, target, overrides or [], model)
    if path.is_file():
        require_image(path)
    if inputs or target:
        raise InputError(f"--inputs and --target name a table's columns, but {data} is not a table.")
    if path.is_file():
        return "siren", {"name": "image", "path": data}
    has_masks = data == "shapes" or (path / "masks").is_dir() or (path / "train" / "masks").is_dir()
    block = {"name": "folder", "path": data} if path.is_dir() else {"name": data, "path": None}
    return "segmentation" if has_masks else "classification", block


def suggest_recipe(
    data: str,
    inputs: list[str] | None,
    target: str | None,
    model: str | None,
    weights: str | None,
    task: str | None,
    overrides: Overrides,
    keeps_head: bool = False,
    module: "nn.Module | None" = None,
) -> dict[str, Any]:
    """Return the `model` and `data` blocks for a path or a data set's name, with the `task` or `answer` that they need.

    With `keeps_head`, the model is taken as it is, and targets that would need another head are left aside.
    `module` is the model, if it was passed in Python.
    """
    from compress.pipeline.loading import ModelSource

    model = model and with_hub_prefix(model)
    weights = weights or ("pretrained" if (model or "").startswith(LIBRARIES) else "none")
    source = {"name": model, "weights": None if weights.lower() in ("none", "null") else weights}
    named = load_recipe(
        {"model": source}, [each for each in overrides if each[0].startswith(("model", "answer"))]
    ).recipe
    with under("model"):
        declared = ModelSource(named.model, "lenet5", module, keeps_head).declared
    declared.kind = named.answer.kind or declared.kind
    suggested, block = describe_data(_innermost(data), inputs, target, overrides, declared)
    given: dict[str, Any] = {"model": source, "data": block}
    if task or suggested in ("siren", "segmentation"):
        return given | {"task": task or suggested}
    is_encoder = declared.kind == "embedding" and (keeps_head or declared.sentence_modules or named.answer.kind)
    if block["name"] != "table":
        if is_encoder:
            given["answer"] = {"kind": "embedding"}
        return given
    if block["target"] is None:
        return given

    from compress.data.forms import table_form

    with under("data"):
        form = table_form(DataSettings.parse(block | {"path": str(Path(data).expanduser().resolve())}))
    if declared.kind == "transcript" and (declared.reads_audio or form.has_text_target):
        return given
    is_number = form.target in ("whole", "fractions")
    if is_encoder and form.texts == 2 and is_number and (keeps_head or not target or named.answer.kind):
        return given | {"answer": {"kind": "embedding"}}
    has_other_targets = {
        "tags": form.target != "lists",
        "span": form.target != "records",
        "next_token": True,
        "transcript": True,
    }
    if not target and (is_encoder or (keeps_head and has_other_targets.get(declared.kind or "", False))):
        log.info(f"The model has no head for '{block['target']}', so it is compressed as it is, with no target.")
        block["target"] = None
    elif (
        named.answer.kind is None
        and declared.kind not in ("labels", *REGRESSION_KINDS)
        and (is_number or form.target == "names")
    ):
        given["task"] = suggested
    return given


def _innermost(data: str) -> str:
    """Return the one subfolder that holds all of a folder's images, as an unpacked archive has. It is not a class."""
    from compress.data.box_labels import has_boxes
    from compress.data.layout import is_table, only_folder_of_images

    path = Path(data).expanduser()
    if not path.is_dir() or is_table(path) or has_boxes(path) or (images := only_folder_of_images(path)) is None:
        return data
    log.info(f"The images in {images} are taken without labels. If a table has their labels, name that instead.")
    return str(images)


def write_scaffold(
    out: Path,
    data: str,
    model: str | None,
    weights: str | None,
    task: str | None,
    inputs: list[str] | None,
    target: str | None,
    overrides: Overrides,
) -> str:
    """Write a starting recipe, its schedule and the JSON schema into `out`. Return the recipe's plan."""
    if others := [key for key, _ in overrides if key not in _INIT_KEYS]:
        keys = ", ".join(_INIT_KEYS)
        raise InputError(f"init takes only {keys} here. Write other keys into the recipe.", (others[0],), "--set")
    if existing := [path for name in ("recipe.yaml", "schedule.yaml") if (path := out / name).exists()]:
        raise InputError(f"{existing[0]} exists, and is never overwritten. Choose another folder with --out.")
    schema = {"recipe.schema.json": json.dumps(Recipe.json_schema(), indent=1).encode()}
    require_unclaimed(out, schema)
    from compress.pipeline.experiment import Experiment

    given = suggest_recipe(data, inputs, target, model, weights, task, overrides)
    given["data"] |= {key[5:]: value for key, value in overrides if key.removeprefix("data.") in _PICTURE_KEYS}
    experiment = Experiment(load_recipe(given, [each for each in overrides if each[0] == "answer.decode"]).recipe)
    names, block = {"weights": given["model"]["weights"]}, given["data"]
    names |= {"model": experiment.initial.name, "data": block["name"], "path": block["path"]}
    amounts, kinds = _amounts(experiment)
    amounts["columns"] = "".join(
        f"  {key}: {json.dumps(block[key], ensure_ascii=False)}\n"
        for key in (*_READING_KEYS, *_PICTURE_KEYS)
        if key in block
    )
    kind = experiment.task.answer.kind
    if named := given.get("task") or next(
        (name for name, each in KIND_OF_TASK.items() if each == kind != "image"), None
    ):
        names["task"], template = named, _RECIPE.replace("{purpose}", "task: {task}")
    else:
        line = "# answer: class  # what the outputs mean" if kind == "unknown" else f"answer: {kind}"
        if decode := experiment.recipe.answer.decode:
            names["decode"], line = decode, "answer: {{kind: boxes, decode: {decode}}}"
        template = _RECIPE.replace("{purpose}", line)
    schedule, plan = _schedule_that_fits(template.format(**_quoted(names, Path()), **amounts), kinds)
    write_file(out / "schedule.yaml", schedule)
    claim(out, schema)
    write_file(out / "recipe.schema.json", schema["recipe.schema.json"])
    write_file(out / "recipe.yaml", template.format(**_quoted(names, out), **amounts))
    return plan


def _amounts(experiment: "Experiment") -> tuple[dict[str, Any], list[str]]:
    """Return the values for the recipe's template, and the keys of `_POLICIES` to use."""
    recipe, is_hub = experiment.recipe, experiment.initial.name.startswith(HUB)
    if recipe.task == "siren":
        batch, epochs, optimizer, kinds = 4096, 100, "{name: muon, lr: 1e-3}", ["elements"]
    else:
        rate = "5e-5" if is_hub and recipe.model.weights else "1e-4" if experiment.has_baseline else "1e-3"
        batch = min(experiment.task.batch_size, 32)
        epochs, optimizer = 2 if is_hub else 5, f"{{name: adamw, lr: {rate}, weight_decay: 0.01}}"
        kinds = ["heads", "int8"] if is_hub else ["filters", "elements", "int8"]
    if experiment.task.answer.kind in GENERATED_KINDS and experiment.has_baseline:
        epochs, kinds = 0, ["groups" if experiment.task.answer.kind == "next_token" else "int8"]
    if not experiment.task.can_train:
        epochs, kinds = 0, ["int8"]
    pretrain = "" if experiment.has_baseline or not epochs else _PRETRAIN.format(epochs)
    return {"batch": batch, "pretrain": pretrain, "epochs": epochs, "optimizer": optimizer}, kinds


def _quoted(names: dict[str, str | None], folder: Path) -> dict[str, str]:
    """Return the values quoted for YAML, with paths made relative to the recipe's folder."""

    def relocated(key: str, value: str) -> str:
        if value.startswith(HUB) and key == "model":
            return HUB + relocated("path", inner) if Path(inner := value.removeprefix(HUB)).is_dir() else value
        file, colon, attribute = value.rpartition(":") if ".py:" in value else (value, "", "")
        if key == "model" and is_onnx_file(value):
            return os.path.relpath(Path(value).expanduser().absolute(), folder.resolve())
        if colon or key == "path" or (key == "weights" and value != "pretrained"):
            return os.path.relpath(Path(file).expanduser().resolve(), folder.resolve()) + colon + attribute
        return value

    return {key: json.dumps(value and relocated(key, value), ensure_ascii=False) for key, value in names.items()}


def _schedule_that_fits(recipe: str, kinds: list[str]) -> tuple[str, str]:
    """Return the schedule's text and its plan, without the policies that the model does not support.

    For example, filter pruning and int8 need a model whose graph can be captured.
    """
    text = "policies:\n" + "".join(_POLICIES[kind] for kind in kinds)
    try:
        return text, dry_run(load_recipe(Parsed(recipe, "").data | {"schedule": Parsed(text, "").data}))
    except InputError as error:
        if error.key[:1] != ("schedule",) or kinds == ["elements"]:
            raise
        if len(kinds) == 1:
            return _schedule_that_fits(recipe, ["elements"])
        dropped = kinds[0] if kinds[0] != "elements" else "int8"
        text, plan = _schedule_that_fits(recipe, [kind for kind in kinds if kind != dropped])
        return text, f"Leaving out {dropped}: {error.message}\n{plan}"
