"""Exporting, deploying, evaluating and summarizing a run's stored checkpoints and ONNX files."""

import logging
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compress.answers.stored import stored_answer
from compress.config.data import TEXT_KEYS
from compress.config.document import Overrides
from compress.config.exporting import ExportSettings
from compress.config.models import HUB, ModelSettings, is_onnx_file
from compress.config.recipe import Recipe
from compress.config.schedule import Schedule
from compress.config.usercode import names_code
from compress.core.devices import choose_device
from compress.core.inputs import Inputs, moved
from compress.core.ownership import claim
from compress.core.state import is_quantized, state_of
from compress.data.text import write_tokenizer
from compress.deploying.folder import Deployment
from compress.errors import InputError
from compress.exporting.cached_files import CachedFile, open_file
from compress.exporting.exporter import deployable, with_cache_settled, write_checked
from compress.exporting.runtime import OnnxModel
from compress.exporting.verification import Check
from compress.graph.costs import model_sparsity
from compress.importing.importer import import_onnx, made_up_inputs
from compress.models.catalog import build_model, expected_inputs
from compress.pipeline.experiment import Experiment, task_and_model
from compress.pipeline.folder import finished_report, holds_search
from compress.pipeline.loading import ModelSource, shape_of_one
from compress.pipeline.onnx_source import OnnxSource, unknown_preprocessing
from compress.pipeline.recipes import LoadedRecipe, load_recipe
from compress.pipeline.results import describe_layers
from compress.reporting.diagnosis import warnings_for
from compress.reporting.tables import summary_text
from compress.tasks.answer_task import AnswerTask
from compress.tasks.catalog import build_task
from compress.tasks.task import Task
from compress.training import checkpoint
from compress.training.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def checkpoint_path(path: Path, name: str = "best.ckpt") -> Path:
    return path / name if path.is_dir() else path


def stored_recipe(stored: Checkpoint, path: Path, overrides: Overrides, trust_code: bool) -> LoadedRecipe:
    """Return the checkpoint's own recipe, with the checkpoint as its trained model and nothing else to train."""
    if stored["recipe"] is None or stored["model"] is None:
        raise InputError(f"{path} was not written by a run, so it names no data. Give a --recipe.")
    recipe = stored["recipe"]
    decode = recipe.get("answer", {}).get("decode")
    checkpoint.require_trust([stored["model"]["name"], recipe["task"], recipe["data"]["name"], decode], trust_code)
    kept = {key: recipe[key] for key in ("task", "answer", "seed", "data", "export", "train") if key in recipe}
    if stored.get("tokenizer"):  # its own copy, as the named one may be gone
        kept["data"] = kept["data"] | {"tokenizer": None}
    return load_recipe(kept | {"model": stored["model"] | {"weights": str(path)}}, overrides)


def ranked_entry(path: Path, rank: int) -> Checkpoint:
    """Return the tracker's entry of this rank as a checkpoint. Rank 1 is the best."""
    if holds_search(path) and not (path / "last.ckpt").exists():
        if rank != 1:
            raise InputError(
                f"--rank {rank} does not exist: a search keeps one entry. Other files are in its candidates/."
            )
        return checkpoint.read(checkpoint_path(path))
    last = checkpoint.read(checkpoint_path(path, "last.ckpt"))
    if "training" not in last:
        raise InputError(f"{path} holds a single model. For --rank, name the run's folder or its last.ckpt.")
    entries = last["training"]["tracker"]["entries"] if last["training"]["stage"] == "train" else []
    if not 1 <= rank <= len(entries):
        raise InputError(f"--rank {rank} does not exist: this run has kept {len(entries)} entries, counted from 1.")
    entry: Checkpoint = last | entries[rank - 1]["snapshot"]
    return entry


