"""Distiller's schedules, callbacks, flags and checkpoints, translated into this package's own."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compress.distiller.callbacks import CompressionScheduler, dict_config, file_config
    from compress.distiller.knowledge import DistillationLossWeights, KnowledgeDistillationPolicy

__all__ = [
    "CompressionScheduler",
    "DistillationLossWeights",
    "KnowledgeDistillationPolicy",
    "dict_config",
    "file_config",
]


def __getattr__(name: str) -> Any:
    # Lazy, so that translating a schedule doesn't wait for torch.
    if name in __all__:
        return getattr(import_module(f"{__name__}.{'knowledge' if 'Distillation' in name else 'callbacks'}"), name)
    raise AttributeError(f"module '{__name__}' has no attribute {name!r}")
