"""The modules that simulate integer arithmetic. In evaluation they compute exactly what the exported file does."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compress.core.internals import version_of
from compress.core.norms import batch_norm_gain
from compress.core.placement import LayerPlacement
from compress.graph.operation import Operation
from compress.quantization.grid import SMALLEST_SCALE, Grid

_TRACKING_RATE = 0.01
_BYTE = Grid(0, 255, False)
_BIAS_LIMIT = 2**30  # half of int32, which leaves the other half to the sum of products
Reference = tuple[nn.Module, str]


class Quantizer(nn.Module):
    """The base class of the activation and weight quantizers, which holds a grid, scales and zero points."""

    zero_point: Tensor
    smoothing: Tensor | None
    prepared: Any = None
    """What `batched` has prepared for this pass: an activation's rounding function, or a layer's weight and bias."""

    def __init__(self, name: str, grid: Grid, shape: tuple[int, ...], smoothed: int = 0) -> None:
        """`smoothed` is the number of input channels that have a SmoothQuant factor, or 0.

        The inputs are divided by these factors, and the weights are multiplied by them.
        """
        super().__init__()
        self.register_buffer("smoothing", torch.ones(smoothed) if smoothed else None)
        self.name, self.grid = name, grid
        self.enabled, self.tracking = True, False
        # A logarithm keeps the scale positive, and lets one learning rate serve scales of any size.
        self.log_scale = nn.Parameter(torch.zeros(shape), requires_grad=False)
        self.register_buffer("zero_point", torch.zeros(shape))

    @property
    def scale(self) -> Tensor:
        return self.log_scale.exp()

    @torch.no_grad()
    def set_range(self, low: Tensor, high: Tensor) -> None:
        """Set the scale and the zero point so that the grid covers this range."""
        scale, zero_point = self.grid.fit(low, high)
        self.log_scale.copy_(scale.log())
        self.zero_point.copy_(zero_point)

    def extra_repr(self) -> str:
        return f"{self.name}, {self.grid}"


class ActivationQuantizer(Quantizer):
    bounds: Tensor

    def __init__(self, name: str, grid: Grid, useful: tuple[float, float], smoothed: int = 0) -> None:
        super().__init__(name, grid, (), smoothed)
        self.useful = useful
        """The range worth covering. Clipping to it makes no difference to the operators that read the value."""
        self.rounds_inputs = True
        self.register_buffer("bounds", torch.zeros(2))

    @torch.no_grad()
    def set_range(self, low: Tensor, high: Tensor) -> None:
        bounds = torch.stack([low, high]).clamp(*self.useful)
        # An activation that was always zero gets the range [0, 1]. A tiny scale would make integer biases overflow.
        self.bounds.copy_(torch.where(bounds.abs().max() > 0, bounds, torch.arange(2, device=bounds.device)))
        super().set_range(*self.bounds)

    def forward(self, x: Tensor, again: bool = False) -> Tensor:
        """Fake-quantize `x`. `again` marks a value that is on the grid already, which only the file must requantize."""
        if again or not self.enabled:
            return x
        return self._round(x) if self.smoothing is None else self._round(x / self.smoothing) * self.smoothing

    def _round(self, x: Tensor) -> Tensor:
        if not self.rounds_inputs:
            return x.clamp(*((end - self.zero_point) * self.scale for end in (self.grid.lowest, self.grid.highest)))
        if self.prepared:
            return self.prepared(x.float())  # type: ignore[no-any-return]
        if self.tracking and self.training:
            seen = torch.stack(x.detach().float().aminmax())
            # Ignore a batch that overflowed under mixed precision, which would corrupt the range.
            self.set_range(*self.bounds.lerp(torch.where(seen.isfinite().all(), seen, self.bounds), _TRACKING_RATE))
        return self.grid.round(x, self.scale, self.zero_point)


@dataclass
class Norm:
    """The tensors and settings of a batch norm that is folded into a layer."""

    tensors: Mapping[str, Reference]
    eps: float
    momentum: float

    def get(self, role: str) -> Any:
        return getattr(*self.tensors[role]) if role in self.tensors else None


class IntegerForm(NamedTuple):
    """A layer's quantized weight and bias, with what is needed to dequantize them."""

    weight: Tensor
    """The integers minus the zero point, held as floats."""
    scale: Tensor
    zero_point: Tensor
    bias: Any
    bias_scale: Tensor | None
    """The scale of an integer bias, or None if the bias stays in float."""
    group_size: int | None = None
    smoothing: Tensor | None = None

    def dequantized(self) -> tuple[Tensor, Tensor]:
        weight = self.weight * spread(self.scale, self.group_size, self.weight)
        bias = self.bias if self.bias_scale is None else self.bias * self.bias_scale
        return weight if self.smoothing is None else weight / self.smoothing, bias


