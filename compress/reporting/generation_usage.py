"""Usage code for files that generate tokens or take audio. User-supplied names enter it only through `repr`."""

from collections.abc import Mapping
from typing import Any

from compress.reporting.picture_usage import Preparation

_EMPTY_CACHE = [
    "past = [port for port in session.get_inputs() if port.name.startswith('past_key_values')]",
    "inputs = {port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in past}",
]
_TOKENIZER = [
    "from tokenizers import Tokenizer",
    "tokenizer = Tokenizer.from_file('tokenizer.json')",
    "tokenizer.no_padding()",
]
_NEW_TOKENS = 20


def decoder_usage(about: Mapping[str, Any]) -> Preparation:
    """Return the instructions and the code for greedy generation with a decoder-only file and its KV cache."""
    words = (
        "The first call takes the prompt and a cache of length 0. Each later one takes the new token, and the last "
        "call's 'present' outputs as its past. The mask covers the past too, and a batch is padded on the left."
    )
    if has_text := "max_length" in about:
        prompt = [*_TOKENIZER, "text = 'A text'  # For a chat, apply the model's template first."]
        prompt.append("tokens = tokenizer.encode(text).ids")
    else:
        prompt = ["tokens = [1, 2]  # put yours here"]
    return words, [
        *prompt,
        *_EMPTY_CACHE,
        "seen = 0",
        f"for _ in range({min(_NEW_TOKENS, about.get('max_length', 8) // 2)}):",
        "    inputs['input_ids'] = np.array([tokens[seen:]], np.int64)",
        "    inputs['attention_mask'] = np.ones((1, len(tokens)), np.int64)",
        "    inputs['position_ids'] = np.arange(seen, len(tokens), dtype=np.int64)[None]",
        "    output, *present = session.run(None, inputs)",
        "    inputs |= {port.name: values for port, values in zip(past, present)}",
        "    seen = len(tokens)",
        "    tokens.append(int(output[0, -1].argmax()))",
        f"    if tokens[-1] in {about.get('end_tokens', [])!r}:",
        "        break",
        "print(tokenizer.decode(tokens))" if has_text else "print(tokens)",
    ]


def recording_usage(about: Mapping[str, Any]) -> Preparation:
    """Return the instructions and the code that load a recording. The code leaves the model's inputs in `features`."""
    rate, seconds = about["sampling_rate"], about["max_seconds"]
    words = f"Give up to {seconds} s of audio, in one channel at {rate:,} Hz, to the model's feature extractor."
    return words, [
        "from soundfile import read",
        "from soxr import resample",
        "from transformers import AutoFeatureExtractor, AutoTokenizer",
        "tokenizer = AutoTokenizer.from_pretrained('.')",
        "channels, rate = read('speech.wav', dtype='float32', always_2d=True)",
        f"samples = resample(channels.mean(1), rate, {rate})[: {seconds * rate}]",
        f"features = AutoFeatureExtractor.from_pretrained('.')(samples, sampling_rate={rate}, return_tensors='np')",
    ]


def encoder_decoder_usage(about: Mapping[str, Any], encoder: str, has_mask: bool) -> Preparation:
    """Return the instructions and the code for greedy generation. `encoder` is the path of the encoder's file."""
    if "sampling_rate" in about:
        words, lines = recording_usage(about)
        options = ", clean_up_tokenization_spaces=False"
    else:
        options = ""
        words = f"Tokenize the text with tokenizer.json, and truncate it to {about['max_length']} tokens."
        lines = [
            *_TOKENIZER,
            f"tokenizer.enable_truncation({about['max_length']})",
            "text = 'A text.'",
            "source = np.array([tokenizer.encode(text).ids], np.int64)",
            "features = {'input_ids': source, 'attention_mask': np.ones_like(source)}",
        ]
    words += (
        " The encoder runs once. The decoder's first call computes the cross-attention's keys and values, and later "
        "calls, with use_cache_branch set to true, take those as their past."
    )
    return words, [
        *lines,
        f"encoder = onnxruntime.InferenceSession({encoder!r}, providers=['CPUExecutionProvider'])",
        "(states,) = encoder.run(None, {port.name: features[port.name] for port in encoder.get_inputs()})",
        *_EMPTY_CACHE,
        "inputs['encoder_hidden_states'] = states",
        *(["inputs['encoder_attention_mask'] = features['attention_mask']"] if has_mask else []),
        "rules = json.loads(session.get_modelmeta().custom_metadata_map['decoding'])",
        "tokens, seen = [], 0",
        "while len(tokens) < rules['max_length']:",
        "    prompt = rules['prompt'][len(tokens) :]",
        "    if prompt and prompt[0] is not None:",
        "        tokens.append(prompt[0])",
        "        continue",
        "    inputs |= {'input_ids': np.array([tokens[seen:]], np.int64), 'use_cache_branch': np.array([seen > 0])}",
        "    output, *present = session.run(None, inputs)",
        "    inputs |= {port.name: values for port, values in zip(past, present) if values.size}",
        "    seen, logits = len(tokens), output[0, -1].copy()",
        "    if prompt:  # The model names the language.",
        "        tokens.append(max(rules['languages'], key=logits.__getitem__))",
        "        continue",
        "    logits[rules['suppressed']] = -np.inf",
        "    if seen == len(rules['prompt']):",
        "        logits[rules['suppressed_at_first']] = -np.inf",
        "    if logits.argmax() in rules['end']:",
        "        break",
        "    tokens.append(int(logits.argmax()))",
        "reply = tokens[len(rules['prompt']) :]",
        f"print(tokenizer.decode(reply, skip_special_tokens=True{options}))",
    ]
