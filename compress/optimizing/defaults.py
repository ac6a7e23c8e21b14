"""The recipe that `optimize` writes for itself, from a model and its data."""

import io
import logging
import timeit
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compress.config.answer import GENERATED_KINDS, KINDS
from compress.config.data import DataSettings
from compress.config.document import Overrides
from compress.config.models import HUB, LIBRARIES, is_onnx_file, known_model
from compress.config.spelling import option, setting
from compress.config.training import TrainSettings
from compress.config.usercode import names_code
from compress.core.files import write_file
from compress.core.inputs import batch_size, values_per_input
from compress.core.modules import BATCH_NORMS, predict, preserve_state
from compress.core.signature import signature_of
from compress.data.custom import as_split
from compress.data.splits import limit_evaluation
from compress.errors import InputError
from compress.optimizing.given import DATA, MODEL
from compress.optimizing.recovery import follows_baseline_alone, typical_weight
from compress.optimizing.store import BASELINE, claim_room, require_room
from compress.pipeline.experiment import Experiment, Given
from compress.pipeline.folder import locked
from compress.pipeline.recipes import LoadedRecipe, load_recipe
from compress.pipeline.scaffold import suggest_recipe
from compress.pipeline.stored import checkpoint_path
from compress.tasks.answer_task import AnswerTask
from compress.training import checkpoint

log = logging.getLogger(__name__)
_HOLDOUT = 0.2
_FEWEST_TO_TRAIN, _ENOUGH_TO_RETRAIN = 1000, 5000
_FEWEST_TEXTS_TO_MIX = 200
_MIXED_TEXTS = 0.8
"""The value for `data.mix_words`. On DistilBERT, distilling cut the KL on unseen text by 26% with it, 0% without."""
_SHARE_FOR_A_PASS = 0.03
"""One pass over the validation split should take about this share of the time limit at most."""
_MOST_EPOCHS = 30
_COSTLY_BATCH, _RETRAINING_BATCH = 32, 64
_FINE_TUNING_RATE, _RETRAINING_RATE = 0.001, 0.05
"""These learning rates are fractions of `typical_weight`."""


@dataclass
class Request:
    """A model and its data, as a user names or passes them."""

    model: str | nn.Module
    data: str | Mapping[str, Any]
    """A path or a data set's name, or else the splits that were passed in Python."""
    weights: str | None = None
    inputs: list[str] | None = None
    target: str | None = None
    overrides: Overrides = field(default_factory=list)
    trust_code: bool = False


def recipe_for(request: Request, folder: Path, seconds: float) -> tuple[LoadedRecipe, Experiment]:
    """Return the recipe for a request, and the loaded experiment. The user's overrides win over all defaults."""
    require_room(folder)
    overrides, module = request.overrides, request.model if isinstance(request.model, nn.Module) else None
    model = MODEL if module else str(request.model)
    name, weights, trained_on = _source(
        model, dict(overrides).get("model.weights", request.weights), request.trust_code
    )
    if isinstance(request.data, str):
        splits = None
        given = suggest_recipe(
            request.data, request.inputs, request.target, name, weights, None, overrides, True, module
        )
    else:
        splits = {split: as_split(each, module) for split, each in request.data.items()}
        given = suggest_recipe(DATA, None, None, name, weights, None, overrides, True, module)
    is_siren = given.get("task") == "siren"
    chosen: Overrides = [] if is_siren else _as_in_training(given["data"], trained_on)
    experiment = Experiment(load_recipe(given, chosen + overrides).recipe, Given(module, splits, is_trained=True))
    is_picture = experiment.task.answer.kind == "image" and experiment.recipe.data.mean == [0.0] * (
        experiment.recipe.data.channels or 0
    )
    is_known = trained_on or is_picture or name.startswith(LIBRARIES) or signature_of(experiment.initial.model)
    if not is_siren and experiment.task.data.is_pixels and not is_known:
        _show_preprocessing(experiment.recipe.data, overrides)
    if experiment.initial.has_new_head:
        raise InputError(
            f"{model} was not trained for this data's classes, so there is no accuracy to keep. Give data with its "
            "own classes or with none, or train it first with the recipe that `nncompress init` writes."
        )
    if not experiment.recipe.model.weights:  # a factory of the user's has loaded its own
        torch.save(experiment.initial.model.state_dict(), content := io.BytesIO())
        with locked(folder):
            claim_room(folder)
            write_file(path := folder / BASELINE / "weights.pt", content.getbuffer())
        given["model"]["weights"] = str(path)
    if isinstance(experiment.task, AnswerTask) and experiment.task.kind in KINDS and given["data"]["name"] == "table":
        given["answer"] = {"kind": experiment.task.kind}  # a recipe that trains might read the table otherwise
    chosen += _fit_to_time(experiment, seconds)
    given["train"] = _recovery(experiment)
    chosen += _transfer_data(experiment, load_recipe(given, chosen + overrides).recipe.train)
    return load_recipe(given, chosen + overrides), experiment


