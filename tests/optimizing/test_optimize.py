import copy
import json
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from compress.optimizing.allotment import allot, as_policies
from compress.optimizing.budget import Search
from compress.optimizing.contest import Contest
from compress.optimizing.frontier import Frontier
from compress.optimizing.landscape import Landscape
from PIL import Image
from torch import nn

import compress
from compress.answers.classes import Class
from compress.answers.evaluation import Drop
from compress.config.schedule import Schedule
from compress.config.training import TrainSettings
from compress.core.answer import AnswerContext
from compress.core.samples import Samples
from compress.graph.costs import total_costs
from compress.optimizing.defaults import Request, recipe_for
from compress.optimizing.goal import Candidate, Goal
from compress.optimizing.probing import Prober
from compress.optimizing.recovery import Recovery, with_epochs
from compress.optimizing.timing import LatencyTable
from compress.pipeline.experiment import Experiment
from compress.pipeline.recipes import load_recipe
from compress.pruning.channel_refit import reconstruction_costs
from compress.pruning.reconstruction import Reconstruction
from compress.tasks.answer_task import AnswerTask
from tests.helpers import difference, fit, images, small_cnn, tiny_recipe, train_only
from tests.texts import save_bert


@pytest.fixture
def by_size(monkeypatch, no_page):
    """A machine on which a file takes as long as its weights are large, so that no test depends on a clock."""

    def latency_ms(contest, source):
        graph = onnx.load_from_string(source if isinstance(source, bytes) else source.read_bytes()).graph
        return sum(len(tensor.raw_data) for tensor in graph.initializer) / 1e4

    monkeypatch.setattr(Contest, "latency_ms", latency_ms)
    monkeypatch.setattr("compress.optimizing.timing._time_layer", lambda _, __, wide, deep, *___: wide * deep / 1e4)
    monkeypatch.setattr("compress.optimizing.frontier._WORTHWHILE", 0.55)


def redundant():
    """Half of its hidden units are twins of the others, so they can go at no cost."""
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 4))
    model[0].weight.data[128:], model[0].bias.data[128:] = model[0].weight.data[:128], model[0].bias.data[:128]
    return model.eval()


def test_a_model_in_python_without_labels_ends_as_a_run_with_the_fastest_file(by_size):
    before = copy.deepcopy(model := redundant())
    report = compress.optimize(model, torch.randn(900, 64).split(100), max_drop=0.05, answer="class", out="fast")
    [chosen] = [each for each in report["candidates"] if each["chosen"]]
    assert [each["name"] for each in report["candidates"][:2]] == ["float", "int8"] and "pruned" in chosen["name"]
    assert chosen["latency_ms"] == min(each["latency_ms"] for each in report["candidates"] if each["meets"])
    assert Path("fast", chosen["file"]).read_bytes() == Path("fast/model.onnx").read_bytes()
    assert report["decision"]["kind"] == "estimated" and report["decision"]["points"] <= 0.05
    assert difference(model, before, x := torch.randn(64, 64)) == 0 and not list(
        Path("fast").glob("candidates/*/*.ckpt")
    )
    assert difference(compress.load("fast", redundant()), model, x) < 0.2


def test_a_limit_gives_the_most_accurate_file_and_the_default_bound_does_not_bind(by_size):
    model, x = redundant(), torch.randn(600, 64)
    data = [(x, model(x).argmax(1))]
    assert compress.optimize(model, data, speedup=2, out="a")["candidates"][-1]["name"] == "int8"
    report = compress.optimize(model, data, data, speedup=25, out="b")
    assert report["decision"]["points"] > 1 and report["decision"]["examples"] == 600
    with pytest.raises(compress.CompressError, match="The budget was not met"):
        compress.optimize(model, data, speedup=25, max_drop=1.0, out="c")


def test_batches_of_tokens_may_differ_in_length(by_size):
    batches = [
        {"input_ids": torch.randint(5, 13, (8, length)), "attention_mask": torch.ones(8, length, dtype=torch.int64)}
        for length in (5, 9, 7)
    ]
    report = compress.optimize(save_bert("bert"), batches, speedup=1.01, out="fast")
    assert report["compressed"]["bytes"] < report["baseline"]["bytes"] and report["quantization"]["integer_operators"]


