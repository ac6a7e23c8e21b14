"""What only a GPU can show. `make gpu-check` runs these, and rehearses them on the CPU where there is none."""

import gc
import os
from itertools import islice
from pathlib import Path

import pytest
import torch

import compress
from benchmarks.launches import rehearsing_cuda, with_graphs
from tests.helpers import (
    Killed,
    difference,
    enliven,
    fit,
    images,
    killed_at,
    small_cnn,
    tiny_recipe,
    train_only,
    trainer_for,
    zeros,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
AGP = {"prune": {"sparsity": 0.8, "ramp": "cubic"}, "every": "1 steps"}
pytestmark = pytest.mark.skipif(DEVICE == "cpu" and "NNCOMPRESS_REHEARSE" not in os.environ, reason="needs CUDA")


@pytest.fixture(autouse=True)
def _on_cudas_path():
    with rehearsing_cuda():
        yield


@pytest.mark.parametrize("optimizer", ["adam", "sgd", "muon"])
def test_a_cuda_graph_trains_as_the_eager_step_does(optimizer):
    def trained(flag):
        train = {"epochs": 60, "optimizer": {"name": optimizer}, "lr_schedule": "linear", "cuda_graph": flag}
        return fit(tiny_recipe(AGP, task="siren", data={"batch_size": None}, train=train) | {"device": DEVICE})

    eager, captured = trained(False), trained(True)
    assert captured.step.obstacle is None and captured.progress["replayed_steps"] > 40
    assert difference(captured.model, eager.model, torch.rand(9, 2, device=DEVICE)) < 1e-2


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_whole_chain_is_replayed(precision, no_page):
    policies = [
        {"prune": {"pattern": "filter", "sparsity": 0.5}},
        AGP,
        {"distill": {}},
        {"quantize": {"method": "qat"}, "start": 2},
    ]
    train = {"epochs": 8, "precision": precision, "ema": 0.5}
    recipe = tiny_recipe(*policies, data={"crop": 2, "flip": True}, train=train, pretrain={})
    report = compress.run(with_graphs(recipe) | {"device": DEVICE}, out="run")
    assert report["compressed"]["sparsity"] > 0.8
    assert report["training"]["replayed"] and report["training"]["not_replayed_because"] is None


def test_refitting_and_calibration_stay_on_the_device():
    model, x = enliven(small_cnn(), images()).to(DEVICE), images(64)
    compress.prune(model, x[:2], pattern="filter", sparsity=0.5, criterion="reconstruction", refit=True, data=[x])
    assert sum(zeros(model).values())
    compress.quantize(model, [x])
    assert model(x.to(DEVICE)).isfinite().all() and {t.device.type for t in model.state_dict().values()} == {DEVICE}


def test_a_search_prunes_and_trains_on_the_device(no_page):
    model, x = compress.models.build("resnet20_cifar", width=4).eval(), images(256)
    keys = {"device": DEVICE, "train.epochs": 1, "train.cuda_graph": "auto"}
    report = compress.optimize(model, x.split(32), max_bytes=25_000, out="small", overrides=keys)
    assert report["compressed"]["bytes"] <= 25_000 and any("epoch" in each["name"] for each in report["candidates"])


def test_a_model_without_some_blocks_is_replayed(no_page):
    policies = [{"bypass": {"targets": ["layer?.2"]}}, {"distill": {}}]
    recipe = tiny_recipe(
        *policies, model={"name": "resnet20_cifar", "args": {"width": 4}}, train={"epochs": 4}, pretrain={}
    )
    report = compress.run(with_graphs(recipe) | {"device": DEVICE}, out="run")
    assert report["compressed"]["macs"] < 0.7 * report["baseline"]["macs"] and report["training"]["replayed"]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_killed_run_resumes_on_the_device(optimizer):
    train = {"optimizer": {"name": optimizer}, "checkpoint_every": "1 steps"}
    recipe = tiny_recipe(task="siren", train=train) | {"device": DEVICE}
    with pytest.raises(Killed), killed_at(7):
        train_only(recipe, Path("run"))
    resumed, whole = (train_only(recipe, Path(folder))["state"] for folder in ("run", "whole"))
    torch.testing.assert_close(resumed, whole, atol=1e-4, rtol=1e-3)


def test_freeing_one_trainers_graphs_does_not_harm_anothers():
    recipe = with_graphs(tiny_recipe(task="siren", train={"epochs": 20})) | {"device": DEVICE}
    alone, first, second = fit(recipe), trainer_for(recipe), trainer_for(recipe)
    list(islice(first.steps(), 10))
    steps = second.steps()
    list(islice(steps, 10))
    first.step.release_graphs()
    gc.collect()
    torch.cuda.empty_cache()
    list(steps)
    assert second.progress["replayed_steps"] > 40
    assert difference(second.model, alone.model, torch.rand(9, 2, device=DEVICE)) < 1e-2
