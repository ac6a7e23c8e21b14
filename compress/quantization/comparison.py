"""Comparing a quantized model with its float self, layer by layer, and cancelling the shift between them."""

from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn

from compress.core.modules import copy_model, predict, preserve_state
from compress.quantization.calibration import Batches, watch
from compress.quantization.quantized import quantizers_of
from compress.quantization.quantizers import QuantizedLayer

_BATCHES_FOR_RANKING = 2


def float_copy(model: nn.Module) -> nn.Module:
    reference = copy_model(model)
    for quantizer in quantizers_of(reference):
        quantizer.enabled = False
    return reference


def correct_biases(model: nn.Module, reference: nn.Module, samples: Batches) -> None:
    """Cancel the shift that rounding the weights gives each layer's mean output (Nagel 2019).

    Each layer is judged on the float model's input. Matching means through the quantized model instead spreads the
    error of a few clipped outliers over every position, and on ResNet-50 that grows from layer to layer.
    """
    layers = quantizers_of(model).layers
    totals = {layer: torch.zeros_like(layer.shift) for layer in layers}
    counts = dict.fromkeys(layers, 0)

    def compare(layer: QuantizedLayer, x: Tensor, y: Tensor) -> None:
        # The layer is linear, so the mean input gives the mean output.
        difference = y.mean(0) - layer(x.mean(0, keepdim=True))[0] if x.ndim > 1 else y - layer(x)
        channels = 0 if layer.operation.stride else -1
        totals[layer] += difference.movedim(channels, 0).reshape(len(layer.shift), -1).mean(1) * len(x)
        counts[layer] += len(x)

    twins = zip(layers, quantizers_of(reference).layers, strict=True)
    with preserve_state(model):
        watch(reference, samples(), {twin: partial(compare, layer) for layer, twin in twins})
    for layer in layers:
        layer.shift += totals[layer] / counts[layer]


def measure_errors(model: nn.Module, reference: nn.Module, samples: Batches) -> None:
    """Record each layer's own signal-to-noise ratio: its output on the float model's input, against float."""
    layers = quantizers_of(model).layers
    energies = {layer: layer.shift.new_zeros(2) for layer in layers}

    def compare(layer: QuantizedLayer, x: Tensor, y: Tensor) -> None:
        noise = layer(x if layer.source is None else layer.source(x)) - y
        energies[layer] += torch.stack([y.square().sum(), noise.square().sum()])

    twins = zip(layers, quantizers_of(reference).layers, strict=True)
    with preserve_state(model):
        watch(
            reference, islice(samples(), _BATCHES_FOR_RANKING), {twin: partial(compare, layer) for layer, twin in twins}
        )
    for layer, energy in energies.items():
        signal, noise = energy.clamp_min(1e-30).log10()
        layer.error_db.copy_(10 * (signal - noise))


def worst_first(model: nn.Module, samples: Batches) -> list[str]:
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
