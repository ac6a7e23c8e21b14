import copy
import itertools
import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import compress
from compress.answers.classes import Class
from compress.answers.evaluation import Drop
from compress.config.schedule import Schedule
from compress.config.training import TrainSettings
from compress.core.answer import AnswerContext
from compress.core.modules import predict
from compress.core.samples import Samples
from compress.exporting.runtime import OnnxModel
from compress.graph.costs import total_costs
from compress.optimizing.budget import allocate, pruning_policies
from compress.optimizing.building import Builder
from compress.optimizing.cost_model import CostModel
from compress.optimizing.defaults import Request, recipe_for
from compress.optimizing.goal import Goal
from compress.optimizing.planning import Plan
from compress.optimizing.probing import Prober
from compress.optimizing.recovery import distillation_policies, epoch_seconds, epochs_in, with_epochs
from compress.optimizing.timing import LatencyTable
from compress.optimizing.trial import Candidate, Trial
from compress.pipeline.experiment import Experiment
from compress.pipeline.recipes import load_recipe
from compress.pruning.channel_refit import reconstruction_costs
from compress.pruning.reconstruction import Reconstruction
from compress.tasks.answer_task import AnswerTask
from tests.helpers import difference, fit, tiny_recipe, train_only
from tests.optimizing.machines import redundant
from tests.texts import save_bert, write_reviews


def test_a_model_in_python_without_labels_ends_as_a_run_with_the_fastest_file(by_size):
    before = copy.deepcopy(model := redundant())
    report = compress.optimize(model, torch.randn(900, 64).split(100), max_drop=0.05, answer="class", out="fast")
    [chosen] = [each for each in report["candidates"] if each["chosen"]]
    assert [each["name"] for each in report["candidates"][:2]] == ["float", "quick int8"] and "pruned" in chosen["name"]
    assert chosen["latency_ms"] == min(each["latency_ms"] for each in report["candidates"] if each["meets"])
    assert Path("fast", chosen["file"]).read_bytes() == Path("fast/model.onnx").read_bytes()
    assert report["decision"]["kind"] == "estimated" and report["decision"]["points"] <= 0.05
    assert difference(model, before, x := torch.randn(64, 64)) == 0 and not list(
        Path("fast").glob("candidates/*/*.ckpt")
    )
    assert difference(compress.load("fast", redundant()), model, x) < 0.2


@pytest.mark.long
def test_a_limit_gives_the_most_accurate_file_and_the_default_bound_does_not_bind(by_size):
    model, x = redundant(), torch.randn(600, 64)
    data = [(x, model(x).argmax(1))]
    assert compress.optimize(model, data, speedup=2, out="a")["candidates"][-1]["name"] == "int8"
    report = compress.optimize(model, data, data, speedup=25, out="b")
    assert report["decision"]["points"] > 1 and report["decision"]["examples"] == 600
    with pytest.raises(compress.CompressError, match="The budget was not met"):
        compress.optimize(model, data, speedup=25, max_drop=1.0, out="c")


@pytest.mark.long
def test_batches_of_tokens_may_differ_in_length(by_size):
    batches = [
        {"input_ids": torch.randint(5, 13, (8, length)), "attention_mask": torch.ones(8, length, dtype=torch.int64)}
        for length in (5, 9, 7)
    ]
    report = compress.optimize(save_bert("bert"), batches, speedup=1.01, out="fast")
    assert report["compressed"]["bytes"] < report["baseline"]["bytes"] and report["quantization"]["integer_operators"]


@pytest.mark.long
def test_ctrl_c_leaves_the_best_so_far_and_resume_goes_on(by_size, cli, monkeypatch):
    compress.run(tiny_recipe(data={"limit": 256}, train={"epochs": 1}), out="trained")

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("compress.optimizing.planning.CostModel", stop)
        status, _, errors = cli(
            "optimize", "trained", "fashion-mnist-sample", "--set", "data.limit=128", "--max-drop", 99, "-o", "fast"
        )
    assert status == 130 and "'quick int8', is fast/model.onnx" in errors and "--resume fast" in errors
    held = Path("fast/model.onnx").stat().st_size
    assert "--resume fast" in cli("optimize", "trained", "fashion-mnist-sample", "-o", "fast")[2]
    record = json.loads(Path("fast/search.json").read_text())
    Path("fast/search.json").write_text(json.dumps(record | {"spent": record["seconds"]}))
    status, _, errors = cli("optimize", "--resume", "fast", "--seconds", 600)
    assert status == 0 and "Trying 'quick int8'" not in errors
    assert json.loads(Path("fast/report.json").read_text())["compressed"]["bytes"] < held


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lenet5", "fashion-mnist-sample"], "needs trained weights"),
        (["lenet5"], "name a model and its data"),
        (["model.onnx", "fashion-mnist-sample"], "model.onnx does not exist"),
        (["missing/run", "fashion-mnist-sample"], "there is no file"),
        (["--resume", "fast", "--max-drop", 0], "takes nothing else"),
        (["--resume", "fast", "--seconds", 5], "holds none"),
    ],
)
def test_what_cannot_be_optimized_is_explained(arguments, message, cli):
    status, _, errors = cli("optimize", *arguments)
    assert status == 2 and message in errors


