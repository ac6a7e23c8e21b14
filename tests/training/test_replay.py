"""Replayed steps against eager ones. Without a GPU, the list of recorded ATen calls stands in for the CUDA graph."""

import copy
import random
from itertools import islice

import pytest
import torch
from torch import nn

import compress
from benchmarks.gpu_check import shortened
from benchmarks.launches import QAT, classifier, computing, one_step, rehearsing_cuda, with_graphs
from compress.core.inputs import tensors_in
from compress.core.modules import relative_error
from compress.training.recording import Recording
from tests.helpers import ROOT, same_state, tiny_recipe, trainer_for
from tests.texts import save_bert, write_reviews

AGP = {"prune": {"sparsity": 0.8, "ramp": "cubic"}, "every": "1 steps"}
TRAINING_RECIPES = [path for path in sorted(ROOT.glob("recipes/*.yaml")) if "{epochs: 0}" not in path.read_text()]


@pytest.fixture(autouse=True)
def _as_on_cuda():
    with rehearsing_cuda():
        yield


def state(trainer):
    """Weights, masks, the optimizer, the average, the tracker's entries with their weights, and the losses."""
    content = trainer.checkpoint_content()
    entries = [entry._asdict() for entry in trainer.checkpointer.tracker.ranked() + trainer.checkpointer.tracker.front]
    return tensors_in(content), entries, trainer.losses.mean()


def same(first, second):
    return first[1:] == second[1:] and len(first[0]) == len(second[0]) and all(map(torch.equal, first[0], second[0]))


def trained(recipe, replay, alter=lambda trainer: None):
    trainer = trainer_for(with_graphs(recipe))
    alter(trainer)
    random.seed(0)
    torch.manual_seed(0)
    if replay:
        list(trainer.steps())
    else:
        with trainer.step.replayer.paused():
            list(trainer.steps())
    return trainer, state(trainer)


def siren(*policies, **train):
    train = {"epochs": 64, "lr_schedule": {"name": "linear", "warmup": 5}, "cuda_graph": "auto"} | train
    return tiny_recipe(*policies, task="siren", data={"batch_size": None}, train=train)


def pruning(**keys):
    return {"prune": {"ramp": "cubic"} | keys, "every": 1}


RECIPES = {
    "tracker": siren(AGP),
    "floor": siren(pruning(sparsity=0.7, scope="global"), {"regularize": {}}) | {"track": {"floor": 12}},
    "2:4": siren(pruning(pattern="2:4"), optimizer={"name": "adamw"}, clip_grad_norm=0.01),
    "threshold": siren(pruning(threshold_std=1), optimizer={"name": "muon", "weight_decay": 0.1}, ema=0.95),
    "blocks": siren(pruning(sparsity=0.5, pattern="block", block=[2, 2]), accumulate=2, precision="bf16"),
    "fp16": siren(pruning(threshold=0.02), precision="fp16", activation_checkpointing=["layers"]),
    "taylor": siren(pruning(sparsity=0.5, criterion="taylor") | {"every": 16}),
}


def check_replay(recipe, steps):
    (trainer, replayed), (_, eager) = (trained(recipe, replay) for replay in (True, False))
    assert trainer.step.obstacle is None and trainer.progress["replayed_steps"] >= steps
    assert same(replayed, eager)
    return trainer


@pytest.mark.parametrize("name", RECIPES)
def test_replayed_steps_equal_eager_ones_bit_for_bit(name):
    check_replay(RECIPES[name], 50)


