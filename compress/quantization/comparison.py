"""Comparing a quantized model with its float self, layer by layer, and cancelling the shift between them."""

import copy
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn

from compress.modules import predict, undisturbed
from compress.quantization.calibration import Samples, watch
from compress.quantization.quantized import quantizers_of
from compress.quantization.quantizers import QuantizedLayer

_BATCHES_FOR_RANKING = 2


def float_copy(model: nn.Module) -> nn.Module:
    reference = copy.deepcopy(model)
    for quantizer in quantizers_of(reference):
        quantizer.enabled = False
    return reference


def _channel_means(layer: QuantizedLayer, y: Tensor) -> Tensor:
    channels = 1 if layer.operation.stride else y.ndim - 1
    return y.mean([dim for dim in range(y.ndim) if dim != channels], keepdim=True)


def correct_biases(model: nn.Module, reference: nn.Module, samples: Samples) -> None:
    """Empirical bias correction (Nagel 2019).

    Each batch is corrected layer by layer as it passes, so that later layers don't correct an earlier shift again.
    The corrections are averaged over the batches, which takes one pass, where one for each layer is usual.
    """
    layers, twins = quantizers_of(model).layers, quantizers_of(reference).layers
    wanted: dict[QuantizedLayer, Tensor] = {}
    totals = {layer: torch.zeros_like(layer.shift) for layer in layers}

    def note(layer: QuantizedLayer, _: Tensor, y: Tensor) -> None:
        wanted[layer] = _channel_means(layer, y)

    def correct(layer: QuantizedLayer, size: int, _: Tensor, y: Tensor) -> Tensor:
        correction = wanted[layer] - _channel_means(layer, y)
        totals[layer] += correction.flatten() * size
        return y.add_(correction)

    seen = 0
    for batch in samples():
        watch(reference, iter([batch]), {twin: partial(note, layer) for layer, twin in zip(layers, twins, strict=True)})
        watch(model, iter([batch]), {layer: partial(correct, layer, len(batch)) for layer in layers})
        seen += len(batch)
    for layer in layers:
        layer.shift += totals[layer] / seen


def measure_errors(model: nn.Module, reference: nn.Module, samples: Samples) -> None:
    """Record each layer's own signal-to-noise ratio: its output on the float model's input, against float."""
    layers = quantizers_of(model).layers
    energies = {layer: layer.shift.new_zeros(2) for layer in layers}

    def compare(layer: QuantizedLayer, x: Tensor, y: Tensor) -> None:
        noise = layer(x if layer.source is None else layer.source(x)) - y
        energies[layer] += torch.stack([y.square().sum(), noise.square().sum()])

    twins = zip(layers, quantizers_of(reference).layers, strict=True)
    with undisturbed(model):
        watch(
            reference, islice(samples(), _BATCHES_FOR_RANKING), {twin: partial(compare, layer) for layer, twin in twins}
        )
    for layer, energy in energies.items():
        signal, noise = energy.clamp_min(1e-30).log10()
        layer.error_db.copy_(10 * (signal - noise))


def worst_first(model: nn.Module, samples: Samples) -> list[str]:
    """The weights, in the order of how much quantizing each one's layer alone disturbs the model's output."""
    quantizers, batches = quantizers_of(model), list(islice(samples(), _BATCHES_FOR_RANKING))
    activations = list(quantizers.placement["activations"])

    def outputs() -> Tensor:
        return torch.cat([predict(model, batch)[0] for batch in batches])

    with quantizers.only():
        expected = outputs()
    damage: dict[str, float] = {}
    for layer, entry in zip(quantizers.layers, quantizers.placement["layers"].values(), strict=True):
        result = quantizers.activations[activations.index(entry["result"])] if entry.get("result") else None
        with quantizers.only(layer, layer.source, result):
            damage[entry["weight"]] = damage.get(entry["weight"], 0) + float((outputs() - expected).square().mean())
    return sorted(damage, key=lambda name: -damage[name])
