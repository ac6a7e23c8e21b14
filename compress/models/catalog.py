"""Building a model from its name, and what a named model expects of its inputs."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from compress.config import usercode
from compress.config.models import BUILT_IN, HUB, PROGRAM, is_onnx_file, known_model
from compress.errors import InputError, first_line, import_extra, suggest
from compress.importing.importer import import_onnx
from compress.importing.module import ImportedModel
from compress.models import hub
from compress.models.standardize import STANDARDIZE, standardized

PRETRAINED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "torchvision/googlenet": {"transform_input": True, "aux_logits": False},
    "torchvision/inception_v3": {"transform_input": True},
    "torchvision/vit_h_14": {"image_size": 518},
}
"""The arguments that torchvision sets for these models when it loads their pretrained weights."""
_LOADING_ARGUMENTS = (
    "weights",
    "weights_backbone",
    "pretrained",
    "checkpoint_path",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
)


def build(name: str, **args: Any) -> nn.Module:
    """Build a newly initialized model from any name that a recipe's `model.name` accepts."""
    return build_model(name, args)


def build_model(name: str, args: Mapping[str, Any]) -> nn.Module:
    if is_onnx_file(name):
        return ImportedModel.from_program(args[PROGRAM]) if PROGRAM in args else import_onnx(Path(name).expanduser())
    own = {key: value for key, value in args.items() if key != STANDARDIZE}
    model = hub.build(name.removeprefix(HUB), own) if name.startswith(HUB) else _from_factory(name, own)
    return standardized(model, args.get(STANDARDIZE))


def _from_factory(name: str, args: Mapping[str, Any]) -> nn.Module:
    factory = _factory(name)
    if usercode.names_code(name):
        usercode.check_arguments(name, factory, args)
        model = factory(**args)
        if not isinstance(model, nn.Module):
            raise InputError(f"{name} must return a torch.nn.Module, not {type(model).__name__}.", ("name",))
        return model
    if loading := [key for key in args if key in _LOADING_ARGUMENTS]:
        raise InputError("weights are chosen with model.weights, not here.", ("args", loading[0]))
    usercode.check_arguments(name, factory, args)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            built: nn.Module = factory(**args)
    except (TypeError, ValueError, AssertionError) as error:
        raise InputError(f"{name} can't be built with {dict(args)}: {first_line(error)}.", ("args",)) from error
    return built


def _factory(name: str) -> Callable[..., Any]:
    try:
        name = known_model(name)
    except ValueError as error:
        raise InputError(str(error), ("name",)) from None
    if usercode.names_code(name):
        return usercode.resolve(name)
    library, _, inner = name.partition("/")
    if not inner:
        module, _, attribute = BUILT_IN[name].partition(":")
        factory: Callable[..., Any] = getattr(import_module(f"compress.models.{module}"), attribute)
        return factory
    zoo = _zoo(library)
    if inner.partition(".")[0] not in (names := zoo.list_models()):
        raise InputError(f"{library} has no model '{inner}'. {suggest(inner, names)}", ("name",))
    if library == "timm":
        return lambda **args: zoo.create_model(inner, **args)
    # Detection and segmentation models would download their backbone.
    no_download = dict.fromkeys({"weights_backbone"} & set(inspect.signature(zoo.get_model_builder(inner)).parameters))
    return lambda **args: zoo.get_model(inner, **no_download, **args)


def fitted_arguments(name: str, args: Mapping[str, Any], facts: Mapping[str, Any]) -> dict[str, Any]:
    """Return `args`, completed with the facts about the data, such as `num_classes`, that the model accepts."""
    if name.startswith(HUB):
        return hub.fitted_arguments(name.removeprefix(HUB), args, facts)
    if name.startswith("timm/"):
        offered = {"num_classes": facts.get("num_classes"), "in_chans": facts.get("in_channels")}
    elif name.startswith("torchvision/"):
        offered = {} if "/raft" in name else {"num_classes": facts.get("num_classes")}
    else:
        offered = {key: facts.get(key) for key in inspect.signature(_factory(name)).parameters}
    return {key: value for key, value in offered.items() if value is not None} | dict(args)