def _transfer_data(experiment: Experiment, training: TrainSettings) -> Overrides:
    """Return the override that mixes the words of training texts, if training uses only the baseline's outputs."""
    task = experiment.task
    if not (experiment.tokenizer_files and training.epochs) or task.settings.mix_words is not None:
        return []
    if task.answer.kind in GENERATED_KINDS:
        return []
    if not follows_baseline_alone(task, training, experiment.initial.model):
        return []
    task.settings.mix_words = _MIXED_TEXTS
    return [("data.mix_words", _MIXED_TEXTS)]


def _fit_to_time(experiment: Experiment, seconds: float) -> Overrides:
    """Choose the batch size and the evaluation limit, and return them as overrides.

    The loaded task is changed in place, so that nothing is loaded again.
    """
    task, keys = experiment.task, Overrides()
    if task.settings.batch_size is None and (size := _batch_size(experiment)):
        task.batch_size = size
        keys.append(("data.batch_size", size))
    if task.settings.evaluation_limit is None and (limit := _evaluation_limit(experiment, seconds)):
        log.info(
            f"The time limit allows judging on {limit:,} examples, for validation and test together. More "
            f"{option('seconds')} allow "
            f"more."
        )
        limit_evaluation(task.data.splits, limit)
        task.settings.evaluation_limit = limit
        keys.append(("data.evaluation_limit", limit))
    return keys


def _is_costly(experiment: Experiment) -> bool:
    return bool(experiment.tokenizer_files) or values_per_input(experiment.example) > 3 * 64 * 64


def _batch_size(experiment: Experiment) -> int | None:
    """Return a small batch size, or None for the default.

    If an example takes the same time in any batch, smaller batches give more steps in that time, and so gain more.
    """
    if _is_costly(experiment):
        return _COSTLY_BATCH
    return _RETRAINING_BATCH if _can_retrain(experiment) and experiment.task.device.type == "cpu" else None


def _evaluation_limit(experiment: Experiment, seconds: float) -> int | None:
    """Return how many examples there is time to evaluate each candidate on, or None for all of them."""
    largest = max(experiment.task.size_of(split) for split in ("validation", "test"))
    answer = experiment.task.answer
    if not _is_costly(experiment) or largest <= answer.enough_examples:
        return None
    each = _seconds_an_input(experiment)
    limit = max(answer.enough_examples, int(float(f"{_SHARE_FOR_A_PASS * seconds / each:.2g}")))
    return limit if limit < largest else None