def export_stored(path: Path, rank: int | None, out: Path, overrides: dict[str, Any], trust_code: bool) -> list[Check]:
    stored = checkpoint.read(checkpoint_path(path)) if rank is None else ranked_entry(path, rank)
    model, example = checkpoint.rebuild(stored, trust_code=trust_code), checkpoint.example_for(stored)
    recipe, placement = stored["recipe"] or {}, state_of(model).placement
    own = recipe.get("export", {}) | ({"target": placement["target"]} if placement else {})
    settings = ExportSettings.parse(own | ({"pack": None} if "target" in overrides else {}) | overrides)
    schedule = Schedule.parse(recipe.get("schedule") or {"policies": []})
    later = [spec for spec in schedule.policies if spec.is_ptq]
    if later and rank is not None and not is_quantized(model):
        target = [("export.target", settings.target)]
        loaded = stored_recipe(stored, checkpoint_path(path, "last.ckpt"), target, trust_code)
        experiment = Experiment(loaded.recipe)
        experiment.scheduler(model.to(experiment.task.device), loaded.recipe.train, Schedule(policies=later)).finish()
        example = experiment.task.example(8)
    calibration: Iterable[Inputs] = ()
    if settings.precision == "float16" and recipe:
        log.info("Reading the run's data, which shows the operators that would overflow in float16.")
        loaded = stored_recipe(stored, checkpoint_path(path, "last.ckpt" if rank else "best.ckpt"), [], trust_code)
        calibration = Experiment(loaded.recipe).task.calibration_inputs()
    elif settings.precision == "float16":
        log.warning(f"{path} names no data, so random inputs decide which operators stay in float32.")
    claim(out.parent, stored.get("tokenizer") or {})
    model = deployable(model, example)
    settings = with_cache_settled(settings, model, example, stored["metadata"].get("answer"))
    checks = write_checked(model, example, out, settings, stored["metadata"], calibration=calibration)
    write_tokenizer(stored.get("tokenizer", {}), out.parent)
    return checks


def deploy_stored(
    path: Path, rank: int | None, folder: Path, overrides: dict[str, Any], trust_code: bool
) -> list[Check]:
    """Write the deployment folder. Without a rank or overrides, a finished run's own file and results are used."""
    stored = checkpoint.read(checkpoint_path(path)) if rank is None else ranked_entry(path, rank)
    model, text_files = checkpoint.rebuild(stored, trust_code=trust_code), stored.get("tokenizer") or {}
    has_own_task = names_code((stored["recipe"] or {}).get("task") or "")
    deployment = Deployment(
        model,
        stored["model"]["name"] if stored["model"] else type(model).__name__,
        checkpoint.example_for(stored),
        {} if has_own_task else stored["metadata"],
        stored_answer(stored["metadata"], text_files),
        text_files,
    )
    if rank is None and not overrides and path.is_dir() and (report := finished_report(path)):
        usage = deployment.write_model(path / "model.onnx", folder)
        if "card" not in report:  # An earlier release wrote it.
            report["card"] = {"warnings": warnings_for(report, Recipe.parse(stored["recipe"])), "notes": []}
        deployment.write_card(folder, usage, report)
        return []
    with tempfile.TemporaryDirectory() as scratch:
        checks = export_stored(path, rank, Path(scratch, "model.onnx"), overrides, trust_code)
        usage = deployment.write_model(Path(scratch, "model.onnx"), folder)
    deployment.write_card(folder, usage, None)
    return checks


def experiment_for(path: Path, recipe: str | None, overrides: Overrides, trust_code: bool) -> Experiment:
    """Return an experiment with the stored model, and with the data of `recipe` or else the checkpoint's own."""
    if is_onnx_file(path.name):
        return Experiment(load_recipe(recipe or {}, [("model.name", str(path)), *overrides]).recipe)
    path = checkpoint_path(path)
    stored = checkpoint.read(path)
    if recipe is None:
        loaded = stored_recipe(stored, path, overrides, trust_code)
    else:
        loaded = load_recipe(recipe, overrides)
        name = loaded.recipe.model.name if stored["model"] is None else stored["model"]["name"]
        checkpoint.require_trust([name], trust_code or name == loaded.recipe.model.name)
        args = loaded.recipe.model.args if stored["model"] is None else stored["model"]["args"]
        loaded.recipe.model = ModelSettings(name=name, args=args, weights=str(path))
    with loaded.document.locating():
        return Experiment(loaded.recipe)


def evaluate_stored(
    path: Path, recipe: str | None, overrides: Overrides, split: str, trust_code: bool
) -> dict[str, float]:
    if path.suffix.lower() == ".onnx":
        return _evaluate_onnx(path, recipe, overrides, split, trust_code)
    experiment = experiment_for(path, recipe, overrides, trust_code)
    _compare_with_baseline(experiment.task, checkpoint_path(path))
    return experiment.evaluate(experiment.initial.model, split)


def _compare_with_baseline(task: Task, path: Path) -> None:
    if isinstance(task, AnswerTask) and not task.has_targets:
        if not (baseline := path.with_name("baseline.onnx")).is_file():
            raise InputError(f"this data has no labels, and no baseline.onnx lies beside {path} to compare with.")
        task.compare_with(open_file(baseline))


