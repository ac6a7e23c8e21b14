"""Rotating a decoder's residual stream to remove its outlier channels, after "QuaRot" (Ashkboos 2024).

An RMS norm without a gain commutes with a rotation. So each norm's gain is folded into the layers that read it, and the
rotation into all layers that read or write the stream. The model's logits stay the same, and it does no more work.
"""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compress.core.generators import is_decoder
from compress.core.inputs import Inputs
from compress.core.modules import device_of, predict, relative_error, tolerance_for
from compress.core.norms import RmsNorm, RotatedNorm, Rotation, as_rms_norm, wrap_in_rotation
from compress.core.state import state_of
from compress.errors import InputError

_ROWS_AT_ONCE = 4096


@dataclass
class _Stream:
    """The modules around a residual stream."""

    rotation: Rotation
    writers: list[nn.Module]
    """The embeddings, and the linear layers whose outputs are added to the stream."""
    readers: dict[nn.Module, list[nn.Linear]]
    """For each norm within a block, the layers that read its output."""
    last_norm: str
    output_layer: nn.Linear


def can_rotate(model: nn.Module, example: Inputs) -> bool:
    return _find_stream(model, example) is not None


@torch.no_grad()
def rotate(model: nn.Module, example: Inputs) -> None:
    """Rotate the model in place, unless it has been rotated already."""
    if any(isinstance(module, RotatedNorm) for module in model.modules()):
        return
    if (stream := _find_stream(model, example)) is None:
        raise InputError(
            "needs a language model with an RMS norm before each block and none after it, such as Llama or Qwen, whose "
            "weights are not masked. Remove this key.",
            ("rotate",),
        )
    for module, readers in stream.readers.items():
        gain = _rms_norm(module).gain
        for reader in readers:
            _rotate_rows(reader.weight, stream.rotation, gain)
        weight = module.get_parameter("weight")
        weight.fill_(1 if torch.equal(weight, gain) else 0)
    tables = [each for each in (*stream.writers, stream.output_layer) if each is stream.output_layer or _is_table(each)]
    for weight in {id(each.weight): each.get_parameter("weight") for each in tables}.values():
        _rotate_rows(weight, stream.rotation)
    for writer in stream.writers:
        if isinstance(writer, nn.Linear):
            _rotate_rows(writer.weight.t(), stream.rotation)
            if writer.bias is not None:
                _rotate_rows(writer.bias[None], stream.rotation)
    wrap_in_rotation(model, stream.last_norm)


def _is_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding)


def _rms_norm(module: nn.Module) -> RmsNorm:
    norm = as_rms_norm(module)
    assert norm
    return norm


def _rotate_rows(matrix: Tensor, rotation: Rotation, gain: Tensor | float = 1) -> None:
    for rows in matrix.split(_ROWS_AT_ONCE):
        rows.copy_(rotation(rows.float() * gain))


def _find_stream(model: Any, example: Inputs) -> _Stream | None:
    """Return the modules around the residual stream, or None if the model can't be rotated.

    They are found from the tensors that they pass to each other. The rotation is tested without changing any weight.
    """
    state = state_of(model)
    if not is_decoder(model) or state.rewritten or any(not mask.all() for _, mask in state.masks.items()):
        return None
    width, output_layer = model.get_input_embeddings().weight.shape[1], model.get_output_embeddings()
    norms = {module: path for path, module in model.named_modules() if as_rms_norm(module)}
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
    readers = {norm: layers for norm, layers in _readers_of(model, example, list(norms), linear).items() if layers}
    last = next((norm for norm, layers in readers.items() if layers == [output_layer]), None)
    readers = {norm: layers for norm, layers in readers.items() if layers[0].in_features == width and norm is not last}
    if last is None or not readers:
        return None
    reading = {output_layer, *(layer for layers in readers.values() for layer in layers)}
    writers: list[nn.Module] = [each for each in linear if each not in reading and each.out_features == width]
    writers += [each for each in model.modules() if _is_table(each) and each.embedding_dim == width]
    stream = _Stream(Rotation(width).to(device_of(model)), writers, readers, norms[last], output_layer)
    return stream if _keeps_outputs(model, example, stream) else None


def _readers_of(
    model: nn.Module, example: Inputs, norms: list[nn.Module], layers: list[nn.Linear]
) -> dict[nn.Module, list[nn.Linear]]:
    """Return the layers that take each norm's output or, as the output layer does, a slice of it."""
    latest: list[tuple[nn.Module, Tensor]] = []
    readers: dict[nn.Module, list[nn.Linear]] = defaultdict(list)

    def note_output(norm: nn.Module, _: Any, output: Tensor) -> None:
        latest.append((norm, output))

    def note_input(layer: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        memory = inputs[0].untyped_storage().data_ptr()
        for norm, output in latest:
            if output.untyped_storage().data_ptr() == memory:
                readers[norm].append(layer)

    with ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_hook(note_output))
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note_input))
        predict(model, example)
    return readers


def _keeps_outputs(model: nn.Module, example: Inputs, stream: _Stream) -> bool:
    """Tell whether the model gives the same outputs when hooks make each module compute what its rotated form would."""
    rotation, original = stream.rotation, predict(model, example)

    def normalize_without_gain(eps: float, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return F.rms_norm(inputs[0], inputs[0].shape[-1:], eps=eps)

    def undo(gain: Tensor | float, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        restored: Tensor = rotation(inputs[0], inverse=True) * gain
        return restored

    last_norm = model.get_submodule(stream.last_norm)
    with ExitStack() as hooks:
        for module in (*stream.writers, last_norm):
            hooks.enter_context(module.register_forward_hook(lambda _, inputs, output: rotation(output)))
        for module in (last_norm, stream.output_layer):
            hooks.enter_context(module.register_forward_pre_hook(partial(undo, 1)))
        for module, readers in stream.readers.items():
            gain, eps = _rms_norm(module)
            hooks.enter_context(module.register_forward_hook(partial(normalize_without_gain, eps)))
            for reader in readers:
                hooks.enter_context(reader.register_forward_pre_hook(partial(undo, gain)))
        return relative_error(predict(model, example), original) <= tolerance_for(original)
