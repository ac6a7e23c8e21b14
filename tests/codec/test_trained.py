import numpy as np
import pytest
import torch

import compress
from compress.codec.container import read, unpack
from compress.codec.rendering import picture_psnr, render
from compress.codec.trained import encode_trained, load_trained
from compress.data.images import save_png
from compress.errors import InputError
from compress.models.siren import Siren
from compress.quantization.quantized import quantizers_of
from compress.tasks import siren
from compress.training import checkpoint
from tests.codec.helpers import cat

HEIGHT, WIDTH = 24, 36
COORDINATES = siren.coordinates(torch.arange(HEIGHT * WIDTH), HEIGHT, WIDTH)


def saved(folder, edit=lambda model: model, name="siren", **args):
    args = {"width": 16, "depth": 3} | args
    model = Siren(**args)
    with torch.no_grad():
        model.output.weight.mul_(10)  # so that the picture has contrast
    model = edit(model).eval()
    save_png(cat(), folder / "cat.png")
    header = {
        "model": {"name": name, "args": args},
        "input": checkpoint.describe_input(model, COORDINATES),
        "metadata": {"size": [HEIGHT, WIDTH]},
        "recipe": {"data": {"path": str(folder / "cat.png")}},
    }
    checkpoint.write(folder / "best.ckpt", header | checkpoint.snapshot_of(model))
    return model


def pruned(model):
    return compress.prune(model, sparsity=0.7)


def thinned(model):
    return compress.thin(compress.prune(model, COORDINATES[:2], pattern="filter", sparsity=0.5), COORDINATES[:2])


def quantized(model, **keys):
    return compress.quantize(model, [COORDINATES], **keys)


@pytest.mark.parametrize(
    "args",
    [
        {"depth": 1, "out_channels": 1},
        {"omega": 7.5, "frequencies": 3},
        {"width": 1, "frequencies": 50},
        {"edit": pruned},
        {"edit": thinned, "frequencies": 2},
    ],
    ids=["grey", "frequencies", "narrow", "pruned", "thinned"],
)
def test_the_file_shows_what_the_model_shows(tmp_path, args):
    model = saved(tmp_path, **args)
    network = unpack(encode_trained(load_trained(tmp_path), bpp=100))
    assert network.layout.units == tuple(len(layer.weight) for layer in model.layers)
    assert picture_psnr(render(network), siren.render(model, HEIGHT, WIDTH)) > 50


@pytest.mark.parametrize("keys", [{}, {"group_size": 16}])
def test_a_model_without_one_step_a_row_is_rounded_anew(keys, tmp_path):
    model = saved(tmp_path, lambda model: quantized(model, **keys), width=32)
    network = unpack(encode_trained(load_trained(tmp_path), bpp=100))
    with quantizers_of(model).weights_alone():
        assert picture_psnr(render(network), siren.render(model, HEIGHT, WIDTH)) > 45


def test_a_quantized_model_keeps_its_own_integers(tmp_path):
    model = saved(tmp_path, lambda model: quantized(thinned(model), smooth=False))
    network, layers = unpack(encode_trained(load_trained(tmp_path), bpp=100)), quantizers_of(model).layers
    for matrix, layer in zip(network.matrices[:-1], layers, strict=True):
        assert np.array_equal(matrix.integers, layer.integer_form().weight.detach())
    with quantizers_of(model).only(*layers):
        assert picture_psnr(render(network), siren.render(model, HEIGHT, WIDTH)) > 45


def test_pruned_weights_stay_zero_and_make_the_file_smaller(tmp_path):
    saved(tmp_path, width=32)
    dense = encode_trained(load_trained(tmp_path), bpp=100)
    model = saved(tmp_path, pruned, width=32)
    sparse = encode_trained(load_trained(tmp_path), bpp=100)
    assert len(sparse) < 0.5 * len(dense)
    assert not unpack(sparse).matrices[1].integers[(model.layers[1].weight == 0).numpy()].any()


def test_the_rate_is_kept_or_its_minimum_named(tmp_path):
    saved(tmp_path)
    trained = load_trained(tmp_path)
    assert 0.95 * 432 <= len(encode_trained(trained, 4)) <= 432
    with pytest.raises(InputError, match="minimum"):
        encode_trained(trained, 0.1)


def test_without_its_picture_a_network_is_compared_with_itself(tmp_path, cli):
    model = saved(tmp_path)
    (tmp_path / "cat.png").unlink()
    status, _, err = cli("encode", "--from", "best.ckpt")
    assert status == 0
    assert "picture is missing" in err
    assert 45 < picture_psnr(render(read(tmp_path / "best.siren")), siren.render(model, HEIGHT, WIDTH)) < 55


def test_what_does_not_belong_together_is_refused(tmp_path):
    saved(tmp_path)
    save_png(cat(9, 9), tmp_path / "other.png")
    with pytest.raises(InputError, match=r"9×9 pixels.*36×24"):
        load_trained(tmp_path, tmp_path / "other.png")
    saved(tmp_path, name="mine.py:build")
    with pytest.raises(InputError, match="built-in `siren`"):
        load_trained(tmp_path)
