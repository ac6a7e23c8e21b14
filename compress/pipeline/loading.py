"""Loading a model and its weights from a recipe's `model` block or a teacher's name."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from compress.answers.heads import kind_of_model
from compress.answers.sentence_modules import SentenceModules
from compress.config.answer import DECODERS, GENERATED_KINDS, KIND_OF_TASK, KINDS
from compress.config.data import PREPROCESSING, DataSettings
from compress.config.models import BUILT_IN, HUB, LIBRARIES, PROGRAM, ModelSettings, is_onnx_file
from compress.config.usercode import names_code
from compress.core.generators import generates
from compress.core.inputs import Inputs, call, cloned, map_tensors, shapes_of, tensors_in
from compress.core.layers import layer_name
from compress.core.modules import copy_model, detection_transform, explaining_refusals, preserve_state
from compress.core.signature import Signature
from compress.data.declared import Declared
from compress.data.text import GENERATION_CONFIG, cached_tokenizer, load_tokenizer
from compress.distiller import architectures, checkpoints
from compress.errors import InputError, first_line, under
from compress.importing.module import ImportedModel, signature_in
from compress.importing.reading import OnnxFile
from compress.models import hub
from compress.models.catalog import (
    PRETRAINED_ARGUMENTS,
    build_model,
    expected_inputs,
    fitted_arguments,
    pretrained_labels,
    pretrained_state,
)
from compress.models.standardize import STANDARDIZE, standardized
from compress.models.weights import head_of, load_weights, read_tensors
from compress.pipeline.onnx_source import OnnxSource
from compress.tasks.task import Task
from compress.training import checkpoint

log = logging.getLogger(__name__)
_USUAL_LENGTH, _USUAL_WINDOW = 512, 256
"""The defaults of `data.max_length`. The second is for language models, whose logits grow large with it."""
_HEADS = {"mask": "ForSemanticSegmentation", "tags": "ForTokenClassification", "span": "ForQuestionAnswering"}


@dataclass
class Loaded:
    model: nn.Module
    name: str
    args: dict[str, Any]
    has_new_head: bool = False
    original: Callable[[], nn.Module] | None = None
    """Returns the model as its user or its library provides it, if that differs from `model`."""


class ModelSource:
    """A model's name, arguments and weights, from which `build` makes the model.

    It is read before the data, whose preprocessing may depend on it. The model is built afterwards, to fit the data.
    """

    def __init__(
        self, settings: ModelSettings, default_name: str, module: nn.Module | None = None, is_trained: bool = False
    ) -> None:
        """`module` is a model that was passed in Python. `is_trained` says that a factory brings its own weights."""
        self.module, self.is_trained = module, is_trained or module is not None or settings.weights is not None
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

    @cached_property
    def onnx(self) -> OnnxSource | None:
        """This is set if the model is an ONNX file, or was imported from one."""
        if isinstance(self.module, ImportedModel):
            return OnnxSource(self.module.signature, self.module.origin and self.module.origin.path)
        if self.module is not None or not is_onnx_file(self.name):
            return None
        if PROGRAM in self.args:
            return OnnxSource(signature_in(self.args[PROGRAM]))
        with under("name"):
            return OnnxSource(OnnxFile(path := Path(self.name).expanduser()).signature, path)

    @cached_property
    def labels(self) -> list[str] | None:
        """The class names of the outputs, if the weights include them."""
        if "num_classes" in self.settings.args:
            return None
        if self.stored:
            labels: list[str] | None = self.stored["metadata"].get("labels")
            return labels
        if self.onnx:
            return self.onnx.declared.labels
        return pretrained_labels(self.name, self.args) if self.is_pretrained else None

    @cached_property
    def declared(self) -> Declared:
        """What the model and its files say about its inputs and outputs, before any data is read."""
        is_classifier = self.name.startswith(LIBRARIES) or (self.name in BUILT_IN and self.name != "mlp")
        declared = replace(
            self.onnx.declared if self.onnx else Declared(assumes_logits=is_classifier), labels=self.labels
        )
        is_torchvisions = self.name.startswith("torchvision/") or (self.module and detection_transform(self.module))
        declared.has_background_class = bool(is_torchvisions)
        if self.name.startswith(HUB):
            config = hub.config_of(inner := self.name.removeprefix(HUB), self.args)
            declared.pad_token_id = config.get("pad_token_id")
            if self.is_pretrained:
                declared.sentence_modules = hub.sentence_modules(inner)
            if self.is_trained:
                declared.kind = "embedding" if declared.sentence_modules else hub.kind_of(self.args, config)
        if self.module is not None and (kind := kind_of_model(self.module)):
            own: Any = getattr(self.module, "config", None)
            config = own.to_dict() if hasattr(own, "to_dict") else {}
            declared.kind, declared.pad_token_id = kind, config.get("pad_token_id")
            if config and kind in ("class", "labels", "tags"):
                declared.labels = hub.labels_of(config | {"architectures": [type(self.module).__name__]})
        if self.stored:
            metadata, task = self.stored["metadata"], (self.stored["recipe"] or {}).get("task")
            declared.inputs = metadata.get("inputs")
            if metadata.get("answer_decode") in DECODERS:
                declared.metadata = declared.metadata | {"answer_decode": metadata["answer_decode"]}
            declared.sentence_modules = SentenceModules.among(self.stored.get("tokenizer") or {})
            if metadata.get("answer") in KINDS:
                declared.kind = metadata["answer"]
            elif "answer" not in metadata:  # versions 1 and 2 have only the task
                by_task = KIND_OF_TASK.get(task or "") if task != "classification" or metadata.get("labels") else None
                declared.kind = "embedding" if metadata.get("pooling") else declared.kind or by_task
        if declared.kind in GENERATED_KINDS:
            self._declare_generation(declared)
        return declared

    def _declare_generation(self, declared: Declared) -> None:
        model: Any = self.module
        if model is None and self.name.startswith(HUB):
            model = hub.skeleton(self.name.removeprefix(HUB), self.args)
        declared.reads_audio = getattr(model, "main_input_name", None) in hub.AUDIO_INPUTS
        if not generates(model):
            return
        if self.stored:
            file = (self.stored.get("tokenizer") or {}).get(GENERATION_CONFIG)
        else:
            file = None if self.module else hub.generation_file(self.name.removeprefix(HUB))
        declared.generation_file = file or model.generation_config.to_json_string().encode()
        declared.generation = model.config.to_dict() | json.loads(declared.generation_file)

    @cached_property
    def expected_inputs(self) -> dict[str, Any]:
        """The values for the recipe's `data` block that the model expects, such as preprocessing and tokenizer."""
        if self.stored and self.stored["recipe"]:
            trained_on = self.stored["recipe"]["data"]
            if files := self.stored.get("tokenizer"):
                own = (not self.onnx and expected_inputs(self.name, False, self.args)) or {
                    "max_length": trained_on["max_length"]
                }
                return own | {"tokenizer": str(cached_tokenizer(files)), "pooling": trained_on["pooling"]}
            if len(self.stored["input"]["shape"]) == 3:
                return {key: trained_on.get(key) for key in PREPROCESSING}
        if self.from_distiller and (self.content.get("dataset") or "arch" in self.content):
            dataset = self.content.get("dataset") or architectures.dataset_of(str(self.content["arch"]))
            return dict(architectures.PREPROCESSING.get(str(dataset), {}))
        origin = getattr(self.module, "name_or_path", None)
        if origin and self.declared.kind in GENERATED_KINDS:
            return {"tokenizer": origin}
        return self.onnx.expected_inputs if self.onnx else expected_inputs(self.name, self.is_pretrained, self.args)

    def complete(self, data: DataSettings) -> DataSettings:
        """Return the data settings, with unset keys filled in from what the model expects."""
        expected = self.expected_inputs
        trained_on = self.stored["recipe"]["data"] if self.stored and self.stored["recipe"] else {}
        if data.path and data.path == trained_on.get("path") and "split_by" not in data.model_fields_set:
            # Other splits would test the model on what it was trained on.
            data = data.model_copy(update={"split_by": DataSettings.parse(trained_on).split_by})
        reads_text = data.name == "table" or (data.name == "folder" and self.declared.reads_audio)
        if data.name in ("image", "arrays") or ("tokenizer" in expected and not reads_text):
            return data
        if limit := expected.get("max_length"):
            if (data.max_length or 0) > limit:
                log.warning(f"The model has {limit} positions, which is what data.max_length becomes.")
            data = data.model_copy(update={"max_length": min(data.max_length or self._usual_length(), limit)})
        if data.channels not in (None, expected.get("channels")):
            expected = {key: value for key, value in expected.items() if key not in ("mean", "std", "channel_order")}
        return data.with_defaults(expected)

    def _usual_length(self) -> int:
        if modules := self.declared.sentence_modules:
            return modules.max_length or int(load_tokenizer(self.expected_inputs["tokenizer"]).model_max_length)
        return _USUAL_WINDOW if self.declared.kind == "next_token" else _USUAL_LENGTH

    def build(self, task: Task) -> Loaded:
        if self.module is not None:
            return self._copy_of(self.module, task)
        if self.onnx:
            return self._imported(self.onnx.signature, task)
        facts, example = task.model_facts(), task.example()
        moments = facts.pop(STANDARDIZE, None)
        if self.stored and self.stored["model"] and "num_classes" in self.stored["model"]["args"]:
            facts.setdefault("num_classes", self.stored["model"]["args"]["num_classes"])
        if self.name.startswith(HUB):
            facts |= _head_for(task, "num_classes" in facts)
        args = fitted_arguments(self.name, self.args, facts)
        if self.is_pretrained:
            args = PRETRAINED_ARGUMENTS.get(self.name, {}) | args
        loaded = Loaded(build_model(self.name, args), self.name, args)
        with under("weights"):
            loaded.has_new_head = self._load_into(loaded.model, args.get("num_classes"), example)
        outputs = _checked_outputs(self.name, loaded.model.to(task.device), example)
        if moments and STANDARDIZE not in args and (loaded.has_new_head or not self.is_trained):
            if self.settings.weights:  # its first layer has learned the inputs as they are
                moments.pop("inputs", None)
            if not isinstance(outputs, Tensor) and "inputs" not in moments:
                moments["head"] = layer_name(head_of(loaded.model, example))
            loaded.model, args[STANDARDIZE] = standardized(loaded.model, moments).to(task.device), moments
        if self.is_pretrained and self.name.startswith(HUB) and not loaded.has_new_head:
            loaded.original = partial(hub.as_published, loaded.model, self.name.removeprefix(HUB), self.settings.args)
        return loaded

    def _imported(self, signature: Signature, task: Task) -> Loaded:
        example = task.example()
        call = signature.calls(signature.ordered(example))[0]
        for port, tensor in zip(signature.inputs, call, strict=True):
            if not port.fits(tensor.shape):
                fix = "Set data.size or data.channels." if task.data.is_pixels else "Give data of that shape."
                raise InputError(f"the file takes {port.describe()}, but the data gives {list(tensor.shape)}. {fix}")
        model = build_model(self.name, self.args)
        if not self.is_pretrained:
            with under("weights"):
                self._load_into(model, None, example)
        _checked_outputs(self.name, model.to(task.device), example)
        return Loaded(model, self.name, dict(self.args))

    def _copy_of(self, module: nn.Module, task: Task) -> Loaded:
        """Return a trainable float32 copy of the module, even if the user's own model is frozen."""
        model = copy_model(module).to(task.device, torch.float32)
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        with explaining_refusals(model, example := task.example()):
            _checked_outputs(self.name, model, example)
        return Loaded(model, self.name, {}, original=lambda: module)

    def _load_into(self, model: nn.Module, classes: int | None, example: Inputs) -> bool:
        """Load the weights, and return whether the model had to keep a newly initialized head."""
        if self.stored and self.stored["model"] and self.stored["model"]["args"].get("num_classes") != classes:
            return checkpoint.restore_as_start(model, self.stored)
        if self.stored:
            checkpoint.restore(model, self.stored)
        elif self.from_distiller:
            return checkpoints.load(model, self.content)
        elif self.is_pretrained and self.name.startswith(HUB):
            return hub.load_pretrained(model, self.name.removeprefix(HUB))
        elif self.settings.weights:
            return load_weights(model, pretrained_state(self.name) if self.is_pretrained else self.content, example)
        return False


