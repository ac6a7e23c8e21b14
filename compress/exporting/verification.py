"""Checking that an ONNX file computes what its torch model does."""

from dataclasses import replace

from torch import nn

from compress.config.exporting import ExportSettings
from compress.core.inputs import Inputs, batch_size, resize_batch, take
from compress.core.probes import probe
from compress.core.signature import signature_of
from compress.core.state import is_quantized
from compress.errors import InputError
from compress.exporting.assumptions import Assumptions
from compress.exporting.axis_checks import AxisChecker, PortChecker
from compress.exporting.cached_files import open_file
from compress.exporting.comparison import FLOAT16_TOLERANCE, FLOAT_TOLERANCE, Tolerance, Trial
from compress.exporting.errors import Check
from compress.exporting.float16 import KEPT_KEY
from compress.exporting.interface import with_other_sizes
from compress.exporting.runtime import OnnxModel
from compress.exporting.saving import Content
from compress.exporting.unrounding import without_activation_rounding
from compress.exporting.writer import whole_model
from compress.quantization.quantized import quantizers_of
from compress.quantization.quantizers import ActivationQuantizer

__all__ = ["Check", "verify"]
OTHERS, _OTHER_SIZES = "on other inputs", "at other sizes"
_IF_UNLOADABLE = "Update onnxruntime, or replace the operator that it names in the model's code"
_IF_FLOATS_DIFFER = (
    "Look in the model's code for random numbers in evaluation, for state that one call leaves to the next, and for "
    "values that leave torch, as with .numpy()"
)
_IF_FLOAT16_DIFFERS = "Export the model in float32. If that works, it needs more digits than float16 has"
_IF_GRAPHS_DIFFER = (
    "Export the model without quantizing it. If that fails too, the cause is in its code. If not, quantize it with "
    "`exclude` for its unusual layers, or with `weights_only`"
)
_IF_KERNELS_DIFFER = (
    "ONNX Runtime's integer kernels differ from the simulation by more than rounding explains. Quantize for the "
    "portable target, keep the most sensitive layers in float with `max_drop` or `exclude`, or use `weights_only`"
)


def verify(
    content: Content,
    model: nn.Module,
    example: Inputs,
    settings: ExportSettings,
    assumptions: Assumptions | None = None,
) -> list[Check]:
    """Compare the file with the model on the example, and on inputs with other values, padding and sizes.

    The detail of a check that failed says what to do about it.
    """
    if isinstance(file := opened(content), Check):
        return [file]
    signature = signature_of(model)
    axes: AxisChecker | PortChecker
    if signature:
        axes = PortChecker(model, signature, example)
    else:
        axes = AxisChecker(model, example, settings, assumptions or Assumptions())
    batch = resize_batch(example, settings.batch or min(max(batch_size(example), 3), 64))
    if failed := axes.fixed_axis(file, batch):
        return [failed]
    inputs = _inputs_to_try(file, whole_model(model), example, batch, settings)
    comparison = comparison_of(content, file, model, inputs)
    checks = comparison.run()
    if all(check.passed for check in checks.values()):
        listed = list(checks.values())
        return [*listed[: len(inputs)], *axes.check(comparison.check_further), *listed[len(inputs) :]]
    for name, check in checks.items():
        tried = inputs.get(name, inputs[OTHERS])
        may_be_the_size = name == _OTHER_SIZES or axes.breaks_assumptions(tried)
        if not check.passed and may_be_the_size and comparison.check_further(name, batch).passed:
            return [axes.blame(check, tried)]
    return [advised(check, comparison.advice) for check in checks.values()]


def opened(content: Content) -> OnnxModel | Check:
    """Return the file, or a failed check if ONNX Runtime refuses it."""
    try:
        return open_file(content)
    except InputError as refusal:
        return advised(Check("ONNX Runtime loads the file", False, str(refusal)), _IF_UNLOADABLE)


def comparison_of(content: Content, file: OnnxModel, model: nn.Module, inputs: dict[str, Inputs]) -> "_Comparison":
    kind = _QuantizedComparison if _rounds_activations(whole_model(model)) else _Comparison
    return kind(content, file, model, inputs)


def advised(check: Check, advice: str) -> Check:
    return check if check.passed else replace(check, detail=f"{check.detail.rstrip('.')}. {advice}")


def _inputs_to_try(
    file: OnnxModel, model: nn.Module, example: Inputs, batch: Inputs, settings: ExportSettings
) -> dict[str, Inputs]:
    inputs = {f"at batch {batch_size(batch)}": batch}
    if not settings.batch:
        inputs["at batch 1"] = take(batch, 0, 1)
    has_length = any("length" in str(each.shape) for each in file.inputs)
    inputs[OTHERS] = probe(model, example, settings.batch or 5, lengths=has_length)
    if any(settings.free_axes.values()):
        few = take(inputs[OTHERS], 0, settings.batch or 2)
        inputs[_OTHER_SIZES] = with_other_sizes(model, few, settings.free_axes)
    return inputs


