"""The keys of the `quantize` and `fake_quantize` policies."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from compress.config.schema import Globs, NonNegative, Positive, PositiveCount, Settings, Sparsity
from compress.config.targets import GROUP_SIZES
from compress.config.times import Time
from compress.errors import InputError

Bits = Annotated[int, Field(ge=2, le=8)]
AnyBits = Annotated[int, Field(ge=1, le=32)]
GridKind = Literal["symmetric", "restricted", "asymmetric"]
Clip = Literal["minmax", "average", "std", "gauss", "laplace"]


def _regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"'{pattern}' is not a regular expression: {error}.") from None
    return pattern


def _power_of_two(size: int) -> int:
    if size not in GROUP_SIZES:
        raise ValueError(f"{size} is not a size that runtimes have kernels for. Use 16, 32, 64, 128 or 256.")
    return size


class Rule(Settings):
    match: Annotated[str, AfterValidator(_regex)]
    """A regular expression for a whole module name. One that equals the name wins, and otherwise the first match."""


class ActivationRule(Settings):
    bits: Bits
    """From 2 to 8. Fewer than 8 are still stored as a byte."""
    grid: GridKind = "asymmetric"
    """`restricted` is symmetric without the lowest value."""
    clip: Clip = "minmax"
    """The range: the extremes, their average over samples, the mean ± `n_stds`, or ACIQ for either distribution."""
    n_stds: Positive | None = None
    """The number of standard deviations for `clip: std`."""
    half_range: bool = False
    """`gauss`, `laplace`: the values are known not to be negative."""

    @model_validator(mode="after")
    def _std_needs_a_count(self) -> Self:
        if self.clip == "std" and self.n_stds is None:
            raise InputError("clipping by standard deviations needs their number.", ("n_stds",))
        return self


class LayerRule(Rule):
    weight_bits: Bits | None = None
    """None keeps the layer in float."""
    weight_grid: GridKind = "symmetric"
    """`restricted` is symmetric without the lowest value."""
    per_channel: bool = False
    """A weight scale for each output channel."""
    output: ActivationRule | None = None
    """How its result is quantized, after any batch norm and ReLU that it absorbs. None: not at all."""
    input: ActivationRule | None = None
    """How an input that is still in float is quantized. Default: as the output."""


class LayerOverride(Settings):
    targets: Annotated[Globs, Field(min_length=1)]
    """Globs of the layers that this entry changes. Later entries win."""
    weight_bits: Bits | None = None
    """As in the policy."""
    per_channel: bool | None = None
    """As in the policy."""
    symmetric_weights: bool | None = None
    """As in the policy."""
    group_size: Annotated[PositiveCount, AfterValidator(_power_of_two)] | None = None
    """As in the policy."""
    weights_only: bool | None = None
    """As in the policy."""


class QuantizeSettings(Settings):
    method: Literal["ptq", "qat"] = "ptq"
    """`ptq` (post-training quantization) quantizes the best checkpoint once training has ended. `qat`
    (quantization-aware training) simulates quantization during training, from the policy's `start` on."""
    targets: Globs = []
    """Globs of the layers to quantize. Empty: every layer, embeddings and recurrent ones too."""
    exclude: Globs = []
    """Globs of the layers to keep in float."""
    overrides: list[LayerOverride] = []
    """Other settings for some layers."""
    rules: list[LayerRule] = []
    """Instead of the keys on targets, bits, symmetry and observers: all of that, module by module. End with `.*`."""
    statistics: str | None = None
    """With `rules`: a YAML file of activation statistics by module, in the place of measuring them."""
    weight_bits: Bits = 8
    """From 2 to 8. With 4 or fewer, a weight takes half a byte in the file."""
    group_size: Annotated[PositiveCount, AfterValidator(_power_of_two)] | None = None
    """The inputs of a linear layer, or columns of an embedding, that share one scale: 16, 32, 64, 128 or 256."""
    embedding_bits: Bits | None = 8
    """For embeddings, usually 8 or 4. null keeps them in float."""
    activations: Literal["auto", "static", "dynamic"] = "auto"
    """Whether a linear layer's input has a calibrated range, or one taken at run time. `auto` is dynamic where a
    layer reads tokens or a layer norm's output. Convolutions are always static."""
    smooth: bool = True
    """Shrink outlier channels of linear layers' inputs, wherever that lowers the measured error."""
    weights_only: bool = False
    """Leave activations in float: a smaller file that runs as the float one does."""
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
    """PTQ: even out channel ranges across layers first. The few feature maps that stay too uneven for 8 bits are left
    in float, with the arithmetic of the layers around them."""
    rounding: Literal["compensated", "nearest"] = "compensated"
    """PTQ: `compensated` makes up for each weight's rounding error with the weights not yet rounded."""
    refit: bool | None = None
    """PTQ: round the layers one after another, each toward the float model's outputs, so that it makes up for the
    errors before it. It needs compensated rounding, and no static ranges. Default: on if groups have 4 bits or
    fewer."""
    rotate: bool = False
    """PTQ: first rotate a language model's residual stream, which spreads its outlier channels. The logits stay the
    same, but hidden states and embeddings don't."""
    generated_text: Sparsity = 0
    """PTQ: the share of the calibration tokens that a language model generates itself, beside those of the data."""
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
                "refit",
                "rotate",
                "generated_text",
            )
        if self.refit and self.rounding == "nearest":
            raise InputError("needs compensated rounding. Remove one of the two keys.", ("refit",))
        if self.rules:
            self.refuse("with rules", "targets", "exclude", "overrides", "weight_bits", "weights_only", "per_channel")
            self.refuse("with rules", "symmetric_weights", "symmetric_activations", "observer", "group_size")
            self.refuse("with rules", "activations", "embedding_bits")
            if self.equalize and self.method == "ptq":
                raise InputError("would change the ranges that `rules` are based on. Set it to false.", ("equalize",))
        else:
            self.refuse("without rules", "statistics")
        if self.ranges == "tracked":
            self.refuse("with tracked ranges", "range_lr")
        if self.observer != "percentile":
            self.refuse("without observer: percentile", "percentile")
        if self.weights_only:
            self.refuse("with weights_only", "symmetric_activations", "observer", "percentile", "activations")
        if self.group_size:
            self.refuse("with group_size, which sets a scale for each group", "per_channel")
        return self


