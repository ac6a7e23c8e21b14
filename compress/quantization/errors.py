"""The signal-to-noise ratio of each quantized layer, which the report shows."""

from torch import Tensor

from compress.quantization.quantizers import QuantizedLayer


def record_error(layer: QuantizedLayer, float_form: tuple[Tensor, Tensor], patches: Tensor) -> None:
    """Compare the layer's output for these inputs with that of its float weight and bias."""

    def outputs(patches: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return patches @ layer.operation.matrix(weight).mT + bias.view(len(patches), 1, -1)

    rounded = layer.source(patches) if layer.source else layer.rounded_input(patches)
    layer.error_db.copy_(decibels(outputs(patches, *float_form), outputs(rounded, *layer.integer_form().dequantized())))


def decibels(exact: Tensor, rounded: Tensor) -> Tensor:
    return 10 * (exact.square().sum().clamp_min(1e-30) / (rounded - exact).square().sum().clamp_min(1e-30)).log10()
