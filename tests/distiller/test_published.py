"""Distiller's own files, against what Distiller did with them."""

import copy
import functools
import json
import os
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn
from torchvision.models import vgg

import compress
from compress.core.state import state_of
from compress.distiller.schedules import load_schedule
from compress.pipeline.experiment import Experiment
from compress.pipeline.recipes import load_recipe
from tests.distiller.loops import Loop

FOLDER = Path(os.environ.get("NNCOMPRESS_SHARED", "missing")).resolve() / "distiller"
EXPECTED = json.loads((FOLDER / "expected.json").read_text()) if FOLDER.is_dir() else {"none": {"model": None}}
EVERY_EPOCH = bool(os.environ.get("NNCOMPRESS_EVERY_EPOCH"))
"""Full-size models through all their epochs, which takes minutes."""


def model_for(name):
    return copy.deepcopy(_built(name))


@functools.lru_cache(1)
def _built(name):
    """Drawing a large model's weights takes several times as long as copying them."""
    if name == "lstm_language_model":
        parts = {"encoder": nn.Embedding(50, 16), "rnn": nn.LSTM(16, 16, 2), "decoder": nn.Linear(16, 50)}
        parts["decoder"].weight = parts["encoder"].weight
        return nn.ModuleDict(parts)
    if name == "vgg19" and not EVERY_EPOCH:
        features = vgg.make_layers([width if width == "M" else 10 for width in vgg.cfgs["E"]])
        return nn.Sequential(OrderedDict(features=features, flat=nn.Flatten(), classifier=nn.Linear(490, 4)))
    return compress.models.build(
        f"torchvision/{name}" if name in ("alexnet", "vgg19", "resnet18", "resnet50") else name
    )


@pytest.mark.parametrize("file", sorted(EXPECTED, key=lambda file: EXPECTED[file]["model"]))
def test_rates_and_zero_counts(shared, file):
    expected, path = EXPECTED[file], FOLDER / "schedules" / file
    entries = load_schedule(path)[0].policies
    source = path
    if not EVERY_EPOCH and "imagenet'" in path.read_text() and expected["model"] == "resnet50":
        source = yaml.safe_load(path.read_text().replace("'imagenet'", "cifar10"))  # thinning traces smaller images
    loop = Loop(model_for(expected["model"]), source)
    sizes = sum(parameter.numel() for parameter in loop.model.parameters())
    thinning = [epoch for entry in entries if entry.shrink for epoch in entry.epochs]
    starts = [(entry.epochs or [entry.start])[0] for entry in entries if not entry.learning_rate]
    windows = [entry.epochs or range(entry.start, entry.end, entry.every) for entry in entries if entry.mask]
    counted = [int(epoch) for epoch in expected.get("zeros", ())]
    latest = {max((e for e in window if e <= epoch), default=0) for window in windows for epoch in counted}
    matter = {*(latest or starts), *thinning}
    if "apoz" in file:
        loop.model(torch.randn(2, 3, 32, 32))
    for epoch in range(max([120, *thinning]) + 1):
        if str(epoch) in expected.get("lr", {}):
            assert loop.lr == pytest.approx(expected["lr"][str(epoch)], rel=1e-6), epoch
        if EVERY_EPOCH or epoch in matter:
            loop.epoch(epoch)
        else:
            loop.scheduler.on_epoch_end(epoch)
        for name, count in expected.get("zeros", {}).get(str(epoch), {}).items():
            # Distiller's counts include the ties of its random weights.
            assert 0 <= count - loop.zeros(name) <= max(2, count * 1e-6), (epoch, name)
    if thinning and any(entry.mask for entry in entries):
        assert sum(parameter.numel() for parameter in loop.model.parameters()) < sizes


def test_every_file_converts_to_the_same_policies(shared, cli):
    for file in EXPECTED:
        assert cli("convert", FOLDER / "schedules" / file, "-o", "ours.yaml")[0] == 0
        assert load_schedule("ours.yaml")[0] == load_schedule(FOLDER / "schedules" / file)[0]
        recipe = load_recipe({"schedule": FOLDER / "schedules" / file}).recipe
        Path("recipe.yaml").write_text(recipe.as_yaml())
        assert load_recipe("recipe.yaml").recipe == recipe