class BitsRule(Rule):
    weight_bits: AnyBits | None = None
    """As in the policy, from which a rule inherits nothing."""
    activation_bits: AnyBits | None = None
    """As in the policy."""
    bias_bits: AnyBits | None = None
    """As in the policy."""


class FakeQuantizeSettings(Settings):
    method: Literal["dorefa", "pact", "wrpn", "linear"]
    """The model is rewritten at once, whatever `start` is, and batch norms are not folded."""
    weight_bits: AnyBits | None = None
    """For convolutions, linear layers and embeddings. None keeps them in float."""
    activation_bits: AnyBits | None = None
    """For the outputs of ReLU modules."""
    bias_bits: AnyBits | None = None
    """For the biases of those layers."""
    rules: list[BitsRule] = []
    """Other widths for some modules."""
    clip_init: Positive = 8.0
    """`pact`: where each learned clip starts."""
    clip_decay: NonNegative | None = None
    """`pact`: the clips' weight decay. Default: the optimizer's."""
    input_bits: AnyBits | None = None
    """`linear`: for the model's input."""
    weight_grid: GridKind = "symmetric"
    """`linear`: `restricted` is symmetric without the lowest value."""
    activation_grid: GridKind = "symmetric"
    """`linear`: the same for activations."""
    per_channel: bool = False
    """`linear`: a weight range for each output channel."""
    ema_decay: Sparsity = 0.999
    """`linear`: the decay of the moving average of activation ranges."""

    @model_validator(mode="after")
    def _meaningful(self) -> Self:
        if self.method != "pact":
            self.refuse("without method: pact", "clip_init", "clip_decay")
        if self.method != "linear":
            self.refuse(
                "without method: linear", "input_bits", "weight_grid", "activation_grid", "per_channel", "ema_decay"
            )
        return self