def test_ctrl_c_leaves_the_best_so_far_and_resume_goes_on(by_size, cli, monkeypatch):
    compress.run(tiny_recipe(data={"limit": 256}, train={"epochs": 1}), out="trained")

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("compress.optimizing.budget.Landscape", stop)
        status, _, errors = cli(
            "optimize", "trained", "fashion-mnist-sample", "--set", "data.limit=128", "--max-drop", 99, "-o", "fast"
        )
    assert status == 130 and "'int8', is fast/model.onnx" in errors and "--resume fast" in errors
    held = Path("fast/model.onnx").stat().st_size
    assert "--resume fast" in cli("optimize", "trained", "fashion-mnist-sample", "-o", "fast")[2]
    record = json.loads(Path("fast/search.json").read_text())
    Path("fast/search.json").write_text(json.dumps(record | {"spent": record["seconds"]}))
    status, _, errors = cli("optimize", "--resume", "fast", "--seconds", 600)
    assert status == 0 and "Trying int8" not in errors
    assert json.loads(Path("fast/report.json").read_text())["compressed"]["bytes"] < held


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lenet5", "fashion-mnist-sample"], "needs trained weights"),
        (["lenet5"], "name a model and its data"),
        (["model.onnx", "fashion-mnist-sample"], "is an ONNX file"),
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
    return Candidate("", "", {"latency_ms": latency_ms, "bytes": size}, drop, [], 0)


def test_a_lucky_measurement_counts_only_as_far_as_it_is_certain():
    assert candidate(0.5, expected=6, half=6).risk == pytest.approx((0.5 + 3) / 2)
    assert candidate(0.5, expected=6, half=0.1).risk == pytest.approx(0.5, abs=0.01)
    assert candidate(2, expected=1, half=6).risk == 2


def test_a_few_unchanged_answers_do_not_hide_changed_probabilities():
    suspected = Class(AnswerContext()).suspected_drop(0.0, 0.1, has_targets=False)

    def without_labels(high):
        return replace(candidate(), drop=Drop(0.0, 0.0, high, 90, "estimated", 0.0, 0.1, 100.0, suspected))

    assert without_labels(high=6).risk == pytest.approx(1.5) and without_labels(high=0.2).risk < 0.01


def test_a_candidate_replaces_another_only_if_its_file_is_better():
    goal, held = Goal(1.0), candidate()
    assert goal.prefers(candidate(0.9, latency_ms=0.9), held) and not goal.prefers(candidate(1.1, latency_ms=0.1), held)
    assert goal.prefers(candidate(latency_ms=1.01, size=50), held) and not goal.prefers(
        candidate(latency_ms=0.99), held
    )


@pytest.mark.parametrize("in_integers", [False, True])
def test_each_kind_of_layer_is_timed_and_narrower_is_never_slower(in_integers):
    extra = [nn.Conv2d(3, 32, 3, 2), nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 32, 1, groups=2)]
    model = nn.Sequential(*extra, nn.ConvTranspose2d(32, 3, 3, 2), small_cnn()).eval()
    nodes = Reconstruction(Samples(model, images(2, 16)), None).layers
    table, ones = LatencyTable(model, nodes, 1, in_integers), np.ones(len(nodes))
    assert len(nodes) == 7 and 0 < sum(table.milliseconds(ones / 3, ones / 3)) <= sum(table.milliseconds(ones, ones))


def test_the_table_interpolates_between_its_widths(monkeypatch):
    monkeypatch.setattr("compress.optimizing.timing._time_layer", lambda _, __, wide, deep, *___: wide * deep + 5)
    model = nn.Sequential(nn.Linear(64, 128))
    table = LatencyTable(model, Reconstruction(Samples(model, torch.ones(2, 64)), None).layers, 1, True)
    assert table.milliseconds(np.array([0.25]), np.array([0.75])) == pytest.approx(32 * 48 + 5)


