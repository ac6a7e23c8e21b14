"""Rounding weights and ReLU outputs to few bits, with straight-through gradients."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compress.config.quantization import FakeQuantizeSettings
from compress.config.targets import TARGETS
from compress.core.layers import type_of
from compress.core.placement import ModulePlacement, RoundedModule
from compress.core.state import state_of
from compress.errors import InputError
from compress.graph.operation import Operation
from compress.quantization.quantizers import IntegerForm
from compress.quantization.rules import require_matches, rule_for

Steps = tuple[Tensor, Tensor]
"""A tensor of integers, and the scale that they are multiplied by."""

INPUT = ":input"
_ROUNDED = ("conv", "linear", "embedding")


class Width(NamedTuple):
    bits: int


def _through(exact: Tensor, rounded: Tensor) -> Tensor:
    """Return the value of `rounded` with the gradient of `exact`: the straight-through estimator."""
    return rounded.detach() + (exact - exact.detach()) if exact.requires_grad else rounded


def _round(x: Tensor) -> Tensor:
    return _through(x, x.detach().round())


def dorefa(weight: Tensor, bits: int) -> Steps:
    """Quantize as in "DoReFa-Net" (Zhou 2016): 2·Q(tanh w / (2·max|tanh w|) + ½) - 1, or sign(w)·mean|w| for 1 bit."""
    if bits == 1:
        unit = weight.detach().abs().mean().clamp_min(1e-30)
        return _through(weight / unit, torch.where(weight < 0, -1.0, 1.0)), unit
    levels, squashed = 2.0**bits - 1, weight.tanh()
    share = squashed / (2 * squashed.abs().max().clamp_min(1e-30)) + 0.5
    return 2 * _round(levels * share) - levels, weight.new_full((), 1 / levels)


def wrpn(weight: Tensor, bits: int) -> Steps:
    """Clip the weights to [-1, 1] and quantize them, as in "Wide Reduced-Precision Networks" (Mishra 2018)."""
    half = (2.0**bits - 1) / 2
    return _round(weight.clamp(-1.0, 1.0) * half), weight.new_full((), 1 / half)


def linear(values: Tensor, bits: int, grid: str, low: Tensor, high: Tensor) -> Steps:
    """Quantize uniformly over [low, high], on an `asymmetric`, `symmetric` or `restricted` grid."""
    levels, half = 2.0**bits - 1, 2.0 ** (bits - 1)
    if grid == "asymmetric":
        low, high = low.clamp(max=0.0), high.clamp(min=0.0)
        scale = torch.where(high > low, levels / (high - low), 1.0)
        offset = (scale * low).round()
        steps = (scale * values.detach() - offset).round().clamp(0.0, levels) + offset
    else:
        restricted, reach = grid == "restricted", torch.maximum(low.abs(), high.abs())
        scale = torch.where(reach > 0, (max(half - 1, 1) if restricted else levels / 2) / reach, 1.0)
        steps = (scale * values.detach()).round().clamp(-half + restricted, half - 1)
    return _through(scale * values, steps), 1 / scale


def place_rounders(model: nn.Module, settings: FakeQuantizeSettings, target: str) -> ModulePlacement:
    """Return the placement for `fake_quantize`, which names the modules to round and their bits."""
    if TARGETS[target].symmetric_only and "asymmetric" in (settings.weight_grid, settings.activation_grid):
        key = "weight_grid" if settings.weight_grid == "asymmetric" else "activation_grid"
        raise InputError(f"the {target} target runs symmetric grids only. Use symmetric or restricted.", (key,))
    modules = dict(model.named_modules())
    require_matches(settings.rules, modules)
    layers: dict[str, RoundedModule] = {}
    activations = {INPUT: settings.input_bits} if settings.input_bits else {}
    for name, module in modules.items():
        rule = rule_for(settings.rules, [name]) or settings
        if (
            (layer := type_of(module))
            and layer.kind in _ROUNDED
            and type(module) in layer.modules
            and (rule.weight_bits or rule.bias_bits)
        ):
            levels = 2 ** (rule.weight_bits or 32) - 1
            layers[name] = {
                "weight": f"{name}.weight".lstrip("."),
                "grid": [-levels, levels, True],
                "bits": rule.weight_bits,
                "bias_bits": rule.bias_bits,
            }
        elif type(module) is nn.ReLU and rule.activation_bits:
            activations[name] = rule.activation_bits
    if not (layers or activations):
        raise InputError("every module stays in float. Give bits for weights or activations.")
    method = settings.model_dump(
        include={"method", "clip_init", "weight_grid", "activation_grid", "per_channel", "ema_decay"}
    )
    return {"target": target, "method": method, "layers": layers, "activations": activations}


class WeightRounder(nn.Module):
    """Runs a layer with rounded copies of its tensors, which stay in float under their own names."""

    source, dynamic = None, False

    def __init__(self, model: nn.Module, name: str, entry: RoundedModule, method: Mapping[str, Any]) -> None:
        super().__init__()
        self.name, self.entry, self.method = name, entry, method
        self.grid, self.enabled = Width(entry["bits"] or 32), True
        self._held: tuple[nn.Module, Any] = (model, model.get_submodule(name))  # in a tuple, so they are no submodules
        module: Any = self._held[1]
        layer = type_of(module)
        assert layer
        self.operation = Operation.of(layer, module.weight, lambda _, name, default: getattr(module, name, default))

    def _steps(self, values: Tensor, bits: int, per_channel: bool) -> Steps:
        if self.method["method"] != "linear":
            return (wrpn if self.method["method"] == "wrpn" else dorefa)(values, bits)
        axes = tuple(range(per_channel, values.ndim))
        low, high = values.detach().amin(axes, keepdim=True), values.detach().amax(axes, keepdim=True)
        return linear(values, bits, self.method["weight_grid"], low, high)

    def integer_form(self) -> IntegerForm:
        """Return the quantized weight and bias. Weights that are not quantized are returned as floats with scale 1."""
        model, layer = self._held
        bits, bias_bits = (self.entry["bits"], self.entry["bias_bits"]) if self.enabled else (None, None)
        weight, bias = self.operation.outputs_first(layer.weight), getattr(layer, "bias", None)
        steps, unit = weight, weight.new_ones(())
        if bits:
            steps, unit = self._steps(weight, bits, self.method["per_channel"])
            # DoReFa's grid has no zero, but pruned weights must stay zero.
            if self.entry["weight"] in state_of(model).masks:
                steps = steps * (weight != 0)
        if bias is not None and bias_bits:
            bias = torch.mul(*self._steps(bias, bias_bits, False))
        return IntegerForm(steps, unit, torch.zeros_like(unit), bias, None)

    @property
    def error_db(self) -> Tensor:
        """Return the signal-to-noise ratio of the rounded weights, in dB."""
        weight = self.operation.outputs_first(self._held[1].weight)
        error = (self.integer_form().dequantized()[0] - weight).square().sum() / weight.square().sum().clamp_min(1e-30)
        return -10 * error.detach().clamp_min(1e-12).log10()

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.integer_form().dequantized()
        if not torch.compiler.is_compiling():
            weight.stands_for = self._held[1].weight  # type: ignore[attr-defined]  # for counting multiply-accumulates
        return self.operation(x, weight, bias)


class ActivationRounder(nn.Module):
    """Clips and rounds a ReLU's output or the model's input, as a hook."""

    tracked: Tensor
    coverage: Tensor

    def __init__(self, name: str, bits: int, method: Mapping[str, Any]) -> None:
        super().__init__()
        self.name, self.bits, self.method, self.enabled = name, bits, method, True
        if method["method"] == "pact":
            self.clip_val = nn.Parameter(torch.tensor([method["clip_init"]]))
        if method["method"] == "linear":
            self.register_buffer("tracked", torch.zeros(2))
            self.register_buffer("coverage", torch.zeros(()))  # 1 - decay^steps

    def after(self, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return self.forward(output)

    def before(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(self.forward(x) if isinstance(x, Tensor) and x.is_floating_point() else x for x in inputs)

    def forward(self, x: Tensor) -> Tensor:
        """Clip and round `x`. A disabled rounder still clips, since the network has learned to rely on that."""
        if self.method["method"] == "linear":
            return self._on_tracked_range(x.float())
        # "PACT" (Choi 2018): the clipping threshold gets a gradient only from the values that reach it.
        top = self.clip_val.clamp_min(1e-6) if self.method["method"] == "pact" else x.new_ones((), dtype=torch.float32)
        clipped = torch.where(x >= top, top, x.float()) if torch.is_grad_enabled() and self.training else x.minimum(top)
        unit = top.detach() / (2.0**self.bits - 1)
        return _through(clipped, (clipped.detach() / unit).round() * unit) if self.enabled else clipped

    def _on_tracked_range(self, x: Tensor) -> Tensor:
        if self.training:
            seen, rate = torch.stack(x.detach().aminmax()), 1 - self.method["ema_decay"]
            # Ignore a batch that overflowed under mixed precision, which would corrupt the range.
            self.tracked.lerp_(torch.where(seen.isfinite().all(), seen, self.tracked), rate)
            self.coverage.lerp_(torch.ones_like(self.coverage), rate)
        low, high = (self.tracked / self.coverage.clamp_min(1e-30)).unbind()
        y = x.maximum(low).minimum(high)
        y = torch.mul(*linear(y, self.bits, self.method["activation_grid"], low, high)) if self.enabled else y
        return torch.where(self.coverage > 0, y, x)  # before any training there is no range
