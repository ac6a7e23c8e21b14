"""Pruning follows the table of layer types, and copes with what stands between a parameter and its weight."""

import gc
import warnings

import pytest
import torch
from torch import nn

import compress
from compress.core import layers
from compress.distiller import dict_config
from compress.pruning.weight_pruner import WeightScores
from tests.distiller.loops import ranked, schedule
from tests.helpers import check_thinning, conv, images, mlp, zeros


def decoder():
    return nn.Sequential(conv(3, 8), nn.ReLU(), nn.ConvTranspose2d(8, 12, 2, 2), nn.ReLU(), conv(12, 2))


def test_a_layer_type_is_one_row(monkeypatch):
    assert zeros(compress.prune(decoder(), sparsity=0.5))["2.weight"] == 8 * 12 * 2
    kept = compress.prune(decoder(), pattern="2:4")[2].weight != 0
    assert (kept.view(2, 4, 12, 2, 2).sum(1) == 2).all()
    assert check_thinning(decoder(), images())[2].weight.shape == (4, 6, 2, 2)

    monkeypatch.setattr(layers, "LAYER_TYPES", [row for row in layers.LAYER_TYPES if row.kind != "transposed_conv"])
    assert compress.prune(decoder(), sparsity=0.5)[2].weight.all()
    assert compress.prune(decoder(), pattern="2:4")[2].weight.all()
    with pytest.raises(compress.InputError, match="every target is pinned"):
        compress.prune(decoder(), images(), pattern="filter", sparsity=0.5)


def twins(kind):
    """A layer that stores its inputs first, one that has the same weights outputs first, and the way between them."""
    if kind == "Conv1D":
        layer, plain, groups = pytest.importorskip("transformers.pytorch_utils").Conv1D(12, 8), nn.Linear(8, 12), 1
    else:
        groups = 2 if kind == "grouped" else 1
        layer, plain = nn.ConvTranspose2d(8, 12, 3, groups=groups), nn.Conv2d(8, 12, 3, groups=groups)

    def turned(weight):
        return torch.cat([part.transpose(0, 1) for part in weight.chunk(groups)])

    plain.weight.data = turned(layer.weight.data).contiguous()
    return layer, plain, turned


@pytest.mark.parametrize("kind", ["transposed", "grouped", "Conv1D"])
def test_patterns_follow_a_layers_outputs_and_inputs(kind):
    block = {"pattern": "block", "block": [3, 2]}
    for keys in ({"pattern": "2:4"}, block | {"sparsity": 0.5}):
        layer, plain, turned = twins(kind)
        assert torch.equal(turned(compress.prune(layer, **keys).weight), compress.prune(plain, **keys).weight)
    for keys in ({"pattern": "filter"}, {"pattern": "channel"}, {"pattern": "2:4"}, block):
        source = {"policies": [{"regularize": keys | {"method": "group_lasso", "strength": 1}}]}
        schedulers = [compress.Scheduler(model, source, epochs=1, steps_per_epoch=1) for model in twins(kind)[:2]]
        assert torch.allclose(*(scheduler.loss(torch.zeros(())) for scheduler in schedulers))


def test_distillers_filters_lie_along_the_first_axis_of_any_layer():
    layer = nn.ConvTranspose2d(8, 12, 3)
    scheduler = dict_config(layer, None, schedule("pruner", ranked("weight")))
    scheduler.on_epoch_begin(0)
    scheduler.mask_all_weights()
    assert layer.weight.flatten(1).eq(0).all(1).sum() == 4


@pytest.fixture(params=[nn.utils.weight_norm, nn.utils.parametrizations.weight_norm], ids=["hook", "parametrization"])
def weight_norm(request):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        yield request.param


@pytest.mark.parametrize("dim", [0, 2, None])
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"sparsity": 0.6}, 134),
        ({"sparsity": 0.6, "scope": "global"}, 134),
        ({"sparsity": 0.75, "pattern": "block", "block": [2, 1]}, 168),
        ({"threshold": 10}, None),
    ],
)
def test_each_slice_under_weight_norm_keeps_a_weight(weight_norm, dim, keys, expected):
    layer = nn.Conv1d(1, 32, 7)
    layer.weight.data[:2] *= 0.01
    layer.weight.data[..., 3] *= 0.01
    layer = compress.prune(weight_norm(layer, dim=dim), **keys)
    assert layer(torch.randn(2, 1, 9)).isfinite().all()
    assert sum(zeros(layer).values()) == (expected or 224 - {0: 32, 2: 7, None: 1}[dim])


def test_a_sparsity_that_weight_norm_forbids_is_reported(weight_norm, caplog):
    layer = compress.prune(weight_norm(nn.Conv1d(1, 32, 7)), sparsity=0.95)
    assert sum(zeros(layer).values()) == 224 - 32 and "stays denser than asked" in caplog.text


def test_two_of_four_leaves_a_weight_to_a_weak_input_under_weight_norm(weight_norm):
    layer = nn.ConvTranspose1d(8, 4, 3)
    layer.weight.data[5] *= 1e-4
    assert compress.prune(weight_norm(layer), pattern="2:4")(torch.randn(2, 8, 5)).isfinite().all()


def test_scores_are_held_only_while_a_ramp_lasts():
    def buffers():
        return sum(type(thing) is WeightScores for thing in gc.get_objects())

    gc.collect()
    before, counts = buffers(), []
    ramps = [{"prune": {"sparsity": n / 4, "ramp": "linear"}, "start": n, "end": n + 1} for n in (1, 2)]
    scheduler = compress.Scheduler(
        mlp(), {"policies": [{"prune": {"sparsity": 0.1}}, *ramps]}, epochs=4, steps_per_epoch=2
    )
    for _ in range(8):
        counts.append(buffers() - before)
        scheduler.step()
    assert counts == [0, 0, 1, 0, 1, 0, 0, 0]
