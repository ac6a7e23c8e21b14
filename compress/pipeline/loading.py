"""From a recipe's `model` block, or a teacher's name, to a model with its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from compress.config.data import DataSettings
from compress.config.models import BUILT_IN, LIBRARIES, ModelSettings
from compress.config.usercode import names_code
from compress.core.modules import predict
from compress.distiller import architectures, checkpoints
from compress.errors import InputError, first_line, under
from compress.models.catalog import (
    PRETRAINED_ARGUMENTS,
    build_model,
    expected_inputs,
    fitted_arguments,
    pretrained_state,
)
from compress.models.weights import load_weights, read_tensors
from compress.tasks.task import Task
from compress.training import checkpoint


@dataclass
class Loaded:
    model: nn.Module
    name: str
    args: dict[str, Any]
    has_new_head: bool = False


class ModelSource:
    """Read before the data, whose preprocessing may depend on it, and built after, to fit the data."""

    def __init__(self, settings: ModelSettings, default_name: str) -> None:
        self.settings, self.is_pretrained = settings, settings.weights == "pretrained"
        with under("weights"):
            file = Path(settings.weights) if settings.weights and not self.is_pretrained else None
            self.content: Any = read_tensors(file, checkpoints.PICKLED_PACKAGES) if file else {}
            is_ours = checkpoint.is_checkpoint(self.content)
            self.stored = checkpoint.validated(self.content, file) if file and is_ours else None
            self.name, self.args = settings.name or default_name, settings.args
            self.from_distiller = checkpoints.is_checkpoint(self.content)
            if self.from_distiller and settings.name is None and "arch" in self.content:
                self.name = architectures.model_name(str(self.content["arch"]))
            if (named := self.stored and self.stored["model"]) and settings.name in (None, named["name"]):
                if settings.name is None and names_code(named["name"]):
                    raise InputError(f"this checkpoint names the code {named['name']}. To allow it, give it as `name`.")
                self.name = named["name"]
                self.args = {key: value for key, value in named["args"].items() if key != "num_classes"} | settings.args

    def expected_inputs(self) -> dict[str, Any]:
        if self.stored and self.stored["recipe"] and len(self.stored["input"]["shape"]) == 3:
            trained_on = self.stored["recipe"]["data"]
            return {key: trained_on[key] for key in ("channels", "size", "mean", "std", "center_crop", "interpolation")}
        if self.from_distiller and (self.content.get("dataset") or "arch" in self.content):
            dataset = self.content.get("dataset") or architectures.dataset_of(str(self.content["arch"]))
            return dict(architectures.PREPROCESSING.get(str(dataset), {}))
        return expected_inputs(self.name, self.is_pretrained)

    def complete(self, data: DataSettings) -> DataSettings:
        if data.name == "image":
            return data
        expected = self.expected_inputs()
        if data.channels not in (None, expected.get("channels")):
            expected = {key: value for key, value in expected.items() if key not in ("mean", "std")}
        return data.with_defaults(expected)

    def build(self, task: Task) -> Loaded:
        facts = task.model_facts()
        if self.stored and self.stored["model"] and "num_classes" in self.stored["model"]["args"]:
            facts.setdefault("num_classes", self.stored["model"]["args"]["num_classes"])
        args = fitted_arguments(self.name, self.args, facts)
        if self.is_pretrained:
            args = PRETRAINED_ARGUMENTS.get(self.name, {}) | args
        loaded = Loaded(build_model(self.name, args), self.name, args)
        with under("weights"):
            loaded.has_new_head = self._load_into(loaded.model, args.get("num_classes"))
        loaded.model.to(task.device)
        _check_runs(loaded, task.example())
        return loaded

    def _load_into(self, model: nn.Module, classes: int | None) -> bool:
        """Returns whether the model had to keep a new head."""
        if self.stored and self.stored["model"] and self.stored["model"]["args"].get("num_classes") != classes:
            return checkpoint.restore_as_start(model, self.stored)
        if self.stored:
            checkpoint.restore(model, self.stored)
        elif self.from_distiller:
            return checkpoints.load(model, self.content)
        elif self.settings.weights:
            return load_weights(model, pretrained_state(self.name) if self.is_pretrained else self.content)
        return False


def _check_runs(loaded: Loaded, example: Tensor) -> None:
    try:
        outputs = predict(loaded.model, example)
    except (RuntimeError, AssertionError) as error:
        if names_code(loaded.name):
            error.add_note(f"nncompress called {loaded.name} with a batch of shape {list(example.shape)}.")
            raise
        shape = list(example.shape[1:])
        raise InputError(
            f"{loaded.name} can't take inputs of shape {shape} ({first_line(error)}). Set data.size or data.channels."
        ) from None
    if not outputs:
        raise InputError(f"{loaded.name} returns no tensor.")


def load_teacher(source: ModelSource, task: Task) -> Loaded:
    shape = list(task.example().shape[1:])
    if source.stored and (trained_on := source.stored["input"]["shape"]) != shape:
        problem = f"the teacher was trained on inputs of shape {trained_on}, but the student takes {shape}."
        raise InputError(f"{problem} Set data.size and data.channels to match.")
    loaded = source.build(task)
    if loaded.has_new_head:
        message = "the teacher's classes differ from the data's. Use one that was trained on these classes."
        raise InputError(message, ("weights",))
    _adapt_normalization(loaded.model, source, task)
    return loaded


def named_teacher(name: str, task: Task) -> nn.Module:
    """A checkpoint, or a library's pretrained model."""
    if name in BUILT_IN:
        raise InputError(
            f"{name} has no trained weights. Train it in the recipe's teacher block, or name a checkpoint."
        )
    if name.startswith(LIBRARIES):
        source = ModelSource(ModelSettings(name=name, weights="pretrained"), name)
    else:
        checkpoint.read(Path(name))
        source = ModelSource(ModelSettings(weights=name), "")
    return load_teacher(source, task).model


def _adapt_normalization(teacher: nn.Module, source: ModelSource, task: Task) -> None:
    """The teacher sees the student's very image, in the normalization that it was trained with."""
    expected, own = source.expected_inputs(), task.settings
    norms = [own.mean, own.std, expected.get("mean"), expected.get("std")]
    if own.mean and own.std and len(expected.get("mean") or ()) == len(own.mean) and norms[:2] != norms[2:]:
        mean, std, its_mean, its_std = torch.tensor(norms, device=task.device)[..., None, None]
        teacher.register_forward_pre_hook(lambda _, inputs: (inputs[0] * std + mean - its_mean) / its_std)
