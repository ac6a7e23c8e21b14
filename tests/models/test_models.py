import sys
from argparse import Namespace
from pathlib import Path

import pytest
import safetensors.torch
import torch

import compress
from compress.models.catalog import expected_inputs
from compress.models.weights import load_weights
from tests.helpers import Net, fit, mlp, parameter_count, same_state, tiny_recipe, train_only, trainer_for, zeros

SMALL = {"widths": [4, 8, 16]}


def loaded(weights, **data):
    return trainer_for(tiny_recipe(model={"weights": weights}, data=data)).model


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {f"module.{name}": value for name, value in state.items()},
        lambda state: {
            "epoch": 3,
            "optimizer": {"state": {}},
            "state_dict": {f"model._orig_mod.{k}": v for k, v in state.items()},
        },
        lambda state: {"student": state},
    ],
)
def test_state_dicts_load_however_they_are_wrapped(wrap):
    state = compress.models.build("lenet5", **SMALL).state_dict()
    torch.save(wrap(state), "weights.pt")
    assert same_state(loaded("weights.pt").state_dict(), state)


def test_another_class_count_gets_a_new_head_and_says_so(caplog):
    state = compress.models.build("lenet5", num_classes=3, **SMALL).state_dict()
    safetensors.torch.save_file(state, "weights.safetensors")
    model = loaded("weights.safetensors")
    assert (
        model.fc2.out_features == 10
        and torch.equal(model.fc1.weight, state["fc1.weight"])
        and "fc2 is a new head" in caplog.text
    )


def test_a_thinned_checkpoint_is_a_start_also_for_other_classes():
    train_only(
        tiny_recipe({"prune": {"pattern": "filter", "sparsity": 0.5}}, {"thin": {}}, {"prune": {"sparsity": 0.5}}),
        Path("run"),
    )
    trainer = fit(tiny_recipe(model={"weights": "run/best.ckpt"}, data={"classes": 12}))
    assert trainer.model.fc2.weight.shape == (12, 8) and zeros(trainer.model)["conv2.weight"] == 100


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            lambda: compress.models.build("lenet5").state_dict(),
            r"of another shape: conv1.weight \[20, 1, 5, 5\] for \[4, 1, 5, 5\]",
        ),
        (lambda: mlp().state_dict(), "missing: conv1.weight.*not in the model: 0.weight"),
        (mlp, "pickled objects"),
    ],
)
def test_weights_that_do_not_fit_name_the_keys(content, message):
    torch.save(content(), "weights.pt")
    with pytest.raises(compress.InputError, match=message):
        loaded("weights.pt")


def test_weights_near_chance_get_a_warning(caplog):
    torch.save(compress.models.build("lenet5", **SMALL).state_dict(), "weights.pt")
    train_only(tiny_recipe(model={"weights": "weights.pt"}, data={"limit": 400}, train={"epochs": 0}), Path("run"))
    assert "class order" in caplog.text


@pytest.mark.parametrize(
    "name", ["resnet20_cifar", "resnet56_cifar", "mobilenet_v3_tiny", "torchvision/squeezenet1_1", "timm/resnet10t"]
)
def test_models_adapt_to_the_data(name):
    trainer = trainer_for(tiny_recipe() | {"model": {"name": name}})
    assert trainer.model(trainer.task.example()).shape == (2, 10)


def test_the_reference_sizes():
    assert [parameter_count(compress.models.build(name)) for name in ("lenet5", "resnet20_cifar")] == [431_080, 272_474]


def test_pretrained_models_bring_their_preprocessing():
    imagenet = {"channels": 3, "size": [224, 224], "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    imagenet["resizing"] = "torchvision"
    assert expected_inputs("timm/resnet18.a1_in1k", True) == imagenet | {
        "center_crop": 0.95,
        "interpolation": "bicubic",
    }
    assert expected_inputs("torchvision/resnet18", True) == imagenet | {
        "center_crop": 0.875,
        "interpolation": "bilinear",
    }


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(compress.InputError, match="pip install timm"):
        compress.models.build("timm/resnet18")


def test_a_model_that_insists_on_its_version_loads():
    compress.save(model := compress.models.build("torchvision/mnasnet0_5"), torch.randn(1, 3, 32, 32), "model.ckpt")
    assert same_state(
        compress.load("model.ckpt", model=compress.models.build("torchvision/mnasnet0_5")).state_dict(),
        model.state_dict(),
    )


def test_a_lightning_checkpoint_loads_and_names_what_is_skipped(caplog):
    state = compress.models.build("lenet5", **SMALL).state_dict()
    saved = {f"model.{name}": value for name, value in state.items()} | {"criterion.weight": torch.ones(10)}
    torch.save({"state_dict": saved, "hyper_parameters": {"args": Namespace(root=Path("data"))}}, "last.ckpt")
    assert same_state(loaded("last.ckpt").state_dict(), state)
    assert "argparse.Namespace" in caplog.text and "criterion.weight" in caplog.text


def test_a_damaged_onnx_file_is_named(cli):
    Path("model.onnx").write_bytes(b"\x08")
    assert "model.onnx is not a whole ONNX file" in cli("summary", "model.onnx")[2]


def test_the_new_head_is_the_layer_that_makes_the_output():
    def net(classes):
        return Net(lambda m, x: m.head(m.body(x)), head=torch.nn.Linear(6, classes), body=torch.nn.Linear(4, 6))

    trained, model = net(3), net(5)
    assert load_weights(model, trained.state_dict(), torch.randn(2, 4))
    assert torch.equal(model.body.weight, trained.body.weight)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("torchvision/ssdlite320_mobilenet_v3_large", {"size": [320, 320], "std": [1, 1, 1]}),
        ("torchvision/lraspp_mobilenet_v3_large", {"size": [520, 520], "center_crop": 1}),
        ("torchvision/raft_small", {"mean": [0.5, 0.5, 0.5]}),
        ("torchvision/vit_h_14", {"size": [518, 518], "interpolation": "bicubic"}),
        ("timm/convnext_base.fb_in22k_ft_in1k_384", {"crop_mode": "squash"}),
    ],
)
def test_other_presets_are_read_too(name, expected):
    found = expected_inputs(name, True)
    assert {key: found[key] for key in expected} == expected


def test_only_pretrained_weights_are_downloaded_and_a_failure_is_a_message(monkeypatch):
    def offline(*_, **__):
        raise OSError("no network")

    name = "torchvision/lraspp_mobilenet_v3_large"
    monkeypatch.setattr("torchvision.models.WeightsEnum.get_state_dict", offline)
    state = compress.models.build(name).state_dict()
    recipe = {"task": "segmentation", "model": {"name": name, "weights": "pretrained"}, "data": {"size": 32}}
    with pytest.raises(compress.InputError, match=r"cannot fetch.*no network"):
        trainer_for(recipe)
    monkeypatch.setattr("torchvision.models.WeightsEnum.get_state_dict", lambda *_, **__: state)
    model = trainer_for(recipe).model
    assert model.classifier.low_classifier.out_channels == model.classifier.high_classifier.out_channels == 3
    assert torch.equal(model.backbone["0"][0].weight, state["backbone.0.0.weight"])