def expected_inputs(name: str, pretrained: bool, args: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the preprocessing that a library's model needs, as values for the `data` block."""
    library, _, inner = name.partition("/")
    if name.startswith(HUB):
        return hub.expected_inputs(inner, args or {}, pretrained)
    if library not in ("timm", "torchvision") or usercode.names_code(name):
        return {}
    _factory(name)
    if not pretrained:
        return {"channels": 3} if library == "torchvision" else {}
    if library == "torchvision":
        return _preset(inner)
    config = _timm_config(inner)
    channels, *size = config.input_size
    resizing = {"center_crop": min(config.crop_pct, 1.0), "interpolation": config.interpolation}
    resizing["resizing"] = "torchvision"
    resizing |= {} if config.crop_mode == "center" else {"crop_mode": config.crop_mode}
    return {"channels": channels, "size": size, "mean": list(config.mean), "std": list(config.std), **resizing}


def _preset(name: str) -> dict[str, Any]:
    steps = _zoo("torchvision").get_model_weights(name).DEFAULT.transforms()
    if (kind := type(steps).__name__) == "OpticalFlow":
        return {"channels": 3, "mean": [0.5] * 3, "std": [0.5] * 3}
    if kind == "ObjectDetection":  # it normalizes and resizes by itself
        side = 300 if "300" in name else 320 if "320" in name else 800
        return {"channels": 3, "size": [side] * 2, "mean": [0.0] * 3, "std": [1.0] * 3}
    size = getattr(steps, "crop_size", steps.resize_size)
    kept, interpolation = min(size[0] / steps.resize_size[0], 1.0), steps.interpolation.value
    resizing = {"size": [size[0], size[-1]], "center_crop": kept, "interpolation": interpolation}
    resizing["resizing"] = "torchvision"
    return {"channels": 3, "mean": list(steps.mean), "std": list(steps.std), **resizing}


def pretrained_labels(name: str, args: Mapping[str, Any]) -> list[str] | None:
    """Return the class names of a pretrained model's outputs, or None if they are unknown."""
    library, _, inner = name.partition("/")
    if name.startswith(HUB):
        return hub.labels_of(hub.config_of(inner, args))
    if library == "timm":
        return _timm_labels(_timm_config(inner))
    return _zoo(library).get_model_weights(inner).DEFAULT.meta.get("categories") if library == "torchvision" else None


def _timm_labels(config: Any) -> list[str] | None:
    """Return ImageNet's class names if timm recognizes a subset by the number of classes, or else the indices."""
    data, count = import_module("timm.data"), config.num_classes or 0
    if subset := data.infer_imagenet_subset({"num_classes": count}):
        return list(data.ImageNetInfo(subset).label_descriptions())
    return [str(number) for number in range(count)] or None


def pretrained_state(name: str) -> dict[str, Tensor]:
    library, _, inner = name.partition("/")
    if library not in ("timm", "torchvision") or not inner:
        raise InputError(f"{name} has no published weights. Give a file, or train it with a pretrain block.")
    zoo = _zoo(library)
    try:
        if library == "timm":
            return dict(zoo.create_model(inner, pretrained=True).state_dict())
        return _unfrozen_state(zoo.get_model(inner, weights="DEFAULT", progress=False))
    except Exception as error:  # each download library has its own errors
        message = f"cannot fetch the weights of {name} ({first_line(error)}). Download them, and give the file here."
        raise InputError(message) from error


def _unfrozen_state(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict, with frozen batch norms rescaled to give the same outputs at an epsilon of 1e-5.

    torchvision builds pretrained detectors with frozen batch norms, some with an epsilon of 0. Ours have 1e-5.
    """
    norm: Any
    for norm in model.modules():
        if type(norm).__name__ == "FrozenBatchNorm2d":
            norm.weight *= ((norm.running_var + 1e-5) / (norm.running_var + norm.eps)).sqrt()
    return dict(model.state_dict())


def _zoo(library: str) -> ModuleType:
    return import_extra("timm", "timm") if library == "timm" else import_module("torchvision.models")


def _timm_config(name: str) -> Any:
    try:
        config = _zoo("timm").get_pretrained_cfg(name)
    except RuntimeError:
        config = None
    if config is None:
        raise InputError(f"timm has no pretrained weights called '{name}'.", ("name",))
    return config
