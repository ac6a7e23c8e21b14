"""Small models and recipes that many tests use."""

import copy
import itertools
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import compress
from compress.core.layers import layer_weights
from compress.core.modules import BATCH_NORMS, predict, relative_error

ROOT = Path(__file__).parents[1]


class Net(nn.Module):
    """A model from a function of (model, x) and its layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def conv(inputs, outputs, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)


def unit(inputs, outputs, kernel=3, **options):
    return nn.Sequential(conv(inputs, outputs, kernel, **options), nn.BatchNorm2d(outputs), nn.ReLU())


def head(inputs, classes=5):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))


def small_cnn():
    return nn.Sequential(unit(3, 8), unit(8, 16), head(16))


def mlp():
    return nn.Sequential(nn.Linear(10, 20), nn.ReLU(), nn.Linear(20, 5))


def images(count=4, size=8):
    return torch.randn(count, 3, size, size)


@torch.no_grad()
def enliven(model, example):
    """Random norms and real statistics. Without them the signal dies with depth, and wrong wiring passes."""
    for module in model.modules():
        if isinstance(module, BATCH_NORMS):
            module.momentum = 1.0
            if module.affine:
                module.weight.uniform_(0.5, 1.5)
                module.bias.uniform_(-0.5, 0.5)
    for parameter in model.parameters():
        if parameter.abs().max() < 1e-4:
            parameter.normal_(0, 0.05)
    model.train()(example)
    return model.eval()


def difference(first, second, inputs):
    return relative_error(predict(first, inputs), predict(second, inputs))


def parameter_count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def zeros(model):
    return {name: int((weight == 0).sum()) for name, weight in layer_weights(model).items()}


def check_thinning(model, example, **keys):
    """Prune and thin, and assert that nothing but the size has changed. Returns the thinned model."""
    masked = compress.prune(enliven(model, example), example, **({"pattern": "filter", "sparsity": 0.5} | keys))
    thinned = compress.thin(copy.deepcopy(masked), example)
    assert difference(thinned, masked, torch.randn(5, *example.shape[1:])) < 1e-4
    assert parameter_count(thinned) < parameter_count(masked)
    return thinned


def same_state(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def tiny_recipe(*policies, task="classification", **blocks):
    """A recipe of a few steps: 4 epochs of 3."""
    if task == "siren":
        base = {
            "model": {"args": {"width": 12, "depth": 2, "frequencies": 2}},
            "data": {"size": [8, 12], "batch_size": 32},
            "train": {"epochs": 4, "optimizer": {"name": "adam", "lr": 1e-3}},
        }
    else:
        base = {
            "model": {"args": {"widths": [4, 8, 16]}},
            "data": {"limit": 96, "batch_size": 32},
            "train": {"epochs": 4, "optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.9, "weight_decay": 1e-3}},
        }
    merged = {name: base[name] | block if name in base else block for name, block in blocks.items()}
    return {"task": task, "device": "cpu", **base, **merged, "schedule": {"policies": list(policies)}}


def trainer_for(recipe):
    from compress.pipeline.recipes import load_recipe
    from compress.pipeline.running import Run

    return Run(load_recipe(recipe).recipe, Path()).rehearsal()


def fit(recipe):
    trainer = trainer_for(recipe)
    trainer.fit(lambda: None)
    return trainer


def train_with(scheduler, model, optimizer, steps, inputs):
    for _ in range(steps):
        optimizer.zero_grad()
        outputs = model(inputs)
        scheduler.loss((outputs - 1).square().mean(), inputs, outputs).backward()
        optimizer.step()
        scheduler.step()


class Killed(BaseException):
    """Stands for kill -9: nothing gets the chance to save."""


def before_each_update(action):
    """`action` gets the number of each step, between its backward pass and its optimizer."""
    from compress.training.step import Step

    update = Step.update_weights

    def preceded(step, plan):
        action(plan.number)
        update(step, plan)

    return mock.patch.object(Step, "update_weights", preceded)


def _killed_when(condition):
    def kill(step):
        if condition(step):
            raise Killed

    return before_each_update(kill)


def killed_at(step):
    return _killed_when(lambda done: done == step)


def killed_after(steps):
    taken = itertools.count()
    return _killed_when(lambda _: next(taken) == steps)


def train_only(recipe, folder):
    """Start or continue a run, but stop short of the export. Returns its last checkpoint."""
    from compress.pipeline.recipes import load_recipe
    from compress.pipeline.results import Results
    from compress.pipeline.running import Run
    from compress.training import checkpoint

    with mock.patch.object(Results, "conclude"):
        Run(load_recipe(recipe).recipe, folder).execute()
    return checkpoint.read(folder / "last.ckpt")


DETECTOR = """\
import torch
class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.ReLU(), torch.nn.Conv2d(4, 4, 1))
    def forward(self, x): return [each[each > float(each.mean())] for each in self.net(x)]
def data(): return list(torch.randn(40, 3, 8, 8))
"""
"""A user's file, with a model whose last step torch can't export."""
