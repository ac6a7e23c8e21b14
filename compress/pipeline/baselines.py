"""A recipe's trained baseline, for the verbs that study one."""

from pathlib import Path

from torch import nn

from compress.errors import InputError
from compress.pipeline.experiment import Experiment
from compress.pipeline.recipes import LoadedRecipe
from compress.pipeline.running import Run


def trained_baseline(loaded: LoadedRecipe, folder: Path) -> tuple[Experiment, nn.Module, str]:
    """The experiment without its schedule, the baseline, and a value of `model.weights` that loads it again."""
    recipe = loaded.recipe.model_copy(update={"schedule": None, "teacher": None, "control": False})
    with loaded.document.locating():
        if not (recipe.pretrain or recipe.model.weights):
            raise InputError("this needs a trained baseline. Give model.weights or a pretrain block.", ("model",))
        run = Run(recipe, folder)
        model = run.train_baseline()
    return (
        run.experiment,
        model,
        str((folder / "baseline.ckpt").resolve()) if recipe.pretrain else str(recipe.model.weights),
    )