@pytest.mark.parametrize("path", TRAINING_RECIPES, ids=lambda path: path.stem)
@pytest.mark.long
def test_each_shipped_recipes_policies_replay_bit_for_bit(path):
    """With a varying rate, a ramp and an average, and for images with augmentation."""
    if "transformers/" in path.read_text():
        pytest.importorskip("transformers")
    recipe = shortened(path, 4, 12 if path.stem in ("combined", "distilbert") else 9) | {"device": "cpu"}
    recipe["train"] |= {"lr_schedule": "one_cycle", "ema": 0.9, "validate_every": 4}
    recipe["schedule"]["policies"].append(pruning(sparsity=0.3) | {"every": "2 steps"})
    if recipe["model"]["name"] == "lenet5":
        recipe["model"]["args"] = {"widths": [5, 11, 16]}
    if recipe["data"]["name"] not in ("table", "image"):
        recipe["data"] |= {"crop": 2, "flip": True} | ({"size": 16} if path.stem == "segmentation" else {})
    check_replay(recipe, 50)


@pytest.mark.parametrize(
    "recipe",
    [
        tiny_recipe({"distill": {}}, pretrain={}, train={"epochs": 6}),
        tiny_recipe({"distill": {"features": [{"student": "conv2"}]}}, pretrain={}),
        tiny_recipe({"quantize": {"method": "qat", "ranges": "tracked"}}, data={"batch_size": 16}),
        tiny_recipe(data={"batch_size": 40}, train={"epochs": 5}),
        classifier("resnet20_cifar", QAT, batch=2, size=8, epochs=1),
    ],
    ids=["teacher cache", "features", "tracked ranges", "short batch", "batch norm"],
)
def test_other_steps_replay_bit_for_bit(recipe):
    check_replay(recipe | {"device": "cpu"}, 4)


def test_text_is_padded_to_a_few_lengths_and_replayed():
    pytest.importorskip("transformers")
    save_bert("bert")
    write_reviews("reviews.csv")
    data = {"name": "table", "path": "reviews.csv", "inputs": ["sentence"], "target": "label", "batch_size": 4}
    model = {"name": "transformers/bert", "weights": "pretrained"}
    trainer = check_replay({"device": "cpu", "model": model, "data": data, "train": {"epochs": 2}}, 20)
    assert len(trainer.step.replayer.graphs) == 2


def test_a_run_that_is_resumed_replays_to_the_same_end():
    recipe = siren(AGP, {"quantize": {"method": "qat"}, "start": 4}, epochs=30, ema=0.9, validate_every=10)
    first, second = trainer_for(recipe), trainer_for(recipe)
    steps = first.steps()
    list(islice(steps, 12))
    second.resume_from(copy.deepcopy(first.checkpoint_content()))
    list(steps), list(second.steps())
    assert same_state(first.model.state_dict(), second.model.state_dict())
    assert 10 < second.progress["replayed_steps"] < first.progress["replayed_steps"]


@pytest.mark.parametrize(
    "recipe", [siren(AGP), tiny_recipe(AGP, {"distill": {}}, data={"crop": 2, "batch_size": 8}, pretrain={})]
)
def test_the_host_issues_at_most_five_operators_a_replayed_step(recipe):
    operators = one_step(recipe, "auto")
    assert "graph" in operators and len(operators) <= 5


def test_a_qat_step_of_resnet_20_has_few_operators():
    assert computing(one_step(classifier("resnet20_cifar", QAT, batch=2, size=8), False)) <= 460


def test_numbers_on_the_device_train_as_pythons_do():
    recipe = siren(AGP, epochs=12, optimizer={"name": "muon", "weight_decay": 0.1}, ema=0.9)
    replayed, plain = trained(recipe, True)[0], trainer_for(recipe | {"train": recipe["train"] | {"cuda_graph": False}})
    list(plain.steps())
    assert replayed.replays()["replayed"] and plain.replays()["not_replayed_because"] == "train.cuda_graph is false"
    averages = [list(trainer.step.average.averages.values()) for trainer in (replayed, plain)]
    assert relative_error(*averages) < 1e-4


def with_a_python_float(trainer):
    """The moving average takes its weight from the host, where it stays the same until the graph is captured."""
    average = trainer.step.average
    update = average.update
    average.update = lambda _: update(0.5 if average.updates < 10 else 0.1)


