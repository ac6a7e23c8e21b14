"""Decompositions of torch's attention modules into basic operators that can be traced."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

_SPELLED_OUT = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def spell_out(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """Return a function that computes this call from basic operators, or None if there is no such decomposition.

    Cross-attention, and attention with a mask for each head, are not decomposed.
    """
    if type(module) not in _SPELLED_OUT:
        return None
    given = _arguments(module, args, kwargs)
    mask = given.get("attn_mask", given.get("src_mask", given.get("mask")))
    if (mask is not None and mask.ndim != 2) or (mask is None and given["is_causal"]):
        return None
    if isinstance(module, nn.TransformerEncoder):
        return partial(_encoder, module, **given)
    if isinstance(module, nn.TransformerEncoderLayer):
        return partial(_encoder_layer, module, given["src"], mask, given["src_key_padding_mask"])
    assert isinstance(module, nn.MultiheadAttention)
    is_plain = module.in_proj_weight is not None and module.bias_k is None and not module.add_zero_attn
    if not (is_plain and given["query"] is given["key"] is given["value"]):
        return None
    options = given["key_padding_mask"], given["need_weights"], given["average_attn_weights"]
    return partial(_self_attention, module, given["query"], mask, *options)


def _arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(type(module).forward).bind(module, *args, **kwargs)
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name != "self"}


def is_masked(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a call that `spell_out` can decompose has a mask."""
    return any(value is not None for name, value in _arguments(module, args, kwargs).items() if "mask" in name)


def module_result(value: Any) -> Any:
    """Mark the result of a masked attention module with an identity node that has the module's own key.

    Stored checkpoints treat such a module as a single node, and locate their quantizers by its key.
    """
    return value


def is_inside_torch_attention(model: nn.Module, path: str) -> bool:
    """Return whether a layer is inside one of torch's attention modules, which use its weight without calling it."""
    steps = path.split(".")
    return any(type(model.get_submodule(".".join(steps[:depth]))) in _SPELLED_OUT for depth in range(len(steps)))


@contextmanager
def encoders_spelled_out(model: nn.Module) -> Iterator[None]:
    """Temporarily give each nn.TransformerEncoder an exportable `forward` that matches its results in eval mode."""
    encoders = [each for each in model.modules() if type(each) is nn.TransformerEncoder and "forward" not in vars(each)]
    for encoder in encoders:
        vars(encoder)["forward"] = partial(_encoder, encoder)
    try:
        yield
    finally:
        for encoder in encoders:
            del encoder.forward


def attention_weights(query: Tensor, key: Tensor, averaged: bool, bias: Tensor | None = None) -> Tensor:
    scores: Tensor = query @ key.transpose(-1, -2) / query.shape[-1] ** 0.5
    weights = (scores if bias is None else scores + bias).softmax(-1)
    return weights.mean(1) if averaged else weights


def _attention_bias(mask: Any, padding: Any, dtype: torch.dtype) -> Any:
    """Returns what both masks add to the attention scores. In a boolean mask, True forbids attending."""

    def as_bias(flags: Any) -> Any:
        if flags.dtype != torch.bool:
            return flags
        return torch.zeros_like(flags, dtype=dtype).masked_fill(flags, -torch.inf)

    if padding is None:
        return None if mask is None else as_bias(mask)
    by_key = as_bias(padding)[:, None, None, :]
    return by_key if mask is None else by_key + as_bias(mask)


def _self_attention(
    module: nn.MultiheadAttention, x: fx.Proxy, mask: Any, padding: Any, need_weights: bool, averaged: bool
) -> tuple[Any, Any]:
    tokens: Any = x if module.batch_first else x.transpose(0, 1)
    packed = F.linear(tokens, module.in_proj_weight, module.in_proj_bias)
    heads = packed.unflatten(-1, (3, module.num_heads, module.head_dim)).permute(2, 0, 3, 1, 4)
    query, key, value = heads[0], heads[1], heads[2]
    bias = _attention_bias(mask, padding, tokens.dtype)
    mixed = F.scaled_dot_product_attention(
        query, key, value, attn_mask=bias, dropout_p=module.dropout if module.training else 0.0
    )
    output = module.out_proj(mixed.transpose(1, 2).flatten(2))
    weights = None
    if need_weights:
        weights = x.tracer.create_proxy("call_function", attention_weights, (query, key, averaged, bias), {})
    return output if module.batch_first else output.transpose(0, 1), weights


def _encoder_layer(layer: nn.TransformerEncoderLayer, x: Any, mask: Any, padding: Any) -> Any:
    def attend(x: Any) -> Any:
        return layer.dropout1(layer.self_attn(x, x, x, attn_mask=mask, key_padding_mask=padding, need_weights=False)[0])

    def feed_forward(x: Any) -> Any:
        return layer.dropout2(layer.linear2(layer.dropout(layer.activation(layer.linear1(x)))))

    for norm, branch in ((layer.norm1, attend), (layer.norm2, feed_forward)):
        x = x + branch(norm(x)) if layer.norm_first else norm(x + branch(x))
    return x


def _encoder(
    encoder: nn.TransformerEncoder, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Any:
    """Run an nn.TransformerEncoder layer by layer. `is_causal` is only a hint about `mask`, so it is ignored."""
    x, padding = src, src_key_padding_mask
    masks = {"src_mask": mask, "src_key_padding_mask": padding} if mask is not None or padding is not None else {}
    for layer in encoder.layers:
        x = layer(x, **masks)
    skips_padding = getattr(encoder, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
    if skips_padding and padding is not None and mask is None and not encoder.training:
        # In evaluation, torch leaves zeros at the padded positions, provided that all of them come last.
        padded = padding if padding.dtype == torch.bool else padding != 0
        comes_last = ((padded.long().cumsum(1) > 0) == padded).all()
        x = x.masked_fill((padded & comes_last)[..., None], 0)
    return x if encoder.norm is None else encoder.norm(x)
