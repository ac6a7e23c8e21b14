"""Models by name: built in, from torchvision or timm, or the user's own."""

from compress.models.catalog import build

__all__ = ["build"]
