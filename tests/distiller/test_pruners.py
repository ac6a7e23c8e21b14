import copy
import logging

import pytest
import torch
from torch import nn

import compress
from compress.distiller import DistillationLossWeights, KnowledgeDistillationPolicy
from compress.errors import InputError
from tests.distiller.loops import Loop, merged, ranked, schedule, thinner
from tests.helpers import enliven

IMAGES = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
AGP = {"class": "AutomatedGradualPruner", "initial_sparsity": 0.05, "final_sparsity": 0.8, "weights": "module.weight"}
HALF = {"class": "SparsityLevelParameterPruner", "levels": {"weight": 0.5}}


def cnn(*middle):
    first = (nn.Conv2d(3, 8, 3, 4), nn.BatchNorm2d(8), nn.ReLU(), *middle)
    return nn.Sequential(*first, nn.Conv2d(8, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 3))


def ruler():
    """Weights of 0.01, 0.02, ... 1."""
    layer = nn.Linear(10, 10)
    layer.weight.data = torch.arange(1.0, 101).view(10, 10) / 100
    return layer


def dead(weight):
    return weight.flatten(1).eq(0).all(1)


def test_agp_follows_the_formula_and_ties_do_not_overshoot():
    layer = nn.Linear(100, 10)
    nn.init.ones_(layer.weight)
    loop = Loop(nn.DataParallel(layer), schedule("pruner", AGP, starting_epoch=0, ending_epoch=10, frequency=2))
    loop.scheduler.on_epoch_begin(0)
    assert layer.weight.all() and (loop.scheduler.zeros_mask_dict["module.weight"].mask == 0).sum() == 50
    assert loop.scheduler.zeros_mask_dict["module.bias"].mask is None
    assert [loop.epoch(epoch).zeros("module.weight") for epoch in range(0, 12, 2)] == [50, 483, 706, 788, 800, 800]
    assert loop.epoch(20, torch.randn(4, 100)).zeros("module.weight") == 800


def test_a_clipped_ramp_keeps_its_span(caplog):
    layer = nn.Linear(100, 10)
    source = schedule("pruner", AGP, starting_epoch=0, ending_epoch=10, frequency=2)
    scheduler = compress.Scheduler(layer, source, epochs=4, steps_per_epoch=2)
    for _ in range(8):
        scheduler.step()
    assert (layer.weight == 0).sum() == 483 and "clipped" in caplog.text


@pytest.mark.parametrize(
    ("instance", "counts"),
    [
        ({"class": "MagnitudeParameterPruner", "thresholds": {"*": 0, "weight": 0.255}}, [25] * 4),
        ({"class": "SensitivityPruner", "sensitivities": {"weight": 1}}, [29] * 4),
        (
            {"class": "BaiduRNNPruner", "q": 0.515, "ramp_epoch_offset": 2, "ramp_slope_mult": 2, "weights": "weight"},
            [10, 20, 51, 72],
        ),
        (
            {
                "class": "SplicingPruner",
                "sensitivities": {"weight": 1},
                "low_thresh_mult": 0.5,
                "hi_thresh_mult": 1,
                "sensitivity_multiplier": 1,
            },
            [39, 54, 68, 83],
        ),
        (
            {
                "class": "StructureParameterPruner",
                "reg_regims": {"weight": [0.26, "Rows"]},
                "threshold_criteria": "Max",
            },
            [20] * 4,
        ),
        (ranked("weight", 0.39, "Rows", "L2RankedStructureParameterPruner", group_size=2), [20] * 4),
    ],
)
def test_thresholds(instance, counts):
    loop = Loop(ruler(), schedule("pruner", instance))
    assert [loop.epoch(epoch).zeros("weight") for epoch in range(4)] == counts


