import copy
import traceback
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import compress
from compress.config.times import Timeline
from compress.config.training import LrScheduleSettings, TrackSettings, TrainSettings
from compress.core import devices
from compress.core.inputs import tensors_in
from compress.core.modules import predict
from compress.core.rates import LearningRate
from compress.core.samples import Samples
from compress.pruning.weight_pruner import WeightPruner
from compress.scheduling.scheduler import PolicyScheduler
from compress.tasks.task import Task
from compress.training import checkpoint
from compress.training.layout import checkpoint_activations, use_channels_last
from compress.training.loop import Trainer
from compress.training.metrics_log import MetricsLog
from compress.training.step import Step
from tests.helpers import (
    Net,
    conv,
    difference,
    fit,
    head,
    images,
    same_state,
    small_cnn,
    tiny_recipe,
    train_only,
    trainer_for,
    zeros,
)
from tests.texts import save_bert, write_reviews

AGP = {"prune": {"sparsity": 0.8, "ramp": "cubic"}, "every": "1 steps"}


def whole_image(*policies, **train):
    return tiny_recipe(*policies, task="siren", data={"batch_size": None}, train={"epochs": 60} | train)


class HostReads(TorchDispatchMode):
    """Counts the operations that make a GPU's host wait: scalar reads, and results whose shape depends on data."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        by_mask = "index" in func.__name__ and any(t.dtype == torch.bool for t in tensors_in(args[1:2]))
        if by_mask or func.__name__.split(".")[0] in (
            "_local_scalar_dense",
            "nonzero",
            "masked_select",
            "_unique2",
            "equal",
        ):
            self.seen.append(func.__name__)
        return func(*args, **(kwargs or {}))


class Conversions(TorchFunctionMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in ("tolist", "numpy", "cpu", "__array__", "__repr__", "__format__"):
            # The order of the examples and their augmentation are drawn on the host to begin with.
            drawn = args[0].dtype == torch.long or traceback.extract_stack(limit=2)[0].name == "pending"
            self.seen += [] if drawn else [func.__name__]
        return func(*args, **(kwargs or {}))


def host_reads(recipe):
    trainer = trainer_for(recipe)
    steps = trainer.steps()
    next(steps)
    with HostReads() as reads, Conversions(reads.seen):
        assert len(list(islice(steps, 40))) == 40
    return reads.seen


@pytest.mark.parametrize(
    "recipe",
    [
        whole_image(AGP, log_every=50),
        whole_image(
            {"prune": {"sparsity": 0.8, "ramp": "cubic", "scope": "global"}},
            {"regularize": {}},
            log_every=50,
            ema=0.9,
            validate_every=1,
        ),
        whole_image(
            {"prune": {"threshold_std": 1, "ramp": "linear"}},
            {"quantize": {"method": "qat"}},
            log_every=50,
            clip_grad_norm=1,
        ),
        tiny_recipe(AGP, data={"crop": 2, "flip": True}, train={"epochs": 20, "log_every": 19, "accumulate": 2}),
    ],
    ids=["agp", "global+ema", "qat", "classification"],
)
def test_the_accelerators_path_reads_nothing_between_log_points(recipe, monkeypatch):
    assert host_reads(recipe), "the count must notice the reads of the CPU's path"
    monkeypatch.setattr(devices, "reads_are_free", lambda _: False)
    assert host_reads(recipe) == []


@pytest.mark.parametrize("reads_are_free", [True, False])
@pytest.mark.parametrize("options", [{}, {"ema": 0.5, "validate_every": 1}])
def test_each_entrys_metric_belongs_to_its_weights(reads_are_free, options, monkeypatch):
    monkeypatch.setattr(devices, "reads_are_free", lambda _: reads_are_free)
    trainer = fit(whole_image(AGP | {"end": 20}, log_every=25, optimizer={"name": "adam", "lr": 0.01}, **options))
    assert len(trainer.checkpointer.snapshots) == 5
    for entry in trainer.checkpointer.tracker.ranked():
        trainer.model.load_state_dict(trainer.checkpointer.snapshots[entry.step]["state"])
        assert float(trainer.task.evaluate(trainer.model.eval(), "test")["psnr"]) == pytest.approx(
            entry.metric, abs=2e-3
        )
        assert entry.meets_targets and zeros(trainer.model)["layers.1.weight"] == round(0.8 * 144)


def test_default_intervals_suit_short_and_long_runs():
    short, long = trainer_for(tiny_recipe()), trainer_for(whole_image(epochs=500_000))
    assert (short.logs.steps, short.validations.steps, long.logs.steps, long.validations.steps) == (3, 3, 2500, 1)


def test_accumulation_equals_the_large_batch():
    whole, parts = (fit(tiny_recipe(data={"batch_size": 40, "crop": 2}, train={"accumulate": n})).model for n in (1, 3))
    assert difference(parts, whole, torch.randn(4, 1, 28, 28)) < 1e-4


def saved_bytes_and_state(model, x):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model.train()(x).square().sum()
    loss.backward()
    return sum(storages.values()), {name: p.grad for name, p in model.named_parameters()} | dict(model.named_buffers())


@pytest.mark.parametrize("where", [4, ["layer?.*"], ["layer1", "layer2", "layer3", "relu"]])
def test_checkpointing_saves_memory_and_changes_no_gradient_or_statistic(where):
    plain, x = compress.models.build("resnet20_cifar"), images(16, 16)
    saving = copy.deepcopy(plain)
    checkpoint_activations(saving, x, where)
    (before, expected), (after, actual) = saved_bytes_and_state(plain, x), saved_bytes_and_state(saving, x)
    assert after < before / 2 and same_state(actual, expected)


def test_channels_last_never_breaks_a_view():
    model = Net(lambda m, x: m.fc(m.a(x).view(len(x), -1)), a=conv(3, 4), fc=nn.Linear(256, 2))
    assert not use_channels_last(model, images()) and model(images()).shape == (4, 2)
    assert use_channels_last(small_cnn(), images())


@pytest.mark.parametrize(("width", "is_safe"), [(7, False), (8, True)])
def test_a_narrow_strided_shortcut_leaves_channels_last_where_torch_would_crash(width, is_safe):
    model = nn.Sequential(conv(3, width), nn.Conv2d(width, 15, 1, stride=2)).to(memory_format=torch.channels_last)
    assert use_channels_last(model, images()) == is_safe
    outputs = model(torch.randn(32, 3, 28, 28))
    outputs.sum().backward()
    assert outputs.is_contiguous() != is_safe


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"name": "linear", "warmup": 2}, {0: 0.05, 19: 1, 60: 0.5}),
        ({"name": "cosine", "final": 0.2}, {0: 1, 50: 0.6}),
        ({"name": "one_cycle"}, {0: 0.04, 30: 1, 65: 0.5}),
        ({"name": "step", "step_size": 3}, {29: 1, 30: 0.1, 60: 0.01}),
        ({"name": "multistep", "milestones": ["50%", "75 steps"], "gamma": 0.5}, {49: 1, 50: 0.5, 75: 0.25}),
        ({"name": "exponential"}, {9: 1, 20: 0.81}),
    ],
)
def test_learning_rate_schedules(settings, rates):
    schedule = LearningRate(LrScheduleSettings.parse(settings), 1.0, Timeline(10, 10))
    assert {step: schedule.at(step) for step in rates} == pytest.approx(rates)


def test_a_plateau_lowers_the_rate():
    schedule = LearningRate(LrScheduleSettings.parse({"name": "plateau", "patience": 2}), 1.0, Timeline(10, 1))
    rates = [schedule.observe(step, merit) or schedule.at(step) for step, merit in enumerate([1, 2, 2, 2, 3])]
    assert rates == pytest.approx([1, 1, 1, 0.1, 0.1])


def test_early_stopping_waits_for_the_schedules_targets():
    frozen = {"epochs": 30, "optimizer": {"name": "sgd", "lr": 1e-12}, "early_stopping": {"patience": 2}}
    assert fit(tiny_recipe(train=frozen)).scheduler.steps_done == 3 * 3
    assert fit(tiny_recipe({"prune": {"sparsity": 0.5}, "start": 10}, train=frozen)).scheduler.steps_done == 3 * 13


def test_a_nan_loss_says_when_and_keeps_the_last_good_checkpoint(monkeypatch):
    compute = Step.compute_gradients

    def poisoned(step, plan, parts):
        if plan.number == 7:
            parts[0][0].inputs.fill_(torch.nan)
        return compute(step, plan, parts)

    monkeypatch.setattr(Step, "compute_gradients", poisoned)
    with pytest.raises(compress.CompressError, match="NaN or infinite at step 8"):
        compress.run(tiny_recipe(train={"checkpoint_every": 1}), out="run")
    last = checkpoint.read(Path("run/last.ckpt"))
    assert last["training"]["scheduler"]["steps_done"] == 6 and all(t.isfinite().all() for t in last["state"].values())


def test_tensorboard_gets_the_curves():
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train_only(tiny_recipe(train={"tensorboard": True}), Path("run"))
    assert [event.step for event in reader.EventAccumulator("run/tensorboard/train").Reload().Scalars("top1")] == [
        3,
        6,
        9,
        12,
    ]


@pytest.mark.parametrize("dropout", [True, False])
def test_compiled_training_matches_plain_training(dropout, caplog, monkeypatch):
    # This backend traces both passes as the default one does, but spares the long build of C++ kernels.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    plain, compiled = (fit(whole_image(AGP, epochs=5, compile=flag, dropout=dropout)).model for flag in (False, True))
    assert difference(compiled, plain, torch.rand(9, 2)) < 1e-3 and "without torch.compile" not in caplog.text


def test_the_memory_format_changes_no_mask():
    def pruned(channels_last):
        policy = {"prune": {"sparsity": 0.5, "targets": ["conv2", "fc2"]}, "start": 3}
        return fit(tiny_recipe(policy, train={"channels_last": channels_last})).model.conv2.weight == 0

    assert (pruned(True) != pruned(False)).sum() <= 2


class Difference(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(conv(1, 4), nn.ReLU(), head(4, 10))

    def forward(self, image, background=None):
        return self.layers(image if background is None else image - background)


@pytest.mark.parametrize("as_tree", [lambda x: (x + 1, x.new_ones(())), lambda x: {"background": -x, "image": 0 * x}])
def test_a_tree_of_inputs_trains_as_one_tensor_does(as_tree):
    def trained(wrap):
        class Wrapping(Task):
            def loss(self, outputs, targets):
                return nn.functional.cross_entropy(outputs, targets)

            def prepare(self, inputs, targets):
                return wrap(inputs), targets

        torch.manual_seed(0)
        model, task = Difference(), Wrapping(trainer_for(tiny_recipe()).task.data, 0)
        scheduler = PolicyScheduler([], Samples(model, task.example()), Timeline(2, task.steps_per_epoch()))
        settings = TrainSettings.parse({"optimizer": {"name": "sgd", "lr": 0.1}, "accumulate": 2})
        trainer = Trainer(model, task, scheduler, settings, TrackSettings(), MetricsLog(None, "train", 6))
        trainer.fit(lambda: None)
        assert model.layers[0].weight.stride(1) == 1 and task.model_facts()["in_channels"] == 1
        return model, task.evaluate(model, "test")["loss"]

    (model, loss), (plain, expected) = trained(as_tree), trained(lambda x: x)
    assert difference(model, plain, torch.randn(4, 1, 8, 8)) < 1e-4 and torch.isclose(loss, expected)


@pytest.mark.parametrize("keys", [{}, {"scope": "global"}, {"criterion": "random"}, {"pattern": "2:4"}])
def test_skipping_updates_whose_counts_stay_the_same_changes_nothing(keys, monkeypatch):
    amount = {} if "pattern" in keys else {"sparsity": 0.3}
    recipe, scored = whole_image({"prune": {"ramp": "cubic"} | amount | keys, "every": 1}), []
    score = WeightPruner._score
    monkeypatch.setattr(WeightPruner, "_score", lambda *args: scored.append(score(*args)))
    skipping = fit(recipe).model
    assert len(scored) < 55
    monkeypatch.setattr(WeightPruner, "_news", WeightPruner._amounts)
    assert same_state(skipping.state_dict(), fit(recipe).model.state_dict())


def test_only_cuda_can_insist_on_graphs():
    with pytest.raises(compress.InputError, match="needs a CUDA device"):
        trainer_for(whole_image(cuda_graph=True))
    assert trainer_for(whole_image()).replays()["not_replayed_because"] == "the device is cpu, not CUDA"


def test_without_dropout_a_transformer_trains_the_function_that_it_evaluates():
    save_bert("bert", hidden_dropout_prob=0.5, attention_probs_dropout_prob=0.5)
    write_reviews("reviews.csv")
    data = {"name": "table", "path": "reviews.csv", "target": "label"}
    for dropout in (True, False):
        model = {"name": "transformers/bert", "weights": "pretrained"}
        trainer = trainer_for({"model": model, "data": data, "train": {"dropout": dropout}})
        [trained], [evaluated] = (predict(trainer.model, trainer.task.example(), mode) for mode in (True, False))
        assert torch.allclose(trained, evaluated, atol=1e-6) != dropout
