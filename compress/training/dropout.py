"""Turns off dropout that a model calls as a function, with a rate that no attribute of a layer holds."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_DROPOUTS = {
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout),
    *(torch.dropout, torch.feature_dropout, torch.alpha_dropout, torch.feature_alpha_dropout),
    *(torch.dropout_, torch.feature_dropout_, torch.alpha_dropout_, torch.feature_alpha_dropout_),
}
_POSITION_OF_RATE = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}
"""Attention functions, each with the position of its `dropout_p` argument."""


class WithoutDropout(TorchFunctionMode):
    """Inside this context, dropout functions return their input, and attention drops nothing."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func is Tensor.backward:
            # torch suspends a mode during a call that the mode handles, but activation checkpointing repeats the
            # forward pass in this call. Starting from the loss's edge keeps the mode active.
            edge, gradient = get_gradient_edge(args[0]), kwargs.pop("gradient", None)
            gradient = torch.ones_like(args[0]) if gradient is None else gradient
            with self:
                return torch.autograd.backward([edge], [gradient], **kwargs)
        if position := _POSITION_OF_RATE.get(func):
            if position < len(args):
                args = (*args[:position], 0.0, *args[position + 1 :])
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)
