"""Running a transformers model with its own KV cache."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compress.core.generators import is_encoder_decoder
from compress.core.inputs import named_outputs
from compress.core.modules import device_of
from compress.core.state import state_of
from compress.errors import import_extra

Stepper = Callable[[Tensor], Tensor]
"""A function from the next tokens, as (batch, tokens), to their logits. It keeps all earlier tokens as context."""
DECODER_TOKENS, DECODER_MASK = "decoder_input_ids", "decoder_attention_mask"


def encoder_inputs(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: each for name, each in inputs.items() if name not in (DECODER_TOKENS, DECODER_MASK)}


def takes(model: Any, argument: str) -> bool:
    """Tell whether the model's `forward` has this parameter."""
    return argument in inspect.signature(type(model).forward).parameters


def new_cache(model: Any, past: Iterable[Tensor] = ()) -> Any:
    """Return a KV cache whose self-attention layers start with `past`: each layer's keys, then its values.

    It is built without the model's config, so that layers with a sliding window keep all positions too.
    """
    transformers = import_extra("transformers", "transformers")
    cache, tensors = transformers.DynamicCache(), list(past)
    for number, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, number)
        cache.layers[number].keys, cache.layers[number].values = keys, values  # `update` has copied them.
    if is_encoder_decoder(model):
        return transformers.EncoderDecoderCache(cache, transformers.DynamicCache())
    return cache


def keys_and_values(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def logits_with_cache(model: Any, cache: Any, **inputs: Any) -> Tensor:
    """Run the model on further tokens, which it adds to the cache."""
    name = "cache" if takes(model, "cache") else "past_key_values"  # transformers has renamed this argument.
    logits: Tensor = model(**inputs, **{name: cache}, use_cache=True, return_dict=True).logits
    return logits


def encoded(model: Any, states: Tensor, mask: Tensor | None) -> dict[str, Any]:
    """Return the arguments that pass a precomputed encoder output to an encoder-decoder, so only the decoder runs."""
    outputs = import_extra("transformers.modeling_outputs", "transformers").BaseModelOutput(last_hidden_state=states)
    return {"encoder_outputs": outputs} | ({} if mask is None else {"attention_mask": mask})


def steppers_of(model: Any, inputs: Mapping[str, Tensor]) -> Callable[[], Stepper]:
    """Return a function that creates a `Stepper` with an empty KV cache for each new generation.

    The encoder, if there is one, runs on the inputs first. The model may also be an exported file, whose own `steppers`
    method is then used.
    """
    if hasattr(model, "steppers"):
        own: Callable[[], Stepper] = model.steppers(inputs)
        return own
    is_module = isinstance(model, nn.Module)
    if not is_module or state_of(model).rewritten:
        return lambda: partial(_step_without_cache, model, inputs, [])
    name, context = "input_ids", {}
    if is_encoder_decoder(model):
        states = model.get_encoder()(**encoder_inputs(inputs))[0]
        name, context = DECODER_TOKENS, encoded(model, states, inputs.get("attention_mask"))

    def begin() -> Stepper:
        cache = new_cache(model)
        return lambda tokens: logits_with_cache(model, cache, **{name: tokens.to(device_of(model))}, **context)

    return begin


def _step_without_cache(model: Any, inputs: Mapping[str, Tensor], seen: list[Tensor], tokens: Tensor) -> Tensor:
    """Return the new tokens' logits by rerunning the whole sequence, for a graph or file without a KV cache."""
    seen.append(tokens.to(device_of(model)) if isinstance(model, nn.Module) else tokens)
    whole, names = torch.cat(seen, 1), (DECODER_TOKENS, DECODER_MASK) if inputs else ("input_ids", "attention_mask")
    outputs = model(**{**inputs, names[0]: whole, names[1]: torch.ones_like(whole)})
    return named_outputs(outputs)["logits"][:, -tokens.shape[1] :]
