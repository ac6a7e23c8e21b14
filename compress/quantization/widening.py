"""Making a half-precision model compute in float32, as its exported file does and so its simulation must."""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compress.core.inputs import as_float32
from compress.core.state import state_of

log = logging.getLogger(__name__)
_LARGE_MODEL = 1 << 28
"""A model with more parameters than this would take over a gigabyte in float32."""


def to_float32(model: nn.Module) -> None:
    """Convert the model to float32 in place. It still accepts inputs of its earlier type.

    A large model's linear layers and embeddings keep their half-precision weights, and upcast them for each call.
    """
    narrow = [each for each in model.parameters() if each.is_floating_point() and each.dtype != torch.float32]
    kept = narrow_weights(model)
    if all(id(each) in kept for each in narrow):
        return
    log.warning(f"The model is converted from {narrow[0].dtype} to float32, in which it is quantized and exported.")
    if narrow[0].itemsize < 4 and sum(map(Tensor.numel, model.parameters())) > _LARGE_MODEL:
        for module in model.modules():
            if type(module) in (nn.Linear, nn.Embedding):
                vars(module)["has_narrow_weight"] = True
                state_of(model).replace_forward(module, partial(_widened_forward, module))
    widen(model)
    state_of(model).hooks.append(model.register_forward_pre_hook(_inputs_as_float32, with_kwargs=True))


def narrow_weights(model: nn.Module) -> dict[int, Any]:
    """Return the weights that stay in half precision, by their `id`."""
    return {id(module.weight): module.weight for module in model.modules() if hasattr(module, "has_narrow_weight")}


def widen(model: nn.Module) -> nn.Module:
    """Convert all tensors to float32 in place, except for the weights that stay in half precision."""
    held = [(weight, weight.data) for weight in narrow_weights(model).values()]
    for weight, values in held:
        weight.data = values.new_empty(0)
    model.float()
    for weight, values in held:
        weight.data = values
    return model


def _widened_forward(module: Any, x: Tensor) -> Tensor:
    if isinstance(module, nn.Embedding):
        return nn.Embedding.forward(module, x).float()
    return F.linear(x, module.weight.float(), module.bias)


def _inputs_as_float32(model: nn.Module, *arguments: Any) -> Any:
    return as_float32(arguments)
