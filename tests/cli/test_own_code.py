import json
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import compress
from compress.models.resnet import CifarResNet
from tests.cli.test_runs import recipe_file, sets
from tests.data.test_data import class_folders, picture
from tests.helpers import ROOT, Killed, fit, killed_at, same_state, tiny_recipe, train_only

CODE = """
from pathlib import Path
import torch
from torch import nn

Path("imported").touch()

def model(hidden=8):
    return nn.Sequential(nn.Linear(4, hidden), nn.ReLU(), nn.Linear(hidden, 2))

class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return torch.randn(4) + 3 * (index % 2), index % 2

def broken():
    return 1 / 0
"""


def own_recipe(**blocks):
    Path("mine.py").write_text(CODE)
    return (
        tiny_recipe({"prune": {"sparsity": 0.5}})
        | {"model": {"name": "mine.py:model"}, "data": {"name": "mine.py:Points", "batch_size": 20}}
        | blocks
    )


def test_own_code_runs_from_a_recipe_but_never_from_a_checkpoint_alone(cli, no_page):
    report = compress.run(own_recipe(), out="run")
    assert report["compressed"]["metric"] > 80 and report["baseline"]["metric"] is None
    Path("imported").unlink()
    Path("mine.py").write_text(CODE + "\n")
    for arguments in (
        ["evaluate", "run/best.ckpt"],
        ["export", "run"],
        ["summary", "run"],
        ["evaluate", "run/model.onnx"],
    ):
        status, _, errors = cli(*arguments)
        assert status == 2 and "--trust-code" in errors
    with pytest.raises(compress.InputError, match="names the code"):
        compress.run(tiny_recipe() | {"model": {"weights": "run/best.ckpt"}})
    instance = compress.load("run/best.ckpt", model=nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)))
    assert not Path("imported").exists()
    assert same_state(compress.load("run/best.ckpt", trust_code=True).state_dict(), instance.state_dict())
    assert cli("evaluate", "run/best.ckpt", "--trust-code")[0] == 0


def test_a_data_sets_own_randomness_resumes_exactly():
    recipe = own_recipe(train={"epochs": 2, "checkpoint_every": "1 steps"})
    with pytest.raises(Killed), killed_at(5):
        train_only(recipe, Path("run"))
    assert same_state(train_only(recipe, Path("run"))["state"], train_only(recipe, Path("whole"))["state"])


def test_an_exception_in_user_code_keeps_its_traceback(cli):
    with pytest.raises(ZeroDivisionError) as raised:
        cli("--recipe", recipe_file(own_recipe(model={"name": "mine.py:broken"})))
    assert raised.traceback[-1].name == "broken"
    status, _, errors = cli("--recipe", recipe_file(own_recipe(model={"name": "mine.py:modle"})))
    assert status == 2 and "tiny.yaml" in errors and "Did you mean 'model'?" in errors


def test_running_out_of_memory_suggests_what_to_set(cli, monkeypatch):
    monkeypatch.setattr("compress.training.step.Step.update_weights", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    status, _, errors = cli("--recipe", recipe_file(tiny_recipe()))
    assert status == 1 and "train.accumulate" in errors


def test_the_inpainting_example(cli, no_page):
    shortened = sets("data.limit=128", "pretrain.epochs=1", "train.epochs=2")
    assert cli("--recipe", ROOT / "examples/inpainting/recipe.yaml", *shortened, "--out", "run")[0] == 0
    report = json.loads(Path("run/report.json").read_text())
    assert report["metric"] == "psnr" and report["compressed"]["macs"] < 0.6 * report["baseline"]["macs"]


def test_the_own_loop_example(capsys):
    runpy.run_path(str(ROOT / "examples/own_loop.py"))
    assert "sparsity 92%, training accuracy 9" in capsys.readouterr().out and Path("rings.onnx").stat().st_size < 12_000


def test_init_and_one_run_give_a_pruned_int8_file(cli, no_page, monkeypatch):
    class_folders("my photos: 1")
    monkeypatch.setattr("compress.models.resnet.resnet20", partial(CifarResNet, 1))  # a third of the layers to export
    assert cli("init", "--model", "resnet20_cifar", "--data", "my photos: 1", "-o", "project")[0] == 0
    assert cli("--recipe", "project/recipe.yaml", "--out", "run")[0] == 0
    report = json.loads(Path("run/report.json").read_text())
    assert report["compressed"]["sparsity"] > 0.6 and report["quantization"]["float_layers"] == []
    assert cli("init", "-o", "project")[0] == 2


def test_unlabelled_images_calibrate_and_agreement_is_the_metric(no_page):
    train_only(tiny_recipe(), Path("trained"))
    for index in range(20):
        picture(f"flat/{index}.jpg", (12 * index,) * 3)
    recipe = {
        "model": {"weights": "trained/best.ckpt"},
        "data": {"name": "folder", "path": "flat"},
        "train": {"epochs": 0},
        "schedule": "ptq",
    }
    report = compress.run(recipe, {"schedule.policies.0.quantize.max_drop": 1})
    assert (report["metric"], report["baseline"]["metric"]) == ("agreement", 100)


@pytest.mark.long
def test_profile_splits_a_step_and_compares_arrangements(cli):
    recipe = recipe_file(tiny_recipe({"quantize": {"method": "qat"}, "start": "10%"}, train={"epochs": 20}))
    status, output, _ = cli("profile", "--recipe", recipe, "--steps", 2, "--at", "50%", "--trace", "trace.json")
    assert status == 0 and all(
        words in output for words in ("data wait", "communication", "Peak memory", "The bottleneck is")
    )
    assert any("FakeQuantize" in event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"])
    status, output, _ = cli("profile", "--recipe", recipe, "--steps", 2, "--sweep", "train.accumulate=2")
    assert status == 0 and "accumulate=2" in output and "peak MB" in output


def test_a_model_that_cannot_be_exported_is_refused_before_training():
    recipe = own_recipe(model={"name": "mine.py:Moody"})
    moody = "class Moody(nn.Linear):\n  def __init__(self): super().__init__(4, 2)\n"
    Path("mine.py").write_text(
        f"{CODE}{moody}  def forward(self, x): return super().forward(x if x.max() > 1 else -x)\n"
    )
    with pytest.raises(compress.InputError, match="no ONNX file could be written"):
        compress.run(recipe)


def test_a_factorys_split_image_folder_of_mixed_sizes():
    class_folders(classes="abcdefghijkl", count=2)
    picture("images/a/wide.png", size=(40, 20))
    imports = "import torch, torchvision\ndef data(path):\n"
    Path("mine.py").write_text(
        f"{imports}  return torch.utils.data.random_split(torchvision.datasets.ImageFolder(path), [0.8, 0.2])[0]"
    )
    blocks = {"model": {"name": "resnet20_cifar"}, "data": {"name": "mine.py:data", "path": "images"}}
    assert fit(tiny_recipe(train={"epochs": 1}) | blocks).model.fc.out_features == 12