def _evaluate_onnx(
    path: Path, recipe: str | None, overrides: Overrides, split: str, trust_code: bool
) -> dict[str, float]:
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    model, beside = open_file(path), path.with_name("recipe.yaml")
    is_unnamed = recipe is None and beside.is_file()  # A recipe that the user did not name needs trust to run code.
    if not (recipe or is_unnamed or overrides):
        raise InputError(f"no recipe.yaml lies beside {path} to name its data. Give --recipe, or --set data.name=...")
    loaded = load_recipe(recipe or (beside if is_unnamed else {}), overrides)
    settings = loaded.recipe
    code = [settings.task, settings.data.name, settings.answer.decode]
    checkpoint.require_trust(code, trust_code or not is_unnamed)
    if isinstance(model, CachedFile) or model.metadata("answer") == "transcript":
        return _evaluate_generator(model, path, loaded, split)
    metadata = dict(model.session.get_modelmeta().custom_metadata_map)
    source, data = OnnxSource(replace(model.ports, metadata=metadata), path), settings.data
    known = source.expected_inputs if data.name != "arrays" else {}
    if data.name == "table":
        known = known | {key: own for key in (*TEXT_KEYS, "inputs") if (own := model.metadata(key)) is not None}
        if tokenizer := known.get("tokenizer"):  # The named one may be gone.
            data = data.model_copy(update={"tokenizer": tokenizer})
    elif "tokenizer" in known:
        known = {}
    data = data.with_defaults(known)
    with loaded.document.locating():
        task = build_task(settings, data.model_copy(deep=True), choose_device("cpu"), source.declared)
    if hasattr(task, "data") and task.data.is_pixels and (request := unknown_preprocessing(data)):
        log.warning(f"The mean and std were measured on the data, as {request}")
    port, own = model.inputs[0], model.feed(task.example())[model.inputs[0].name].shape
    if not port.fits(own):
        raise InputError(f"{path} takes inputs of shape {port.shape[1:]}, but this data gives {list(own[1:])}.")
    if source.declared.kind == "boxes" and not task.context.decode and model.metadata("ends_after"):
        raise InputError(f"{path} ends before its detector's boxes are decoded. Evaluate the run's folder instead.")
    task.read_model(model)
    _compare_with_baseline(task, path)
    return {name: float(value) for name, value in task.evaluate(model, split).items()}


def _evaluate_generator(file: OnnxModel, path: Path, loaded: LoadedRecipe, split: str) -> dict[str, float]:
    """Evaluate a generative or speech model's file. The run's checkpoint is needed to prepare the data."""
    if not (stored := path.with_name("best.ckpt")).is_file():
        raise InputError(f"no best.ckpt lies beside {path} to say how its data is prepared. Evaluate it in its run.")
    source = ModelSource(ModelSettings(weights=str(stored)), "")
    data = source.complete(loaded.recipe.data.model_copy(update={"tokenizer": None}))
    with loaded.document.locating():
        task = build_task(loaded.recipe, data, choose_device("cpu"), source.declared)
    task.read_model(file)
    _compare_with_baseline(task, path)
    return {name: float(value) for name, value in task.evaluate(file, split).items()}


def model_summary(source: Path | LoadedRecipe, trust_code: bool) -> str:
    """Return a table of the layers of a checkpoint, an ONNX file or a recipe's initial model."""
    if isinstance(source, Path) and is_onnx_file(source.name):
        model: nn.Module = (imported := import_onnx(source))
        if (call := made_up_inputs(imported)) is None:
            raise InputError(f"{source} takes none of the usual input sizes. Give a --recipe with its data.")
        example: Inputs = imported.signature.as_examples(call if len(call) > 1 else call[0])
    elif isinstance(source, Path):
        stored = checkpoint.read(checkpoint_path(source))
        model, example = checkpoint.rebuild(stored, trust_code=trust_code), checkpoint.example_for(stored)
    elif (name := str(source.recipe.model.name)).startswith(HUB) and source.recipe.data.name == "random":
        model, expected = build_model(name, source.recipe.model.args), expected_inputs(name, False)
        if "max_length" in expected:
            example = {"input_ids": torch.ones(2, min(128, expected["max_length"]), dtype=torch.long)}
        elif expected:
            example = torch.zeros(2, expected["channels"], *(source.recipe.data.size or expected["size"] or (224, 224)))
        else:
            raise InputError(f"{name} reads neither text nor images. Give a --recipe with its data.")
    else:
        with source.document.locating():
            task, loaded = task_and_model(source.recipe)
        model, example = loaded.model, task.example()
    if state_of(model).masks.awaits_thinning:  # as it is exported, and so as the report counts it
        model, example = deployable(model, example), moved(example, "cpu")
    layers = summary_text(describe_layers(model, example), model_sparsity(model))
    return f"{layers}\nFor one input of shape {shape_of_one(example)}."
