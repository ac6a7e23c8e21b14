"""What Distiller's architecture and data set names stand for."""

from typing import Any

from compress.config.models import BUILT_IN

PREPROCESSING: dict[str, dict[str, Any]] = {
    "mnist": {"channels": 1, "size": [28, 28], "mean": [0.1307], "std": [0.3081]},
    "cifar10": {"channels": 3, "size": [32, 32], "mean": [0.5] * 3, "std": [0.5] * 3},
    "imagenet": {
        "channels": 3,
        "size": [224, 224],
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
        "center_crop": 0.875,
    },
}


def model_name(arch: str) -> str:
    """Return our model name for a Distiller `arch`.

    As in Distiller, built-in models come before torchvision's. The result never refers to user code.
    """
    is_own = arch in BUILT_IN or dataset_of(arch) != "imagenet"
    return arch if is_own and arch.isidentifier() else f"torchvision/{arch.replace(':', ' ')}"


def dataset_of(arch: str) -> str:
    return "cifar10" if "cifar" in arch else "mnist" if "mnist" in arch else "imagenet"