def _seconds_an_input(experiment: Experiment) -> float:
    task, model = experiment.task, experiment.initial.model
    if task.answer.kind not in GENERATED_KINDS:
        example = task.example(count := min(16, task.answer.evaluation_batch))
        return _seconds_for(lambda: predict(model, example)[0].cpu(), 2) / count
    pieces = task.evaluation_batches("validation")  # `task.example` is shorter, and involves no generation.
    inputs = next(task.examples("validation", (pieces[len(pieces) // 2],))).inputs
    with preserve_state(model), torch.no_grad():
        return _seconds_for(lambda: task.answer.predictions(model, inputs), 1) / batch_size(inputs)


def _seconds_for(work: Callable[[], object], tries: int) -> float:
    return min(timeit.repeat(work, number=1, repeat=tries))


def _as_in_training(data: dict[str, Any], trained_on: dict[str, Any]) -> Overrides:
    """Return the overrides for the data splits. A run's own are kept, so its training data is never held out."""
    if trained_on.get("name") != data["name"]:
        return [("data.holdout", _HOLDOUT)]
    keys = ["holdout", "split_seed"]
    if data["name"] == "folder":
        keys.append("split_by")
    return [(f"data.{key}", ({"split_by": "position"} | trained_on)[key]) for key in keys]


def _show_preprocessing(data: DataSettings, overrides: Overrides) -> None:
    if not any(key in ("data.mean", "data.std") for key, _ in overrides):
        log.warning(
            f"The weights don't say how their images were prepared. These get size {data.size}, mean {data.mean} and "
            f"std {data.std}. If training used others, give them, as in {setting('data.mean', 0)}."
        )


def _source(model: str, weights: str | None, trust_code: bool) -> tuple[str, str | None, dict[str, Any]]:
    """Return the model's name, its weights and, for a run, the `data` block that it was trained on."""
    path = Path(model).expanduser()
    if is_onnx_file(model):
        if weights:
            raise InputError(f"{model} has its own weights. Leave out {option('weights')}.")
        return model, None, {}
    if (path / "config.json").is_file():
        return HUB + str(path), weights, {}
    if path.exists():
        if weights:
            raise InputError(f"{model} has its own weights. Leave out {option('weights')}, or name the model instead.")
        if not (named := (stored := checkpoint.read(checkpoint_path(path)))["model"]):
            raise InputError(f"{model} does not name its model. Name that, and give this file as {option('weights')}.")
        checkpoint.require_trust([named["name"]], trust_code)
        return named["name"], str(checkpoint_path(path)), (stored["recipe"] or {}).get("data", {})
    try:
        name = known_model(model)
    except ValueError as error:
        raise InputError(f"there is no file {model}, and {error}") from None
    if (weights or "").lower() in ("none", "null") or not (weights or name.startswith(LIBRARIES) or names_code(name)):
        raise InputError(
            f"optimize keeps what a model has learned, so {name} needs trained weights. Give {option('weights')}."
        )
    return name, weights, {}


def _can_retrain(experiment: Experiment) -> bool:
    """Return whether a high learning rate is safe, which needs batch norm and many labelled examples."""
    task = experiment.task
    has_norms = any(isinstance(module, BATCH_NORMS) for module in experiment.initial.model.modules())
    return has_norms and task.can_train and task.size_of("train") >= _ENOUGH_TO_RETRAIN and not task.imitates


def _recovery(experiment: Experiment) -> dict[str, Any]:
    """Return the `train` block for pruned models.

    Training is off if there are so few examples that the model would overfit. Texts need fewer, as they are mixed.
    """
    task, model, device = experiment.task, experiment.initial.model, experiment.task.device
    fewest = _FEWEST_TEXTS_TO_MIX if experiment.tokenizer_files else _FEWEST_TO_TRAIN
    if not task.can_train or task.size_of("train") < fewest:
        return {"epochs": 0}
    retrains = _can_retrain(experiment)
    rate = float(f"{typical_weight(model) * (_RETRAINING_RATE if retrains else _FINE_TUNING_RATE):.1e}")
    return {
        "epochs": _MOST_EPOCHS,
        "optimizer": {"name": "adamw", "lr": rate, "weight_decay": 0.01},
        "lr_schedule": {"name": "linear", "warmup": "5%"},
        "validate_every": "100%",
        "checkpoint_every": "100%",
        "precision": "bf16" if task.answer.has_temperature and _bf16_pays(device) else "fp32",
        "dropout": retrains,  # in fine-tuning, its noise would exceed the small errors that are left to correct
    }


def _bf16_pays(device: torch.device) -> bool:
    """Return whether bf16 should be faster. A CPU is timed, as some gain nothing and conversions cost time."""
    if device.type != "cpu":
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    matrices = (torch.ones(512, 512, dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    in_float, in_bf16 = (_seconds_for(partial(torch.mm, each, each), 7) for each in matrices)
    return in_float > 1.5 * in_bf16
