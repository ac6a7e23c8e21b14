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


def _read_weights(weights: str | None) -> Any:
    if weights is None or weights == "pretrained":
        return None
    return read_tensors(Path(weights), checkpoints.PICKLED_PACKAGES)


class ModelSource:
    """Read before the data, whose preprocessing may depend on it, and built after, to fit the data."""

    def __init__(self, settings: ModelSettings, default_name: str) -> None:
        self.settings = settings
        with under("weights"):
            self.content = _read_weights(settings.weights)
            self.stored = (
                checkpoint.validated(self.content, Path(str(settings.weights)))
                if checkpoint.is_checkpoint(self.content)
                else None
            )
            self.name, self.args = settings.name or default_name, settings.args
            self.from_distiller = checkpoints.is_checkpoint(self.content)
            if self.from_distiller and settings.name is None and "arch" in self.content:
                self.name = architectures.model_name(str(self.content["arch"]))
            if (named := self.stored and self.stored["model"]) and settings.name in (None, named["name"]):
                if settings.name is None and names_code(named["name"]):
                    raise InputError(
                        f"this checkpoint names the code {named['name']}. To allow it, give that as `name`."
                    )
                self.name = named["name"]
                self.args = {key: value for key, value in named["args"].items() if key != "num_classes"} | settings.args

    def expected_inputs(self) -> dict[str, Any]:
        if self.stored and self.stored["recipe"] and len(self.stored["input"]["shape"]) == 3:
            trained_on = self.stored["recipe"]["data"]
            return {key: trained_on[key] for key in ("channels", "size", "mean", "std", "center_crop", "interpolation")}
        if self.from_distiller and (self.content.get("dataset") or "arch" in self.content):
            dataset = self.content.get("dataset") or architectures.dataset_of(str(self.content["arch"]))
            return dict(architectures.PREPROCESSING.get(str(dataset), {}))
        return expected_inputs(self.name, self.settings.weights == "pretrained")

    def complete(self, data: DataSettings) -> DataSettings:
        if data.name == "image":
            return data
        expected = self.expected_inputs()
        if data.channels not in (None, expected.get("channels")):
            expected = {key: value for key, value in expected.items() if key not in ("mean", "std")}
        return data.model_copy(
            update={key: value for key, value in expected.items() if getattr(data, key) is None}, deep=True
        )

    def build(self, task: Task) -> Loaded:
        facts = task.model_facts()
        if self.stored and self.stored["model"] and "num_classes" in self.stored["model"]["args"]:
            facts.setdefault("num_classes", self.stored["model"]["args"]["num_classes"])
        args = fitted_arguments(self.name, self.args, facts)
        if self.settings.weights == "pretrained":
            args = PRETRAINED_ARGUMENTS.get(self.name, {}) | args
        loaded = Loaded(build_model(self.name, args), self.name, args)
        with under("weights"):
            if self.stored and (self.stored["model"] or {"args": args})["args"].get("num_classes") == args.get(
                "num_classes"
            ):
                checkpoint.restore(loaded.model, self.stored)
            elif self.stored:
                loaded.has_new_head = checkpoint.restore_as_start(loaded.model, self.stored)
            elif self.from_distiller:
                loaded.has_new_head = checkpoints.load(loaded.model, self.content)
            elif self.settings.weights:
                loaded.has_new_head = load_weights(
                    loaded.model, pretrained_state(self.name) if self.content is None else self.content
                )
        loaded.model.to(task.device)
        _check_runs(loaded, task.example())
        return loaded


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
    example = task.example()
    if source.stored and source.stored["input"]["shape"] != list(example.shape[1:]):
        shapes = f"{source.stored['input']['shape']}, but the student takes {list(example.shape[1:])}"
        raise InputError(
            f"the teacher was trained on inputs of shape {shapes}. Set data.size and data.channels to match."
        )
    loaded = source.build(task)
    if loaded.has_new_head:
        raise InputError(
            "the teacher's classes differ from the data's. Use one that was trained on these classes.", ("weights",)
        )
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
    return adapted_teacher(load_teacher(source, task).model, source, task)


def adapted_teacher(teacher: nn.Module, source: ModelSource, task: Task) -> nn.Module:
    """The teacher sees the student's very image, in the normalization that it was trained with."""
    expected, own = source.expected_inputs(), task.settings
    if (
        own.mean
        and own.std
        and len(expected.get("mean") or ()) == len(own.mean)
        and (expected["mean"], expected["std"]) != (own.mean, own.std)
    ):
        mean, std, its_mean, its_std = torch.tensor(
            [own.mean, own.std, expected["mean"], expected["std"]], device=task.device
        )[..., None, None]
        teacher.register_forward_pre_hook(lambda _, inputs: (inputs[0] * std + mean - its_mean) / its_std)
    return teacher