def _head_for(task: Task, counts_outputs: bool) -> dict[str, Any]:
    """Return the arguments that give a transformers model the head for the data's targets."""
    facts: dict[str, Any] = {"kind": task.kind}
    if task.data.labelled and (counts_outputs or task.kind == "span"):
        classifier = "ForImageClassification" if task.data.is_pixels else "ForSequenceClassification"
        facts |= {"head": _HEADS.get(task.kind or "", classifier), "labels": task.metadata()["labels"]}
    return facts


def _checked_outputs(name: str, model: nn.Module, example: Inputs) -> Any:
    try:
        with preserve_state(model), torch.no_grad():
            outputs = call(model, cloned(example))
    except (RuntimeError, AssertionError, TypeError, ValueError, IndexError) as error:
        if names_code(name):
            error.add_note(f"nncompress called {name} with a batch of shape {shapes_of(example)}.")
            raise
        is_image = isinstance(example, Tensor) and example.ndim == 4
        fix = "Set data.size or data.channels." if is_image else "Choose a model for this kind of data."
        raise InputError(
            f"{name} can't take inputs of shape {shape_of_one(example)} ({first_line(error)}). {fix}"
        ) from None
    if not tensors_in(outputs):
        raise InputError(f"{name} returns no tensor.")
    return outputs


