"""Building a task from its name."""

import torch

from compress.config import usercode
from compress.config.data import DataSettings
from compress.config.recipe import Recipe
from compress.data.dataset import Data
from compress.errors import InputError, under
from compress.tasks.agreement import Agreement
from compress.tasks.classification import Classification
from compress.tasks.regression import Regression
from compress.tasks.segmentation import Segmentation
from compress.tasks.siren import ImageFitting
from compress.tasks.task import Task

_BUILT_IN = {"classification": Classification, "regression": Regression, "segmentation": Segmentation}


def build_task(recipe: Recipe, settings: DataSettings, device: torch.device, known: list[str] | None = None) -> Task:
    """`settings` are the recipe's, completed by the model, and `known` its labels if it is trained."""
    name, seed = recipe.task, recipe.seed
    with under("task"):
        own = usercode.resolve(name) if usercode.names_code(name) else None
        if own is not None and not (isinstance(own, type) and issubclass(own, Task)):
            raise InputError(f"{name} must be a subclass of compress.Task.")
    with under("data"):
        if name == "siren":
            return ImageFitting(settings, seed, device)
        data = Data(settings, device, name, known)
    if own is None and not data.labelled:
        return Agreement(data, seed, name == "classification", recipe.export)
    task: Task = (own or _BUILT_IN[name])(data, seed)
    return task
