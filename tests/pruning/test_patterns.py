import pytest
import torch
from torch import nn
from torch.nn import functional as F

import compress
from tests.helpers import check_thinning, difference, enliven, head, images, mlp, small_cnn, train_with, unit, zeros

CRITERIA = ["l1", "l2", "geometric_median", "bn_scale", "activation", "apoz", "taylor", "reconstruction", "random"]


def pruned_weight(**keys):
    layer = nn.Conv2d(8, 4, 3)
    return layer.weight.detach().clone(), compress.prune(layer, **keys).weight.detach()


def test_the_weakest_kernels_go():
    before, after = pruned_weight(pattern="kernel", sparsity=0.25)
    norms = before.abs().sum((2, 3))
    assert torch.equal(after, before * (norms > norms.flatten().kthvalue(8).values)[..., None, None])


def test_the_weakest_blocks_go():
    before, after = pruned_weight(pattern="block", block=[2, 4], sparsity=0.5, criterion="l2")
    norms = before.view(2, 2, 2, 4, 3, 3).square().sum((1, 3), keepdim=True)
    assert torch.equal(after, (before.view(2, 2, 2, 4, 3, 3) * (norms > norms.median())).view_as(before))


def test_two_of_four_keeps_the_largest_along_the_inputs():
    before, after = (weight.permute(0, 2, 3, 1).reshape(-1, 4) for weight in pruned_weight(pattern="2:4"))
    assert torch.equal(after, before * (before.abs() >= before.abs().kthvalue(3, keepdim=True).values))


@pytest.mark.parametrize("ramp", ["one_shot", "linear", "cubic"])
@pytest.mark.parametrize(
    ("pattern", "criterion"),
    [(pattern, criterion) for pattern in ("filter", "channel") for criterion in CRITERIA]
    + [
        (pattern, criterion)
        for pattern in ("element", "kernel", "block", "2:4")
        for criterion in ("l1", "taylor", "random")
    ],
)
def test_every_meaningful_combination_reaches_its_target(pattern, criterion, ramp):
    x = images()
    for scope in ["layer"] + ["global"] * (pattern != "2:4"):
        model = enliven(small_cnn(), x)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        keys = {
            "pattern": pattern,
            "criterion": criterion,
            "ramp": ramp,
            "scope": scope,
            "sparsity": 0.5,
            "targets": "1.0",
        }
        data = [(x, torch.arange(4))]
        scheduler = compress.Scheduler(
            model,
            {"policies": [{"prune": keys}]},
            optimizer,
            epochs=1,
            steps_per_epoch=3,
            data=data,
            loss=F.cross_entropy,
        )
        train_with(scheduler, model, optimizer, 3, x)
        assert zeros(model)["1.0.weight"] == 16 * 8 * 9 // 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pattern": "2:4", "scope": "global"}, "scope: has no meaning with 2:4"),
        ({"pattern": "2:4", "sparsity": 0.9}, "means a sparsity of 0.5"),
        ({"pattern": "4:4"}, "0 < N < M"),
        ({"sparsity": 0.5, "criterion": "apoz"}, "scores whole channels"),
        ({"sparsity": 0.5, "round_to": 8}, "round_to: has no meaning"),
        ({"sparsity": 0.5, "threshold": 0.1}, "not both"),
        ({"pattern": "filter", "threshold": 0.1}, "pattern: has no meaning"),
        ({"pattern": "kernel", "sparsity": 0.5}, "has no kernels"),
        ({"pattern": "filter", "sparsity": 0.5, "criterion": "bn_scale"}, "no batch norm follows it"),
        ({"pattern": "filter", "sparsity": 0.5, "criterion": "taylor"}, "needs data"),
        ({"pattern": "filter", "sparsity": 0.5, "targets": 2}, "outputs of the model"),
        ({}, "say how much"),
    ],
)
def test_combinations_without_a_meaning_are_refused(keys, message):
    with pytest.raises(compress.InputError, match=message):
        compress.prune(mlp(), torch.randn(2, 10), **keys)


def weakest_unit(model, x, criterion):
    compress.prune(
        model, x, pattern="filter", sparsity=0.25, criterion=criterion, data=[(x, None)], loss=lambda y, _: y.sum()
    )
    return model[0].weight.ne(0).any(1).tolist().index(False)


def four_units(rows, biases=(0.0,) * 4, readers=(1.0,) * 4):
    model = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1, bias=False))
    model[0].weight.data, model[0].bias.data, model[2].weight.data = (
        torch.tensor(rows),
        torch.tensor(biases),
        torch.tensor([readers]),
    )
    return model


