"""An imported file computes what ONNX Runtime does, and its export can replace it."""

import json
import logging
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn
from torch.nn import functional as F

import compress
from compress.errors import InputError
from compress.importing.operators import TRANSLATIONS, Translation
from compress.pruning.blocks import bypass, residual_blocks
from tests.importing.files import (
    NHWC,
    NHWC_WEIGHTS,
    STATEFUL,
    STATEFUL_WEIGHTS,
    Convolutional,
    assert_matches,
    encoder_file,
    exported,
    interface,
    operators,
    parsed,
    run,
    tokens,
)

PICTURES = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def steps_of(model):
    steps = [each for step in json.loads(model.program)["steps"] for each in (step, *step["steps"])]
    return [
        step["options"].get("class", step["name"] if step["kind"] == "operator" else step["kind"]) for step in steps
    ]


def sizes(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("opset", [9, 10, 11, 14, 17, 20])
def test_a_convolutional_file_of_any_opset_matches_and_takes_any_batch(opset):
    model = compress.load(path := exported(Convolutional(), PICTURES[:1], opset=opset))
    assert model.takes_batches and {"HardSwish", "Swish", "Resize"} <= set(steps_of(model))
    outputs = model(x=PICTURES)
    for row in range(3):
        assert_matches(outputs[row : row + 1], path, PICTURES[row : row + 1])


def test_old_bilinear_resizing_keeps_its_own_rule():
    text = 'net (float[1, 2, 4, 4] x) => (float[1, 2, 8, 8] y) { y = Upsample<mode = "linear">(x, scales) }'
    path, x = parsed(text, opset=9, scales=np.array([1, 1, 2, 2], np.float32)), torch.randn(1, 2, 4, 4)
    assert_matches(compress.load(path)(x), path, x)


def test_a_thinned_and_quantized_file_replaces_the_original_and_its_checkpoint_needs_no_file():
    path = exported(
        Convolutional(), PICTURES[:1], names=["in put:0"], outputs=["out/1"], metadata={"names": "{0: 'cat'}"}
    )
    model, before = compress.load(path), interface(path)
    blocks, full = residual_blocks(model, PICTURES), sizes(model)
    assert blocks == ["net.blocks.0", "net.blocks.1"]
    bypass(model, blocks[:1])
    compress.thin(compress.prune(model, PICTURES, pattern="filter", sparsity=0.5), PICTURES)
    assert sizes(model) < full / 6
    result = compress.export(compress.quantize(model, [PICTURES]), PICTURES, "result.onnx")
    assert interface(result) == before and "QuantizeLinear" in operators(result)
    assert {each.key: each.value for each in onnx.load(result).metadata_props} == {"names": "{0: 'cat'}"}

    compress.save(model, PICTURES, "model.ckpt")
    path.unlink()
    assert torch.equal(compress.load("model.ckpt")(PICTURES), model(PICTURES))


@pytest.mark.parametrize(("style", "opset"), [("adds", 11), ("fills", 13), ("fused", 17)])
def test_attention_is_recognized_and_loses_heads(style, opset):
    model, inputs = compress.load(path := encoder_file(style=style, opset=opset)), tokens(2, 9)
    assert {"Attention", "LayerNorm", "Gelu"} <= set(steps_of(model)) and "Softmax" not in steps_of(model)
    assert_matches(model(*inputs), path, *inputs)
    compress.thin(compress.prune(model, inputs, pattern="filter", sparsity=0.5), inputs)
    widths = sorted(layer.out_features for layer in model.modules() if isinstance(layer, nn.Linear))
    assert widths == [2, 16, 16, 16, 32, 32, 32]
    if style == "fills":
        result = compress.export(compress.quantize(model, [(inputs,)]), inputs, "result.onnx")
        assert interface(result) == interface(path) and "Attention" in operators(result)
        assert_matches(model(*(other := tokens(1, 20))), result, *other, tolerance=0.05)


def test_tensorflows_layout_and_padding_thin_and_export():
    model, x = compress.load(path := parsed(NHWC, **NHWC_WEIGHTS)), PICTURES.permute(0, 2, 3, 1).contiguous()
    assert_matches(model(x), path, x)
    assert not {"Mul", "Add"} & set(steps_of(model))
    full = sizes(model)
    compress.thin(compress.prune(model, x, pattern="filter", sparsity=0.5), x)
    assert sizes(model) < full / 3 and interface(compress.export(model, x, "result.onnx")) == interface(path)


def test_a_float16_file_keeps_its_types():
    path = exported(Convolutional(), PICTURES, free={"x": {0: "n", 2: "h", 3: "w"}, "y": {0: "n"}})
    onnx.save(convert_float_to_float16(onnx.load(path)), path)
    model = compress.load(path)
    assert_matches(model(PICTURES.half()), path, PICTURES.half(), tolerance=5e-3)
    result = compress.export(model, PICTURES.half(), "result.onnx")
    assert interface(result) == interface(path)
    larger = torch.randn(1, 3, 24, 40).half()
    assert_matches(run(result, larger), path, larger, tolerance=5e-3)


def test_untranslated_nodes_are_written_back_between_thinned_layers():
    text = """net (float[N, 3, H, W] x) => (float[N, 4, ?, ?] y, int64[4, ?] places) {
        a = Conv(x, w1)
        b = Relu(a)
        c = Conv(b, w2)
        d = LRN<size = 3>(c)
        e = com.microsoft.FastGelu(d)
        y = Conv(e, w3)
        positive = Relu(y)
        places = NonZero(positive)
    }"""
    path = parsed(text, w1=(16, 3, 3, 3), w2=(8, 16, 1, 1), w3=(4, 8, 1, 1))
    model = compress.load(path)
    assert_matches(model(PICTURES), path, PICTURES)
    compress.thin(compress.prune(model, PICTURES, pattern="filter", sparsity=0.5), PICTURES)
    assert [layer.out_channels for layer in model.modules() if isinstance(layer, nn.Conv2d)] == [8, 8, 4]
    result, other = compress.export(model, PICTURES, "result.onnx"), torch.randn(1, 3, 9, 12)
    assert {"LRN", "FastGelu", "NonZero"} <= set(operators(result))
    assert_matches(model(other), result, other)


def test_a_file_with_a_state_and_branches_is_quantized_in_both_branches():
    model = compress.load(path := parsed(STATEFUL, **STATEFUL_WEIGHTS))
    call = torch.randn(1, 64), torch.randn(2, 1, 32), torch.tensor(16000)
    assert list(model(*call)) == ["output", "next"]
    result = compress.export(compress.quantize(model, [(call,)]), call, "result.onnx")
    assert result.stat().st_size < path.stat().st_size / 2.5 and interface(result) == interface(path)
    other = torch.randn(5, 64), torch.randn(2, 5, 32), torch.tensor(8000)
    assert_matches(run(result, *other), path, *other, tolerance=0.05)


class Tokens(nn.Module):
    """Its reshapes and its class token have the batch size built in, and not always in front."""

    def __init__(self):
        super().__init__()
        self.token, self.attention = nn.Parameter(torch.randn(1, 1, 8)), nn.MultiheadAttention(8, 2)

    def forward(self, x):
        x = torch.cat([self.token, x], 1).transpose(0, 1)
        return self.attention(x, x, x)[0][0]


class MixesItsBatch(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 2)

    def forward(self, x):
        return self.second(F.relu(self.first(x - x.mean())))


@pytest.mark.parametrize(("kind", "takes_batches"), [(Tokens, True), (MixesItsBatch, False)])
def test_a_batch_gives_what_the_fixed_file_gives_one_by_one(kind, takes_batches):
    x = torch.randn(4, 5, 8)
    model = compress.load(path := exported(kind(), x[:1]))
    assert model.takes_batches == takes_batches
    assert_matches(model(x)[2:3], path, x[2:3])
    if not takes_batches:
        compress.thin(compress.prune(model, x, pattern="filter", sparsity=0.5), x)
        assert interface(compress.export(compress.quantize(model, [x]), x, "result.onnx")) == interface(path)


def external(folder, location):
    Path(folder).mkdir(exist_ok=True)
    model = onnx.load(exported(Convolutional(), PICTURES[:1], "whole.onnx"))
    onnx.save(model, f"{folder}/model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    model = onnx.load(f"{folder}/model.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    Path(folder, "model.onnx").write_bytes(model.SerializeToString())
    return Path(folder, "model.onnx")


def test_external_data_is_read_from_the_files_own_folder_only():
    assert_matches(compress.load(external("own", "weights.bin"))(PICTURES[:1]), "whole.onnx", PICTURES[:1])
    Path("cache").mkdir()
    for name in ("model.onnx", "weights.bin"):
        Path("cache", name).symlink_to(Path("own", name).resolve())
    assert_matches(compress.load("cache/model.onnx")(PICTURES[:1]), "whole.onnx", PICTURES[:1])
    for location in ("../own/weights.bin", str(Path("own/weights.bin").resolve()), "missing.bin"):
        Path("other/weights.bin").unlink(missing_ok=True)
        with pytest.raises(InputError, match="must lie in the model's own folder"):
            compress.load(external("other", location))


def test_files_that_cannot_be_compressed_are_refused_with_the_cause():
    whole = exported(Convolutional(), PICTURES[:1]).read_bytes()
    for content in (whole[: len(whole) // 2], b"", b"version https://git-lfs.github.com/spec/v1\n"):
        Path("bad.onnx").write_bytes(content)
        with pytest.raises(InputError, match="not a whole ONNX file"):
            compress.load("bad.onnx")
    text = "net (float[2] x) => (uint8[2] y) <float s = {0.1}> { y = QuantizeLinear(x, s) }"
    with pytest.raises(InputError, match="quantized already"):
        compress.load(parsed(text))
    with pytest.raises(InputError, match="must be tensors of"):
        compress.load(parsed("net (string[2] x) => (string[2] y) { y = Identity(x) }"))
    with pytest.raises(InputError, match="takes the inputs x, but was given z"):
        compress.load(exported(Convolutional(), PICTURES[:1]))(z=PICTURES)


def test_a_wrong_translation_is_reported(monkeypatch, caplog):
    monkeypatch.setitem(TRANSLATIONS, "Relu", Translation(lambda x: -x))
    with caplog.at_level(logging.WARNING):
        compress.load(exported(Convolutional(), PICTURES[:1]))
    assert "the imported model differs" in caplog.text


@pytest.mark.parametrize("fmod", [0, 1])
def test_a_remainder_of_sizes_follows_its_sign_rule(fmod):
    text = f"""g (float[n, w] x) => (float[n, w] y) {{
        width = Shape <start = 1> (x)
        negative = Neg(width)
        remainder = Mod <fmod = {fmod}> (negative, three)
        factor = Cast <to = 1> (remainder)
        y = Mul(x, factor)
    }}"""
    path, x = parsed(text, three=np.array([3])), torch.randn(2, 7)
    assert_matches(compress.load(path)(x), path, x)