def test_blocks_lie_along_the_inputs():
    model = cnn()
    Loop(model, schedule("pruner", ranked("3.weight", 0.5, "Blocks", kwargs={"block_shape": [1, 4, 1, 1]}))).epoch(0)
    per_block = (model[3].weight == 0).view(16, 4, 9).sum(1)
    assert sorted(per_block.flatten().tolist()) == [0] * 72 + [4] * 72


def test_masks_spread_only_from_a_leader():
    model = cnn()
    Loop(model, schedule("pruner", ranked("0.weight"))).epoch(0)
    assert dead(model[0].weight).sum() == 4 and model[3].weight.all()
    Loop(model, schedule("pruner", ranked(["0.weight", "3.weight"], group_dependency="Leader"))).epoch(0)
    assert torch.equal(dead(model[0].weight), dead(model[3].weight))


@pytest.mark.parametrize("kind", ["ActivationAPoZ", "ActivationMean"])
def test_the_least_active_filters_go(kind):
    model = cnn()
    model[1].bias.data[[1, 6]] = -50
    loop = Loop(model, schedule("pruner", ranked("0.weight", 0.25, kind=f"{kind}RankedFilterPruner")))
    with pytest.raises(InputError, match="no activation statistics"):
        loop.epoch(0)
    model.eval()(IMAGES)
    loop.epoch(0)
    assert dead(model[0].weight).nonzero().flatten().tolist() == [1, 6]


def test_gradient_ranking_waits_for_a_gradient():
    model = cnn()
    loop = Loop(model, schedule("pruner", ranked("3.weight", kind="GradientRankedFilterPruner")))
    assert loop.epoch(0, IMAGES).zeros("3.weight") == 0
    scores = (model[3].weight * model[3].weight.grad).flatten(1).sum(1)
    loop.epoch(1)
    assert scores[dead(model[3].weight)].max() <= scores[~dead(model[3].weight)].min()


def test_dropped_filters_are_scaled_and_come_back():
    flags = ("discard_masks_at_minibatch_end", "use_double_copies", "mask_on_forward_only", "mask_gradients")
    model = cnn()
    before, seen = model[0].weight.detach().clone(), []
    model[0].register_forward_pre_hook(lambda layer, _: seen.append(layer.weight.detach().clone()))
    args = dict.fromkeys(flags, True) | {"mini_batch_pruning_frequency": 2}
    Loop(model, schedule("pruner", ranked("0.weight", kind="BernoulliFilterPruner"), args), lr=0).epoch(0, IMAGES, 3)
    kept = ~dead(seen[0])
    assert [bool(dead(weight).any()) for weight in seen] == [True, False, True]
    assert torch.allclose(seen[0][kept], before[kept] * 8 / kept.sum()) and torch.equal(model[0].weight, before)


@pytest.mark.parametrize(("keep", "zeros"), [(False, 0), (True, 50)])
def test_forward_only_weights_regrow_unless_kept(keep, zeros):
    loop = Loop(ruler(), schedule("pruner", HALF, {"mask_on_forward_only": True, "keep_mask": keep}, epochs=[0, 1]))
    assert [loop.epoch(epoch, torch.randn(4, 10)).zeros("weight") for epoch in range(3)] == [0, zeros, zeros]


def test_skipping_the_first_minibatch_and_replacing_levels():
    source = schedule("pruner", HALF, {"skip_first_minibatch": True, "levels": {"weight": 0.2}})
    assert [Loop(ruler(), source).epoch(0, steps=steps).zeros("weight") for steps in (1, 2)] == [0, 20]


def test_fold_batchnorm_ranks_by_the_folded_weights():
    model = cnn()
    model[1].weight.data[5] = 1e-4
    Loop(model, schedule("pruner", ranked("0.weight", 0.125), {"fold_batchnorm": True})).epoch(0)
    assert dead(model[0].weight)[5]


