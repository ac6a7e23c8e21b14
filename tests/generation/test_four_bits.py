import copy

import pytest
import torch
from torch.nn import functional as F

import compress
from compress.core.samples import Samples
from compress.errors import InputError
from compress.generation.decoding import sample
from compress.generation.stepping import steppers_of
from compress.quantization import widening
from compress.quantization.four_bit_harm import four_bit_harms
from compress.quantization.rotation import can_rotate, rotate
from tests.generation import tiny

FOUR_BITS = {"weight_bits": 4, "group_size": 16, "symmetric_weights": False}


def own_text(model, count, seed):
    return sample(steppers_of(model, {})(), tiny.tokens(count, 1), 32, torch.Generator().manual_seed(seed))


@torch.no_grad()
def divergence(model, original, text):
    ours, theirs = (each(text).logits.float().log_softmax(2) for each in (model, original))
    return float(F.kl_div(ours, theirs, log_target=True, reduction="sum")) / text.numel()


@pytest.mark.parametrize("style", ["llama", "qwen"])
def test_rotation_keeps_the_logits_and_spreads_an_outlier(style, tmp_path):
    model, text = tiny.decoder(style), tiny.tokens(2, 12)
    model.get_input_embeddings().weight.data[:, 5] *= 30
    before, original = model(text).logits, copy.deepcopy(model)
    rotate(model, text)
    assert torch.allclose(model(text).logits, before, atol=1e-3 * float(before.detach().abs().max()))
    table = model.get_input_embeddings().weight
    assert table.std(0).max() < 0.4 * original.get_input_embeddings().weight.std(0).max()
    assert (table is model.lm_head.weight) == (style == "llama")
    compress.save(model, text, tmp_path / "rotated.ckpt")
    assert torch.equal(compress.load(tmp_path / "rotated.ckpt", model=original)(text).logits, model(text).logits)


@pytest.mark.parametrize("style", ["gemma", "gpt2"])
def test_a_stream_that_cannot_be_rotated_is_left_alone(style):
    model, text = tiny.decoder(style), tiny.tokens(2, 12)
    before = copy.deepcopy(model.state_dict())
    assert not can_rotate(model, text)
    with pytest.raises(InputError, match="RMS norm before each block"):
        compress.quantize(model, [text], rotate=True)
    assert all(torch.equal(each, before[name]) for name, each in model.state_dict().items())


def test_each_step_lowers_the_divergence():
    original = tiny.decoder(num_hidden_layers=3, initializer_range=0.1)
    data, unseen = own_text(original, 64, 0).split(16), own_text(original, 48, 1)

    def left_by(**keys):
        return divergence(compress.quantize(copy.deepcopy(original), data, **FOUR_BITS | keys), original, unseen)

    nearest, compensated, refitted = left_by(rounding="nearest"), left_by(refit=False), left_by()
    assert refitted < 0.97 * compensated < 0.97 * nearest


def test_generated_text_helps_on_text_unlike_the_data():
    original = tiny.decoder(initializer_range=0.1)
    narrow, unseen = [tiny.tokens(16, 32) % 3 + 6], own_text(original, 48, 1)
    plain, mixed = (
        divergence(
            compress.quantize(copy.deepcopy(original), narrow, generated_text=share, **FOUR_BITS), original, unseen
        )
        for share in (0, 0.5)
    )
    assert mixed < 0.8 * plain
    with pytest.raises(InputError, match="language model"):
        compress.quantize(torch.nn.Linear(3, 2), [torch.ones(2, 3)], generated_text=0.5)


def test_the_estimated_harm_finds_the_layer_that_matters():
    original = tiny.decoder(tie_word_embeddings=False, initializer_range=0.1)
    original.model.layers[1].mlp.down_proj.weight.data *= 0.1
    text = own_text(original, 64, 0)
    harms = four_bit_harms(Samples(original, data=lambda: text.split(16)), 64, 16)
    for name in ("model.layers.1.mlp.down_proj", "model.layers.0.self_attn.v_proj", "lm_head"):
        model = compress.quantize(copy.deepcopy(original), text.split(16), targets=[name], **FOUR_BITS)
        assert 1 / 3 < harms[f"{name}.weight"] / 32 / divergence(model, original, text) < 3


def test_a_large_half_precision_model_is_never_held_in_float32(monkeypatch, tmp_path):
    monkeypatch.setattr(widening, "_LARGE_MODEL", 0)
    model, text = tiny.decoder(num_hidden_layers=1, initializer_range=0.1).bfloat16(), tiny.tokens(8, 24)
    original = copy.deepcopy(model).float()
    compress.quantize(model, [text], rotate=True, **FOUR_BITS)
    path = compress.export(model, text, tmp_path / "model.onnx", cache=True)
    assert {each.dtype for name, each in model.named_parameters() if name.endswith("proj.weight")} == {torch.bfloat16}
    assert divergence(model, original, text) < 0.02 and path.exists()
