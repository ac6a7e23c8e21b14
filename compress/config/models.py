"""The keys of a recipe's `model` block."""

import re
from difflib import get_close_matches
from typing import Annotated, Any, Self

from pydantic import AfterValidator, model_validator

from compress.config.schema import Settings
from compress.config.usercode import names_code
from compress.errors import InputError, suggest

BUILT_IN = {
    "lenet5": "classics:LeNet5",
    "resnet20_cifar": "resnet:resnet20",
    "resnet56_cifar": "resnet:resnet56",
    "resnet32_cifar": "resnet:resnet32",
    "resnet44_cifar": "resnet:resnet44",
    "plain20_cifar": "resnet:plain20",
    "preact_resnet20_cifar": "resnet:preact_resnet20",
    "preact_resnet20_cifar_conv_ds": "resnet:preact_resnet20_conv_ds",
    "vgg16_cifar": "classics:CifarVgg16",
    "simplenet_mnist": "classics:LeNet5",
    "simplenet_cifar": "classics:CifarSimpleNet",
    "mobilenet": "classics:MobileNet",
    "alexnet_bn": "classics:AlexNetBN",
    "mobilenet_v3_tiny": "mobilenet_v3:TinyMobileNetV3",
    "mlp": "classics:mlp",
    "unet": "unet:UNet",
    "siren": "siren:Siren",
}
"""Maps each built-in model's name to its factory, as module:attribute within compress.models."""
HUB = "transformers/"
LIBRARIES = ("torchvision/", "timm/", HUB)
ONNX = "model.onnx"
"""This is the name that a checkpoint gives an imported model whose file is not known."""
PROGRAM = "program"
"""A checkpoint stores an imported model's graph as this argument."""


_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*|\w+(-[\w.]+){2,}")
"""An id is OWNER/NAME, or one of the hub's early names, such as distilbert-base-uncased."""
_WEIGHT_FILES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar", ".py", ".onnx")


def is_hub_id(name: str) -> bool:
    """Tell whether a name without a prefix is meant for Hugging Face's hub, and not a file or a misspelt library."""
    is_like_library = get_close_matches(name.partition("/")[0] + "/", LIBRARIES, cutoff=0.9)
    return bool(_HUB_ID.fullmatch(name)) and not is_like_library and not name.lower().endswith(_WEIGHT_FILES)


def with_hub_prefix(name: str) -> str:
    """Return a bare hub id as `transformers/ID`, and any other name as it is."""
    return HUB + name if is_hub_id(name) else name


def is_onnx_file(name: str) -> bool:
    return name.lower().endswith(".onnx")


def known_model(name: str) -> str:
    """Return a model's name in its canonical spelling, or raise ValueError if it has none of the accepted forms."""
    name = with_hub_prefix(name)
    if names_code(name) or name.startswith(HUB) or (name.startswith(LIBRARIES) and ":" not in name):
        return name
    if is_onnx_file(name):
        return name
    if name.lower() not in BUILT_IN:
        others = (
            "Others are an .onnx file, a hub id, torchvision/NAME, timm/NAME, transformers/NAME, file.py:factory or "
            "package.module:factory."
        )
        raise ValueError(f"'{name}' is not a built-in model. {suggest(name, BUILT_IN)} {others}")
    return name.lower()


class ModelSettings(Settings):
    name: Annotated[str, AfterValidator(known_model)] | None = None
    """Built in, an `.onnx` file, a hub id, `torchvision/NAME`, `timm/NAME`, `transformers/NAME` (a hub id or a saved
    folder), `file.py:factory` or `package.module:factory`. Default: the model of the checkpoint in `weights`, else
    `lenet5`; `mlp` for a table, `unet` for segmentation, or `siren` for that task."""
    args: dict[str, Any] = {}
    """Keyword arguments for the model. The class count, channels and image size are filled in from the data."""
    weights: str | None = None
    """`pretrained`, a state dict (`.pt`, `.safetensors`) or a checkpoint, ours or Distiller's. An ONNX file has its
    own."""

    @model_validator(mode="after")
    def _onnx_file_has_weights(self) -> Self:
        if is_onnx_file(self.name or ""):
            if unknown := [key for key in self.args if key != PROGRAM]:
                raise InputError("an ONNX file takes no arguments. Remove this key.", ("args", unknown[0]))
            self.weights = self.weights or "pretrained"
        return self
