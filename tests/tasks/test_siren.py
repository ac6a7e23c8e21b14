import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import compress
from compress.core.modules import relative_error
from compress.exporting.runtime import OnnxModel
from compress.tasks.fidelity import ssim
from compress.tasks.siren import coordinates, render, to_levels
from tests.helpers import tiny_recipe


@pytest.mark.parametrize("shape", [(1, 9, 3), (7, 4)])
def test_the_reported_psnr_is_that_of_the_saved_png(shape):
    original = np.random.default_rng(0).integers(0, 2, shape, dtype=np.uint8) * 255
    Image.fromarray(original).save("picture.png")
    recipe = tiny_recipe(
        task="siren", data={"path": "picture.png", "size": None, "batch_size": None}, train={"epochs": 40}
    )
    result = compress.run(recipe, out="run")["compressed"]
    saved = np.array(Image.open("run/reconstruction.png"))
    mse = np.mean((saved / 255 - original / 255) ** 2)
    assert result["metric"] == pytest.approx(-10 * math.log10(mse), abs=1e-3) and result["mse"] == pytest.approx(
        mse, abs=1e-6
    )
    assert result["bpp"] == 8 * result["bytes"] / (shape[0] * shape[1]) and -1 < result["ssim"] <= 1
    assert (
        len(OnnxModel(Path("run/model.onnx"))(torch.rand(1234, 2))) == 1234
        and Path("run/report.html").read_text().count("image/png") == 3
    )


def test_coordinates_are_pixel_centres_and_nothing_is_transposed():
    assert coordinates(torch.tensor([0, 7]), 2, 4).tolist() == [[-0.5, -0.75], [0.5, 0.75]]
    assert render(lambda x: x[:, 1:], 1, 4).tolist() == [[[32, 96, 159, 223]]]


def test_values_beyond_the_range_clamp():
    assert to_levels(torch.tensor([-3.0, -1, 1, 1.2])).tolist() == [0, 0, 255, 255]


def test_ssim_of_flat_images_follows_its_formula():
    dark, light = torch.full((1, 20, 20), 51, dtype=torch.uint8), torch.full((1, 20, 20), 102, dtype=torch.uint8)
    assert ssim(dark, dark) == pytest.approx(1) and ssim(dark, light) == pytest.approx(
        (0.16 + 1e-4) / (0.2 + 1e-4), abs=1e-4
    )


def test_the_initialization_is_the_papers():
    model = compress.models.build("siren", width=256, omega=30)
    largest = [layer.weight.abs().max().item() for layer in model.layers[:2]]
    assert largest == pytest.approx([1 / 2, math.sqrt(6 / 256) / 30], rel=0.02)


@pytest.mark.parametrize(("count", "depth"), [(50, 3), (50, 2), (50, 1), (5000, 3)])
def test_the_fused_pass_has_autograds_values_and_gradients(count, depth):
    model, x = compress.models.build("siren", width=16, depth=depth, frequencies=2), torch.rand(count, 2)
    results = []
    for inputs in (x, x.clone().requires_grad_()):  # a gradient for the inputs takes the plain path
        outputs = model(inputs)
        results.append([outputs.detach(), *torch.autograd.grad(outputs.square().mean(), model.parameters())])
    assert "Addmm" in type(outputs.grad_fn).__name__ and "Addmm" not in type(model(x).grad_fn).__name__
    assert relative_error(*results) < 1e-3