def test_each_criterion_finds_its_own_weakest_filter():
    x, rows = torch.tensor([[1.0, 0], [0, 1], [1, 1]]), [[3.0, 0], [2, 2], [9, 9], [4, 4]]
    assert weakest_unit(four_units(rows), x, "l1") == 0
    assert weakest_unit(four_units(rows), x, "l2") == 1
    assert weakest_unit(four_units([[0.0, 1], [9, 1], [1, 9], [4, 4]]), x, "geometric_median") == 3
    assert weakest_unit(four_units(rows, biases=(0.0, 0, -8.9, 0), readers=(1.0, 1, 1, 0.01)), x, "taylor") == 3
    assert weakest_unit(four_units(rows, biases=(0.0, 0, -10, 0)), x, "apoz") == 2
    assert weakest_unit(four_units(rows, biases=(0.0, -1.9, 0, 0)), x, "activation") == 1


def test_reconstruction_takes_one_of_two_twins_before_a_small_but_unique_unit():
    x, rows = torch.randn(200, 2), [[5.0, 0], [5, 0], [0, 1], [-5, 0]]
    model = four_units(rows)
    expected = model(x).detach()
    compress.prune(model, x, pattern="filter", sparsity=0.25, criterion="reconstruction", refit=True, data=[(x, None)])
    assert model[0].weight.ne(0).any(1).tolist() in ([False, True, True, True], [True, False, True, True])
    assert (model(x) - expected).abs().max() < 0.01 * expected.abs().max()
    assert weakest_unit(four_units(rows), x, "l2") == 2


@pytest.mark.parametrize(("groups", "widest"), [(1, 1024), (2, 1024), (1, 72)])
def test_refit_restores_what_the_kept_channels_span(groups, widest, monkeypatch):
    monkeypatch.setattr("compress.calibration.hessian.WIDEST", widest)
    model, x = nn.Sequential(nn.Conv2d(3, 16, 1, bias=False), nn.Conv2d(16, 4, 3, groups=groups)), images(32)
    expected = model(x).detach()
    keys = {"sparsity": 0.25, "criterion": "reconstruction", "refit": True, "targets": ["0"]}
    compress.prune(model, x, pattern="filter", data=[(x, None)], **keys)
    assert model[0].weight.flatten(1).eq(0).all(1).sum() == 4
    assert (model(x) - expected).abs().max() < 0.02 * expected.abs().max()


def test_batch_norm_scales_rank_by_magnitude():
    model = nn.Sequential(unit(3, 4), head(4))
    model[0][1].weight.data = torch.tensor([-2, 0.1, 1, -0.2])
    assert compress.prune(model, images(), pattern="filter", sparsity=0.5, criterion="bn_scale")[0][
        1
    ].weight.tolist() == [-2, 0, 1, 0]


def test_weighing_by_macs_takes_from_the_costly_layer():
    def first_width(weigh_macs):
        torch.manual_seed(0)
        model = nn.Sequential(unit(3, 16), head(16, 16), nn.ReLU(), nn.Linear(16, 2))
        return check_thinning(model, images(size=16), scope="global", weigh_macs=weigh_macs)[0][0].out_channels

    assert first_width(True) < first_width(False)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"method": "l1"}, lambda w, _: w.abs().sum()),
        ({"method": "group_lasso", "pattern": "filter"}, lambda w, _: w.flatten(1).norm(dim=1).sum()),
        ({"method": "group_lasso", "pattern": "channel"}, lambda w, _: w.transpose(0, 1).flatten(1).norm(dim=1).sum()),
        ({"method": "group_lasso", "pattern": "kernel"}, lambda w, _: w.flatten(2).norm(dim=2).sum()),
        ({"method": "group_lasso", "pattern": "block"}, lambda w, _: w.view(16, 2, 4, 9).norm(dim=2).sum()),
        ({"pattern": "2:4"}, lambda w, _: w.view(16, 2, 4, 9).abs().topk(2, dim=2, largest=False).values.sum()),
        ({"method": "bn_scale"}, lambda _, scale: scale.abs().sum()),
    ],
)
def test_penalties_match_their_formulas_and_are_smooth_at_zero(keys, expected):
    model = enliven(small_cnn(), images())
    weight, scale = model[1][0].weight, model[1][1].weight
    weight.data[0] = 0
    schedule = {"policies": [{"regularize": keys | {"strength": 0.1, "targets": "1"}}]}
    loss = compress.Scheduler(model, schedule, epochs=1, steps_per_epoch=1).loss(torch.tensor(2.0))
    assert loss.item() == pytest.approx(2 + 0.1 * expected(weight, scale).item())
    assert torch.autograd.grad(loss, scale if keys.get("method") == "bn_scale" else weight)[0].isfinite().all()


def test_refitting_lets_a_kept_channel_stand_in_for_its_twin():
    x, rows = torch.randn(64, 2), [[3.0, 1], [0.3, 0.1], [-2, 2], [1, -4]]
    errors = [
        difference(
            compress.prune(four_units(rows), x, pattern="filter", sparsity=0.25, refit=refit, data=[x]),
            four_units(rows),
            x,
        )
        for refit in (True, False)
    ]
    assert errors[0] < 1e-3 < 0.02 < errors[1]
