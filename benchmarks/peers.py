"""The peers' ways to prune and quantize, trained and measured with this project's loop and data."""

import copy
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn

from compress.config.sources import RecipeSource
from compress.core.samples import Batch
from compress.core.state import state_of
from compress.exporting.runtime import OnnxModel
from compress.pipeline.experiment import Experiment
from compress.pipeline.recipes import load_recipe


def experiment_for(recipe: RecipeSource, **overrides: object) -> Experiment:
    return Experiment(load_recipe(recipe, overrides.items()).recipe)


def torch_pruned(experiment: Experiment, ratio: float, importance: str) -> nn.Module:
    """Torch-Pruning's group ranking, followed by the recipe's training."""
    import torch_pruning as tp

    model, task, settings = copy.deepcopy(experiment.initial.model).eval(), experiment.task, experiment.recipe.train
    score = (
        tp.importance.GroupTaylorImportance() if importance == "taylor" else tp.importance.GroupMagnitudeImportance(p=2)
    )
    pruner = tp.pruner.BasePruner(
        model, experiment.example, score, pruning_ratio=ratio, ignored_layers=[list(model.children())[-1]]
    )
    for _, batch in zip(range(8 if importance == "taylor" else 0), task.samples(), strict=False):
        task.loss(model(batch.inputs), batch.targets).backward()
    pruner.step()
    model.zero_grad()
    state_of(model).detach()
    trainer = experiment.trainer("train", experiment.scheduler(model, settings, None), settings)
    trainer.fit(lambda: None)
    model.load_state_dict(trainer.checkpointer.best()["state"])
    return model.eval()


def calibration_images(experiment: Experiment) -> torch.Tensor:
    return torch.cat([batch.inputs for _, batch in zip(range(8), experiment.task.samples(), strict=False)])


def held_out_batches(experiment: Experiment) -> Iterable[Batch]:
    task = experiment.task
    return task.load("test", ((piece, None) for piece in torch.arange(task.size_of("test")).split(100)))


def top1(experiment: Experiment, path: Path) -> float:
    return float(experiment.task.evaluate(OnnxModel(path), "test")["top1"])