def _has_float16_ports(file: OnnxModel) -> bool:
    return any(port.type == "float16" for port in (*file.ports.inputs, *file.ports.outputs))


def _rounds_activations(model: nn.Module) -> bool:
    if not is_quantized(model):
        return False
    quantizers = quantizers_of(model)
    return len(quantizers.activations) > 0 or any(layer.dynamic for layer in quantizers.layers)


class _Comparison:
    """Compares a model with a file that computes in float, and so must match it closely."""

    def __init__(self, content: Content, file: OnnxModel, model: nn.Module, inputs: dict[str, Inputs]) -> None:
        self.file, self.model = file, model
        self.files = [file]
        """The file, and any copy of it that is compared too."""
        self.trials = {name: Trial.of(model, each) for name, each in inputs.items()}
        self.advice = _IF_GRAPHS_DIFFER if is_quantized(whole_model(model)) else _IF_FLOATS_DIFFER
        self.limit = FLOAT_TOLERANCE
        if file.metadata(KEPT_KEY) is not None or _has_float16_ports(file):
            self.limit, self.advice = FLOAT16_TOLERANCE, _IF_FLOAT16_DIFFERS

    def run(self) -> dict[str, Check]:
        tolerance = Tolerance.for_floats(self.trials.values(), self.limit)
        return {name: tolerance.check(name, self.file, trial) for name, trial in self.trials.items()}

    def check_further(self, name: str, inputs: Inputs) -> Check:
        trial = Trial.of(self.model, inputs)
        return Tolerance.for_floats([trial, *self.trials.values()], self.limit).check(name, self.file, trial)


class _QuantizedComparison(_Comparison):
    """Compares a model with a file that rounds activations, where a last-bit difference can flip a rounding.

    The file itself can only be expected to match within the noise of rounding. So a copy of it that clips its
    activations, but doesn't round them, is also compared with the model doing the same. That is as strict as for a
    float file, and covers the graph, the weights, the biases and all scales.
    """

    def __init__(self, content: Content, file: OnnxModel, model: nn.Module, inputs: dict[str, Inputs]) -> None:
        super().__init__(content, file, model, inputs)
        self.quantizers = quantizers_of(whole_model(model))
        self.unrounded = {name: self._unrounded(each) for name, each in inputs.items()}
        self.exact: OnnxModel | None = None
        # `fake_quantize` rounds in ordinary operators, which can't be told from the model's own.
        if all(isinstance(each, ActivationQuantizer) for each in self.quantizers.activations):
            self.file.unload()  # Making the copy takes three times the file's size.
            self.exact = open_file(without_activation_rounding(content), fused=False)
            self.files.append(self.exact)

    def run(self) -> dict[str, Check]:
        loose = self._loose([(self.unrounded[name], trial) for name, trial in self.trials.items()])
        checks = {name: loose.check(name, self.file, trial) for name, trial in self.trials.items()}
        if self.exact is None:
            return checks
        self.file.unload()
        strict = Tolerance.for_floats(self.unrounded.values(), self.limit)
        exactly = strict.check("with unrounded activations", self.exact, self.unrounded[OTHERS])
        for name, trial in self.trials.items():
            is_in_doubt = exactly.passed and not checks[name].passed
            if is_in_doubt and strict.check(name, self.exact, self.unrounded[name]).passed:
                checks[name] = loose.allowing_for_flips(self.model, trial).check(name, self.file, trial)
                self.advice = self.advice if checks[name].passed else _IF_KERNELS_DIFFER
        return checks | {"unrounded": exactly}

    def check_further(self, name: str, inputs: Inputs) -> Check:
        unrounded = self._unrounded(inputs)
        if self.exact:
            strict = Tolerance.for_floats([unrounded, *self.unrounded.values()], self.limit)
            return strict.check(name, self.exact, unrounded)
        trial, earlier = Trial.of(self.model, inputs), zip(self.unrounded.values(), self.trials.values(), strict=True)
        return self._loose([(unrounded, trial), *earlier]).check(name, self.file, trial)

    def _unrounded(self, inputs: Inputs) -> Trial:
        return Trial.of(self.model, inputs, self.quantizers.weights_alone)

    def _loose(self, pairs: list[tuple[Trial, Trial]]) -> Tolerance:
        # A file that skips unread tokens finds other ranges at run time, so its noise comes on top of torch's.
        sources = 1.5 if any(layer.dynamic for layer in self.quantizers.layers) else 1
        return Tolerance.for_floats((rounded for _, rounded in pairs), self.limit).allowing_for_rounding(pairs, sources)
