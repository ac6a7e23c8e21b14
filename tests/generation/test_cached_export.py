import onnx
import onnxruntime
import pytest
import torch

import compress
from compress.errors import CheckError, InputError
from compress.exporting import fused_decoder, saving
from compress.exporting.cached import cache_obstacle
from compress.exporting.cached_files import open_file
from compress.exporting.fused_decoder import can_fuse_attention
from compress.generation.decoding import Decoding, described_generation
from compress.generation.teacher_forcing import generated_tokens
from tests.generation import tiny


def operators(path):
    return [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]


def left_padded():
    mask = (torch.arange(6) >= torch.tensor([[0], [3]])).long()
    return tiny.tokens(2, 6) * mask, mask


def greedy(model, prompts, mask, count):
    model.generation_config.eos_token_id = None
    return model.generate(prompts, attention_mask=mask, max_new_tokens=count, do_sample=False)[:, prompts.shape[1] :]


@pytest.mark.parametrize("style", tiny.STYLES)
def test_the_float_file_writes_what_transformers_does(style, tmp_path):
    model, (prompts, mask) = tiny.decoder(style), left_padded()
    path = compress.export(model, tiny.tokens(2, 9), tmp_path / "model.onnx", cache=True)
    wanted = greedy(model, prompts, mask, 64)
    assert len(wanted.unique()) > 4
    assert torch.equal(tiny.greedy_from_file(path, prompts, mask, 64), wanted)
    assert operators(path).count("GroupQueryAttention") == (0 if style == "narrow heads" else 2)
    assert operators(path).count("SkipSimplifiedLayerNormalization") == (
        4 if style in ("llama", "qwen", "gemma") else 0
    )
    shapes = {port.name: port.shape for port in onnxruntime.InferenceSession(path).get_inputs()}
    batch, heads, _, head_size = shapes["past_key_values.1.value"]
    assert batch == "batch_size" and isinstance(heads, int) and isinstance(head_size, int)


@pytest.mark.parametrize(
    ("style", "keys"),
    [("gemma", {}), ("llama", {"weight_bits": 4, "embedding_bits": 4, "group_size": 16, "symmetric_weights": False})],
)
@pytest.mark.long
def test_a_quantized_model_still_generates_and_stores_its_tied_embedding_once(style, keys, tmp_path, caplog):
    model, (prompts, mask) = tiny.decoder(style, tie_word_embeddings=True), left_padded()
    before, rows = model(prompts[:1]).logits, model.get_input_embeddings()(prompts)
    compress.quantize(model, tiny.tokens(16, 24).split(4), **keys)
    assert not torch.allclose(model.get_input_embeddings()(prompts), rows)
    assert (model(prompts[:1]).logits - before).std() < 0.6 * before.std()
    assert greedy(model, prompts, mask, 4).shape == (2, 4)
    path = compress.export(model, prompts, tmp_path / "model.onnx", cache=True)
    assert tiny.greedy_from_file(path, prompts, mask, 4).shape == (2, 4)
    weights = sum(each.numel() for name, each in model.named_parameters() if each.ndim > 1 and "scale" not in name)
    stored = sum(len(each.raw_data) for each in onnx.load(path).graph.initializer if each.data_type in (2, 3))
    assert weights / 2 <= stored * (1 if keys else 0.5) <= weights * 0.56
    assert "stay in float" not in caplog.text


def test_a_wrong_cache_fails_the_check(tmp_path, monkeypatch):
    from compress.exporting import cached

    def forgetful(cache):
        return [each * 0.9 for layer in cache.layers for each in (layer.keys, layer.values)]

    monkeypatch.setattr(cached, "keys_and_values", forgetful)
    with pytest.raises(CheckError, match="prompt and 4 steps"):
        compress.export(
            tiny.decoder("narrow heads", num_hidden_layers=1), tiny.tokens(2, 9), tmp_path / "m.onnx", cache=True
        )
    assert not (tmp_path / "m.onnx").exists()


@pytest.mark.long
def test_a_model_that_fused_attention_does_not_fit_keeps_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(fused_decoder, "_MASKED", 0.0)
    path = compress.export(tiny.decoder(num_hidden_layers=1), tiny.tokens(2, 9), tmp_path / "m.onnx", cache=True)
    assert "GroupQueryAttention" not in operators(path)
    assert [each.name for each in tmp_path.iterdir()] == ["m.onnx"]


