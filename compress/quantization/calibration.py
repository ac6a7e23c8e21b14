"""Choosing ranges from data. Only running statistics are kept, so memory doesn't grow with the samples."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from compress.config.quantization import QuantizeSettings
from compress.core.modules import preserve_state
from compress.core.samples import Samples
from compress.errors import InputError
from compress.quantization.grid import Grid
from compress.quantization.quantized import quantizers_of
from compress.quantization.quantizers import ActivationQuantizer, QuantizedLayer

Batches = Callable[[], Iterator[Tensor]]
Watcher = Callable[[Tensor, Tensor], Tensor | None]
_BINS = 4096
_VALUES_PER_BATCH = 1 << 21


def sample_source(source: Samples, limit: int) -> Batches:
    def samples() -> Iterator[Tensor]:
        left = limit
        for batch in source.batches():
            # Moderate pieces bound the memory that a large batch of large images would take.
            yield from (batch.inputs.float() if batch.inputs.is_floating_point() else batch.inputs)[:left].split(
                max(1, _VALUES_PER_BATCH // batch.inputs[0].numel())
            )
            if (left := left - len(batch.inputs)) <= 0:
                return

    return samples


def watch(model: nn.Module, inputs: Iterator[Tensor], watchers: Mapping[Any, Watcher]) -> None:
    """Evaluate the model, showing each watcher its module's input and output. It may return another output."""
    with ExitStack() as stack, preserve_state(model), torch.no_grad():
        for module, watcher in watchers.items():
            # A second argument marks a value that is quantized already.
            hook = partial(
                lambda watcher, _, args, output: watcher(args[0], output) if len(args) == 1 else None, watcher
            )
            stack.enter_context(module.register_forward_hook(hook))
        for batch in inputs:
            model(batch.clone())


class RangeObserver:
    def __init__(self, quantizer: ActivationQuantizer) -> None:
        self.quantizer = quantizer
        self.low = self.high = 0.0
        self.counts = torch.zeros(_BINS, dtype=torch.float64)

    def see_extremes(self, x: Tensor, _: Tensor) -> None:
        low, high = torch.stack(x.aminmax()).clamp(*self.quantizer.useful).tolist()
        self.low, self.high = min(self.low, low), max(self.high, high)

    def see_distribution(self, x: Tensor, _: Tensor) -> None:
        if self.high > self.low:
            values = x.clamp(self.low, self.high)
            self.counts += values.histc(_BINS, self.low, self.high).cpu()
            # Exact zeros lie on every grid, so they have no say in it.
            zero_bin = min(_BINS - 1, int(-self.low / (self.high - self.low) * _BINS))
            self.counts[zero_bin] = (self.counts[zero_bin] - int((x == 0).sum())).clamp_min(0)

    def chosen_range(self, settings: QuantizeSettings) -> Tensor:
        extremes = torch.tensor([self.low, self.high], dtype=torch.float64)
        if settings.observer == "minmax" or not self.counts.any():
            return extremes
        edges = torch.linspace(self.low, self.high, _BINS + 1, dtype=torch.float64)
        if settings.observer == "mse":
            return _least_squares_range(self.quantizer.grid, (edges[1:] + edges[:-1]) / 2, self.counts, extremes)
        below, share = self.counts.cumsum(0) / self.counts.sum(), settings.percentile / 100
        first, last = torch.searchsorted(below, torch.tensor([1 - share, share])).clamp(max=_BINS - 1)
        return torch.stack([edges[first], edges[last + 1]])


class _FiniteCheck(fx.Interpreter):
    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        # Attention masks are infinite on purpose, but they are not what layers give or take.
        matters = n.op == "placeholder" or n.meta.get("is_layer") or any(user.meta.get("is_layer") for user in n.users)
        if matters and isinstance(result, Tensor) and not result.sum().isfinite():
            where = (
                "the calibration inputs have"
                if n.op == "placeholder"
                else f"the output of {n.meta['key'].lstrip(':')} has"
            )
            raise InputError(f"{where} NaN or infinite values. Check the data and the float model's weights.")
        return result


def require_finite(model: nn.Module, graph: fx.Graph, samples: Batches) -> None:
    """A pass of its own, so that bad data is found while the model is still unchanged."""
    check = _FiniteCheck(model, graph=graph)
    check.extra_traceback = False
    with preserve_state(model), torch.no_grad():
        for batch in samples():
            check.run(batch.clone())


def _least_squares_range(grid: Grid, centres: Tensor, counts: Tensor, extremes: Tensor) -> Tensor:
    shrink, best = torch.logspace(0, -1.5, 64, dtype=torch.float64), extremes
    for side in ([0, 1], [0], [1]):
        candidates = best.repeat(len(shrink), 1)
        candidates[:, side] = shrink[:, None] * extremes[side]
        scale, zero_point = grid.fit(candidates[:, :1], candidates[:, 1:])
        errors = (grid.steps(centres, scale, zero_point) * scale - centres).square() @ counts
        best = candidates[errors.argmin()]
    return best


def calibrate_activations(model: nn.Module, samples: Batches, settings: QuantizeSettings) -> None:
    quantizers = quantizers_of(model)
    observers = [RangeObserver(quantizer) for quantizer in quantizers.activations]
    if not observers:
        return
    with quantizers.only():
        watch(model, samples(), {observer.quantizer: observer.see_extremes for observer in observers})
        if settings.observer != "minmax":
            watch(model, samples(), {observer.quantizer: observer.see_distribution for observer in observers})
    for observer in observers:
        observer.quantizer.cover(*observer.chosen_range(settings).to(observer.quantizer.bounds))


@torch.no_grad()
def calibrate_weights(layer: QuantizedLayer, may_clip: bool = True) -> None:
    """With few bits, clipping the largest weights can pay: take the range of least squared error."""
    rows = (layer.weight * layer.gain()).reshape(layer.log_scale.numel(), -1)
    low, high = rows.amin(1, keepdim=True), rows.amax(1, keepdim=True)
    levels = layer.grid.highest - layer.grid.lowest
    shrinks = torch.linspace(1, 0.2, 17, device=rows.device) if levels < 64 and may_clip else rows.new_ones(1)
    errors = []
    for shrink in shrinks:
        errors.append((layer.grid.round(rows, *layer.grid.fit(low * shrink, high * shrink)) - rows).square().sum(1))
    best = shrinks[torch.stack(errors).argmin(0)][:, None]
    layer.cover((low * best).view_as(layer.log_scale), (high * best).view_as(layer.log_scale))
