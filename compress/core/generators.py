"""Recognizing the transformers models that generate tokens."""

from typing import Any


def generates(model: Any) -> bool:
    can_generate = getattr(model, "can_generate", None)
    return callable(can_generate) and bool(can_generate())


def is_encoder_decoder(model: Any) -> bool:
    """Tell whether the model generates from what an encoder has read, as Whisper and T5 do."""
    return generates(model) and bool(getattr(model.config, "is_encoder_decoder", False))


def is_decoder(model: Any) -> bool:
    """Tell whether the model continues a text, as Llama and GPT-2 do."""
    return generates(model) and not is_encoder_decoder(model) and model.main_input_name == "input_ids"
