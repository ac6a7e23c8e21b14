"""Post-training quantization."""

import copy
import logging
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, fx, nn

from compress.answers.evaluation import Evaluation
from compress.answers.inference import answer_of
from compress.answers.unknown import Unknown
from compress.calibration.engine import Batches
from compress.calibration.generated import with_generated_text
from compress.config.quantization import QuantizeSettings
from compress.config.times import Window
from compress.core.answer import Answer, Examples, Reading
from compress.core.generators import is_decoder
from compress.core.inputs import Inputs, batch_size, call, cloned, tensors_in
from compress.core.layers import layer_name
from compress.core.modules import copy_model, load_state, preserve_state, relative_error, tensor_at, tolerance_for
from compress.core.placement import Placement, fits_four_bits
from compress.core.policy import Plan, Policy
from compress.core.probes import probe
from compress.core.samples import Samples
from compress.core.state import state_of
from compress.errors import CheckError, InputError, under
from compress.graph.capture import capture
from compress.graph.parts import graph_of, parts_of, record_calls
from compress.quantization.equalization import equalize
from compress.quantization.fitting import fit_quantizers, multiplying_layers
from compress.quantization.fragility import fragile_activations
from compress.quantization.options import options_for
from compress.quantization.placement import left_in_float, place
from compress.quantization.quantized import insert_quantizers, quantizers_of
from compress.quantization.quantizers import Quantizer
from compress.quantization.ranges import calibrate_weights
from compress.quantization.rotation import rotate
from compress.quantization.rounding import round_recurrent_weights, rounded_by_row
from compress.quantization.sequential import round_in_sequence
from compress.quantization.smoothing import plan_smoothing, smoothable
from compress.quantization.statistics import ranges_by_rule, read_records
from compress.quantization.survey import Survey
from compress.quantization.widening import to_float32

log = logging.getLogger(__name__)
_BATCHES_FOR_RANKING = 2


