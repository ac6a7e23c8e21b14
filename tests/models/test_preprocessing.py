"""A run and its usage code both prepare a picture as the model's own library does, pixel for pixel."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image

import compress
from compress.config.data import DataSettings
from compress.core.signature import Port
from compress.data.dataset import Data
from compress.deploying.hub_files import PROCESSOR, _plain_processor
from compress.models.catalog import expected_inputs, pretrained_labels
from compress.models.processors import processor_settings
from compress.pipeline.recipes import load_recipe
from compress.reporting.picture_usage import resized_picture
from tests.helpers import ROOT

SIZES = [(701, 467), (333, 502), (97, 130), (1301, 1024)]
PROCESSORS = {
    "ViT": {},
    "DeiT": {},
    "Beit": {"size": {"height": 256, "width": 256}, "do_center_crop": True},
    "Bit": {"size": {"shortest_edge": 256}},
    "CLIP": {},
    "Siglip": {},
    "ConvNext": {"size": {"shortest_edge": 224}},
    "ConvNext 384": {},
    "Levit": {},
    "PoolFormer": {},
    "MobileNetV2": {},
    "MobileViT": {"size": {"shortest_edge": 288}},
    "EfficientNet": {"resample": 0},
    "Segformer": {"size": {"height": 128, "width": 192}},
}


def photographs():
    """Yield each picture after saving it as a JPEG, as picture.png for the usage code and into a folder of data."""
    for width, height in SIZES:
        noise = np.random.default_rng(width).integers(0, 256, (height // 3, width // 3, 3), np.uint8)
        Path("photos").mkdir(exist_ok=True)
        for path in ("picture.png", *(f"photos/{number}.jpg" for number in range(3))):
            Image.fromarray(noise).resize((width, height)).save(path, "JPEG")
        yield Image.open("picture.png").convert("RGB")


def prepared(settings, processor=None):
    """Return the input that a run makes of the picture, and the one that its usage code makes."""
    data = Data(DataSettings(name="folder", path="photos", **settings), torch.device("cpu"), None)
    lines = resized_picture(Port("input", "float32", [1, 3, None, None]), data.picture_metadata(), processor, False)[1]
    exec("\n".join(lines), names := {"np": np})
    return next(data.load("train", [([0], None)], 0))[0].numpy(), names["inputs"]["input"]


@pytest.mark.parametrize("name", PROCESSORS)
def test_a_transformers_processor(name):
    processor = getattr(transformers, f"{name.split()[0]}ImageProcessor")(**PROCESSORS[name])
    processor.save_pretrained("deploy")
    settings = processor_settings(processor, 3)
    for picture in photographs():
        wanted = processor(picture, return_tensors="pt")["pixel_values"].numpy()
        for ours in prepared(settings, "deploy"):
            assert ours.dtype == np.float32 and np.abs(ours - wanted).max() < 1e-5
        in_levels = 255 * np.array(settings["std"])[:, None, None]
        assert np.abs((prepared(settings)[1] - wanted) * in_levels).mean() < 1  # the same steps in Pillow


@pytest.mark.parametrize("mode", ["center", "squash"])
def test_other_settings_get_a_processor_that_follows_them(mode):
    settings = {"size": [48, 48], "center_crop": 0.9, "crop_mode": mode, "interpolation": "bicubic"}
    settings |= {"mean": [0.1, 0.2, 0.3], "std": [0.5] * 3, "resizing": "transformers"}
    Path(PROCESSOR).write_text(json.dumps(_plain_processor(settings)))
    for _ in photographs():
        assert np.abs(np.subtract(*prepared(settings, "."))).max() < 1e-5


def test_a_processor_that_cannot_be_matched_is_named(caplog):
    assert "resizing" not in processor_settings(transformers.DonutImageProcessor(size={"height": 64, "width": 48}), 3)
    assert "DonutImageProcessor resizes pictures in a way" in caplog.text
    assert processor_settings(transformers.DetrImageProcessor(), 3)["crop_mode"] == "squash"


@pytest.mark.parametrize(
    "name",
    [
        "timm/resnet18.a1_in1k",
        "timm/convnext_base.fb_in22k_ft_in1k_384",
        "timm/vit_base_patch16_224.augreg_in21k_ft_in1k",
        next(f"timm/{each}" for each in timm.list_pretrained() if timm.get_pretrained_cfg(each).crop_mode == "border"),
        "torchvision/resnet50",
        "torchvision/efficientnet_b2",
        "torchvision/inception_v3",
    ],
)
def test_timm_and_torchvision(name):
    library, inner = name.split("/")
    if library == "timm":
        config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(inner).to_dict())
        transform = timm.data.create_transform(**config)
    else:
        transform = torchvision.models.get_model_weights(inner).DEFAULT.transforms()
    for picture in photographs():
        for ours in prepared(expected_inputs(name, True)):
            assert np.abs(ours - transform(picture).numpy()).max() < 1e-5


@pytest.mark.parametrize("resizing", ["direct", "torchvision"])
@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_the_example_program_prepares_a_picture_alike(mode, resizing, monkeypatch):
    settings = {"size": [20, 28], "center_crop": 0.875, "crop_mode": mode, "interpolation": "bicubic"}
    settings |= {"mean": [0.1, 0.2, 0.3], "std": [0.5] * 3, "resizing": resizing, "channel_order": "bgr"}
    next(photographs()).save("picture.png")
    compress.export(torch.nn.Flatten(), torch.zeros(2, 3, 20, 28), "model.onnx", metadata=settings | {"labels": None})
    monkeypatch.setattr(sys, "argv", ["", "model.onnx", "picture.png"])
    given = runpy.run_path(str(ROOT / "examples/run_onnx.py"))["inputs"]["input"]
    assert np.abs(given - prepared(settings)[1]).max() < (0.01 if resizing == "direct" else 1e-6)


def test_a_run_that_a_release_stored_keeps_its_resizing():
    stored = load_recipe({"data": {"name": "folder", "path": ".", "center_crop": 0.95}}).recipe.as_data()
    assert load_recipe(stored).recipe.data.resizing is None
    del stored["data"]["resizing"]
    assert load_recipe(stored).recipe.data.resizing == "direct"


def test_timms_classes_have_imagenets_names():
    assert pretrained_labels("timm/resnet18.a1_in1k", {})[654] == "minibus"
