"""Exporting a generative model with a KV cache, whose past keys and values are plain inputs and outputs.

One graph serves both the prompt (prefill) and each decoding step. A decoder becomes one file, and an encoder-decoder
two.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compress.config.exporting import ExportSettings
from compress.config.targets import TARGETS
from compress.core.generators import is_decoder, is_encoder_decoder
from compress.core.inputs import Inputs, cloned, moved, named_inputs, resize_batch
from compress.core.modules import copy_model, preserve_state
from compress.core.norms import as_rms_norm
from compress.core.state import is_quantized, state_of
from compress.errors import first_line
from compress.exporting import cache_ports as ports
from compress.exporting.fused_decoder import FusedDecoder, can_fuse_attention, plain_rotary_spaces
from compress.exporting.qdq import use_onnx_operators
from compress.exporting.rewrites import tidy
from compress.exporting.writer import trace
from compress.generation import stepping
from compress.generation.stepping import DECODER_TOKENS, encoded, keys_and_values, logits_with_cache, new_cache
from compress.quantization.quantized import without_rounding

OPSET = 23
"""This is the first opset with Attention, RMSNormalization and RotaryEmbedding."""
_BATCH, _NEW_TOKENS, _PAST_TOKENS = 2, 3, 5
"""These are the sizes that a decoder is traced with. torch would take 0 or 1 for a constant."""


class _Port(NamedTuple):
    example: Tensor
    labels: dict[int, str]
    """The name of each free axis."""


def cache_obstacle(model: Any, example: Inputs) -> str | None:
    """Return why the model can't be exported with a KV cache, or None if it can."""
    if not (is_decoder(model) or is_encoder_decoder(model)):
        return "it is not a transformers model that generates"
    if state_of(model).rewritten:
        return (
            "its forward pass was replaced by a traced graph, which has no cache. The cause is static quantization, as "
            "with a target other than ONNX Runtime, or removing attention heads"
        )
    try:
        past = _cache_after_prompt(model, _prompt_inputs(model, example))
    except Exception as error:  # A model with another kind of cache may fail in any way.
        return f"it does not run with a plain cache of keys and values ({first_line(error)})"
    if not past or not all(isinstance(each, Tensor) and each.shape[2:3] == (_PAST_TOKENS,) for each in past):
        return "its layers keep other states than keys and values"
    return None


def _prompt_inputs(model: Any, example: Inputs) -> dict[str, Tensor]:
    """Return a batch of two for the encoder, if there is one, and a few tokens for the decoder."""
    tokens = torch.arange(1, 1 + _BATCH * _PAST_TOKENS, device=model.device).view(_BATCH, -1) % 7
    if is_decoder(model):
        return {"input_ids": tokens}
    return source_inputs(model, cloned(moved(resize_batch(example, _BATCH), model.device))) | {DECODER_TOKENS: tokens}


def source_inputs(model: Any, example: Inputs) -> dict[str, Tensor]:
    """Return what the encoder's file takes: the model's main input, and for text its mask."""
    named = named_inputs(model, example)
    source = named.get(model.main_input_name, next(iter(named.values())))
    if model.main_input_name != "input_ids":
        return {model.main_input_name: source}
    return {"input_ids": source, "attention_mask": named.get("attention_mask", torch.ones_like(source))}