def candidate(points=0.0, expected=0.0, half=1.0, latency_ms=1.0, size=100):
    drop = Drop(points, points - half, points + half, 400, "measured", expected, 0.0, 90.0, expected / 2)
    return Candidate("", Trial(), drop, file="model.onnx", figures={"latency_ms": latency_ms, "bytes": size})


def test_a_lucky_measurement_counts_only_as_far_as_it_is_certain():
    assert candidate(0.5, expected=6, half=6).adjusted_drop == pytest.approx((0.5 + 3) / 2)
    assert candidate(0.5, expected=6, half=0.1).adjusted_drop == pytest.approx(0.5, abs=0.01)
    assert candidate(2, expected=1, half=6).adjusted_drop == 2


def test_a_few_unchanged_answers_do_not_hide_changed_probabilities():
    suspected = Class(AnswerContext()).suspected_drop(0.0, 0.1, has_targets=False)

    def without_labels(high):
        return replace(candidate(), drop=Drop(0.0, 0.0, high, 90, "estimated", 0.0, 0.1, 100.0, suspected))

    assert without_labels(high=6).adjusted_drop == pytest.approx(1.5) and without_labels(high=0.2).adjusted_drop < 0.01


def test_a_candidate_replaces_another_only_if_its_file_is_better():
    goal, held = Goal(1.0), candidate()
    assert goal.prefers(candidate(0.9, latency_ms=0.9), held) and not goal.prefers(candidate(1.1, latency_ms=0.1), held)
    assert goal.prefers(candidate(latency_ms=1.01, size=50), held) and not goal.prefers(
        candidate(latency_ms=0.99), held
    )


@pytest.mark.parametrize("in_integers", [False, True])
def test_each_kind_of_layer_is_timed_as_a_file_with_its_own_arithmetic(in_integers, monkeypatch):
    """The clock is replaced by the count of the products in the file that would be timed."""

    def products(files, x, seconds):
        [weight] = [each for each in onnx.load_from_string(files[0]).graph.initializer if each.name == "w"]
        outputs = OnnxModel(files[0]).outputs(x)[0]
        return [outputs.numel() * np.prod(weight.dims) / weight.dims[0 if len(weight.dims) > 2 else 1]]

    monkeypatch.setattr("compress.optimizing.timing.latencies_ms", products)
    convolutions = [nn.Conv2d(16, 32, 3, 2), nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 32, 1, groups=2)]
    model = nn.Sequential(*convolutions, nn.ConvTranspose2d(32, 16, 3), nn.Flatten(), nn.Linear(784, 16)).eval()
    nodes = Reconstruction(Samples(model, torch.randn(2, 16, 16, 16)), None).layers
    table, ones = LatencyTable(model, nodes, 1, in_integers), np.ones(len(nodes))
    macs = [49 * 32 * 16 * 9, 25 * 32 * 9, 25 * 32 * 16, 49 * 16 * 32 * 9, 784 * 16]
    assert table.milliseconds(ones, ones) == pytest.approx(macs)
    assert table.milliseconds(ones / 2, ones) == pytest.approx(np.array(macs) / 2)


