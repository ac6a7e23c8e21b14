"""Giving prepared pictures and tokens the layout, names and types of an ONNX file's inputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from compress.core.answer import NO_TARGET
from compress.core.signature import Signature
from compress.errors import InputError

TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_CHANNEL_COUNTS = (1, 3)


def picture_layout(signature: Signature) -> str | None:
    """Return nchw or nhwc for a file whose only input is a batch of pictures, and None for any other."""
    shape = signature.inputs[0].shape
    if len(signature.inputs) != 1 or len(shape) != 4:
        return None
    return "nhwc" if shape[3] in _CHANNEL_COUNTS and shape[1] not in _CHANNEL_COUNTS else "nchw"


def fixed_length(signature: Signature) -> int | None:
    """Return the sequence length that the file's `input_ids` must have, or None if it is dynamic."""
    lengths = (port.shape[1] for port in signature.inputs if port.name == "input_ids" and len(port.shape) == 2)
    return next((length for length in lengths if isinstance(length, int)), None)


def require_inputs(signature: Signature, is_pixels: bool, is_text: bool) -> None:
    """Raise an InputError if the data is pictures or text, and the file's inputs can't take that."""
    names = {port.name for port in signature.inputs}
    takes_text = {"input_ids", "attention_mask"} <= names <= set(TOKEN_INPUTS)
    if (is_pixels and not picture_layout(signature)) or (is_text and not takes_text):
        needed = "one input of four axes" if is_pixels else "inputs called input_ids and attention_mask"
        raise InputError(
            f"{'pictures need' if is_pixels else 'text needs'} a model with {needed}, but this one takes "
            f"{', '.join(port.describe() for port in signature.inputs)}. Prepare its inputs yourself, and give them "
            "as an .npz file."
        )


def as_pictures(pixels: Tensor, signature: Signature) -> Tensor:
    dtype = signature.inputs[0].dtype
    pixels = pixels.permute(0, 2, 3, 1).contiguous() if picture_layout(signature) == "nhwc" else pixels
    return pixels if dtype.is_floating_point else pixels.round().to(dtype)


def as_tokens(tokens: Mapping[str, Tensor], signature: Signature, pad_token_id: int) -> dict[str, Tensor]:
    """Return the token inputs that the file takes, padded to any fixed length, with default type and position ids."""
    ids = tokens["input_ids"]
    extra = (fixed_length(signature) or ids.shape[1]) - ids.shape[1]
    padded = {
        name: F.pad(each, (0, extra), value=pad_token_id * (name == "input_ids")) for name, each in tokens.items()
    }
    zeros = torch.zeros_like(padded["input_ids"])
    usual = {"token_type_ids": zeros, "position_ids": zeros + torch.arange(zeros.shape[1], device=zeros.device)}
    return {port.name: (usual | padded)[port.name] for port in signature.inputs}


def as_token_targets(targets: Any, signature: Signature) -> Any:
    """Pad per-token targets to the file's fixed sequence length, if it has one."""
    return F.pad(targets, (0, (fixed_length(signature) or targets.shape[1]) - targets.shape[1]), value=NO_TARGET)