class Quantization(Policy):
    """The base class of PTQ and QAT, which places the quantizers and calibrates their initial ranges."""

    needs_thinned_model = True

    def __init__(
        self, settings: QuantizeSettings, window: Window, model: nn.Module, samples: Samples, target: str
    ) -> None:
        super().__init__(model, window)
        self.settings, self.samples, self.target = settings, samples, target
        to_float32(model)
        self.inputs = partial(samples.inputs, limit=settings.calibration_samples)
        next(self.inputs())
        graphs = capture(model, samples.example(), to_run=True)
        options = options_for(model, graphs["eval"], settings)
        placement = place(model, graphs, options, target)
        if settings.generated_text and not is_decoder(model):
            raise InputError("needs a transformers language model. Remove this key.", ("generated_text",))
        if settings.refit and placement["activations"]:
            problem = "can't be combined with static ranges."
            raise InputError(f"{problem} Remove this key, or set weights_only or activations: dynamic.", ("refit",))
        if settings.statistics:
            with under("statistics"):
                read_records(Path(settings.statistics), model, graphs["eval"], placement)
        weights = (
            list(dict.fromkeys(layer["weight"] for layer in placement["layers"].values())) + placement["recurrent"]
        )
        self.plan = Plan(f"quantize to {options.describe()} ({settings.method}, {target} target)", weights)
        if dynamic := sum(entry.get("dynamic", False) for entry in placement["layers"].values()):
            self.plan.notes.append(f"{dynamic} layers quantize their inputs dynamically, at run time")
        self.plan.pinned = left_in_float(model, placement, options)

    def calibrate(
        self, model: nn.Module, in_float: Collection[str] = (), settings: QuantizeSettings | None = None
    ) -> nn.Module:
        """Insert calibrated quantizers into the model, and return it. `in_float` names weights that stay in float."""
        settings = settings or self.settings
        batches: Batches = self.inputs
        if settings.generated_text:
            batches = with_generated_text(replace(self.samples, model=model), batches, settings.generated_text)
        if settings.rotate:
            rotate(model, self.samples.example())
        graphs = capture(model, self.samples.example(), to_run=True)
        options = options_for(model, graphs["eval"], settings, in_float)
        placement, graph = place(model, graphs, options, self.target), graph_of(graphs["eval"].nodes)
        smooths = options.settings.smooth
        sampled, refits = smoothable(model, graph, placement) if smooths else {}, _refits(settings, placement)
        # Refitting does not use the survey, and checks for NaN and infinite values itself.
        surveyed = partial(self.samples.inputs, limit=1) if refits and not sampled else batches
        survey = Survey(model, graph, placement, surveyed, sampled)
        factors = plan_smoothing(model, graph, placement, survey) if smooths else {}
        outputs = partial(_outputs_of_parts, model, list(parts_of(graph)), probe(model, self.samples.example(), 2))
        original = outputs()
        if (
            settings.equalize
            and settings.method == "ptq"
            and (survey.peaks or not all(entry["per_channel"] for entry in placement["layers"].values()))
        ):
            saved = copy.deepcopy(model.state_dict())
            equalize(model, graphs, placement, survey.peaks)
            if relative_error(outputs(), original) > tolerance_for(original):  # untraced code reads those weights
                load_state(model, saved)
        may_keep_floats = settings.method == "ptq" and settings.equalize
        if may_keep_floats and (fragile := self._fragile(model, graph, placement, survey)):
            placement = place(model, graphs, options, self.target, fragile)
            factors = plan_smoothing(model, graph, placement, survey) if smooths else {}
        ranges = ranges_by_rule(model, graph, placement, settings.statistics, self.inputs)
        quantizers = insert_quantizers(model, placement, graphs)
        with quantizers.only():
            if (error := relative_error(outputs(), original)) > tolerance_for(original):
                raise CheckError(
                    f"with its quantizers off, the model differs from the original by {error:.2g} of the largest "
                    "output. Its weights are intact. Exclude the layers whose tensors its code uses in other ways."
                )
        for key, layer in zip(placement["layers"], quantizers.layers, strict=True):
            if key in factors:
                for quantizer in filter(None, (layer, layer.source)):
                    quantizer.smoothing.copy_(factors[key])
            is_searched_later = refits and layer.operation.kind != "embedding"
            calibrate_weights(layer, may_clip=not (options.sets_ranges or is_searched_later))
        if ranges:
            for quantizer in quantizers.activations:
                quantizer.set_range(*quantizer.bounds.new_tensor(ranges[quantizer.name]))
        if refits and (layers := multiplying_layers(quantizers, graph)):
            round_in_sequence(model, graph, layers, batches, settings, self.samples.deadline)
            round_recurrent_weights(model)
        else:
            fit_quantizers(model, graph, batches, survey, settings)
        return model

    def _fragile(self, model: nn.Module, graph: fx.Graph, placement: Placement, survey: Survey) -> list[str]:
        fragile = fragile_activations(model, graph, placement, survey.peaks, self.samples)
        if fragile and model is self.model:
            names = ", ".join(key.lstrip(":") for key in fragile)
            log.info(f"The activations after {names} lose too much in int8, so the layers around them stay in float.")
        return fragile


