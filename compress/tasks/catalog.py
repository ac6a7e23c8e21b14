"""Building a task from its name."""

import torch

from compress.config import usercode
from compress.config.data import DataSettings
from compress.data.dataset import Data
from compress.errors import InputError, under
from compress.tasks.classification import Agreement, Classification
from compress.tasks.siren import ImageFitting
from compress.tasks.task import Task


def build_task(name: str, settings: DataSettings, seed: int, device: torch.device) -> Task:
    with under("task"):
        own = usercode.resolve(name) if usercode.names_code(name) else None
        if own is not None and not (isinstance(own, type) and issubclass(own, Task)):
            raise InputError(f"{name} must be a subclass of compress.Task.")
    with under("data"):
        if name == "siren":
            return ImageFitting(settings, seed, device)
        data = Data(settings, device)
    task: Task = (own or (Classification if data.labelled else Agreement))(data, seed)
    return task
