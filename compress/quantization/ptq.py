"""Post-training quantization."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Collection
from pathlib import Path

import torch
from torch import fx, nn

from compress.config.quantization import QuantizeSettings
from compress.config.times import Window
from compress.core.layers import layer_name
from compress.core.modules import copy_model, predict
from compress.core.policy import Plan, Policy
from compress.core.samples import Samples
from compress.core.state import Placement, state_of
from compress.errors import InputError, under
from compress.graph.capture import capture, check_faithful
from compress.quantization.calibration import calibrate_activations, calibrate_weights, require_finite, sample_source
from compress.quantization.comparison import correct_biases, float_copy, measure_errors, worst_first
from compress.quantization.equalization import equalize
from compress.quantization.placement import left_in_float, place
from compress.quantization.quantized import insert_quantizers
from compress.quantization.rounding import round_weights
from compress.quantization.statistics import measure, ranges_of, read_records

log = logging.getLogger(__name__)


class Quantization(Policy):
    """What PTQ and QAT share: one placement of quantizers, and their first ranges."""

    needs_thinned_model = True

    def __init__(
        self, settings: QuantizeSettings, window: Window, model: nn.Module, samples: Samples, target: str
    ) -> None:
        super().__init__(model, window)
        self.settings, self.samples, self.target = settings, samples, target
        self.inputs = sample_source(samples, settings.calibration_samples)
        next(self.inputs())
        graphs = capture(model, samples.example())
        check_faithful(model, graphs, samples.example())
        placement = place(model, graphs, settings, target)
        what = f"{settings.weight_bits}-bit weights" + ("" if settings.weights_only else " and 8-bit activations")
        what = "the bits that its rules give" if settings.rules else what
        if settings.statistics:
            with under("statistics"):
                read_records(Path(settings.statistics), model, graphs["eval"], placement)
        weights = list(dict.fromkeys(layer["weight"] for layer in placement["layers"].values()))
        self.plan = Plan(f"quantize to {what} ({settings.method}, {target} target)", weights)
        self.plan.pinned = left_in_float(model, placement, settings)

    def calibrate(self, model: nn.Module, in_float: Collection[str] = (), equalized: bool = False) -> None:
        graphs = capture(model, self.samples.example())
        placement = place(model, graphs, self.settings, self.target, in_float)
        require_finite(model, graphs["eval"], self.inputs)
        if equalized:
            equalize(model, graphs, placement, self.inputs)
        # Rules go by the float model's statistics, so these are taken before the graph changes.
        ranges = self._ranges_by_rule(model, graphs["eval"], placement) if self.settings.rules else None
        quantizers = insert_quantizers(model, graphs, placement)
        for layer in quantizers.layers:
            calibrate_weights(layer, may_clip=ranges is None)
        if ranges is None:
            calibrate_activations(model, self.inputs, self.settings)
        else:
            for quantizer in quantizers.activations:
                quantizer.cover(*quantizer.bounds.new_tensor(ranges[quantizer.name]))

    def _ranges_by_rule(
        self, model: nn.Module, graph: fx.Graph, placement: Placement
    ) -> dict[str, tuple[float, float]]:
        if self.settings.statistics:
            records = read_records(Path(self.settings.statistics), model, graph, placement)
        else:
            records = measure(model, graph, placement, self.inputs)
        return ranges_of(records, model, graph, placement)


class PostTrainingQuantization(Quantization):
    after_training = True

    def __init__(
        self,
        settings: QuantizeSettings,
        window: Window,
        model: nn.Module,
        samples: Samples,
        target: str,
        validate: Callable[[nn.Module], float] | None,
    ) -> None:
        super().__init__(settings, window, model, samples, target)
        self.validate = validate

    def finish(self) -> None:
        in_float = [] if self.settings.max_drop is None else self._fewest_in_float(self.settings.max_drop)
        self.plan.pinned |= {layer_name(name): "kept in float to stay within max_drop" for name in in_float}
        if len(in_float) == len(self.plan.tensors):
            log.warning("No layer can be quantized within max_drop, so the model stays in float.")
            return
        self._quantize(self.model, in_float)
        state_of(self.model).edited()

    def _quantize(self, model: nn.Module, in_float: Collection[str]) -> nn.Module:
        self.calibrate(model, in_float, self.settings.equalize)
        reference = float_copy(model)
        if self.settings.rounding == "compensated":
            round_weights(model, self.inputs)
        if self.settings.bias_correction:
            correct_biases(model, reference, self.inputs)
        measure_errors(model, reference, self.inputs)
        return model

    def _fewest_in_float(self, max_drop: float) -> list[str]:
        model, validate = self.model, self.validate or self._agreement
        floor = validate(model) - max_drop
        if validate(self._quantize(copy_model(model), ())) >= floor:
            return []
        probe = copy_model(model)
        self.calibrate(probe, equalized=self.settings.equalize)
        ranked = worst_first(probe, self.inputs)

        def suffices(count: int) -> bool:
            return validate(self._quantize(copy_model(model), ranked[:count])) >= floor

        # Doubling first, as a few layers usually do most of the damage.
        low, high = 1, 1
        while high < len(ranked) and not suffices(high):
            low, high = high + 1, min(2 * high, len(ranked))
        return ranked[: bisect_left(range(high), True, lo=low, key=suffices)]

    def _agreement(self, model: nn.Module) -> float:
        """Without labels: the percentage of the float model's answers that this model gives too."""
        if predict(model, self.samples.example())[0].shape[1:2] < (2,):
            raise InputError(
                "compares the answers of a classifier here. For another metric, use a recipe.", ("max_drop",)
            )
        same = [
            (predict(model, batch)[0].argmax(1) == predict(self.model, batch)[0].argmax(1)).flatten()
            for batch in self.inputs()
        ]
        return 100 * float(torch.cat(same).float().mean())