@pytest.mark.parametrize(("in_integers", "widths"), [(True, {80, 64, 48, 32, 16}), (False, set(range(8, 88, 8)))])
def test_depthwise_widths_are_multiples_of_16_in_int8(in_integers, widths):
    layers = [nn.Conv2d(1, 4, 3), nn.Conv2d(4, 88, 1), nn.ReLU(), nn.Conv2d(88, 88, 3, groups=88), nn.Conv2d(88, 10, 1)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    costs = CostModel(Experiment(load_recipe(tiny_recipe()).recipe), model, 1, False, in_integers)
    [curve] = [curve for group, curve in zip(costs.groups, costs.curves, strict=True) if "3.weight" in group.weights]
    assert {round(88 * (1 - share)) for share in curve.removed[1:]} == widths


def test_the_table_interpolates_between_its_widths(monkeypatch):
    monkeypatch.setattr("compress.optimizing.timing._time_layer", lambda _, __, wide, deep, *___: wide * deep + 5)
    model = nn.Sequential(nn.Linear(64, 128))
    table = LatencyTable(model, Reconstruction(Samples(model, torch.ones(2, 64)), None).layers, 1, True)
    assert table.milliseconds(np.array([0.25]), np.array([0.75])) == pytest.approx(32 * 48 + 5)


def test_a_run_keeps_its_splits_and_the_order_of_its_columns_whatever_their_case(by_size, cli):
    a, b = torch.rand(2, 200)
    for file, header, columns in (("ab.csv", "a,b,y", [a, b, 9 * a]), ("ba.csv", "B,A,y", [b, a, 9 * a])):
        np.savetxt(file, torch.stack(columns, 1), delimiter=",", header=header, comments="")
    data = {"name": "table", "path": "ab.csv", "target": "y", "batch_size": 16}
    trained = compress.run({"task": "regression", "data": data, "train": {"epochs": 3}}, out="trained")
    assert cli("optimize", "trained", "ba.csv", "--target", "y", "--speedup", 0.5, "-o", "fast")[0] == 0
    baseline = json.loads(Path("fast/report.json").read_text())["baseline"]
    assert baseline["metric"] == pytest.approx(trained["compressed"]["metric"], abs=1e-3)


def test_without_labels_the_baseline_is_asked_once_about_each_example(by_size, monkeypatch):
    asked, answers = [], AnswerTask._soft_targets
    monkeypatch.setattr(AnswerTask, "_soft_targets", lambda task, x: (asked.append(len(x)), answers(task, x))[1])
    monkeypatch.setattr("compress.optimizing.defaults._FEWEST_TO_TRAIN", 100)
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)), torch.randn(500, 64)
    report = compress.optimize(model, [x], speedup=12, answer="class", out="fast", overrides={"train.epochs": 3})
    assert "3 epochs" in report["candidates"][-1]["name"]
    assert sum(count for count in asked if count > 8) == 300  # the training split


def test_a_short_time_buys_a_part_of_an_epoch():
    assert [epochs_in(seconds, 100, 100, 30, 200) for seconds in (5, 25, 1250, 1e6)] == [0.1, 0.25, 12, 30]
    assert fit(tiny_recipe(train={"epochs": 1.4})).scheduler.steps_done == 4


def test_answers_that_the_teacher_has_given_leave_time_for_more_epochs(monkeypatch):
    recipe = tiny_recipe(data={"limit": 2000, "batch_size": 10}, train={"epochs": 30})
    experiment = Experiment(load_recipe(recipe).recipe)
    experiment.share_with_variants()
    monkeypatch.setattr("compress.optimizing.recovery.time", mock.Mock(monotonic=itertools.count().__next__))
    model, steps = experiment.initial.model, experiment.task.steps_per_epoch()
    assert epoch_seconds(experiment, model, model, teacher_seconds=50) == (steps, steps - 50)
    kept = experiment.answers_kept()
    assert epoch_seconds(experiment, model, model, 50) == (steps + 50 * (1 - kept), steps) and 0 < kept < 0.1
    assert epochs_in(535, first=135, later=100, most=30, steps_per_epoch=steps) == 5


def test_blocks_go_only_where_the_model_learns_anew_and_the_estimate_follows(by_size):
    experiment = Experiment(load_recipe(tiny_recipe(model={"name": "resnet20_cifar", "args": {"width": 4}})).recipe)
    costs = CostModel(experiment, model := experiment.initial.model, 1, False, None)
    assert not allocate(costs, {"macs": 1 / 8})[0].bypassed.any()
    allocation, shares = allocate(costs := costs.for_retraining, {"macs": 1 / 8})
    policies, whole = pruning_policies(costs, allocation), total_costs(model, experiment.example)["macs"]
    experiment.scheduler(model, TrainSettings(epochs=0), Schedule.parse({"policies": policies})).begin_step()
    assert "bypass" in policies[0] and shares["macs"] <= 1 / 8
    assert total_costs(model, experiment.example)["macs"] == pytest.approx(shares["macs"] * whole)


def test_a_folder_around_unlabelled_images_needs_no_classes_and_is_judged_in_the_time(monkeypatch):
    Path("photos/images").mkdir(parents=True)
    for table in ("credits", "labels"):
        Path(f"photos/{table}.csv").write_text("file,name\n")
    for number in range(60):
        Image.new("RGB", (72, 72), (number, 0, 0)).save(f"photos/images/{number}.png")
    torch.save(compress.models.build("resnet20_cifar").state_dict(), "start.pt")
    monkeypatch.setattr("compress.answers.classes.Class.enough_examples", 3)
    loaded, experiment = recipe_for(Request("resnet20_cifar", "photos", "start.pt"), Path("fast"), 1e-9)
    again = Experiment(loaded.recipe)
    assert experiment.task.metric == "agreement" and experiment.task.size_of("validation") == 3
    assert again.header()["data"] == experiment.header()["data"] and again.task.batch_size == experiment.task.batch_size


