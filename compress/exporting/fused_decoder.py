"""Exporting a decoder with ONNX Runtime's GroupQueryAttention, which extends its KV cache in place where it can.

transformers lets a model's attention be replaced by any function of the queries, keys and values, and passes that
function the sliding window, the scale and the soft cap of the scores. So the model runs without a cache, and the
function adds one.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compress.core.modules import predict
from compress.errors import import_extra
from compress.exporting.packed_layers import RUNTIME_DOMAIN
from compress.generation.stepping import takes

_IMPLEMENTATION = "nncompress"
_ROTARY_FUNCTION = "apply_rotary_pos_emb"
_HEAD_SIZE_MULTIPLE = 8
_MASKED = -1e30
"""This is added to the scores of padding. Infinity would give NaN for a padded query, which sees nothing else."""
_UNSUPPORTED_OPTIONS = ("position_bias", "s_aux", "head_mask")


def can_fuse_attention(model: Any, tokens: Tensor, layers: int) -> bool:
    """Tell whether each layer calls the replaceable attention once, and asks only for what the operator can do."""
    windows: list[int | None] = []

    def note(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
        fits = mask is None and query.shape[3] == value.shape[3] and not query.shape[3] % _HEAD_SIZE_MULTIPLE
        if not fits or any(options.get(name) is not None for name in _UNSUPPORTED_OPTIONS):
            raise ValueError
        windows.append(options.get("sliding_window"))
        return query.transpose(1, 2), None

    if not takes(model, "position_ids"):
        return False
    try:
        with _attending_with(model, note):
            predict(model, {"input_ids": tokens, "use_cache": False})
    except Exception:  # A model with attention code of its own may fail in any way.
        return False
    layer_types = getattr(model.config, "layer_types", None)
    if getattr(model.config, "sliding_window", None) and not layer_types and not any(windows):
        return False  # Such a model applies its window only through the mask, which the operator does not get.
    kinds = ["sliding_attention" if window else "full_attention" for window in windows]
    return len(windows) == layers and list(layer_types or kinds) == kinds


@contextmanager
def _attending_with(model: Any, attend: Callable[..., Any]) -> Iterator[None]:
    """Replace the model's attention function within the block. transformers builds no mask for an unknown one."""
    functions = import_extra("transformers.modeling_utils", "transformers").ALL_ATTENTION_FUNCTIONS
    earlier, functions[_IMPLEMENTATION] = model.config._attn_implementation, attend
    model.config._attn_implementation = _IMPLEMENTATION
    try:
        yield
    finally:
        model.config._attn_implementation = earlier
        del functions[_IMPLEMENTATION]