@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.parametrize("side", ["filters", "channels"])
def test_thinning_keeps_the_outputs(side, depthwise):
    model = cnn(*([nn.Conv2d(8, 8, 3, groups=8), nn.BatchNorm2d(8), nn.ReLU()] if depthwise else []))
    enliven(model, IMAGES)
    pruner = ranked("0.weight") if side == "filters" else ranked(f"{3 + 3 * depthwise}.weight", group="Channels")
    loop = Loop(model, merged(schedule("pruner", pruner, epochs=[0]), thinner(f"remove_{side}"))).epoch(0, IMAGES)
    before = model.eval()(IMAGES)
    loop.epoch(1)
    assert model[0].out_channels == 4 and torch.allclose(model(IMAGES), before, atol=1e-5)
    assert len(loop.epoch(2, IMAGES).optimizer.state[model[0].weight]["momentum_buffer"]) == 4


def test_data_parallel_inside_the_model_and_resuming_after_thinning():
    source = merged(schedule("pruner", ranked("0.module.0.weight"), epochs=[0]), thinner())
    first, second = (Loop(nn.Sequential(nn.DataParallel(cnn()), nn.Linear(3, 2)), source) for _ in range(2))
    first.epoch(0, IMAGES).epoch(1, IMAGES)
    second.scheduler.load_state_dict(first.scheduler.state_dict())
    second.model.load_state_dict(first.model.state_dict())
    assert second.model[0].module[0].out_channels == 4 and torch.equal(second.model(IMAGES), first.model(IMAGES))


@pytest.mark.parametrize(
    ("kind", "regime", "term"),
    [
        ("L1", 0.5, lambda w: w.abs().sum()),
        ("GroupLasso", [0.5, "2D"], lambda w: w.flatten(2).norm(dim=2).sum()),
        ("GroupLasso", [0.5, "3D"], lambda w: w.flatten(1).norm(dim=1).sum()),
        ("GroupLasso", [0.5, "4D+Channels"], lambda w: w.norm() + w.transpose(0, 1).flatten(1).norm(dim=1).sum()),
        ("GroupVariance", [0.5, "Channels"], lambda w: 1 / w.transpose(0, 1).flatten(1).norm(dim=1).var()),
    ],
)
def test_penalties(kind, regime, term):
    model = cnn()
    loop = Loop(model, schedule("regularizer", {"class": f"{kind}Regularizer", "reg_regims": {"3.weight": regime}}))
    total, [(_, value)] = loop.scheduler.before_backward_pass(0, 0, 1, torch.ones(()), return_loss_components=True)
    assert torch.allclose(value, 0.5 * term(model[3].weight), rtol=1e-4) and total == 1 + value
    assert loop.scheduler.before_backward_pass(4, 0, 1, torch.ones(())) == 1


@pytest.mark.parametrize(("keep", "zeros"), [(False, 0), (True, 30)])
def test_a_regularizer_zeroes_small_groups(keep, zeros):
    lasso = {
        "class": "GroupLassoRegularizer",
        "reg_regims": {"weight": [0.26, "Rows"]},
        "threshold_criteria": "Mean_Abs",
    }
    loop = Loop(ruler(), schedule("regularizer", lasso, {"keep_mask": keep}, epochs=[0]))
    assert (loop.epoch(0).zeros("weight"), loop.epoch(1, torch.randn(4, 10)).zeros("weight")) == (30, zeros)


@pytest.mark.parametrize(
    ("instance", "rates"),
    [
        ({"class": "PolynomialLR", "T_max": 4, "power": 2}, [0.1, 0.025, 0.00625, 0.00625]),
        ({"class": "CosineAnnealingLR", "T_max": 4}, [0.1, 0.05, 0.01464466, 0.01464466]),
        ({"class": "ReduceLROnPlateau", "mode": "max", "patience": 0}, [0.1, 0.1, 0.01, 0.01]),
    ],
)
def test_rates_go_by_the_absolute_epoch(instance, rates):
    loop = Loop(ruler(), schedule("lr_scheduler", instance, starting_epoch=1, ending_epoch=3, frequency=1))
    assert [loop.epoch(epoch, metrics={"min": -epoch, "max": -epoch}).lr for epoch in range(4)] == pytest.approx(rates)