class PostTrainingQuantization(Quantization):
    after_training = True

    def __init__(
        self,
        settings: QuantizeSettings,
        window: Window,
        model: nn.Module,
        samples: Samples,
        target: str,
        compare_with: Callable[[nn.Module], Evaluation] | None,
    ) -> None:
        super().__init__(settings, window, model, samples, target)
        self.compare_with = compare_with or self._on_calibration_data

    def finish(self) -> None:
        in_float = [] if self.settings.max_drop is None else self._fewest_in_float(self.settings.max_drop)
        self.plan.pinned |= {layer_name(name): "kept in float to stay within max_drop" for name in in_float}
        if len(in_float) == len(self.plan.tensors):
            log.warning("No layer can be quantized within max_drop, so the model stays in float.")
            return
        self.calibrate(self.model, in_float)
        state_of(self.model).edited()

    def _fewest_in_float(self, max_drop: float) -> list[str]:
        """Return the most sensitive weights, as few as must stay in float to keep the drop within `max_drop`."""
        model, drop_of = self.model, self.compare_with(self.model).points_of
        if drop_of(self.calibrate(copy_model(model), ())) <= max_drop:
            return []
        plain = self.settings.model_copy(update={"rounding": "nearest", "bias_correction": False})
        batches = list(islice(self.inputs(), _BATCHES_FOR_RANKING))
        ranked = _worst_first(
            self.calibrate(copy_model(model), settings=plain), model, batches, answer_of(self.samples)
        )

        def suffices(count: int) -> bool:
            return drop_of(self.calibrate(copy_model(model), ranked[:count])) <= max_drop

        # Double the count before bisecting, since a few layers usually cause most of the drop.
        low, high = 1, 1
        while high < len(ranked) and not suffices(high):
            low, high = high + 1, min(2 * high, len(ranked))
        return ranked[: bisect_left(range(high), True, lo=low, key=suffices)]

    def _on_calibration_data(self, original: nn.Module) -> Evaluation:
        """Return an evaluation against the float model's answers, since there are no labels without a recipe."""
        if isinstance(answer := answer_of(self.samples), Unknown):
            log.warning(answer.advice())
        return Evaluation(answer, lambda: map(Examples, self.inputs()), original=original)


def _refits(settings: QuantizeSettings, placement: Placement) -> bool:
    """Tell whether to round the layers sequentially, which takes twice as long and pays off at low bit widths."""
    if settings.method != "ptq" or settings.rounding == "nearest" or placement["activations"]:
        return False
    grouped = [entry for entry in placement["layers"].values() if entry["group_size"] and "dynamic" in entry]
    is_coarse = any(map(fits_four_bits, grouped))
    return is_coarse if settings.refit is None else settings.refit


def _outputs_of_parts(model: nn.Module, paths: list[str], inputs: Inputs) -> list[Tensor]:
    """Return the outputs of the model's traced parts.

    They are taken before any filtering of boxes, where a last-bit difference could give another list of boxes.
    """
    first = {call.path: call for call in reversed(record_calls(model, inputs, paths))}
    results = [
        first[path].result
        for path in paths
        if path in first and batch_size((*first[path].args, first[path].kwargs)) == batch_size(inputs)
    ]
    return [output.nan_to_num() for output in tensors_in(results)]


def _worst_first(model: nn.Module, original: nn.Module, batches: list[Inputs], answer: Answer) -> list[str]:
    """Rank the weights by how much quantizing each one's layer alone changes the model's answers."""
    quantizers = quantizers_of(model)
    activations = {quantizer.name: quantizer for quantizer in quantizers.activations}

    def readings(*enabled: Quantizer | None) -> list[Reading]:
        with quantizers.only(*enabled), preserve_state(model), torch.no_grad():
            return [answer.read(call(model, cloned(batch)), batch) for batch in batches]

    def note_damage(name: str, changed: list[Reading]) -> None:
        for reading, wanted in zip(changed, expected, strict=True):
            damage[name] += float(answer.imitation_loss(reading, wanted, 1))

    # Recurrent weights have no quantizer to switch off, so they get their float values back.
    recurrent = {name: tensor_at(model, name).detach() for name in quantizers.placement["recurrent"]}
    for name, weight in recurrent.items():
        weight.copy_(tensor_at(original, name).detach())
    expected, damage = [answer.soft_targets(reading, 1) for reading in readings()], defaultdict[str, float](float)
    for layer, entry in zip(quantizers.layers, quantizers.placement["layers"].values(), strict=True):
        note_damage(entry["weight"], readings(layer, layer.source, activations.get(entry.get("result"))))
    for name, weight in recurrent.items():
        weight.copy_(rounded_by_row(weight))
        note_damage(name, readings())
        weight.copy_(tensor_at(original, name).detach())
    return sorted(damage, key=lambda name: -damage[name])
