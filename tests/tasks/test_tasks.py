import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import compress
from compress.exporting.runtime import OnnxModel
from compress.pipeline.experiment import Experiment
from compress.pipeline.recipes import load_recipe
from tests.helpers import DETECTOR, ROOT
from tests.texts import save_bert


def experiment(**recipe):
    return Experiment(load_recipe(recipe).recipe)


def test_a_regression_takes_and_gives_the_tables_units(no_page):
    small, large = torch.rand(300) / 1000, torch.rand(300) * 1e5
    price = 5e6 + 1e8 * small + large
    rows = torch.stack([small, large, torch.ones(300), price], 1)
    np.savetxt("table.csv", rows, delimiter=",", header="small,large,constant,price", comments="")
    recipe = {"task": "regression", "data": {"name": "table", "path": "table.csv", "target": "price", "batch_size": 32}}
    recipe |= {"train": {"epochs": 10, "optimizer": {"name": "adam", "lr": 3e-3}}, "schedule": "ptq"}
    assert compress.run(recipe, out="run")["compressed"]["rmse"] < price.std() / 5
    for model in (OnnxModel(Path("run/model.onnx")), compress.load("run")):
        assert (model(rows[:, :3])[:, 0] - price).std() < price.std() / 5
    command = [sys.executable, ROOT / "examples/run_onnx.py", "run/model.onnx", "0.0005", "50000", "1"]
    assert float(subprocess.check_output(command, text=True)[1:].partition("]")[0]) == pytest.approx(5.1e6, abs=1e4)
    taught = {"model": {"weights": "run/best.ckpt"}, "schedule": {"policies": [{"distill": {}}]}}
    made = experiment(**recipe | taught)
    scheduler = made.scheduler(
        made.initial.model, made.recipe.train, made.recipe.schedule, {"baseline": made.initial.model}
    )
    scheduler.begin_step()
    batch = next(made.task.samples())
    one_deviation_off = made.initial.model(batch.inputs) + price.std()
    assert scheduler.adjust_loss(torch.zeros(()), batch, one_deviation_off).item() == pytest.approx(0.5, abs=0.1)
    with pytest.raises(compress.InputError, match="Set task: regression"):
        compress.run(recipe | {"task": "classification"})


def masked_folder(levels):
    for name in ("images", "masks"):
        Path("set", name).mkdir(parents=True)
        for number in range(10):
            pixels = np.full((8, 8), levels[0], np.uint8)
            pixels[:, : number % 4 + 1], pixels[0] = levels[1], levels[-1]
            Image.fromarray(pixels).save(f"set/{name}/{number}.png")


def test_mean_iou_adds_up_areas_and_ignores_unlabelled_pixels():
    masked_folder([0, 1, 255])
    task = experiment(task="segmentation", data={"path": "set", "holdout": 0.3}).task
    masks = next(task.load("test", [(torch.arange(task.size_of("test")), None)])).targets
    background = (masks == 0).sum() / (masks != 255).sum()
    assert task.evaluate(lambda x: torch.zeros(len(x), 2, 4, 4), "test")["miou"] == pytest.approx(50 * background)


def test_masks_are_augmented_with_their_images():
    masked_folder([0, 255])
    task = experiment(task="segmentation", data={"path": "set", "crop": 2, "flip": True, "mean": 0, "std": 1}).task
    images, masks, _ = next(task.steps(0, 1))[0][0].ready(task.device)
    assert set(masks.unique().tolist()) == {0, 1, 255} and torch.equal(images[:, 0] > 0.5, masks == 1)
    Path("set/masks/3.png").unlink()
    with pytest.raises(compress.InputError, match=r"3\.png has no mask"):
        experiment(task="segmentation", data={"path": "set"})


