"""The keys of the `quantize` policy."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from compress.config.schema import Globs, NonNegative, Positive, PositiveCount, Settings
from compress.config.times import Time

Bits = Annotated[int, Field(ge=2, le=8)]


class LayerOverride(Settings):
    targets: Annotated[Globs, Field(min_length=1)]
    """Globs of the layers that this entry changes. Later entries win."""
    weight_bits: Bits | None = None
    """As in the policy."""
    per_channel: bool | None = None
    """As in the policy."""
    symmetric_weights: bool | None = None
    """As in the policy."""


class QuantizeSettings(Settings):
    method: Literal["ptq", "qat"] = "ptq"
    """`ptq` acts once, on the model chosen after training. `qat` trains through fake quantization from `start` on."""
    targets: Globs = []
    """Globs of the layers to quantize. Empty: every conv and linear layer."""
    exclude: Globs = []
    """Globs of the layers to keep in float."""
    overrides: list[LayerOverride] = []
    """Other settings for some layers."""
    weight_bits: Bits = 8
    """From 2 to 8. With 4 or fewer, a weight takes half a byte in the file."""
    weights_only: bool = False
    """Leave activations in float: a smaller file that is no faster."""
    per_channel: bool = True
    """A weight scale for each output channel, or one for the whole layer."""
    symmetric_weights: bool = True
    """Weights without a zero point, which integer kernels run fastest."""
    symmetric_activations: bool = False
    """Activation ranges centred on zero, or starting there after a ReLU. `tensorrt` centres them all."""
    observer: Literal["mse", "minmax", "percentile"] = "mse"
    """How activation ranges are chosen: least squared error, the extremes, or a percentile."""
    percentile: Annotated[float, Field(gt=50, le=100)] = 99.99
    """The share of values, in percent, that `observer: percentile` leaves unclipped at each end."""
    calibration_samples: PositiveCount = 1024
    """The most training inputs to calibrate on."""
    equalize: bool = True
    """PTQ: even out channel ranges across layers first."""
    rounding: Literal["compensated", "nearest"] = "compensated"
    """PTQ: `compensated` makes up for each weight's rounding error with the weights not yet rounded."""
    bias_correction: bool = True
    """PTQ: cancel the shift that quantization gives each layer's mean output."""
    max_drop: NonNegative | None = None
    """PTQ: keep the fewest, worst layers in float until the validation metric drops by no more than this."""
    ranges: Literal["learned", "tracked"] = "learned"
    """QAT: learn the step sizes, or follow the ranges with a moving average."""
    range_lr: Positive = 0.002
    """QAT: the learning rate of the step sizes' logarithms."""
    freeze_ranges: Time | None = None
    """QAT: when the ranges stop moving. Default: four fifths through the window."""
    freeze_norms: Time | None = None
    """QAT: when the folded batch norms' statistics stop moving. Default: four fifths through the window."""

    @model_validator(mode="after")
    def _meaningful(self) -> Self:
        if self.method == "ptq":
            self.refuse("under method: ptq", "ranges", "range_lr", "freeze_ranges", "freeze_norms")
        else:
            self.refuse(
                "under method: qat, where training does this work",
                "max_drop",
                "equalize",
                "rounding",
                "bias_correction",
            )
        if self.ranges == "tracked":
            self.refuse("with tracked ranges", "range_lr")
        if self.observer != "percentile":
            self.refuse("without observer: percentile", "percentile")
        if self.weights_only:
            self.refuse("with weights_only", "symmetric_activations", "observer", "percentile")
        return self
