"""The inputs and outputs of a file with a KV cache, by the names that Optimum, transformers.js and genai expect."""

CACHE_KEY = "cache"
"""The metadata key that marks a file with a KV cache. Its value is `decoder` or `encoder-decoder`."""
IN_PLACE_KEY = "cache_grows_in_place"
"""The metadata key that marks a decoder whose past and present tensors may share one buffer."""
DECODER, ENCODER_DECODER = "decoder", "encoder-decoder"
ENCODER_FILE, DECODER_FILE = "encoder_model.onnx", "decoder_model_merged.onnx"
PAST, PRESENT = "past_key_values", "present"
ENCODER_STATES, ENCODER_MASK, USES_CACHE = "encoder_hidden_states", "encoder_attention_mask", "use_cache_branch"
BATCH, NEW_TOKENS = "batch_size", "sequence_length"
PAST_TOKENS, ALL_TOKENS, ENCODER_TOKENS = "past_sequence_length", "total_sequence_length", "encoder_sequence_length"


def cache_names(side: str, layers: int, attention: str = "") -> list[str]:
    """Return the names of all keys and values. In an encoder-decoder, `attention` is `decoder` or `encoder`."""
    parts = [".".join(filter(None, (side, str(number), attention))) for number in range(layers)]
    return [f"{part}.{kind}" for part in parts for kind in ("key", "value")]
