"""Building genai_config.json, which onnxruntime-genai needs to run a decoder."""

from collections.abc import Mapping
from typing import Any

from compress.exporting import cache_ports as ports
from compress.exporting.cached_files import DecoderFile

GENAI_CONFIG = "genai_config.json"
_USUAL_CONTEXT = 2048


def genai_config(file: DecoderFile, name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of genai_config.json.

    `name` is the file's path within the folder, and `config` is the model's transformers config.
    """
    past = [port for port in file.ports.inputs if port.name.startswith(ports.PAST)]
    (_, heads, _, head_size), ends = past[0].shape, file.metadata("end_tokens") or [0]
    context = file.metadata("max_positions") or config.get("max_position_embeddings")
    context = context or config.get("n_positions") or _USUAL_CONTEXT
    decoder = {
        "filename": name,
        "session_options": {"provider_options": []},
        "num_hidden_layers": len(past) // 2,
        "num_attention_heads": config.get("num_attention_heads") or config.get("n_head") or heads,
        "num_key_value_heads": heads,
        "head_size": head_size,
        "hidden_size": config.get("hidden_size") or config.get("n_embd") or heads * head_size,
        "inputs": {each: each for each in ("input_ids", "attention_mask", "position_ids")}
        | {f"past_{kind}_names": f"{ports.PAST}.%d.{kind}" for kind in ("key", "value")},
        "outputs": {"logits": "logits"}
        | {f"present_{kind}_names": f"{ports.PRESENT}.%d.{kind}" for kind in ("key", "value")},
    }
    tokens = {key: ends[0] if config.get(key) is None else config[key] for key in ("bos_token_id", "pad_token_id")}
    model = {"type": "decoder", "vocab_size": file.ports.outputs[0].shape[2], "context_length": context}
    search = {
        "max_length": context,
        "do_sample": False,
        "past_present_share_buffer": bool(file.metadata(ports.IN_PLACE_KEY)),
    }
    return {"model": model | tokens | {"eos_token_id": ends, "decoder": decoder}, "search": search}
