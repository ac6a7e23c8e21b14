"""Sequences among a model's inputs: their masks, their padding and their length."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from compress.core.inputs import Inputs, batch_size, named_inputs, with_tensors

_TRACED_TOKENS = 30
"""A language model is traced and checked on this many tokens, since those passes hold every value in memory."""


def masks_among(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the (batch, tokens) inputs that have "mask" in their name, as booleans that are True at real tokens."""
    return {
        name: (tensor == 0) if _flags_padding(name, tensor) else (tensor != 0)
        for name, tensor in named.items()
        if "mask" in name.lower() and tensor.ndim == 2 and len(tensor) == batch_size(named)
    }


def _flags_padding(name: str, mask: Tensor) -> bool:
    """Tell whether a mask is True at the padding, like torch's `key_padding_mask` and unlike an `attention_mask`."""
    return "pad" in name.lower() and mask.dtype == torch.bool


def real_tokens(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    """Return each padding mask among the inputs, as booleans that are True at real tokens."""
    return [] if isinstance(inputs, Tensor) else list(masks_among(named_inputs(model, inputs)).values())


def without_padding(value: Tensor, masks: list[Tensor]) -> Tensor:
    """Flatten (batch, tokens, ...) or (tokens, batch, ...) to (real tokens, ...). Other shapes stay as they are."""
    for turn in (lambda mask: mask, Tensor.t):
        if fitting := [turn(mask) for mask in masks if value.ndim > 2 and turn(mask).shape == value.shape[:2]]:
            return value[torch.stack(fitting).all(0)]
    return value


def mean_without_padding(values: Tensor, masks: list[Tensor]) -> Tensor:
    """Return the mean over the real tokens of (batch, tokens, ...) values, or over all values if no mask fits.

    No tensor's size depends on the masks, so the host doesn't have to wait for the device.
    """
    if not (fitting := [mask for mask in masks if mask.shape == values.shape[:2]]):
        return values.mean()
    real = torch.stack(fitting).all(0)
    return values.reshape(*real.shape, -1).mean(2).where(real, 0).sum() / real.sum().clamp_min(1)


def sequences_among(named: Mapping[str, Tensor]) -> list[str]:
    """Name the inputs whose axis 1 may count tokens: 2-D integer tensors, masks, and tensors that a mask fits."""
    masked = {mask.shape for mask in masks_among(named).values()}
    whole = [name for name, tensor in named.items() if tensor.ndim == 2 and not tensor.is_floating_point()]
    return [name for name, tensor in named.items() if name in whole or tensor.shape[:2] in masked]


def with_other_length(model: nn.Module, inputs: Inputs) -> Inputs:
    """Return the inputs with another sequence length.

    They get shorter, as a model may have no positions beyond the example's. Only sequences of up to 4 tokens grow.
    """
    named = named_inputs(model, inputs)
    for name in sequences_among(named):
        length = named[name].shape[1]
        named[name] = named[name][:, torch.arange(length - 1 - length // 4 if length > 4 else length + 3) % length]
    return with_tensors(inputs, _with_a_real_token(named).values())


def shortened(model: nn.Module, inputs: Inputs) -> Inputs:
    """Return the first tokens of a language model's inputs, which are enough to trace it with."""
    named = named_inputs(model, inputs)
    for name in sequences_among(named):
        named[name] = named[name][:, :_TRACED_TOKENS].contiguous()
    return with_tensors(inputs, _with_a_real_token(named).values())


def with_padding(model: nn.Module, inputs: Inputs) -> Inputs:
    """Return the inputs with the end of the last sequence masked, since an unpadded example can't test a mask."""
    named = named_inputs(model, inputs)
    for name in masks_among(named):
        named[name] = named[name].clone()
        named[name][-1, max(1, 2 * named[name].shape[1] // 3) :] = _flags_padding(name, named[name])
    return with_tensors(inputs, _with_a_real_token(named).values())


def with_all_tokens_real(model: nn.Module, inputs: Inputs) -> Inputs:
    named = named_inputs(model, inputs)
    for name, real in masks_among(named).items():
        named[name] = _unmasked(name, named[name], ~real)
    return with_tensors(inputs, named.values())


def _with_a_real_token(named: dict[str, Tensor]) -> dict[str, Tensor]:
    """Unmask the rows that are all padding, for which no output is defined. Truncating left-padded rows makes those."""
    return named | {
        name: _unmasked(name, named[name], ~real.any(1, keepdim=True)) for name, real in masks_among(named).items()
    }


def _unmasked(name: str, mask: Tensor, where: Tensor) -> Tensor:
    if mask.is_floating_point() and (mask <= 0).all() and "pad" in name.lower():
        return mask  # torch's float masks are added to the scores, so their zeros mask nothing.
    return mask.masked_fill(where, not _flags_padding(name, mask))