def shape_of_one(inputs: Inputs) -> Any:
    return map_tensors(lambda tensor: list(tensor.shape[1:]), inputs)


def load_teacher(source: ModelSource, task: Task, will_train: bool = False) -> Loaded:
    name = source.expected_inputs.get("tokenizer") if task.settings.tokenizer else None
    if name and load_tokenizer(name).get_vocab() != task.data.tokenizer.get_vocab():
        raise InputError("the teacher has another vocabulary, but reads the student's tokens. Use one of its family.")
    if will_train:
        return source.build(task)
    shape = shape_of_one(example := task.example())
    if source.stored and isinstance(example, Tensor) and (trained_on := source.stored["input"]["shape"]) != shape:
        problem = f"the teacher was trained on inputs of shape {trained_on}, but the student takes {shape}."
        raise InputError(f"{problem} Set data.size and data.channels to match.")
    theirs, own = (
        [label.casefold() for label in labels or ()] for labels in (source.labels, task.metadata().get("labels"))
    )
    if theirs != own and sorted(theirs) == sorted(own):
        raise InputError(f"the teacher has its classes in another order. Give that as data.classes: {source.labels}.")
    loaded = source.build(task)
    if loaded.has_new_head:
        message = "the teacher's classes differ from the data's. Use one that was trained on these classes."
        raise InputError(message, ("weights",))
    _adapt_normalization(loaded.model, source, task)
    return loaded


def named_teacher(name: str, task: Task) -> nn.Module:
    """Load a checkpoint, an ONNX file or a library's pretrained model."""
    if name in BUILT_IN:
        raise InputError(
            f"{name} has no trained weights. Train it in the recipe's teacher block, or name a checkpoint."
        )
    if name.startswith(LIBRARIES) or is_onnx_file(name):
        source = ModelSource(ModelSettings(name=name, weights="pretrained"), name)
    else:
        checkpoint.read(Path(name))
        source = ModelSource(ModelSettings(weights=name), "")
    return load_teacher(source, task).model


def _adapt_normalization(teacher: nn.Module, source: ModelSource, task: Task) -> None:
    """Add a hook that converts the student's input normalization to the one that the teacher was trained with."""
    expected, own = source.expected_inputs, task.settings
    norms = [own.mean, own.std, expected.get("mean"), expected.get("std")]
    if own.mean and own.std and len(expected.get("mean") or ()) == len(own.mean) and norms[:2] != norms[2:]:
        mean, std, its_mean, its_std = torch.tensor(norms, device=task.device)[..., None, None]
        teacher.register_forward_pre_hook(lambda _, inputs: (inputs[0] * std + mean - its_mean) / its_std)
