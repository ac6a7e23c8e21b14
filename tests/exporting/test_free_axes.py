"""A file is right at every size that its model takes, or the export is refused with the range."""

import copy
import types
from pathlib import Path

import pytest
import torch
from torch import nn

import compress
from benchmarks.families import from_config, pixels
from compress.config.exporting import ExportSettings
from compress.core.modules import predict, relative_error
from compress.exporting.errors import FreeAxisError
from compress.exporting.exporter import write_checked
from compress.exporting.runtime import OnnxModel
from tests.helpers import Net, check_thinning, conv, difference, images

IDS = torch.randint(9, (2, 6))
FREE = {"input": [2, 3]}


def file_error(path, model, inputs):
    return relative_error(OnnxModel(path).outputs(inputs), predict(model, inputs))


def in_a_new_file(source):
    module = types.ModuleType("elsewhere")
    exec(source, vars(module))
    return module


@pytest.mark.parametrize("step", ["float", "thinned", "static"])
def test_len_of_a_tensor_keeps_the_batch_free_in_any_file(step):
    helper = in_a_new_file("def flat(x): return x.reshape(len(x), -1).view(len(x), 512)")
    model = Net(lambda m, x: m.fc(helper.flat(m.a(x))), a=conv(3, 8), fc=nn.Linear(512, 5)).eval()
    result = check_thinning(model, images()) if step == "thinned" else copy.deepcopy(model)
    if step == "static":
        compress.quantize(result, [images(16)])
    path = compress.export(result, images(), "model.onnx")
    assert OnnxModel(path).fixed_batch is None and "len" not in vars(helper)
    assert file_error(path, result, images(7)) < 0.02 and difference(result, model, images(7)) < 0.06


def branching(condition):
    def forward(m, x):
        y = m.fc(m.embed(x))
        return y.tanh() if condition(*x.shape) else y

    return Net(forward, embed=nn.Embedding(9, 8), fc=nn.Linear(8, 4)).eval()


@pytest.mark.parametrize(
    ("condition", "keys", "holds_for"),
    [
        (lambda _, length: length > 8, None, "length <= 8"),
        (lambda _, length: length > 3000, None, "length <= 3000"),
        (lambda _, length: length == 77, None, "length != 77"),
        (lambda _, length: length < 5, None, "length >= 5"),
        (lambda batch, _: batch > 100, None, "batch <= 100"),
        (lambda _, length: length > 8, {"activations": "static"}, "length <= 8"),
        (lambda _, length: length > 8, {"activations": "dynamic"}, "length <= 8"),
    ],
)
def test_a_branch_on_a_size_is_refused_with_the_range(condition, keys, holds_for):
    model = branching(condition) if keys is None else compress.quantize(branching(condition), [IDS], **keys)
    with pytest.raises(FreeAxisError, match=rf"is correct only for {holds_for}.*fix the .*size with export\."):
        compress.export(model, IDS, "model.onnx")
    assert not list(Path().iterdir())


def test_the_advised_setting_lets_such_a_model_export():
    model = branching(lambda _, length: length > 8)
    assert OnnxModel(compress.export(model, IDS, "model.onnx", free_axes={"input": []})).inputs[0].shape == ["batch", 6]


def test_a_branch_in_thinned_code_is_refused_too():
    def forward(m, x):
        y = m.a(x if x.shape[2] < 100 else 2 * x)
        return m.fc(y.mean((2, 3)).view(-1, 8))

    model = check_thinning(Net(forward, a=conv(3, 8), fc=nn.Linear(8, 2)), images())
    with pytest.raises(FreeAxisError, match="input_2 <= 99"):
        compress.export(model, images(), "model.onnx", free_axes=FREE)


def test_a_range_that_is_too_wide_to_check_is_named(caplog):
    compress.export(branching(lambda _, length: length > 50_000), IDS, "model.onnx")
    assert "right only for length <= 50000" in caplog.text


def unet(finish=lambda y: y):
    def forward(m, x):
        if x.shape[2] % 8:
            raise ValueError("The height must be a multiple of 8.")
        return finish(m.out(torch.cat([x, m.up(m.down(x).relu())], 1)))

    return Net(forward, down=nn.Conv2d(3, 4, 8, 8), up=nn.Upsample(scale_factor=8), out=conv(7, 3)).eval()


@pytest.mark.parametrize("quantized", [False, True])
def test_a_unet_that_takes_only_multiples_gets_free_axes(quantized):
    model = compress.quantize(unet(), [images(16, 16)]) if quantized else unet()
    path = compress.export(model, images(2, 16), "model.onnx", free_axes=FREE)
    for size in ((8, 8), (24, 72)):
        assert file_error(path, model, torch.randn(1, 3, *size)) < (0.03 if quantized else 1e-5)


def test_a_branch_is_found_among_the_multiples_that_a_unet_takes():
    with pytest.raises(FreeAxisError, match="input_3 <= 203"):
        compress.export(unet(lambda y: -y if y.shape[3] > 203 else y), images(2, 16), "model.onnx", free_axes=FREE)


def test_a_model_that_takes_one_size_is_refused_with_the_same_class():
    model = nn.Sequential(nn.MaxPool2d(4), nn.Flatten(), nn.Linear(12, 2))
    with pytest.raises(FreeAxisError, match="takes no other size") as refusal:
        compress.export(model, images(), "model.onnx", free_axes=FREE)
    assert isinstance(refusal.value, compress.InputError)


def test_dinov2_is_refused_at_its_native_size_and_right_from_another():
    pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 0, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    model, free = from_config("Dinov2Model", "Dinov2", **sizes)().eval(), {"pixel_values": [2, 3]}
    with pytest.raises(FreeAxisError, match=r"is correct only for .*== 16"):
        compress.export(model, pixels(32)(2, 0), "model.onnx", free_axes=free)
    path = compress.export(model, pixels(48)(2, 0), "model.onnx", free_axes=free)
    for size in ((32, 32), (24, 64)):
        assert file_error(path, model, {"pixel_values": torch.rand(1, 3, *size)}) < 1e-3


def test_a_model_with_a_limit_on_positions_is_checked_at_that_limit():
    model = Net(lambda m, x: m.embed(x) + m.positions[: x.shape[1]], embed=nn.Embedding(9, 4))
    model.positions = nn.Parameter(torch.randn(512, 4))
    checks = write_checked(model.eval(), IDS, Path("model.onnx"), ExportSettings(), {})
    assert checks[-1].passed and checks[-1].name.endswith("length 512")