@pytest.mark.parametrize("pooling", [None, "mean"])
def test_agreement_of_embeddings_is_a_centred_cosine_without_padding(pooling):
    model = save_bert("bert", "BertModel")
    Path("table.csv").write_text("one,two\n" + "a good film,the plot is very bad\n" * 20)
    data = {"name": "table", "path": "table.csv", "pooling": pooling}
    task = experiment(model={"name": "transformers/bert", "weights": "pretrained"}, data=data).task

    def changed(real, padding):
        def predict(**inputs):
            hidden, is_real = model(**inputs)[0], inputs["attention_mask"][..., None] == 1
            return torch.where(is_real, real(hidden, is_real), padding)

        return float(task.evaluate(predict, "train")["agreement"])

    assert task.size_of("train") == 32  # each text by itself
    centre = task.answer.centre
    assert changed(lambda x, _: 2 * x - centre, 1e6) == pytest.approx(100)
    assert changed(lambda x, _: 2 * centre - x, 0) == pytest.approx(-100)
    averaged = changed(lambda x, is_real: (x * is_real).sum(1, keepdim=True) / is_real.sum(1, keepdim=True), 0)
    assert (averaged == pytest.approx(100)) == bool(pooling)


def test_a_factory_may_give_several_inputs(cli, no_page):
    Path("own.py").write_text(
        "import torch\n"
        "def model(): return Pair()\n"
        "class Pair(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(4, 2)\n"
        "    def forward(self, a, b): return super().forward(a - b)\n"
        "def data(): return [((x[0], x[1]), int(x[0, 0] > x[1, 0])) for x in torch.randn(40, 2, 4)]\n"
    )
    recipe = {"model": {"name": "own.py:model"}, "data": {"name": "own.py:data"}, "train": {"epochs": 1}}
    compress.run(recipe, out="run")
    assert [each.name for each in OnnxModel(Path("run/model.onnx")).inputs] == ["a", "b"]
    assert cli("evaluate", "run/model.onnx", "--trust-code")[0] == 0


def test_a_detector_is_judged_before_its_boxes_are_decoded():
    Path("own.py").write_text(DETECTOR)
    made = experiment(model={"name": "own.py:Detector"}, data={"name": "own.py:data"})
    model = made.initial.model.requires_grad_(False)
    assert made.evaluate(model, "test")["agreement"] == pytest.approx(100)
    model.net[2].bias += made.task.answer.spreads[0] / 2  # an error of half the spread leaves an R² of 0.75
    assert made.evaluate(model, "test")["agreement"] == pytest.approx(75)


def noisy(model):
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data += weight.data.abs().mean() * torch.randn_like(weight)
    return model


@pytest.mark.parametrize(
    "recipe",
    [
        {"data": {"limit": 200}},
        {"task": "segmentation", "data": {"name": "shapes", "limit": 12}},
        {"task": "siren", "data": {"name": "image", "size": 16}},
    ],
)
def test_the_drop_is_the_difference_of_the_metrics(recipe):
    made = experiment(**recipe)
    model, other = made.initial.model, noisy(made.initial.model)
    before, after = (made.evaluate(each, "validation")[made.task.metric] for each in (model, other))
    drop, same = map(made.compare_with(model).drop_of, (other, model))
    assert (drop.kind, drop.examples) == ("measured", made.task.size_of("validation"))
    assert (drop.points, drop.metric) == pytest.approx((before - after, after), abs=1e-4)
    assert drop.low < drop.points < drop.high and drop.divergence > 0
    assert same.low < same.points == same.expected == 0 < same.high and same.divergence < 1e-6


def test_a_higher_error_is_a_drop():
    Path("rows.csv").write_text("a,y\n" + "".join(f"{n},{n / 2}\n" for n in range(300)))
    made = experiment(data={"name": "table", "path": "rows.csv", "inputs": ["a"], "target": "y"})
    drop = made.compare_with(lambda a: a / 2 + 1).drop_of(lambda a: a / 2 + 3)
    assert (drop.points, drop.low, drop.high) == pytest.approx((2, 2, 2), abs=0.3)


@pytest.mark.parametrize(
    "method",
    ["", "    def evaluate(self, predict, split, *_): return {'loss': predict(self.example()).square().mean()}"],
)
def test_a_task_that_measures_whole_batches_has_no_interval(method):
    Path("own.py").write_text(
        "import compress\nclass Own(compress.Task):\n"
        f"    def loss(self, outputs, targets): return outputs.square().mean()\n{method}"
    )
    made = experiment(task="own.py:Own", data={"limit": 200})
    model = made.initial.model.eval()
    drop = made.compare_with(model).drop_of(lambda images: 2 * model(images))
    assert drop.points == pytest.approx(0.75 * drop.metric) and drop.low is drop.high is None
