import copy

import pytest
import torch

from compress.config.recipe import Recipe
from compress.pipeline.experiment import Experiment
from compress.tasks import paired as module
from compress.tasks.paired import Paired, interval
from compress.tasks.task import Task

SAMPLE = {"name": "fashion-mnist-sample", "limit": 200}


def experiment(**recipe):
    made = Experiment(Recipe.parse({"device": "cpu"} | recipe))
    return made.task, made.initial.model.eval()


def noisy(model, amount=0.3):
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data += amount * weight.data.abs().mean() * torch.randn_like(weight)
    return model


def unlabelled(tmp_path, classifies):
    rows = "".join(f"{a:.3f},{b:.3f}\n" for a, b in torch.randn(600, 2).tolist())
    (tmp_path / "rows.csv").write_text(f"a,b\n{rows}")
    data = {"name": "table", "path": "rows.csv", "inputs": ["a", "b"]}
    (tmp_path / "net.py").write_text("import torch\ndef net():\n    return torch.nn.Linear(2, 3)\n")
    torch.save(torch.nn.Linear(2, 3).state_dict(), "net.pt")
    model = {"name": "net.py:net", "weights": "net.pt"}
    return experiment(task="classification" if classifies else "regression", data=data, model=model)


@pytest.mark.parametrize(
    "recipe",
    [
        {"data": SAMPLE},
        {"task": "segmentation", "data": {"name": "shapes", "limit": 12}},
        {"task": "siren", "data": {"name": "image", "size": 16}},
    ],
)
def test_the_drop_is_the_difference_of_the_metrics(recipe):
    task, model = experiment(**recipe)
    other, paired = noisy(model, 1), Paired(task, model, "validation")
    before, after = (float(task.evaluate(each, "validation")[task.metric]) for each in (model, other))
    drop, same = paired.drop(other), paired.drop(model)
    assert (drop.kind, drop.examples) == ("measured", task.size_of("validation"))
    assert (drop.points, drop.metric) == pytest.approx((before - after, after), abs=1e-4)
    assert drop.low < drop.points < drop.high and drop.divergence > 0
    assert same.low < same.points == same.expected == 0 < same.high and same.divergence < 1e-6


def test_the_interval_covers_a_rare_loss_in_95_of_100_samples():
    draws = torch.rand(1000, 200)
    bounds = [interval(losses, 100) for losses in 100.0 * (draws < 0.015) - 100.0 * (draws > 0.995)]
    assert 940 <= sum(low <= 1 <= high for low, high in bounds) < 1000


def test_a_classifier_without_labels_is_estimated_and_the_float_model_runs_no_more(tmp_path):
    task, model = unlabelled(tmp_path, classifies=True)
    paired, other = Paired(task, model, "test"), noisy(model, 1)
    inputs = next(task.load("test", [(paired.positions, None)])).inputs
    task.reference = lambda *_: pytest.fail("ran again")
    drop, chances = paired.drop(other), model(inputs).softmax(1).detach()
    regret = chances.amax(1) - chances[range(len(chances)), other(inputs).argmax(1)]
    assert drop.kind == "estimated" and drop.points == drop.expected == pytest.approx(100 * float(regret.mean()))
    assert 0 <= drop.low < drop.points < drop.high


@pytest.mark.parametrize("room", [0, 1 << 20])
def test_other_outputs_lose_cosine_whether_or_not_they_fit_in_memory(tmp_path, monkeypatch, room):
    monkeypatch.setattr(module, "_KEPT_TARGETS", room)
    monkeypatch.setattr(module, "_KEPT_VALUES", 50)
    task, model = unlabelled(tmp_path, classifies=False)
    paired, other = Paired(task, model, "test"), noisy(model)
    drop = paired.drop(other)
    assert drop.kind == "cosine" and drop.low < drop.points < drop.high
    assert drop.points == pytest.approx(100 - float(task.evaluate(other, "test")["agreement"]), abs=1e-3)
    assert bool(paired.targets) == bool(room) and len(paired.baseline.outputs) == 50


def test_a_higher_error_is_a_drop(tmp_path):
    (tmp_path / "rows.csv").write_text("a,y\n" + "".join(f"{n},{n / 2}\n" for n in range(300)))
    task, _ = experiment(task="regression", data={"name": "table", "path": "rows.csv", "inputs": ["a"], "target": "y"})
    drop = Paired(task, lambda a: a / 2 + 1, "test").drop(lambda a: a / 2 + 3)
    assert (drop.points, drop.low, drop.high) == pytest.approx((2, 2, 2), abs=0.3)


def test_a_task_that_measures_whole_batches_has_no_interval():
    class Own(Task):
        def loss(self, outputs, targets):
            return outputs.square().mean()

    task, model = experiment(data=SAMPLE)
    drop = Paired(Own(task.data, 0), model, "test").drop(lambda images: 2 * model(images))
    assert drop.points == pytest.approx(0.75 * drop.metric) and drop.divergence == pytest.approx(1)
    assert drop.low is drop.high is None


@pytest.mark.parametrize(("classes", "has_top5"), [(2, False), (5, False), (6, True)])
def test_top5_needs_more_than_five_classes(classes, has_top5):
    task, _ = experiment(data=SAMPLE)
    assert ("top5" in task.measure(torch.randn(4, classes), torch.zeros(4, dtype=torch.long))) == has_top5