def test_a_run_keeps_its_splits_and_the_order_of_its_columns(by_size, cli):
    a, b = torch.rand(2, 200)
    for file, header, columns in (("ab.csv", "a,b,y", [a, b, 9 * a]), ("ba.csv", "b,a,y", [b, a, 9 * a])):
        np.savetxt(file, torch.stack(columns, 1), delimiter=",", header=header, comments="")
    data = {"name": "table", "path": "ab.csv", "target": "y", "batch_size": 16}
    trained = compress.run({"task": "regression", "data": data, "train": {"epochs": 3}}, out="trained")
    assert cli("optimize", "trained", "ba.csv", "--target", "y", "--speedup", 0.5, "-o", "fast")[0] == 0
    baseline = json.loads(Path("fast/report.json").read_text())["baseline"]
    assert baseline["metric"] == pytest.approx(trained["compressed"]["metric"], abs=1e-3)


def test_with_no_time_left_for_more_the_float_file_is_reported(by_size, monkeypatch):
    monkeypatch.setattr("compress.optimizing.search._SECONDS_TO_REPORT", 1e6)
    report = compress.optimize(redundant(), (torch.randn(99, 64), torch.randint(4, (99,))), out="fast")
    assert [each["name"] for each in report["candidates"]] == ["float"] and "time limit" in report["notes"][-1]


def test_without_labels_the_baseline_is_asked_once_about_each_example(by_size, monkeypatch):
    asked, answers = [], AnswerTask._soft_targets
    monkeypatch.setattr(AnswerTask, "_soft_targets", lambda task, x: (asked.append(len(x)), answers(task, x))[1])
    monkeypatch.setattr("compress.optimizing.defaults._FEWEST_TO_TRAIN", 100)
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)), torch.randn(500, 64)
    report = compress.optimize(model, [x], speedup=12, answer="class", out="fast", overrides={"train.epochs": 3})
    assert "3 epochs" in report["candidates"][-1]["name"]
    assert sum(count for count in asked if count > 8) == 300  # the training split


def test_a_short_time_buys_a_part_of_an_epoch():
    recipe = tiny_recipe(data={"limit": 2000, "batch_size": 10}, train={"epochs": 30})
    experiment = Experiment(load_recipe(recipe).recipe)
    recovery = Recovery(experiment, experiment.initial.model)
    recovery.observe(seconds=100, epochs=1, macs=0.5)
    assert [recovery.affordable(seconds, 0.5) for seconds in (5, 25, 1250, 1e6)] == [0, 0.25, 12, 30]
    assert recovery.retrains(12) and not recovery.retrains(0.25)
    assert fit(tiny_recipe(train={"epochs": 1.4})).scheduler.steps_done == 4


def test_answers_that_the_teacher_has_given_leave_time_for_more_epochs():
    recipe = tiny_recipe(data={"limit": 2000, "batch_size": 10}, train={"epochs": 30})
    experiment = Experiment(load_recipe(recipe).recipe)
    experiment.share_with_variants()
    recovery = Recovery(experiment, baseline := experiment.initial.model)
    settings, schedule = TrainSettings(epochs=0.5), Schedule.parse({"policies": recovery.policies()})
    scheduler = experiment.scheduler(copy.deepcopy(baseline), settings, schedule, {"baseline": baseline})
    experiment.trainer("train", scheduler, settings).fit(save=lambda: None)
    assert experiment.answers_kept() == pytest.approx(0.5, abs=0.02)
    recovery.observe(seconds=0.5 * 135, epochs=0.5, macs=1)  # an epoch takes 100 s, and the teacher 35 more
    assert [recovery.affordable(seconds, 1) for seconds in (40, 118, 518)] == [0.4, 1, 5]
    assert recovery.affordable(270, macs=0) == 10


def test_blocks_go_only_where_the_model_learns_anew_and_the_estimate_follows(by_size):
    experiment = Experiment(load_recipe(tiny_recipe(model={"name": "resnet20_cifar", "args": {"width": 4}})).recipe)
    landscape = Landscape(experiment, model := experiment.initial.model, 1, False, None)
    whole = landscape.macs(landscape.untouched())
    assert not allot(landscape, landscape.macs, whole / 8, False, landscape.untouched()).bypassed.any()
    landscape.expect_retraining()
    allocation = allot(landscape, landscape.macs, whole / 8, False, landscape.untouched())
    policies, settings = as_policies(landscape, allocation, None, False), TrainSettings(epochs=0)
    experiment.scheduler(model, settings, Schedule.parse({"policies": policies})).begin_step()
    assert "bypass" in policies[0]
    assert total_costs(model, experiment.example)["macs"] == pytest.approx(landscape.macs(allocation))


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
    assert "no gradient here" in report["notes"][-1] and "quantization" in report


