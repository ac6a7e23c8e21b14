import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import compress
from compress.core import devices
from compress.core.rates import ramp_value
from compress.pruning.selection import keep_flags
from tests.helpers import fit, head, images, mlp, same_state, tiny_recipe, train_with, unit, zeros

X = torch.randn(16, 10)


def scheduled(model, optimizer, *policies, epochs=4, steps=5, **options):
    return compress.Scheduler(
        model, {"policies": list(policies)}, optimizer, epochs=epochs, steps_per_epoch=steps, **options
    )


@pytest.mark.parametrize(
    "make", [lambda p: torch.optim.SGD(p, 0.05, 0.9, weight_decay=0.01), lambda p: torch.optim.AdamW(p, 0.01)]
)
def test_pruned_weights_are_exactly_zero_after_every_step_also_after_the_end(make):
    model = mlp()
    optimizer = make(model.parameters())
    scheduler = scheduled(model, optimizer, {"prune": {"sparsity": 0.5}, "start": 1, "end": 2})
    train_with(scheduler, model, optimizer, 5, X)
    pruned = model[0].weight == 0
    for _ in range(15):
        train_with(scheduler, model, optimizer, 1, X)
        assert torch.equal(model[0].weight == 0, pruned) and pruned.sum() == 100


def test_a_single_prune_holds_through_any_optimizer_and_through_copies():
    model = copy.deepcopy(compress.prune(mlp(), sparsity=0.7))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    model(X).sum().backward()
    optimizer.step()
    assert zeros(model) == {"0.weight": 140, "2.weight": 70}


def test_of_a_hundred_equal_weights_exactly_the_first_fifty_go():
    layer = nn.Linear(10, 10)
    nn.init.ones_(layer.weight)
    assert compress.prune(layer, sparsity=0.5).weight.flatten().tolist() == [0] * 50 + [1] * 50


def test_a_count_of_zero_is_a_no_op():
    model = nn.Sequential(unit(3, 3), head(3))
    before = copy.deepcopy(model.state_dict())
    compress.prune(model, images(), pattern="filter", sparsity=0.1)
    scheduled(model, None, {"prune": {"sparsity": 0.9, "ramp": "cubic"}})
    assert same_state(model.state_dict(), before)


@pytest.mark.parametrize("on_host", [True, False])
@given(st.lists(st.lists(st.integers(0, 5), min_size=12, max_size=12), min_size=1, max_size=3), st.integers(0, 12))
def test_selection_equals_a_stable_sort(on_host, rows, drop):
    scores = torch.tensor(rows, dtype=torch.float32)
    expected = torch.ones_like(scores, dtype=torch.bool).scatter(1, scores.argsort(dim=1, stable=True)[:, :drop], False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "reads_are_free", lambda _: on_host)
        assert torch.equal(keep_flags(scores, drop), expected)


def test_ramps_follow_their_formulas():
    assert [ramp_value("cubic", 0.05, 0.8, t / 4) for t in range(5)] == pytest.approx(
        [0.05, 0.48359375, 0.70625, 0.78828125, 0.8]
    )
    assert (ramp_value("linear", 0.2, 0.8, 0.5), ramp_value("one_shot", 0, 0.8, 0)) == (0.5, 0.8)


@pytest.mark.parametrize(
    "timing", [{}, {"every": "7 steps"}, {"start": 0.5, "end": "70%", "every": 1}, {"start": "19 steps"}]
)
@pytest.mark.parametrize("scope", ["layer", "global"])
def test_a_ramp_reaches_its_target_exactly(timing, scope):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scheduler = scheduled(model, optimizer, {"prune": {"sparsity": 0.9, "ramp": "cubic", "scope": scope}, **timing})
    train_with(scheduler, model, optimizer, 20, X)
    assert sum(zeros(model).values()) == 270 and scheduler.sparsity == pytest.approx(0.9)


def test_a_ramp_under_accumulation_reaches_its_target():
    trainer = fit(tiny_recipe({"prune": {"sparsity": 0.75, "ramp": "linear"}}, train={"accumulate": 4}))
    assert zeros(trainer.model)["fc1.weight"] == 1536