class FusedDecoder(nn.Module):
    """Wraps a decoder to export its attention as GroupQueryAttention. It computes nothing outside the exporter."""

    def __init__(self, model: nn.Module, rotary_spaces: list[dict[str, Any]]) -> None:
        """`rotary_spaces` are the globals of the files whose rotary embedding can be exported as one operator."""
        super().__init__()
        self.model, self.rotary_spaces = model, rotary_spaces

    def forward(self, tokens: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        attention = _CachedAttention(tokens, mask, past)
        with ExitStack() as replaced:
            replaced.enter_context(_attending_with(self.model, attention))
            for space in self.rotary_spaces:
                replaced.enter_context(_rotating_with(space, partial(_rotary_embedding, {})))
            logits = self.model(input_ids=tokens, position_ids=positions, use_cache=False, return_dict=True).logits
        return logits, *attention.present


class _CachedAttention:
    def __init__(self, tokens: Tensor, mask: Tensor, past: tuple[Tensor, ...]) -> None:
        self.past, self.present = past, list[Tensor]()
        # The operator's own lengths allow padding only on the right. So all rows count as full, and a bias masks it.
        lengths = torch.ones_like(mask).sum(1)
        self.last_positions, self.total = (lengths - 1).int(), lengths.max().int()
        self.bias = torch.where(mask == 0, _MASKED, 0.0)[:, None, None].expand(-1, 1, tokens.shape[1], -1)

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
        attributes: dict[str, Any] = {"num_heads": query.shape[1], "kv_num_heads": key.shape[1]}
        for name, option, kind in (
            ("scale", "scaling", float),
            ("softcap", "softcap", float),
            ("local_window_size", "sliding_window", int),
        ):
            if options.get(option):
                attributes[name] = kind(options[option])
        past = self.past[len(self.present) : len(self.present) + 2]
        by_token = [each.transpose(1, 2).flatten(2) for each in (query, key, value)]
        cached = (*key.shape[:2], self.bias.shape[3], key.shape[3])
        output, *present = torch.onnx.ops.symbolic_multi_out(
            f"{RUNTIME_DOMAIN}::GroupQueryAttention",
            [*by_token, *past, self.last_positions, self.total, None, None, None, self.bias],
            attributes,
            dtypes=[torch.float32] * 3,
            shapes=[by_token[0].shape, cached, cached],
            version=1,
        )
        self.present += present
        return output.unflatten(2, (query.shape[1], query.shape[3])), None


def plain_rotary_spaces(model: nn.Module, tokens: Tensor) -> list[dict[str, Any]]:
    """Return the globals of the model's source files whose rotary embedding matches ONNX's RotaryEmbedding.

    That is the form which pairs the first half of a head's channels with the second half.
    """
    spaces = [vars(sys.modules[name]) for name in {type(each).__module__ for each in model.modules()} & {*sys.modules}]
    return [space for space in spaces if _ROTARY_FUNCTION in space and _is_plain_rotary(model, tokens, space)]


def _is_plain_rotary(model: nn.Module, tokens: Tensor, space: dict[str, Any]) -> bool:
    own, verdicts = space[_ROTARY_FUNCTION], []

    def compare(*args: Any, **kwargs: Any) -> Any:
        result = own(*args, **kwargs)
        is_usual_call = len(args) == 4 and not kwargs and [each.ndim for each in args] == [4, 4, 3, 3]
        verdicts.append(is_usual_call and torch.allclose(result[0], _rotated(args[0], *args[2:]), 1e-4, 1e-4))
        return result

    with _rotating_with(space, compare):
        predict(model, {"input_ids": tokens, "use_cache": False})
    return bool(verdicts) and all(verdicts)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return what ONNX's RotaryEmbedding computes."""
    half = cos.shape[2] // 2
    first, second, rest = x.split([half, half, x.shape[3] - 2 * half], 3)
    cos, sin = cos[:, None, :, :half], sin[:, None, :, :half]
    return torch.cat([first * cos - second * sin, first * sin + second * cos, rest], 3)


def _rotary_embedding(
    halves: dict[int, tuple[Tensor, Tensor]], query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, ...]:
    """Export RotaryEmbedding for the query and the key. `halves` caches the halved cos and sin for all layers."""
    half = cos.shape[2] // 2
    tables = halves.get(id(cos)) or halves.setdefault(id(cos), (cos[..., :half], sin[..., :half]))

    def rotated(x: Tensor) -> Tensor:
        by_token = x.transpose(1, 2).flatten(2)
        attributes: dict[str, Any] = {"num_heads": x.shape[1], "rotary_embedding_dim": 2 * half}
        result = torch.onnx.ops.symbolic(
            "RotaryEmbedding", [by_token, *tables], attributes, dtype=x.dtype, shape=by_token.shape
        )
        return torch.unflatten(result, 2, (x.shape[1], x.shape[3])).transpose(1, 2)

    return rotated(query), rotated(key)


@contextmanager
def _rotating_with(space: dict[str, Any], function: Callable[..., Any]) -> Iterator[None]:
    own, space[_ROTARY_FUNCTION] = space[_ROTARY_FUNCTION], function
    try:
        yield
    finally:
        space[_ROTARY_FUNCTION] = own