def test_a_plateau_in_our_own_loop():
    layer = ruler()
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    source = schedule("lr_scheduler", {"class": "ReduceLROnPlateau", "patience": 0})
    scheduler = compress.Scheduler(layer, source, optimizer, epochs=4, steps_per_epoch=1)
    for loss in (2, 1, 3):
        scheduler.step()
        scheduler.observe(loss)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01)


def test_distillation():
    student, teacher = cnn(), cnn()
    untouched, scheduler = copy.deepcopy(teacher).eval(), compress.distiller.CompressionScheduler(student)
    lesson = KnowledgeDistillationPolicy(student, teacher, 2, DistillationLossWeights(0.7, 0.4, 0))
    scheduler.add_policy(lesson, starting_epoch=0, ending_epoch=1)
    scheduler.on_epoch_begin(0)
    ours, theirs = (lesson.forward(IMAGES) / 2).log_softmax(1), (untouched(IMAGES) / 2).log_softmax(1)
    divergence = (theirs.exp() * (theirs - ours)).sum(1).mean()
    assert torch.allclose(scheduler.before_backward_pass(0, 0, 1, torch.ones(())), 0.4 + 0.7 * 4 * divergence)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (schedule("pruner", AGP | {"weights": ["module.wieght"]}), "'wieght' matches no parameter"),
        (schedule("pruner", AGP | {"sparsity": 1}), "pruners.it.sparsity: unknown argument"),
        (schedule("pruner", AGP | {"class": "AutomatedGradualPrunner"}), "Did you mean 'AutomatedGradualPruner'"),
        (schedule("pruner", AGP | {"final_sparsity": 80}), "between 0 and 1"),
        (schedule("pruner", AGP, epochs=[0, 1]), "a ramp needs a start"),
        (schedule("pruner", AGP, starting_epoch=0, ending_epoch=2, frequency=2), "at least two epochs"),
        (schedule("pruner", AGP, starting_epoch=0, ending_epoch=2), "frequency: this key is required"),
        (schedule("pruner", AGP, {"mask_gradients": True}), "forward pass only"),
        (schedule("pruner", AGP) | {"pruners": {"other": AGP}}, "`pruners` has no 'it'"),
        (schedule("pruner", {"class": "FMReconstructionChannelPruner"}), "FMReconstructionChannelPruner is not"),
        (schedule("quantizer", {"class": "NCFQuantAwareTrainQuantizer"}), "NCFQuantAwareTrainQuantizer is not"),
        (schedule("quantizer", {"class": "WRPNQuantizer", "overrides": {"fc": {}}}), "'fc' matches no module"),
        (schedule("quantizer", {"class": "WRPNQuantizer", "overrides": {".*": {"wts": 2}}}), "wts: unknown argument"),
        (schedule("lr_scheduler", {"class": "CosineAnnealingLR", "T": 1}), "can't be built"),
    ],
)
def test_mistakes_are_named(source, message):
    with pytest.raises(InputError, match=message):
        Loop(ruler(), source)


def test_oddities_load_with_a_warning(caplog, tmp_path):
    (tmp_path / "odd.yaml").write_text(
        "pruners:\n  it:\n    class: SparsityLevelParameterPruner\n    levels: {weight: 0.1, weight: 0.3}\n"
        "lr_schedulers: {spare: {class: StepLR, step_size: 2}}\n"
        "policies: [{pruner: {instance_name: it, args: {colour: red}}, epochs: [0]}]\n"
    )
    with caplog.at_level(logging.WARNING):
        assert Loop(ruler(), "odd.yaml").epoch(0).zeros("weight") == 30
    assert all(word in caplog.text for word in ("duplicate key", "spare", "colour"))
