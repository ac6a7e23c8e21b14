"""Tiny models that generate, with their tokenizers, made without a network."""

import random
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<pad>", "<s>", "</s>", "<unk>", "user", "assistant", *(f"w{number}" for number in range(42))]
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _SIZES | {"num_key_value_heads": 2}
STYLES = {
    "llama": ("LlamaForCausalLM", _GROUPED | {"tie_word_embeddings": True}),
    "qwen": ("Qwen3ForCausalLM", _GROUPED | {"head_dim": 16, "attention_bias": True}),
    "gemma": (
        "Gemma3ForCausalLM",
        _GROUPED
        | {
            "tie_word_embeddings": False,
            "head_dim": 8,
            "sliding_window": 8,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    "phi": ("PhiForCausalLM", _SIZES),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 96}),
    "narrow heads": ("MistralForCausalLM", _GROUPED | {"head_dim": 4, "sliding_window": 8}),
}
_TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def build(name, **keys):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**_TOKENS | keys)).eval()
    with torch.no_grad():  # Norms and biases start at values that would hide a mistake.
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter) * (parameter.ndim == 1))
    return model


def decoder(style="llama", **keys):
    name, sizes = STYLES[style]
    positions = {} if style == "gpt2" else {"max_position_embeddings": 96}
    return build(name, **sizes | positions | {"initializer_range": 0.2} | keys)


def t5():
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 2, "num_heads": 4}
    return build("T5ForConditionalGeneration", **sizes, decoder_start_token_id=0)


def whisper():
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in _WHISPER_SIDE.items()}
    sizes |= {"d_model": 32, "num_mel_bins": 80, "max_source_positions": 50, "max_target_positions": 16}
    keys = {"decoder_start_token_id": 1, "begin_suppress_tokens": [2], "init_std": 0.3}
    model = build("WhisperForConditionalGeneration", **sizes | keys)
    languages = {"lang_to_id": {"<|en|>": 4, "<|de|>": 5}, "task_to_id": {"transcribe": 6}, "no_timestamps_token_id": 7}
    model.generation_config = transformers.GenerationConfig(
        **languages, is_multilingual=True, suppress_tokens=[0, 1, 3, 4, 5, 6, 7], begin_suppress_tokens=[2]
    )
    model.generation_config.update(decoder_start_token_id=1, eos_token_id=2, pad_token_id=0, max_length=16)
    return model


_WHISPER_SIDE = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}


def tokens(*shape):
    return torch.randint(3, len(WORDS), shape, generator=torch.Generator().manual_seed(sum(shape)))


def save(model, folder):
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    tokenizer.chat_template = (
        "{% for m in messages %}<s> {{ m.role }} {{ m.content }} </s> {% endfor %}"
        "{% if add_generation_prompt %}<s> assistant {% endif %}"
    )
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    if model.main_input_name == "input_features":
        transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    return str(folder)


def sentence(draw, length):
    return " ".join(draw.choices(WORDS[6:], k=length))


def write_text(path, words=1500):
    Path(path).write_text(sentence(random.Random(0), words))
    return str(path)


def write_clip(path, seconds, rate=16_000, channels=1, seed=0):
    import soundfile

    times = np.arange(int(seconds * rate)) / rate
    tone = 0.3 * np.sin(2 * np.pi * (200 + 170 * seed) * times * (1 + times))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.repeat(tone[:, None], channels, 1), rate)


def greedy_from_file(path, prompts, mask, count):
    """Generate as a user's own loop would, with nothing of the toolkit."""
    session = onnxruntime.InferenceSession(path)
    past = [port for port in session.get_inputs() if port.name.startswith("past_key_values.")]
    feed = {port.name: np.zeros((len(prompts), port.shape[1], 0, port.shape[3]), np.float32) for port in past}
    new, mask, found = prompts.numpy(), mask.numpy(), []
    for _ in range(count):
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -new.shape[1] :]
        logits, *present = session.run(
            None, feed | {"input_ids": new, "attention_mask": mask, "position_ids": positions}
        )
        feed = {port.name: each for port, each in zip(past, present, strict=True)}
        new, mask = logits[:, -1:].argmax(2), np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
        found.append(new)
    return torch.from_numpy(np.concatenate(found, 1))