@torch.no_grad()
def _cache_after_prompt(model: Any, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    with preserve_state(model), without_rounding(model):
        logits_with_cache(model, cache := new_cache(model), **inputs)
    return keys_and_values(getattr(cache, "self_attention_cache", cache))


class _Decoder(nn.Module):
    """A decoder with its own attention and cache code, which exports as standard operators."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        placed = {"position_ids": positions} if stepping.takes(self.model, "position_ids") else {}
        cache = new_cache(self.model, past)
        logits = logits_with_cache(self.model, cache, input_ids=tokens, attention_mask=mask, **placed)
        return logits, *keys_and_values(cache)


class _Encoder(nn.Module):
    def __init__(self, model: Any, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: Tensor) -> Tensor:
        states: Tensor = self.model.get_encoder()(**dict(zip(self.names, tensors, strict=True)))[0]
        return states


class _CrossDecoder(nn.Module):
    """The decoder of an encoder-decoder, which computes its cross-attention's keys and values on every call."""

    def __init__(self, model: nn.Module, has_mask: bool) -> None:
        super().__init__()
        self.model, self.has_mask = model, has_mask

    def forward(self, tokens: Tensor, states: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        mask, past = (others[0], others[1:]) if self.has_mask else (None, others)
        cache, context = new_cache(self.model, past), encoded(self.model, states, mask)
        logits = logits_with_cache(self.model, cache, **{DECODER_TOKENS: tokens}, **context)
        return logits, *keys_and_values(cache.self_attention_cache), *keys_and_values(cache.cross_attention_cache)


def decoder_to_onnx(model: Any, example: Inputs, settings: ExportSettings, may_fuse: bool = True) -> ir.Model:
    """Export a decoder. With `may_fuse`, attention becomes ONNX Runtime's own operator where that fits the model."""
    prompt = _prompt_inputs(model, example)
    past, tokens = _cache_after_prompt(model, prompt), prompt["input_ids"][:, :_NEW_TOKENS].clone()
    copy, layers = _shallow_copy(model), len(past) // 2
    wrapper: nn.Module = _Decoder(copy)
    with without_rounding(copy):
        if may_fuse and TARGETS[settings.target].is_onnx_runtime and can_fuse_attention(copy, tokens, layers):
            wrapper = FusedDecoder(copy, plain_rotary_spaces(copy, tokens))
    by_token = {0: ports.BATCH, 1: ports.NEW_TOKENS}
    inputs = {
        "input_ids": _Port(tokens, by_token),
        "attention_mask": _Port(tokens.new_ones(_BATCH, _PAST_TOKENS + _NEW_TOKENS), by_token | {1: ports.ALL_TOKENS}),
        "position_ids": _Port(_PAST_TOKENS + torch.arange(_NEW_TOKENS).repeat(_BATCH, 1), by_token),
        **_past_ports(ports.cache_names(ports.PAST, layers), past),
    }
    grown = {0: ports.BATCH, 2: ports.ALL_TOKENS}
    outputs = {"logits": by_token} | dict.fromkeys(ports.cache_names(ports.PRESENT, layers), grown)
    _use_stand_ins(copy, example, settings)
    return _to_onnx(wrapper, inputs, outputs, settings)


def encoder_decoder_to_onnx(model: Any, example: Inputs, settings: ExportSettings) -> tuple[ir.Model, ir.Model]:
    """Export the encoder, and the decoder as it runs for the prompt. `merge_branches` adds its form for the steps."""
    prompt = _prompt_inputs(model, example)
    past, source = _cache_after_prompt(model, prompt), stepping.encoder_inputs(prompt)
    with preserve_state(model), without_rounding(model), torch.no_grad():
        states = _Encoder(model, list(source))(*source.values())
    is_text, layers, copy = "attention_mask" in source, len(past) // 2, _shallow_copy(model)
    _use_stand_ins(copy, example, settings)

    is_sequence = next(iter(source.values())).ndim == 2
    by_position = {0: ports.BATCH, 1: ports.ENCODER_TOKENS} if is_sequence else {0: ports.BATCH}
    source_axes = by_position if is_text or not is_sequence else {0: ports.BATCH, 1: "samples"}
    encoder_inputs = {name: _Port(each, source_axes) for name, each in source.items()}
    state_axes = by_position | {1: ports.ENCODER_TOKENS} if settings.merge_padding else by_position
    encoder = _to_onnx(_Encoder(copy, list(source)), encoder_inputs, {"last_hidden_state": state_axes}, settings)

    by_token, by_position = {0: ports.BATCH, 1: ports.NEW_TOKENS}, {0: ports.BATCH, 1: ports.ENCODER_TOKENS}
    inputs = {
        "input_ids": _Port(prompt[DECODER_TOKENS][:, :_NEW_TOKENS].clone(), by_token),
        ports.ENCODER_STATES: _Port(states, by_position),
        **({ports.ENCODER_MASK: _Port(source["attention_mask"], by_position)} if is_text else {}),
        **_past_ports(ports.cache_names(ports.PAST, layers, "decoder"), past),
    }
    outputs = {"logits": by_token}
    for attention, length in (("decoder", ports.ALL_TOKENS), ("encoder", ports.ENCODER_TOKENS)):
        outputs |= {name: {0: ports.BATCH, 2: length} for name in ports.cache_names(ports.PRESENT, layers, attention)}
    return encoder, _to_onnx(_CrossDecoder(copy, is_text), inputs, outputs, settings)


def _past_ports(names: list[str], past: list[Tensor]) -> dict[str, _Port]:
    axes = {0: ports.BATCH, 2: ports.PAST_TOKENS}
    return {name: _Port(each.contiguous(), axes) for name, each in zip(names, past, strict=True)}


def _shallow_copy(model: nn.Module) -> nn.Module:
    return copy_model(model, shares_weights=True).eval()


def _use_stand_ins(model: nn.Module, example: Inputs, settings: ExportSettings) -> None:
    """Make each RMS norm and each quantized layer of this copy export as the operator that runs it fastest."""
    for module in list(model.modules()):
        if norm := as_rms_norm(module):
            module.register_buffer("gain", norm.gain)
            state_of(model).replace_forward(module, partial(_rms_norm, module, norm.eps))
    if is_quantized(model):
        use_onnx_operators(model, example, has_cache=True)


def _rms_norm(module: Any, eps: float, x: Tensor) -> Tensor:
    return F.rms_norm(x, module.gain.shape, module.gain, eps)


def _to_onnx(
    wrapper: Any, inputs: Mapping[str, _Port], outputs: Mapping[str, dict[int, str]], settings: ExportSettings
) -> ir.Model:
    example, axes = (
        tuple(port.example for port in inputs.values()),
        {name: each.labels for name, each in inputs.items()},
    )
    exported = trace(wrapper, example, axes, list(outputs), OPSET, wrapper.model).model
    for value in (*exported.graph.inputs, *exported.graph.outputs):
        labels = {**axes, **outputs}[str(value.name)]
        value.shape = ir.Shape([labels.get(axis, size) for axis, size in enumerate(value.shape or ())])
    return tidy(exported, TARGETS[settings.target], shares_weights=True, has_cache=True)