def test_thresholds_compare_with_a_constant_or_the_deviation():
    weight = mlp()[0].weight.detach()
    for keys, limit in (({"threshold": 0.1}, 0.1), ({"threshold_std": 0.8}, 0.8 * weight.std())):
        layer = nn.Linear(10, 20)
        layer.weight.data = weight.clone()
        assert torch.equal(compress.prune(layer, **keys).weight, weight * (weight.abs() > limit))


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile, nn.DataParallel])
def test_wrappers_never_change_names(wrap):
    model = compress.models.build("lenet5")
    compress.prune(wrap(model), sparsity=0.5, targets=["conv*"], exclude="conv1.weight")
    assert zeros(model) == {"conv1.weight": 0, "conv2.weight": 12500, "fc1.weight": 0, "fc2.weight": 0}
    with pytest.raises(compress.InputError, match=r"'conv22' matches no weight\. Did you mean 'conv2'"):
        compress.prune(wrap(model), sparsity=0.5, targets=["conv1", "conv22"])


def test_recurrent_and_embedding_weights_are_pruned_by_name():
    model = nn.ModuleDict({"embed": nn.Embedding(10, 4), "rnn": nn.LSTM(4, 5), "out": nn.Linear(5, 2)})
    compress.prune(model, sparsity=0.5, targets=["embed", "rnn.weight_hh*"])
    assert [
        int((weight == 0).sum()) for weight in (model.embed.weight, model.rnn.weight_hh_l0, model.rnn.weight_ih_l0)
    ] == [20, 50, 0]


def test_global_ranking_leaves_a_minimum_and_reports_an_unreachable_target():
    model = mlp()
    model[2].weight.data *= 1e-6
    assert zeros(compress.prune(model, sparsity=0.8, scope="global", min_keep=0.1)) == {"0.weight": 150, "2.weight": 90}
    for pattern in ("element", "filter"):
        with pytest.raises(compress.InputError, match="unreachable"):
            compress.prune(mlp(), X, pattern=pattern, sparsity=0.8, scope="global", min_keep=0.5)


def test_tied_weights_are_masked_once_and_counted_once():
    model = nn.Sequential(nn.Linear(10, 10), nn.Linear(10, 10), nn.Linear(10, 10))
    model[1].weight = model[0].weight
    scheduler = scheduled(model, None, {"prune": {"sparsity": 0.5, "targets": 1}})
    assert model[1].weight is model[0].weight and scheduler.sparsity == 0.25


def test_a_step_that_the_scaler_skips_loses_no_update():
    model = mlp()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
    scheduler = scheduled(model, optimizer, {"prune": {"sparsity": 0.5, "ramp": "linear"}}, epochs=1, steps=3)
    for factor in (1, torch.inf, torch.inf):
        optimizer.zero_grad()
        scaler.scale(model(X).mean() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    assert zeros(model) == {"0.weight": 100, "2.weight": 50}


def test_looking_at_a_model_in_mid_run_changes_nothing():
    model, x = nn.Sequential(unit(3, 8), nn.Dropout(), unit(8, 8), head(8)).train(), images()
    model[2][1].eval()
    data = [(x, torch.zeros(4, dtype=torch.long))]
    state, random, modes = (
        copy.deepcopy(model.state_dict()),
        torch.get_rng_state(),
        [m.training for m in model.modules()],
    )
    for criterion in ("taylor", "apoz"):
        compress.prune(model, x, pattern="filter", sparsity=0.01, criterion=criterion, data=data, loss=F.cross_entropy)
    compress.export(model, x, "model.onnx")
    assert same_state(model.state_dict(), state) and torch.equal(torch.get_rng_state(), random)
    assert [module.training for module in model.modules()] == modes and model[0][0].weight.grad is None


def test_a_users_loop_resumes_from_the_schedulers_state():
    def begin():
        torch.manual_seed(1)
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        policies = [
            {"prune": {"pattern": "filter", "sparsity": 0.5}},
            {"thin": {}, "start": 1},
            {"prune": {"sparsity": 0.5, "ramp": "cubic"}, "start": 1},
        ]
        return scheduled(model, optimizer, *policies, example=X), model, optimizer

    whole, first, second = begin(), begin(), begin()
    train_with(*whole, 20, X)
    train_with(*first, 9, X)
    torch.save([part.state_dict() for part in first], "state.pt")
    for part, state in zip(second, torch.load("state.pt", weights_only=True), strict=True):
        part.load_state_dict(state)
    train_with(*second, 11, X)
    assert same_state(second[1].state_dict(), whole[1].state_dict())


def test_forgetting_the_loss_hook_is_an_error():
    scheduler = scheduled(mlp(), None, {"regularize": {"strength": 0.1}})
    with pytest.raises(compress.InputError, match=r"scheduler.loss"):
        scheduler.step()