def test_a_cache_is_refused_with_the_reason(tmp_path):
    with pytest.raises(InputError, match="not a transformers model that generates"):
        compress.export(torch.nn.Linear(3, 2), torch.ones(2, 3), tmp_path / "m.onnx", cache=True)
    model = compress.quantize(tiny.decoder(num_hidden_layers=1), [tiny.tokens(4, 12)], activations="static")
    with pytest.raises(InputError, match="static quantization"):
        compress.export(model, tiny.tokens(2, 9), tmp_path / "m.onnx", cache=True)


def test_a_large_file_keeps_its_weights_beside_it(tmp_path, monkeypatch):
    from compress.core.bundle import bundle_bytes, copy_bundle, is_same_bundle

    monkeypatch.setattr(saving, "LARGEST_FILE", 1000)
    monkeypatch.setattr(saving, "_LARGEST_IN_MEMORY", 1000)
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64)),
        torch.randn(8, 64),
    )
    compress.quantize(model, [x], activations="dynamic")
    path = compress.export(model, x, tmp_path / "model.onnx")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model.onnx", "model.onnx_data"]
    assert path.stat().st_size < 64 * 64 < bundle_bytes(path) / 2
    copy_bundle(path, other := tmp_path / "elsewhere" / "baseline.onnx")
    assert is_same_bundle(path, other)
    (tmp_path / "model.onnx_data").unlink()
    assert torch.allclose(open_file(other)(x), model(x), atol=0.02)


@pytest.mark.parametrize("name", ["t5", "whisper"])
@pytest.mark.long
def test_an_encoder_decoder_generates_from_its_two_files(name, tmp_path):
    model = getattr(tiny, name)()
    inputs = {"input_features": torch.randn(1, 80, 100)}
    if name == "t5":
        inputs = {"input_ids": tiny.tokens(1, 7), "attention_mask": torch.ones(1, 7, dtype=torch.long)}
    file = open_file(path := compress.export(model, inputs, tmp_path / "model.onnx", cache=True))
    rules = Decoding(**file.metadata("decoding") | {"max_length": 12})
    options = (
        {"force_unique_generate_call": True, "task": "transcribe"} if name == "whisper" else {}
    )  # Its tiny vocabulary is all timestamps.
    wanted = model.generate(**inputs, max_new_tokens=12 - len(rules.prompt), do_sample=False, **options)[0].tolist()
    found = generated_tokens(file, inputs, rules)
    assert found == generated_tokens(model, inputs, rules)
    assert found[-len(wanted) :] == wanted and len(found) == 12

    (choice,) = (node for node in onnx.load(path).graph.node if node.op_type == "If")
    products = {each.name: sum(node.op_type in ("MatMul", "Gemm") for node in each.g.node) for each in choice.attribute}
    assert products["else_branch"] - products["then_branch"] == 2 * (2 if name == "t5" else 1)

    compress.quantize(model, [inputs])
    assert len(model.generate(**inputs, max_new_tokens=3)[0]) >= 3


def test_bart_keeps_its_own_code_although_two_scaled_embeddings_share_a_table():
    sizes = {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    }
    model = tiny.build("BartForConditionalGeneration", d_model=16, max_position_embeddings=32, **sizes)
    inputs = {"input_ids": tiny.tokens(2, 7), "attention_mask": torch.ones(2, 7, dtype=torch.long)}
    compress.quantize(model, [inputs])
    assert model.generate(**inputs, min_new_tokens=3, max_new_tokens=3).shape == (2, 4)
    assert cache_obstacle(model, inputs) is None


def test_attention_is_not_fused_if_only_the_mask_has_the_sliding_window():
    sizes = tiny.STYLES["llama"][1] | {"num_local_experts": 2}
    fuses = [
        can_fuse_attention(tiny.build("PhimoeForCausalLM", **sizes, sliding_window=window), tiny.tokens(2, 3), 2)
        for window in (None, 700)
    ]
    assert fuses == [True, False]


def test_generation_ends_where_longrope_would_make_the_cache_wrong():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "rope_theta": 1e4}
    sizes = tiny.STYLES["llama"][1] | {"max_position_embeddings": 96, "original_max_position_embeddings": 24}
    assert described_generation(tiny.build("Phi3ForCausalLM", **sizes, rope_parameters=rope))["max_positions"] == 24


@pytest.mark.parametrize(
    ("settings", "length"),
    [({}, 128), ({"max_length": 20}, 128), ({"max_length": 400}, 400), ({"max_new_tokens": 9}, 10)],
)
def test_decoding_follows_the_generation_configs_length_and_bad_words(settings, length):
    rules = Decoding.of({"decoder_start_token_id": 0, "bad_words_ids": [[7], [8, 9]]} | settings)
    assert (rules.max_length, rules.suppressed) == (length, [7])
