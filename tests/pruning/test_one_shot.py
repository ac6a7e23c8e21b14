"""Pruning by reconstruction, against brute force and against magnitudes."""

import copy
import itertools
import re

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import compress
from benchmarks.families import FAMILIES, tokens
from compress.core.layers import layer_weights
from compress.core.modules import predict
from compress.pruning.surgeon import removal_costs
from tests.helpers import Net, conv, difference, enliven, head, tiny_recipe, unit, zeros

ONE_SHOT = {"criterion": "reconstruction", "refit": True}


def correlated(rows, width):
    return torch.randn(rows, width) @ (torch.eye(width) + 0.6 * torch.randn(width, width))


def least_error(x, y, kept):
    return float((x[:, kept] @ torch.linalg.lstsq(x[:, kept], y).solution - y).square().sum())


def error(model, dense, x):
    return float((predict(model, x)[0] - predict(dense, x)[0]).square().sum())


def pruned(model, x, **keys):
    return compress.prune(copy.deepcopy(model), x, data=[(x,)], **ONE_SHOT | keys)


def test_a_small_layer_does_as_well_as_exact_obs_by_brute_force():
    layer, x = nn.Linear(16, 12, bias=False), correlated(2000, 16)
    y, kept = layer(x).detach(), [list(range(16)) for _ in range(12)]

    def row_error(row, columns):
        return least_error(x, y[:, [row]], columns)

    def cheapest(row):
        now = row_error(row, kept[row])
        return min((row_error(row, [n for n in kept[row] if n != gone]) - now, row, gone) for gone in kept[row])

    options = [cheapest(row) for row in range(12)]
    for _ in range(96):
        _, row, gone = min(options)
        kept[row].remove(gone)
        options[row] = cheapest(row)
    result = pruned(layer, x, sparsity=0.5)
    best_for_its_mask = sum(row_error(row, result.weight[row] != 0) for row in range(12))
    assert error(result, layer, x) == pytest.approx(best_for_its_mask, rel=0.02)
    assert error(result, layer, x) < 1.15 * sum(map(row_error, range(12), kept))


@pytest.mark.parametrize("size", [1, 3])
def test_groups_go_in_the_order_and_at_the_costs_of_exact_obs(size):
    x, weight, groups = (
        correlated(200, 6 * size).double(),
        torch.randn(4, 6 * size).double(),
        torch.arange(6 * size).view(6, size),
    )
    y, left, order, errors = x @ weight.t(), list(range(6)), [], []
    while len(left) > 1:
        options = {gone: least_error(x, y, groups[[n for n in left if n != gone]].flatten()) for gone in left}
        order.append(min(options, key=options.get))
        errors.append(options[order[-1]])
        left.remove(order[-1])
    found, costs = removal_costs(weight.clone(), (x.t() @ x).inverse(), groups)
    assert found == order + left and list(itertools.accumulate(costs))[:-1] == pytest.approx(errors)


def residual_net():
    def forward(m, x):
        y = m.a(x)
        return m.out(m.up((y + m.c(m.b(y))).relu()).relu())

    layers = {
        "a": unit(4, 16),
        "b": unit(16, 16, groups=2),
        "c": unit(16, 16)[:2],
        "up": nn.ConvTranspose2d(16, 8, 2, 2),
    }
    return enliven(Net(forward, **layers, out=conv(8, 4)), smooth_images())


def smooth_images(count=64):
    return nn.functional.interpolate(torch.randn(count, 4, 3, 3), 8, mode="bilinear")


@pytest.mark.parametrize(
    "keys",
    [
        {"sparsity": 0.6},
        {"sparsity": 0.6, "scope": "global"},
        {"pattern": "2:4"},
        {"pattern": "block", "block": [2, 2], "sparsity": 0.5, "scope": "global"},
        {"pattern": "kernel", "sparsity": 0.5},
        {"pattern": "filter", "sparsity": 0.5},
    ],
    ids=str,
)
def test_every_pattern_beats_magnitudes_on_new_inputs_with_as_many_zeros(keys):
    model, x, new = residual_net(), smooth_images(), smooth_images()
    result, plain, refitted = (
        pruned(model, x, **keys | own) for own in ({}, {"criterion": "l1", "refit": False}, {"criterion": "l1"})
    )
    assert error(result, model, new) < error(refitted, model, new) < 0.6 * error(plain, model, new)
    assert sum(zeros(result).values()) == sum(zeros(plain).values())
    if keys.get("pattern") == "2:4":
        assert (result.up.weight.unflatten(0, (-1, 4)).ne(0).sum(1) == 2).all()


def test_a_layer_makes_up_for_the_error_of_the_one_before():
    model, x = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 4)), correlated(1000, 8)
    together = pruned(model, x, sparsity=0.5)
    apart = pruned(pruned(model, x, sparsity=0.5, targets="0"), x, sparsity=0.5, targets="1")
    assert error(together, model, x) < 0.1 * error(apart, model, x)


def test_global_shares_follow_the_effect_on_the_output():
    model = Net(lambda m, x: m.a(x) + 0.01 * m.b(x), a=nn.Linear(16, 8), b=nn.Linear(16, 8))
    model.b.weight.data *= 5
    counts = zeros(pruned(model, torch.randn(512, 16), sparsity=0.5, scope="global"))
    assert counts["b.weight"] > 100 and sum(counts.values()) == 128