def test_a_siren_is_optimized_and_a_quantized_run_is_refused(by_size, cli):
    Image.effect_mandelbrot((12, 8), (-2, -1, 1, 1), 9).convert("RGB").save("picture.png")
    train_only(tiny_recipe(task="siren", data={"path": "picture.png"}), Path("siren"))
    assert cli("optimize", "siren", "picture.png", "--max-drop", 30, "-o", "fast")[0] == 0
    train_only(tiny_recipe({"quantize": {}}), Path("int8"))
    status, _, errors = cli("optimize", "int8/best.ckpt", "fashion-mnist-sample", "-o", "again")
    assert status == 2 and "quantized already" in errors


def test_small_embeddings_are_tried_before_anything_is_pruned(by_size):
    model = save_bert("bert", words=[f"w{number}" for number in range(8000)])
    batch = {"input_ids": torch.randint(5, 8000, (32, 6)), "attention_mask": torch.ones(32, 6, dtype=torch.int64)}
    report = compress.optimize(model, [batch], max_bytes=140_000, out="fast")
    assert [each["name"] for each in report["candidates"]] == ["float", "int8", "int8, with 4-bit embeddings"]


def test_channels_are_scored_once_for_all_candidates_and_anew_for_other_weights():
    experiment, calls = Experiment(load_recipe(tiny_recipe()).recipe), mock.Mock(wraps=reconstruction_costs)
    experiment.share_with_variants()
    model, keys = experiment.initial.model, {"pattern": "filter", "criterion": "reconstruction"}
    with mock.patch("compress.pruning.channel_scores.reconstruction_costs", calls):
        first, second = (Prober(experiment, model, **keys).scores for _ in range(2))
        model.fc1.weight.data[0] *= 2
        assert np.array_equal(first, second) and not np.array_equal(first, Prober(experiment, model, **keys).scores)
    assert calls.call_count == 2


def test_the_next_share_lies_between_those_tried_or_in_proportion_beyond_them():
    frontier = Frontier.__new__(Frontier)
    frontier.shares, frontier.harms, frontier.floor, frontier.bound = np.array([1, 0.0]), (0, 1), 0, 1

    def tried(share, points):
        return replace(candidate(points, expected=points), share=share)

    assert frontier.reach([tried(0.9, 0.425)]) == pytest.approx(0.8)
    assert frontier.reach([tried(0.6, 3.4)]) == pytest.approx(0.9)
    assert frontier.reach([tried(0.6, 3.4)], remains=0.5) == pytest.approx(0.8)
    assert frontier.reach([tried(0.4, 1.6), tried(0.6, 0.1)]) == pytest.approx(0.5)
    assert frontier.reach([tried(0.5, -1)]) == pytest.approx(0.3)


def test_a_slow_machine_makes_one_attempt_that_is_long_enough_to_lose_blocks(by_size, monkeypatch):
    def affordable(recovery, seconds, macs, wanted):
        return 2 if seconds > 400 else 1

    monkeypatch.setattr(Recovery, "affordable", affordable)
    monkeypatch.setattr("compress.optimizing.recovery._RETRAINING_STEPS", 6)
    entered = []
    monkeypatch.setattr(
        Search, "_enter", lambda search, name, allocation, epochs, _: entered.append((allocation, epochs))
    )
    recipe = tiny_recipe(model={"name": "resnet20_cifar", "args": {"width": 4}}, data={"size": 8})
    experiment = Experiment(load_recipe(recipe).recipe)
    contest = mock.Mock(experiment=experiment, baseline=experiment.initial.model, seconds_an_input=1, candidates=[])
    search = Search(contest, 600, time.monotonic() + 600)
    search.landscape, search._overhead = Landscape(experiment, contest.baseline, 1, False, True), 10
    search._speed_up_with_training(Frontier(search.landscape, 0, 1))
    [(allocation, epochs)] = entered
    assert epochs == 2 and allocation.bypassed.any()
