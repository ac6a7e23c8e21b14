"""torch's attention modules, spelled out in operators that the graph can see into."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn
from torch.nn import functional as F


def spell_out(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """An equivalent of this call, or None where there is none: masks and cross-attention stay opaque."""
    options = {key: value for key, value in kwargs.items() if value is not None and value is not False}
    if type(module) is nn.MultiheadAttention:
        inputs = [*args, *(options.pop(key) for key in ("query", "key", "value") if key in options)]
        options.pop("need_weights", None)
        plain = module.in_proj_weight is not None and module.bias_k is None and not module.add_zero_attn
        if plain and not options and len(inputs) == 3 and inputs[0] is inputs[1] is inputs[2]:
            averaged = kwargs.get("average_attn_weights", True)
            return lambda: _self_attention(module, inputs[0], kwargs.get("need_weights", True), averaged)
    elif len(args) == 1 and not options:
        if type(module) is nn.TransformerEncoderLayer:
            return lambda: _encoder_layer(module, args[0])
        if type(module) is nn.TransformerEncoder:
            return lambda: _encoder(module, args[0])
    return None


def attention_weights(query: Tensor, key: Tensor, averaged: bool) -> Tensor:
    weights: Tensor = (query @ key.transpose(-1, -2) / query.shape[-1] ** 0.5).softmax(-1)
    return weights.mean(1) if averaged else weights


def _self_attention(module: nn.MultiheadAttention, x: fx.Proxy, need_weights: bool, averaged: bool) -> tuple[Any, Any]:
    tokens: Any = x if module.batch_first else x.transpose(0, 1)
    packed = F.linear(tokens, module.in_proj_weight, module.in_proj_bias)
    heads = packed.unflatten(-1, (3, module.num_heads, module.head_dim)).permute(2, 0, 3, 1, 4)
    query, key, value = heads[0], heads[1], heads[2]
    mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=module.dropout if module.training else 0.0)
    output = module.out_proj(mixed.transpose(1, 2).flatten(2))
    weights = (
        x.tracer.create_proxy("call_function", attention_weights, (query, key, averaged), {}) if need_weights else None
    )
    return output if module.batch_first else output.transpose(0, 1), weights


def _encoder_layer(layer: nn.TransformerEncoderLayer, x: Any) -> Any:
    def attend(x: Any) -> Any:
        return layer.dropout1(layer.self_attn(x, x, x, need_weights=False)[0])

    def feed_forward(x: Any) -> Any:
        return layer.dropout2(layer.linear2(layer.dropout(layer.activation(layer.linear1(x)))))

    for norm, branch in ((layer.norm1, attend), (layer.norm2, feed_forward)):
        x = x + branch(norm(x)) if layer.norm_first else norm(x + branch(x))
    return x


def _encoder(encoder: nn.TransformerEncoder, x: Any) -> Any:
    for layer in encoder.layers:
        x = layer(x)
    return x if encoder.norm is None else encoder.norm(x)