@pytest.mark.parametrize(
    "keys", [{"sparsity": 0.5}, {"sparsity": 0.5, "pattern": "filter", "scope": "global"}], ids=str
)
def test_dead_and_duplicate_inputs_and_few_samples_give_finite_weights(keys):
    model, x = nn.Sequential(nn.Linear(6, 96), nn.ReLU(), nn.Linear(96, 3)), torch.randn(4, 6)
    model[0].bias.data[:8], x[:, 0], x[:, 1] = -100, 0, x[:, 2]
    result = pruned(model, x, **keys)
    assert all(parameter.isfinite().all() and parameter.abs().max() < 101 for parameter in result.parameters())


def test_of_twins_in_a_wide_layer_only_one_goes():
    model, x = nn.Sequential(nn.Linear(100, 200, bias=False), nn.ReLU(), nn.Linear(200, 4)), torch.randn(4000, 100)
    model[0].weight.data[1::2] = model[0].weight.data[::2]
    assert (pruned(model, x, pattern="filter", sparsity=0.5)[0].weight.view(100, 2, -1).any(2).sum(1) == 1).all()


def test_a_second_step_and_quantizing_keep_every_zero():
    model, x = residual_net(), smooth_images()
    first = pruned(model, x, sparsity=0.4)
    second = compress.quantize(pruned(first, x, sparsity=0.6), [x])
    for before, after in zip(layer_weights(first).values(), layer_weights(second).values(), strict=True):
        assert not after[before == 0].any() and (after == 0).float().mean() >= 0.599


def test_padding_has_no_say_in_which_heads_go_or_in_their_refit():
    pytest.importorskip("transformers")
    model, batch = FAMILIES["BERT"].build().eval(), tokens(64, 12)
    other = batch | {"input_ids": batch["input_ids"].where(batch["attention_mask"] == 1, 7)}
    first, second = (
        compress.thin(pruned(model, each, pattern="filter", sparsity=0.5), batch) for each in (batch, other)
    )
    assert first.bert.encoder.layer[0].attention.self.query.out_features == 16
    assert error(first, second, batch) < 1e-4 * error(first, model, batch)


def test_a_layer_outside_the_graph_is_pruned_by_magnitude_and_the_plan_says_so():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(conv(4, 8)), nn.ReLU(), head(8))
    schedule = {"policies": [{"prune": {"sparsity": 0.5} | ONE_SHOT}]}
    scheduler = compress.Scheduler(model, schedule, epochs=0, steps_per_epoch=1, data=[smooth_images()])
    assert "by magnitude" in str(scheduler) and scheduler.sparsity == pytest.approx(0.5)


def test_a_recipe_starts_a_ramp_with_it(no_page):
    ramp = {"prune": {"initial_sparsity": 0.5, "sparsity": 0.8, "ramp": "cubic"}, "end": 3}
    report = compress.run(tiny_recipe({"prune": {"sparsity": 0.5, "scope": "global"} | ONE_SHOT}, ramp), out="run")
    assert report["compressed"]["sparsity"] >= 0.799


def test_overrides_give_layers_their_own_shares_in_one_pass():
    model, x = (
        nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2)),
        torch.randn(99, 6),
    )
    keys = {"pattern": "filter", "sparsity": 0.25, "refit": True, "data": [x]}
    with pytest.raises(compress.InputError, match="would do nothing"):
        compress.prune(model, targets=["0"], overrides=[{"targets": ["2"], "sparsity": 0.5}], **keys)
    compress.thin(compress.prune(model, overrides=[{"targets": ["2"], "sparsity": 0.5}], **keys), x)
    assert [len(model[index].weight) for index in (0, 2)] == [12, 8]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_refitting_takes_any_dtype_and_code_that_overwrites_activations(dtype):
    model = Net(lambda m, x: m.b(m.a(x).relu().mul_(2)), a=nn.Linear(4, 16), b=nn.Linear(16, 3)).to(dtype)
    before = copy.deepcopy(model)
    x = torch.randn(256, 4).to(dtype)
    compress.prune(model, data=[x], sparsity=0.5, criterion="reconstruction", refit=True, targets="b")
    assert (model.b.weight == 0).sum() == 24 and model.b.weight.dtype == dtype
    assert (model(x) - before(x)).norm() < 0.3 * before(x).norm()


class LinearAlgebraOfMps(TorchDispatchMode):
    """Refuses the linear algebra for which torch 2.10 has no MPS kernel."""

    AVAILABLE = ("linalg_cholesky_ex", "linalg_solve_triangular", "_linalg_solve_ex", "_linalg_check_errors")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if re.search("linalg|cholesky|svd|triangular_solve", name) and name not in (
            *self.AVAILABLE,
            "linalg_vector_norm",
        ):
            raise NotImplementedError(f"The operator 'aten::{name}' is not currently implemented for the MPS device.")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("pattern", ["element", "filter"])
def test_refitting_and_rounding_need_no_linear_algebra_that_mps_lacks(pattern):
    x = torch.randn(64, 3, 8, 8)
    expected = enliven(nn.Sequential(unit(3, 8), unit(8, 8, groups=2), head(8)), x)
    actual = copy.deepcopy(expected)
    compress.prune(expected, x[:2], data=[x], pattern=pattern, sparsity=0.5, **ONE_SHOT)
    with LinearAlgebraOfMps():
        compress.prune(actual, x[:2], data=[x], pattern=pattern, sparsity=0.5, **ONE_SHOT)
        torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=1e-3, rtol=1e-3)
        compress.quantize(actual, [x])
    assert difference(actual, expected, x) < 0.05
