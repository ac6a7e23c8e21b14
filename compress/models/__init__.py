"""Models by name: built in, from torchvision or timm, or the user's own."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn


def build(name: str, **args: Any) -> "nn.Module":
    """A newly initialized model, for anything that a recipe's `model.name` may be."""
    from compress.models.catalog import build_model

    return build_model(name, args)
