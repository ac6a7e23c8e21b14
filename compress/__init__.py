"""Pruning, int8 quantization and distillation for PyTorch, ending in a verified ONNX file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from compress.errors import CheckError, CompressError, InputError

if TYPE_CHECKING:
    from compress import distiller, models
    from compress.api import export, load, optimize, prune, quantize, run, save, thin
    from compress.pipeline.own_loop import Scheduler
    from compress.tasks.task import Task

__all__ = [
    "CheckError",
    "CompressError",
    "InputError",
    "Scheduler",
    "Task",
    "distiller",
    "export",
    "load",
    "models",
    "optimize",
    "prune",
    "quantize",
    "run",
    "save",
    "thin",
]
_HOMES = {"Task": "tasks.task", "Scheduler": "pipeline.own_loop"}


def __getattr__(name: str) -> Any:
    # Lazy, so that --help and recipe errors don't wait for torch.
    if name in ("models", "distiller"):
        return import_module(f"compress.{name}")
    if name in __all__:
        return getattr(import_module(f"compress.{_HOMES.get(name, 'api')}"), name)
    raise AttributeError(f"module 'compress' has no attribute {name!r}")
