"""Making inputs to check a model on. The example is not enough: it may be zeros, and has one size and no padding."""

import torch
from torch import Tensor, nn

from compress.core.devices import seeded
from compress.core.inputs import Inputs, call, cloned, named_inputs, resize_batch, tensors_in, with_tensors
from compress.core.modules import predict, preserve_state
from compress.core.padding import masks_among, sequences_among, with_other_length, with_padding


def probe(model: nn.Module, example: Inputs, size: int = 3, lengths: bool = True) -> Inputs:
    """Return a batch of `size` with perturbed values and padding, and of another length if the model takes one."""
    inputs = resize_batch(example, size)
    named = named_inputs(model, inputs)
    masks = masks_among(named)
    inputs = with_tensors(inputs, (tensor if name in masks else _perturbed(tensor) for name, tensor in named.items()))
    return with_padding(
        model, with_other_length(model, inputs) if lengths and takes_other_lengths(model, inputs) else inputs
    )


def _perturbed(tensor: Tensor) -> Tensor:
    """Move floating-point values towards random ones within their own range, where the model is sure to be defined."""
    if not tensor.is_floating_point() or not tensor.isfinite().all() or tensor.numel() < 2:
        return tensor
    low, high = tensor.aminmax()
    noise = torch.rand(tensor.shape, generator=seeded("probe")).to(tensor)
    return tensor + noise if low == high else tensor.lerp(low + (high - low) * noise, 0.25)


def takes_other_lengths(model: nn.Module, inputs: Inputs) -> bool:
    """Tell whether the inputs are sequences, and the model runs on another length of them.

    This has to be tried: a table's categorical features are integers too, but a model reads a fixed number of them.
    """
    return bool(sequences_among(named_inputs(model, inputs))) and runs_on(model, with_other_length(model, inputs))


def runs_on(model: nn.Module, inputs: Inputs, training: bool = False) -> bool:
    try:
        predict(model, inputs, training)
    except Exception:  # a model refuses inputs in any way that it likes
        return False
    return True


@torch.enable_grad()
def has_gradients(model: nn.Module, inputs: Inputs) -> bool:
    """Tell whether any output depends on a parameter in a way that training could follow."""
    with preserve_state(model):
        return any(output.requires_grad for output in tensors_in(call(model, cloned(inputs))))
