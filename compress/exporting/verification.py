"""Checking that an ONNX file computes what its torch model does."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor, nn
from torch.nn import functional as F

from compress.config.exporting import ExportSettings
from compress.core.inputs import Inputs, batch_size, resize_batch, take
from compress.core.modules import predict
from compress.core.probes import probe, runs_on
from compress.core.state import is_quantized
from compress.errors import InputError, first_line
from compress.exporting.interface import free_axes, with_other_sizes
from compress.exporting.runtime import OnnxModel
from compress.exporting.unrounding import without_activation_rounding
from compress.exporting.writer import whole_model
from compress.quantization.quantized import quantizers_of
from compress.quantization.quantizers import ActivationQuantizer

FLOAT_TOLERANCE = 1e-3
_LOOSEST = 0.1
_MASKING = 1e30
_OTHERS = "on other inputs"
Outputs = dict[str, list[Tensor]]
"""By the trial's name."""


@dataclass
class Check:
    name: str
    passed: bool
    detail: str


@dataclass
class _Tolerance:
    limit: float
    scales: list[float]
    """For each output, the size that its error is a share of."""
    measure: Callable[[Tensor], Tensor]

    def check(self, name: str, file: OnnxModel, inputs: Inputs, wanted: list[Tensor]) -> Check:
        try:
            error, kind = self.error(file.outputs(inputs), wanted), "" if self.measure is _largest_of else "RMS "
            passed, detail = (
                error <= self.limit,
                f"{kind}error {error:.1e} of the largest output, limit {self.limit:.1e}",
            )
        except Exception as failure:  # ONNX Runtime's errors have no common base
            passed, detail = False, first_line(failure)
        return Check(f"ONNX Runtime matches torch {name}", passed, detail)

    def error(self, actual: list[Tensor], wanted: list[Tensor]) -> float:
        if [output.numel() for output in actual] != [output.numel() for output in wanted]:
            return float("inf")
        errors = []
        for got, want, scale in zip(actual, wanted, self.scales, strict=True):
            difference = got.nan_to_num().flatten().double() - want.nan_to_num().flatten().double()
            errors.append(float(self.measure(F.pad(difference.abs(), (1, 0)))) / scale)
        return max(errors)

    def allowing_for_rounding(self, unrounded: Outputs, rounded: Outputs, sources: float) -> "_Tolerance":
        """A last-bit difference can flip a rounding, and flips spread until they amount to the noise itself."""

        def noise(tolerance: _Tolerance) -> float:
            return sources * max(tolerance.error(unrounded[name], rounded[name]) for name in rounded)

        if (room := 2.5 * noise(self)) <= _LOOSEST:
            return replace(self, limit=self.limit + room)
        on_average = replace(self, measure=_root_mean_square)  # so loose a bound on the worst would pass anything
        return replace(on_average, limit=self.limit + 1.5 * noise(on_average))


def verify(content: bytes, model: nn.Module, example: Inputs, settings: ExportSettings) -> list[Check]:
    """On the example, and on inputs with other values, padding and sizes than the file was traced with."""
    try:
        exported = OnnxModel(content)
    except InputError as refusal:
        return [Check("ONNX Runtime loads the file", False, str(refusal))]
    whole, inputs = whole_model(model), resize_batch(example, settings.batch or min(max(batch_size(example), 3), 64))
    if failed := _fixed_axis(exported, model, inputs, settings):
        return [failed]
    trials = _trials(exported, whole, example, inputs, settings)
    expected = {name: predict(model, each) for name, each in trials.items()}
    # A single output may happen to be near zero, so the errors of all trials count against the largest of any.
    scales = [max(map(_largest, outputs)) for outputs in zip(*expected.values(), strict=True)]
    tolerance, further = _Tolerance(FLOAT_TOLERANCE, scales, _largest_of), []
    if is_quantized(whole):
        with quantizers_of(whole).weights_alone():
            unrounded = {name: predict(model, each) for name, each in trials.items()}
        # A file that skips unread tokens finds other ranges at run time, so its noise comes on top of torch's.
        is_dynamic = any(getattr(layer, "dynamic", False) for layer in quantizers_of(whole).layers)
        tolerance = tolerance.allowing_for_rounding(unrounded, expected, 1.5 if is_dynamic else 1)
        if (is_dynamic or tolerance.measure is not _largest_of) and _rounds_to_bytes(whole):
            further = [_check_unrounded(content, trials[_OTHERS], unrounded[_OTHERS])]
    return [tolerance.check(name, exported, each, expected[name]) for name, each in trials.items()] + further


def _fixed_axis(exported: OnnxModel, model: nn.Module, inputs: Inputs, settings: ExportSettings) -> Check | None:
    for given, labels in zip(exported.inputs, free_axes(whole_model(model), inputs, settings).values(), strict=True):
        for axis, label in labels.items():
            if isinstance(size := given.shape[axis], int):
                fix = f"set export.free_axes: {{{given.name}: []}}" if axis else "set export.batch"
                detail = f"the model's code fixes it at {size}. Use x.size({axis}) there, or {fix}."
                return Check(f"the {label} axis is free", False, detail)
    detail = "the model's code fixes it. Use x.size(0) there, or set export.batch."
    return None if runs_on(model, inputs) else Check("the batch axis is free", False, detail)


def _trials(
    exported: OnnxModel, model: nn.Module, example: Inputs, inputs: Inputs, settings: ExportSettings
) -> dict[str, Inputs]:
    has_length = any("length" in str(each.shape) for each in exported.inputs)
    trials = {f"at batch {batch_size(inputs)}": inputs} | ({} if settings.batch else {"at batch 1": take(inputs, 0, 1)})
    trials[_OTHERS] = probe(model, example, settings.batch or 5, lengths=has_length)
    if any(settings.free_axes.values()):
        trials["at other sizes"] = with_other_sizes(model, trials[_OTHERS], settings.free_axes)
    return trials


def _check_unrounded(content: bytes, inputs: Inputs, wanted: list[Tensor]) -> Check:
    """Without the noise of rounding, a tight bound holds again. Nothing clips these outputs, so they set its scale."""
    exact = OnnxModel(without_activation_rounding(content), fused=False)
    tolerance = _Tolerance(5 * FLOAT_TOLERANCE, list(map(_largest, wanted)), _largest_of)
    return tolerance.check("with unrounded activations", exact, inputs, wanted)


def _rounds_to_bytes(model: nn.Module) -> bool:
    """Fewer bits are spelled out in other operators, which can't be told from the model's own."""
    activations = quantizers_of(model).activations
    return all(
        isinstance(each, ActivationQuantizer) and each.grid.highest - each.grid.lowest == 255 for each in activations
    )


def _largest_of(values: Tensor) -> Tensor:
    return values.max()


def _root_mean_square(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()


def _largest(output: Tensor) -> float:
    """Of the values that are not there to mask something, as -inf and the lowest float are."""
    magnitudes = output.double().abs()
    return max(1e-20, float(F.pad(magnitudes[magnitudes < _MASKING], (1, 0)).max()))
