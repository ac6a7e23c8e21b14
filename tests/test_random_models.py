"""Small random models through the whole chain. Each step ends right. Only channel pruning may be refused.

NNCOMPRESS_RANDOM_MODELS sets how many there are. A case depends on its number alone.
"""

import copy
import os
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize

import compress
from compress.core.inputs import as_float32
from compress.core.modules import predict, relative_error
from compress.exporting.runtime import OnnxModel
from tests.helpers import parameter_count, zeros

USUAL_COUNT, WIDTH = 30, 8
COUNT = int(os.environ.get("NNCOMPRESS_RANDOM_MODELS", USUAL_COUNT))
ALL_PINNED = {1, 8, 11, 16, 17, 19, 24}
"""The usual cases that may be refused, because hooks, parametrizations or indexing pin all their channels."""
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
PRUNINGS = [
    {"pattern": "2:4"},
    *({"sparsity": 0.6, "scope": scope} for scope in ("layer", "global")),
    *({"sparsity": 0.5, "pattern": pattern} for pattern in ("filter", "channel")),
    *({"sparsity": 0.5, "pattern": p, "criterion": "reconstruction", "refit": True} for p in ("element", "filter")),
]
QUANTIZATIONS = [
    *({}, {"activations": "dynamic"}, {"weights_only": True}, {"target": "tensorrt"}),
    {"per_channel": False, "symmetric_weights": False, "rounding": "nearest"},
]


def in_place_sum(y, x):
    y.add_(x)
    y.relu_()
    return y


def augmented(y, x):
    y += x
    y *= 0.5
    return y


def through_a_view(y, x):
    y.narrow(1, 0, 2).mul_(-1)
    return y


def assigned(y, x):
    y[:, 1] = x[:, 0]
    return y


def activated_in_place(y, x):
    F.relu(y, inplace=True)
    return y


JOINS = [
    *(in_place_sum, augmented, through_a_view, assigned, activated_in_place),
    lambda y, x: F.relu(y),
    lambda y, x: F.gelu(y) + x,
    lambda y, x: y.sigmoid() * x,
    lambda y, x: torch.cat([y, x], 1)[:, ::2],
]
HOOKS = [
    lambda layer: layer.register_forward_pre_hook(lambda _, given: ((given[0] - 0.5) * 2,)),
    lambda layer: layer.register_forward_hook(lambda _, given, output: output * 0.5 + 0.25),
    lambda layer: layer.register_forward_hook(lambda _, given, output: output.flip(1)),
    lambda layer: layer.register_forward_hook(lambda _, given, output: (output.mul_(2), None)[1]),
    lambda layer: layer.register_forward_hook(lambda *_: None),
]


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


PARAMETRIZATIONS = [
    parametrizations.weight_norm,
    parametrizations.spectral_norm,
    lambda layer: parametrize.register_parametrization(layer, "weight", Doubled()),
]


class RandomModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        draw = self.draw = random.Random(seed)
        self.axes, self.dtype = draw.randrange(3), draw.choice([torch.float32] * 2 + list(TOLERANCES))
        self.oddness = draw.choice([0.03, 0.15])  # odd layers pin their channels, and some models must be thinned
        self.stems = nn.ModuleList(self.block(3) for _ in range(draw.choice([1, 1, 2])))
        self.blocks = nn.ModuleList([self.block(WIDTH)])
        for _ in range(draw.randrange(3)):
            self.blocks.append(self.blocks[0] if draw.random() < 0.2 else self.block(WIDTH))
        first, last = self.blocks[0][0], self.blocks[-1][0]
        if draw.random() < 0.3 and not any(map(parametrize.is_parametrized, (first, last))):
            last.weight = first.weight
        self.joins = [draw.choice(JOINS) for _ in self.blocks]
        self.heads = nn.ModuleList(self.altered(nn.Linear(WIDTH, 4)) for _ in range(draw.choice([1, 1, 2])))
        self.returns = draw.choice([tuple, lambda outputs: dict(zip("ab", outputs, strict=False))])
        if draw.random() < 0.1:
            HOOKS[-1](self)
        self.train()(*[x.float() for x in self.inputs(32)])  # gives the norms statistics
        self.eval().to(self.dtype)

    def altered(self, module):
        if hasattr(module, "weight") and module.weight.ndim > 1 and self.draw.random() < self.oddness:
            self.draw.choice(PARAMETRIZATIONS)(module)
        if self.draw.random() < self.oddness:
            self.draw.choice(HOOKS)(module)
        return module

    def block(self, inputs):
        kind, norm = [(nn.Linear, nn.BatchNorm1d), (nn.Conv1d, nn.BatchNorm1d), (nn.Conv2d, nn.BatchNorm2d)][self.axes]
        layers = [kind(inputs, WIDTH, *(3, 1, 1) * bool(self.axes), bias=self.draw.random() < 0.7)]
        layers += [norm(WIDTH, momentum=1)] * (self.draw.random() < 0.5)
        layers += [nn.ReLU(inplace=self.draw.random() < 0.5)] * (self.draw.random() < 0.4)
        return self.altered(nn.Sequential(*map(self.altered, layers)))

    def inputs(self, count):
        return tuple(torch.randn(count, 3, *[5] * self.axes).to(self.dtype) for _ in self.stems)

    def forward(self, x, other=None):
        x = self.stems[0](x) if other is None else self.stems[0](x) + self.stems[1](other)
        for block, join in zip(self.blocks, self.joins, strict=True):
            x = join(block(x), x)
        x = x.flatten(2).mean(2) if self.axes else x
        outputs = [head(x) for head in self.heads]
        return self.returns(outputs) if len(outputs) > 1 else outputs[0]


def assert_same(actual, expected, tolerance):
    assert all(output.isfinite().all() for output in actual)
    assert relative_error([each.float() for each in actual], [each.float() for each in expected]) <= tolerance


def is_refused(prune, model, x):
    """A refusal must be for channels that are all pinned, and must leave the model as it was."""
    before = predict(model, x)
    try:
        prune()
    except compress.InputError as refusal:
        assert "every target is pinned" in str(refusal)
        assert_same(predict(model, x), before, 0)
        return True
    return False


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_random_model_ends_right(seed):
    model, draw = RandomModel(seed), random.Random(-seed)
    example, x, tolerance = model.inputs(2), model.inputs(64), TOLERANCES[model.dtype]
    example = tuple(map(torch.zeros_like, example)) if draw.random() < 0.3 else example

    pruning, size = draw.choice(PRUNINGS), parameter_count(model)
    removes_channels = pruning.get("pattern") in ("filter", "channel")
    refused = is_refused(lambda: compress.prune(model, example, data=[(x, None)], **pruning), model, x)
    if refused:
        assert removes_channels and (seed in ALL_PINNED or seed >= USUAL_COUNT)
    else:
        assert any(zeros(model).values())
    expected = predict(model, x)
    compress.thin(model, example)
    if removes_channels and not refused:
        assert parameter_count(model) < size
    assert_same(predict(model, x), expected, tolerance)

    noise = 0.0
    if draw.random() < 0.7:
        compress.quantize(model, [(x, None)], **draw.choice(QUANTIZATIONS))
        example, x = as_float32(example), as_float32(x)
        noise = relative_error(predict(model, x), [each.float() for each in expected])
        assert noise < 0.1 + tolerance

    compress.save(model, example, "model.ckpt")
    expected = predict(model, x)
    assert_same(predict(compress.load("model.ckpt", RandomModel(seed)), x), expected, 1e-6)
    assert_same(predict(copy.deepcopy(model), x), expected, 0)
    compress.export(model, example, "model.onnx")
    assert_same(OnnxModel("model.onnx").outputs(as_float32(x)), expected, tolerance + 2.5 * noise)