def test_a_python_float_in_the_step_shows_as_a_difference():
    recipe = siren(epochs=16, ema=0.9)
    assert not same(*(trained(recipe, replay, with_a_python_float)[1] for replay in (True, False)))


def counts_in_an_attribute(module, x, memory):
    module.calls = getattr(module, "calls", 0) + 1
    return x * (1 if module.calls < 6 else 2)


def counts_in_a_list(module, x, memory):
    memory.append(None)
    return x / len(memory)


def replaces_a_tensor(module, x, memory):
    memory[:] = [sum(memory, x.detach()) / 2]
    return x + memory[0]


def computes_behind_torchs_back(module, x, memory):
    y = torch.zeros_like(x)
    y.numpy()[...] = x.detach().numpy()
    return x + y


@pytest.mark.parametrize(
    ("quirk", "reason"),
    [
        (lambda module, x, memory: x if x.sum() > 0 else -x, "reads a tensor's value"),
        (lambda module, x, memory: x + x[x > 0].sum(), "reads a tensor's value"),
        (lambda module, x, memory: x if random.random() < 0.9 else -x, "Python's random state"),
        (lambda module, x, memory: x + torch.rand((), generator=torch.Generator().manual_seed(0)), "generator"),
        (counts_in_an_attribute, "changes model.output.calls"),
        (counts_in_a_list, "a Python value changes the call of aten.div"),
        (replaces_a_tensor, "not changed in place"),
        (computes_behind_torchs_back, "first replay differed"),
        (lambda module, x, memory: nn.functional.dropout(x) * torch.tensor([1.0, 2.0, 3.0]), None),
    ],
)
def test_a_model_that_cannot_be_replayed_trains_eagerly_and_says_why(quirk, reason):
    def alter(trainer):
        memory = []
        trainer.model.output.register_forward_hook(lambda module, _, x: quirk(module, x, memory))

    (trainer, actual), (_, expected) = (trained(siren(epochs=8), replay, alter) for replay in (True, False))
    said = trainer.replays()
    assert same(actual, expected) and said["replayed"] == (reason is None)
    assert reason in said["not_replayed_because"] if reason else said["not_replayed_because"] is None


def test_a_capture_that_fails_halfway_loses_nothing(monkeypatch, caplog):
    replay = Recording.replay

    def failing(recording):
        replay(recording)
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(Recording, "replay", failing)
    assert same(*(trained(siren(epochs=8, cuda_graph=True), replay)[1] for replay in (True, False)))
    assert caplog.text.count("Steps run eagerly, as the capture failed: operation not permitted") == 1


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        (siren(optimizer={"name": "rmsprop"}), "fused"),
        (siren(lr_schedule={"name": "plateau", "patience": 2}), "plateau"),
        (siren({"penalize": {"tensors": {"output.weight": 1e-4}}}), "Penalty"),
    ],
)
def test_settings_that_need_the_host_are_named(recipe, reason):
    assert reason in trainer_for(recipe).replays()["not_replayed_because"]


def test_the_report_says_whether_steps_were_replayed(no_page):
    training = compress.run(siren(epochs=10), out="run")["training"]
    assert (training["replayed"], training["replayed_steps"], training["not_replayed_because"]) == (True, 6, None)


@pytest.mark.parametrize(
    ("call", "is_obstacle"),
    [
        (lambda there, here: there * here.sqrt(), False),
        (lambda there, here: there.copy_(here), True),
        (lambda there, here: here.to(there.device), True),
        (lambda there, here: there * here.add_(1), True),
        (lambda there, here: there * torch.rand(()), True),
    ],
)
def test_work_on_the_host_that_a_graph_would_skip_is_noticed(call, is_obstacle):
    there, here = torch.ones(2, device="meta"), torch.ones(())
    with Recording(there.device) as recording:
        call(there, here)
    assert bool(recording.obstacle) == is_obstacle
