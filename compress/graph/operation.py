"""What a layer computes, as a function of its weight."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from compress.core.layers import LayerType, swap_axes
from compress.core.modules import tensor_at
from compress.graph.operators import argument, layer_type, tensor_names


@dataclass(frozen=True)
class Operation:
    """A linear layer, convolution or embedding, as a function of its input, weight and bias.

    It takes the weight with the output axis first, however the layer stores it. An embedding's weight has a row for
    each token.
    """

    kind: str = "linear"
    swapped: bool = False
    """Whether the layer stores its weight with the input axis first."""
    groups: int = 1
    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    padding: tuple[tuple[int, int], ...] = ()
    padding_mode: str = "constant"
    output_padding: tuple[int, ...] = ()
    lookup: tuple[Any, ...] = ()
    """The arguments of `F.embedding` that follow the weight."""

    @classmethod
    def of_node(cls, node: fx.Node, model: nn.Module) -> Self:
        layer, names = layer_type(node, model), tensor_names(node, model)
        assert layer and names
        return cls.of(layer, tensor_at(model, names["weight"]), partial(argument, node, model))

    @classmethod
    def of(cls, layer: LayerType, weight: Tensor, given: Callable[[int, str, Any], Any]) -> Self:
        """Build a layer's operation. `given(position, name, default)` returns one of the layer's arguments."""
        if layer.kind == "embedding":
            defaults = {"padding_idx": None, "max_norm": None, "norm_type": 2.0, "scale_grad_by_freq": False}
            return cls(layer.kind, lookup=tuple(given(2 + n, *item) for n, item in enumerate(defaults.items())))
        if not (kernel := tuple(weight.shape[2:])):
            return cls(layer.kind, bool(layer.output_axis))

        def per_axis(value: Any) -> tuple[int, ...]:
            return tuple(np.broadcast_to(value, len(kernel)).tolist())

        transposed = layer.kind == "transposed_conv"
        dilation, padding = per_axis(given(7 if transposed else 5, "dilation", 1)), given(4, "padding", 0)
        if padding == "same":
            totals = [spacing * (size - 1) for spacing, size in zip(dilation, kernel, strict=True)]
        else:
            totals = [2 * amount for amount in per_axis(0 if padding == "valid" else padding)]
        sides, mode = tuple((total // 2, total - total // 2) for total in totals), given(8, "padding_mode", "zeros")
        stride, mode = per_axis(given(3, "stride", 1)), "constant" if mode == "zeros" else mode
        extra = per_axis(given(5, "output_padding", 0)) if transposed else ()
        return cls(layer.kind, transposed, given(6, "groups", 1), kernel, stride, dilation, sides, mode, extra)

    def outputs_first(self, weight: Tensor) -> Tensor:
        """Convert a weight from the stored layout to the layout with the output axis first, or back."""
        return swap_axes(weight, self.groups) if self.swapped else weight

    def matrix(self, weight: Tensor) -> Tensor:
        """Reshape a weight that has its output axis first to (groups, outputs per group, weights per output)."""
        return weight.reshape(self.groups, len(weight) // self.groups, -1)

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, requantize: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        if not self.kernel:
            return F.embedding(x, weight, *self.lookup) if self.lookup else F.linear(x, weight, bias)
        if self.output_padding:
            return self.transposed(x, self.outputs_first(weight), bias)
        convolve: Any = getattr(F, f"conv{len(self.kernel)}d")
        plain = self.padding_mode == "constant" and all(before == after for before, after in self.padding)
        padding = [before if plain else 0 for before, _ in self.padding]
        if not plain:
            x = requantize(self._padded(x)) if requantize else self._padded(x)
        result: Tensor = convolve(x, weight, bias, self.stride, padding, self.dilation, self.groups)
        return result

    def transposed(self, x: Tensor, stored_weight: Tensor, bias: Tensor | None) -> Tensor:
        convolve: Any = getattr(F, f"conv_transpose{len(self.kernel)}d")
        padding = [before for before, _ in self.padding]
        result: Tensor = convolve(
            x, stored_weight, bias, self.stride, padding, self.output_padding, self.groups, self.dilation
        )
        return result

    def _spread(self, x: Tensor) -> Tensor:
        """Insert zeros into and around the input of a transposed convolution.

        A plain convolution of the result with the flipped kernel equals the transposed convolution.
        """
        spread = x.new_zeros(
            *x.shape[:2], *((size - 1) * step + 1 for size, step in zip(x.shape[2:], self.stride, strict=True))
        )
        spread[tuple(slice(None, None, step) for step in (1, 1, *self.stride))] = x
        reaches = [
            spacing * (size - 1) - side
            for spacing, size, (side, _) in zip(self.dilation, self.kernel, self.padding, strict=True)
        ]
        return F.pad(
            spread,
            [
                side
                for reach, extra in zip(reaches[::-1], self.output_padding[::-1], strict=True)
                for side in (reach, reach + extra)
            ],
        )

    def _padded(self, x: Tensor) -> Tensor:
        amounts = [amount for sides in reversed(self.padding) for amount in sides]
        return F.pad(x, amounts, self.padding_mode) if any(amounts) else x

    def patches(self, x: Tensor, share: float = 1.0, seed: int = 0) -> Tensor:
        """Return the input patches (im2col) that `matrix` multiplies, as (groups, patches, weights per output).

        With `share` < 1, only that fraction of the patches is returned, chosen at random.
        """
        if self.kernel:
            x = self._spread(x) if self.output_padding else self._padded(x)
            for axis, (size, stride, spacing) in enumerate(zip(self.kernel, self.stride, self.dilation, strict=True)):
                x = x.unfold(2 + axis, spacing * (size - 1) + 1, 1 if self.output_padding else stride)[..., ::spacing]
            x = x.movedim(1, 1 + len(self.kernel))
        positions = x.shape[: x.ndim - 1 - len(self.kernel)]
        if (count := math.ceil(share * positions.numel())) < positions.numel():
            picked = np.random.default_rng(seed).choice(positions.numel(), count, replace=False)
            x = x[tuple(torch.from_numpy(index).to(x.device) for index in np.unravel_index(np.sort(picked), positions))]
        x = x.flip(list(range(-len(self.kernel), 0))) if self.output_padding else x
        width = x.shape[x.ndim - 1 - len(self.kernel) :].numel() // self.groups
        return x.reshape(-1, self.groups, width).transpose(0, 1).float()