def spread(values: Tensor, group_size: int | None, like: Tensor) -> Tensor:
    """Repeat each group's value along the last axis, so that there is one for each entry of `like`."""
    return values.repeat_interleave(group_size, -1)[..., : like.shape[-1]] if group_size else values


def in_groups(values: Tensor, size: int) -> Tensor:
    """Reshape the last axis to (groups, size), padding it with zeros."""
    return F.pad(values, (0, -values.shape[-1] % size)).unflatten(-1, (-1, size))  # type: ignore[no-any-return]


def round_dynamically(x: Tensor, group_size: int | None = None) -> Tensor:
    """Fake-quantize `x` to 8 bits with a dynamic range.

    The range is that of the whole tensor or, given `group_size`, that of each group in each row, as in MatMulNBits.
    """
    if not group_size:
        return _BYTE.round(x, *_BYTE.fit(*x.detach().float().aminmax()))
    groups, grid = in_groups(x, group_size), Grid(-127, 127, True)
    reach = groups.detach().float().abs().amax(-1, keepdim=True)
    return grid.round(groups, *grid.fit(-reach, reach)).flatten(-2)[..., : x.shape[-1]]


class QuantizedLayer(Quantizer):
    """A layer with quantized weights, and with its batch norm folded in if it has one.

    Their tensors stay in the original modules, under their own names.
    """

    shift: Tensor
    error_db: Tensor

    def __init__(
        self,
        name: str,
        entry: LayerPlacement,
        operation: Operation,
        tensors: Mapping[str, Reference],
        norm: Norm | None,
        source: ActivationQuantizer | None,
        integer_bias: bool,
    ) -> None:
        weight = operation.outputs_first(getattr(*tensors["weight"]))
        per_channel, group_size = entry["per_channel"], entry.get("group_size")
        columns = [-(-weight.shape[1] // group_size)] if group_size else [1] * (weight.ndim - 1)
        super().__init__(
            name, Grid(*entry["grid"]), (len(weight), *columns) if per_channel else (), entry.get("smoothed", 0)
        )
        self.group_size: int | None = group_size
        self.dynamic: bool = entry.get("dynamic", False)
        self.rounds_inputs = self.dynamic
        self.is_coarse = bool(group_size or self.dynamic or operation.kind == "embedding")
        self.per_channel, self.operation, self.tensors, self.norm = per_channel, operation, tensors, norm
        self._source, self.integer_bias = (source,), integer_bias  # in a tuple, so that it is no submodule
        self.norm_frozen = False
        self.rounded_forms: dict[bool, tuple[Tensor, Tensor]] | None = None
        """Within `Quantizers.frozen`, this caches the rounded weight and bias, by whether `source` is enabled."""
        self._on_grid: tuple[Any, ...] | None = None
        """The versions of the weight and its grid at which rounding was found to change nothing."""
        self.register_buffer("shift", torch.zeros(len(weight)))
        self.register_buffer("error_db", torch.zeros(()))

    @property
    def source(self) -> ActivationQuantizer | None:
        return self._source[0]

    @property
    def stored_weight(self) -> Tensor:
        weight: Tensor = getattr(*self.tensors["weight"])
        return weight

    @property
    def weight(self) -> Tensor:
        return self.operation.outputs_first(self.stored_weight)

    @property
    def bias(self) -> Tensor | None:
        return getattr(*self.tensors["bias"]) if "bias" in self.tensors else None

    @property
    def scale(self) -> Tensor:
        """Return the scale. Grouped, dynamic and embedding layers round it to bfloat16, which halves its size."""
        scale = self.log_scale.exp()
        return scale.detach().bfloat16().float() + (scale - scale.detach()) if self.is_coarse else scale

    def grid_of_weights(self) -> tuple[Tensor, Tensor]:
        """Return the scale and the zero point, in shapes that broadcast to the weight's."""
        return spread(self.scale, self.group_size, self.weight), spread(self.zero_point, self.group_size, self.weight)

    def rows(self) -> Tensor:
        """Return the weights times `gain()`, with a row for each scale."""
        weight = self.weight.detach() * self.gain()
        return (in_groups(weight, self.group_size) if self.group_size else weight).reshape(self.log_scale.numel(), -1)

    def rounded_input(self, x: Tensor) -> Tensor:
        if not (self.enabled and self.rounds_inputs):
            return x
        return (
            round_dynamically(x, self.group_size)
            if self.smoothing is None
            else round_dynamically(x / self.smoothing, self.group_size) * self.smoothing
        )

    @property
    def last_bias(self) -> Any:
        """Return the bias that is added last: the batch norm's if there is one, or else the layer's."""
        return self.norm.get("bias") if self.norm else self.bias

    def per_output(self, values: Tensor) -> Tensor:
        return values.view(-1, *[1] * (self.weight.ndim - 1))

    def folding(self) -> tuple[Tensor, Tensor]:
        """Return each filter's factor and the bias after batch norm folding. The bias includes its correction."""
        bias = self.shift.new_zeros(len(self.shift)) if self.bias is None else self.bias
        if self.norm is None:
            return torch.ones_like(self.per_output(bias)), bias + self.shift
        factor = batch_norm_gain(self.norm.get("weight"), self.norm.get("running_var"), self.norm.eps)
        bias = (bias - self.norm.get("running_mean")) * factor + self.shift
        return self.per_output(factor), bias if self.norm.get("bias") is None else bias + self.norm.get("bias")

    def gain(self) -> Tensor:
        """Return the factor that the weights are multiplied by before they are rounded.

        A per-channel scale absorbs the batch norm's factor, except for its sign. So training never divides by that
        factor, which may be zero.
        """
        factor = self.folding()[0].detach()
        sign = torch.where(factor < 0, -1.0, 1.0)
        gain = sign if self.per_channel else sign * factor.abs().clamp_min(1e-6)
        return gain if self.smoothing is None else gain * self.smoothing

    def weight_range(self) -> tuple[Tensor, Tensor]:
        rows = self.rows()
        return rows.amin(1).view_as(self.log_scale), rows.amax(1).view_as(self.log_scale)

    def float_form(self) -> tuple[Tensor, Tensor]:
        """Return the unrounded weight and bias, with the batch norm folded in."""
        factor, bias = self.folding()
        return self.weight * factor if self.norm else self.weight.float(), bias

    def integer_form(self) -> IntegerForm:
        factor, bias = self.folding()
        scale = (self.scale * factor.abs() if self.per_channel else self.scale).clamp_min(SMALLEST_SCALE)
        bias_scale = None
        if self.source is not None and self.source.enabled:
            needed = self.per_output(bias.abs()) / (self.source.scale * _BIAS_LIMIT)
            scale = torch.maximum(scale, needed if self.per_channel else needed.max())
            if self.integer_bias:
                bias_scale = (scale * self.source.scale).flatten()
                bias = (bias / bias_scale).round()
        weight = self.float_form()[0] if self.smoothing is None else self.weight * (factor * self.smoothing)
        steps = self.grid.steps(weight, *(spread(each, self.group_size, weight) for each in (scale, self.zero_point)))
        return IntegerForm(steps, scale, self.zero_point, bias, bias_scale, self.group_size, self.smoothing)

    def forward(self, x: Tensor) -> Tensor:
        if self.operation.kind == "embedding":
            return self._look_up(x)
        x = self.rounded_input(x)
        if self.training:
            return self._train(x)
        if self.enabled:
            weight, bias = self._rounded_form()
            if torch.is_grad_enabled():  # straight through, for criteria that score by gradients
                weight = weight + (self.weight - self.weight.detach()) * self.folding()[0]
        else:
            weight, bias = self.float_form()
        weight = weight.view_as(weight)  # `stands_for` must not be set on the stored weight itself.
        weight.stands_for = self.stored_weight  # type: ignore[attr-defined]  # for counting multiply-accumulates
        return self.operation(x, weight, bias)

    @torch.no_grad()
    def _rounded_form(self) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias as the file has them. A weight that is on its grid needs no rounded copy."""
        # The check below reads values on the host, which is not allowed when compiling or on an accelerator.
        if torch.compiler.is_compiling() or self.weight.device.type != "cpu":
            return self.integer_form().dequantized()
        key, tensors = self.source is not None and self.source.enabled, (self.stored_weight, self.log_scale)
        versions = tuple((each.data_ptr(), version_of(each)) for each in (*tensors, self.zero_point))
        if versions == self._on_grid:
            return self.weight.detach(), self.folding()[1]
        if self.rounded_forms and key in self.rounded_forms:
            return self.rounded_forms[key]
        form = self.integer_form().dequantized()
        if self.dynamic and self.weight.dtype == torch.float32 and torch.allclose(form[0], self.weight, 1e-6, 0):
            self._on_grid = versions
            return self.weight.detach(), form[1]
        if self.rounded_forms is not None:
            self.rounded_forms[key] = form
        return form

    def _look_up(self, tokens: Tensor) -> Tensor:
        """Look up the tokens' embeddings, and round only those rows."""
        rows = self.operation(tokens, self.weight, None).float()
        grid = (
            spread(each[tokens], self.group_size, rows) if each.ndim else each for each in (self.scale, self.zero_point)
        )
        return self.grid.round(rows, *grid) if self.enabled else rows

    def _weight_and_offset(self) -> tuple[Tensor, Tensor]:
        if self.tracking:
            self.set_range(*self.weight_range())
        if self.norm is None and self.smoothing is None:
            weight = self.grid.round(self.weight, *self.grid_of_weights())
        else:
            weight = self.grid.round(self.weight * (gain := self.gain()), *self.grid_of_weights()) / gain
        return weight, self.shift if self.last_bias is None else self.last_bias + self.shift

    def _train(self, x: Tensor) -> Tensor:
        weight, offset = self.prepared or self._weight_and_offset()
        if self.norm is None:
            return self.operation(x, weight, offset)
        y = self.operation(x, weight, self.bias)
        mean, variance, scale = map(self.norm.get, ("running_mean", "running_var", "weight"))
        learning = self.norm.tensors["running_var"][0].training and not self.norm_frozen
        scale = torch.ones_like(offset) if scale is None else scale
        return F.batch_norm(y, mean, variance, scale, offset, learning, self.norm.momentum, self.norm.eps)


class IntegerHardSwish(nn.Module):
    """Computes x · relu6(x + 3) / 6 as an integer sum and an integer product, with the gate rounded to 8 bits."""

    enabled = True

    def forward(self, x: Tensor) -> Tensor:
        # `IntegerGates` expands the exported operator, once the file has its input and output grids.
        if not self.enabled or torch.compiler.is_exporting():
            return F.hardswish(x)
        gate = F.hardsigmoid(x)
        return x * (gate + ((gate * 255).round() / 255 - gate).detach())


class IntegerSiLU(nn.Module):
    """Computes x · sigmoid(x) as a table look-up and an integer product, with the gate rounded to 8 bits."""

    enabled = True

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return F.silu(x)
        gate = x.sigmoid()
        return x * (gate + ((gate * 255).round() / 255 - gate).detach())
