"""Building a model from its name, and what a named model expects of its inputs."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from compress.config import usercode
from compress.config.models import BUILT_IN, known_model
from compress.errors import InputError, first_line, import_extra, suggest

PRETRAINED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "torchvision/googlenet": {"transform_input": True, "aux_logits": False},
    "torchvision/inception_v3": {"transform_input": True},
}
"""What torchvision changes about these models when it loads their weights."""
_LOADING_ARGUMENTS = ("weights", "pretrained", "checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay")


def build(name: str, **args: Any) -> nn.Module:
    """A newly initialized model, for anything that a recipe's `model.name` may be."""
    return build_model(name, args)


def build_model(name: str, args: Mapping[str, Any]) -> nn.Module:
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
    return lambda **args: (zoo.create_model if library == "timm" else zoo.get_model)(inner, **args)


def fitted_arguments(name: str, args: Mapping[str, Any], facts: Mapping[str, Any]) -> dict[str, Any]:
    """`args`, completed with those facts about the data that the model has a parameter for."""
    if name.startswith("timm/"):
        offered = {"num_classes": facts.get("num_classes"), "in_chans": facts.get("in_channels")}
    elif name.startswith("torchvision/"):
        offered = {"num_classes": facts.get("num_classes")}
    else:
        offered = {key: facts.get(key) for key in inspect.signature(_factory(name)).parameters}
    return {key: value for key, value in offered.items() if value is not None} | dict(args)


def expected_inputs(name: str, pretrained: bool) -> dict[str, Any]:
    """The preprocessing that a library's model needs, as values for the `data` block."""
    library, _, inner = name.partition("/")
    if library not in ("timm", "torchvision") or usercode.names_code(name):
        return {}
    _factory(name)
    if not pretrained:
        return {"channels": 3} if library == "torchvision" else {}
    if library == "timm":
        config = _timm_config(inner)
        channels, *size = config.input_size
        mean, std, kept, interpolation = config.mean, config.std, config.crop_pct, config.interpolation
    else:
        steps = _zoo(library).get_model_weights(inner).DEFAULT.transforms()
        channels, size, mean, std = 3, steps.crop_size * 2, steps.mean, steps.std
        kept, interpolation = steps.crop_size[0] / steps.resize_size[0], steps.interpolation.value
    resizing = {"center_crop": min(kept, 1.0), "interpolation": "bicubic" if interpolation == "bicubic" else "bilinear"}
    return {"channels": channels, "size": list(size), "mean": list(mean), "std": list(std), **resizing}


def pretrained_state(name: str) -> dict[str, Tensor]:
    library, _, inner = name.partition("/")
    if library not in ("timm", "torchvision") or not inner:
        raise InputError(f"{name} has no published weights. Give a file, or train it with a pretrain block.")
    zoo = _zoo(library)
    try:
        if library == "timm":
            return dict(zoo.create_model(inner, pretrained=True).state_dict())
        return dict(zoo.get_model(inner, weights="DEFAULT", progress=False).state_dict())
    except Exception as error:  # each download library has its own errors
        message = f"cannot fetch the weights of {name} ({first_line(error)}). Download them, and give the file here."
        raise InputError(message) from error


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