def test_a_shorter_run_keeps_the_shape_of_its_rates_and_lowers_a_high_one():
    schedule = {"name": "multistep", "warmup": 1, "milestones": [10, "75%"]}
    settings = TrainSettings.parse({"epochs": 20, "optimizer": {"lr": 0.1}, "lr_schedule": schedule})
    assert with_epochs(settings, 20, 100, redundant()) == [("train.epochs", 20)]
    assert list(dict(with_epochs(settings, 0.4, 100, redundant())).values()) == [0.4, "5%", ["50%", "75%"], 0.01]


def test_a_frozen_model_that_cannot_train_still_gets_its_report(by_size, monkeypatch):
    def fail(*_):
        raise RuntimeError("no gradient here")

    monkeypatch.setattr("compress.training.step.Step.apply", fail)
    report = compress.optimize(redundant().requires_grad_(False), [torch.randn(2000, 64)], answer="class", out="fast")
    assert any("no gradient here" in note for note in report["notes"]) and "quantization" in report


@pytest.mark.long
def test_a_siren_is_optimized_and_a_quantized_run_is_refused(by_size, cli):
    Image.effect_mandelbrot((12, 8), (-2, -1, 1, 1), 9).convert("RGB").save("picture.png")
    train_only(tiny_recipe(task="siren", data={"path": "picture.png"}), Path("siren"))
    assert cli("optimize", "siren", "picture.png", "--max-drop", 30, "-o", "fast")[0] == 0
    train_only(tiny_recipe({"quantize": {}}), Path("int8"))
    status, _, errors = cli("optimize", "int8/best.ckpt", "fashion-mnist-sample", "-o", "again")
    assert status == 2 and "quantized already" in errors


@pytest.mark.long
def test_small_embeddings_are_tried_before_anything_is_pruned(by_size):
    model = save_bert("bert", words=[f"w{number}" for number in range(8000)])
    batch = {"input_ids": torch.randint(5, 8000, (32, 6)), "attention_mask": torch.ones(32, 6, dtype=torch.int64)}
    report = compress.optimize(model, [batch], max_bytes=140_000, out="fast")
    assert [each["name"] for each in report["candidates"]] == ["float", "quick int8", "int8, with 4-bit embeddings"]


def test_channels_are_scored_once_for_all_candidates_and_anew_for_other_weights():
    experiment, calls = Experiment(load_recipe(tiny_recipe()).recipe), mock.Mock(wraps=reconstruction_costs)
    experiment.share_with_variants()
    model, keys = experiment.initial.model, {"pattern": "filter", "criterion": "reconstruction"}
    with mock.patch("compress.pruning.channel_scores.reconstruction_costs", calls):
        first, second = (Prober(experiment, model, **keys).scores for _ in range(2))
        model.fc1.weight.data[0] *= 2
        assert np.array_equal(first, second) and not np.array_equal(first, Prober(experiment, model, **keys).scores)
    assert calls.call_count == 2


def test_a_pruned_text_model_learns_the_baselines_hidden_states():
    save_bert("bert", num_hidden_layers=2), write_reviews("reviews.csv", 400)
    loaded, _ = recipe_for(Request("bert", "reviews.csv"), Path("fast"), 60)
    experiment = Experiment(loaded.recipe)
    builder, baseline = Builder(experiment, experiment.initial.model.eval(), "pretrained"), experiment.initial.model
    structure = [{"prune": {"pattern": "filter", "sparsity": 0.5}}, {"thin": {}}]
    plan = Plan("pruned", structure, distillation_policies(experiment, baseline))
    matched = [each["student"] for each in plan.training[0]["distill"]["features"]]
    assert matched == ["bert.encoder.layer.0.attention.output.LayerNorm", "bert.encoder.layer.0.output.LayerNorm"]

    def distance(model):
        states = (each.bert.encoder.layer[0].output.LayerNorm for each in (model, baseline))
        seen = []
        for norm, owner in zip(states, (model, baseline), strict=True):
            with norm.register_forward_hook(lambda _, inputs, output: seen.append(output)):
                predict(owner, experiment.example)
        return float((seen[0] - seen[1]).square().mean())

    before = distance((pruned := builder.pruned(plan)).model)
    builder.affordable_epochs(pruned.model, Trial(training_seconds=1), 0.001)
    assert distance(builder.trained(pruned, plan, 3, Path("trial"))[0].model) < 0.98 * before
    assert not any(module._forward_hooks for module in baseline.modules())