def test_a_converted_schedule_gives_the_same_masks(shared, cli):
    original = FOLDER / "schedules" / "simplenet_mnist_pruning.yaml"
    Path("ours.yaml").write_text(cli("convert", original)[1])
    torch.manual_seed(0)
    theirs = Loop(compress.models.build("simplenet_mnist"), original).epoch(0).epoch(1).epoch(2).model
    torch.manual_seed(0)
    ours = compress.models.build("simplenet_mnist")
    scheduler = compress.Scheduler(ours, "ours.yaml", torch.optim.SGD(ours.parameters()), epochs=3, steps_per_epoch=2)
    for _ in range(6):
        scheduler.step()
    assert ours.conv2.weight.shape == (40, 18, 5, 5)
    assert all(torch.equal(mask, state_of(ours).masks[name]) for name, mask in state_of(theirs).masks.items())


def test_reference_models_have_the_same_parameters(shared):
    for name, shapes in json.loads((FOLDER / "models.json").read_text()).items():
        with torch.device("meta"):
            model = compress.models.build(name)
            size = 28 if "mnist" in name else 32 if "cifar" in name else 224
            assert model(torch.empty(2, 1 if size == 28 else 3, size, size)).shape == (2, 1000 if size == 224 else 10)
        assert {key: list(parameter.shape) for key, parameter in model.named_parameters()} == shapes


def test_the_checkpoint_loads_with_its_masks(shared):
    recipe = {"model": {"weights": FOLDER / "simplenet_cifar_checkpoint.pth.tar"}, "data": {"limit": 8}}
    model = Experiment(load_recipe(recipe).recipe).initial.model.cpu()
    logits = model(torch.ones(1, 3, 32, 32))[0, :4].tolist()
    assert logits == pytest.approx([0.00725, -0.02333, -0.01306, 0.08562], abs=1e-5)
    for name, count in {"conv2.weight": 1200, "fc1.weight": 38400}.items():
        assert (model.get_parameter(name) == 0).sum() == (state_of(model).masks[name] == 0).sum() == count


def test_post_training_ranges_come_from_the_statistics_file(shared):
    loop = Loop(model_for("resnet18").eval(), FOLDER / "schedules" / "resnet18_imagenet_post_train.yaml")
    quantizers = loop.scheduler.quantize([torch.randn(2, 3, 32, 32)])._quantizers
    bounds = {quantizer.name: quantizer.bounds.tolist() for quantizer in quantizers.activations}
    assert bounds[":x"] == pytest.approx([-2.0179028, 2.4849105]) and bounds["relu"] == pytest.approx([0, 3.3341676])
    assert {quantizer.grid.bits for quantizer in quantizers} == {6}


@pytest.mark.parametrize(
    ("file", "model", "epochs", "limit"),
    [
        ("simplenet_mnist_pruning.yaml", "simplenet_mnist", 3, 256),
        ("preact_resnet20_cifar_pact_test.yaml", "preact_resnet20_cifar", 1, 32),
    ],
)
@pytest.mark.long
def test_training_and_export(shared, no_page, file, model, epochs, limit):
    recipe = {
        "model": {"name": model},
        "data": {"limit": limit, "batch_size": 16},
        "train": {"epochs": epochs, "optimizer": {"name": "sgd", "lr": 0.02, "momentum": 0.9}},
        "schedule": FOLDER / "schedules" / file,
        "export": {"latency_batch": 1},
    }
    report = compress.run(recipe, out="run")
    assert all(check["passed"] for check in report["checks"])
    assert report["compressed"]["bytes"] < (0.3 if "pact" in file else 0.9) * report["baseline"]["bytes"]
    loaded = compress.load("run/best.ckpt")
    if "pact" in file:
        assert len(loaded._quantizers.layers[0].integer_form().dequantized()[0].unique()) <= 8
        assert {layer["bits"] for layer in report["layers"]} == {3, 32}
    else:
        assert loaded.conv2.weight.shape == (40, 18, 5, 5) and report["compressed"]["metric"] > 40
