"""The signal-to-noise ratio of each quantized layer, which the report shows."""

from torch import Tensor

from compress.quantization.quantizers import QuantizedLayer


def record_error(layer: QuantizedLayer, float_form: tuple[Tensor, Tensor], patches: Tensor) -> None:
    """Set the layer's `error_db` by comparing its output on these patches with that of its float weight and bias."""

    def outputs(patches: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return patches @ layer.operation.matrix(weight).mT + bias.view(len(patches), 1, -1)

    rounded = layer.source(patches) if layer.source else layer.rounded_input(patches)
    layer.error_db.copy_(decibels(outputs(patches, *float_form), outputs(rounded, *layer.integer_form().dequantized())))


def decibels(exact: Tensor, rounded: Tensor) -> Tensor:
    """Return the signal-to-noise ratio in dB: 10·log10(Σ exact² / Σ (rounded - exact)²)."""
    return 10 * (exact.square().sum().clamp_min(1e-30) / (rounded - exact).square().sum().clamp_min(1e-30)).log10()
