"""Checking that an ONNX file computes what its torch model does."""

from dataclasses import dataclass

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
from compress.exporting.writer import whole_model
from compress.quantization.quantized import quantizers_of

FLOAT_TOLERANCE = 1e-3
_MASKING = 1e30


@dataclass
class Check:
    name: str
    passed: bool
    detail: str


def verify(content: bytes, model: nn.Module, example: Inputs, settings: ExportSettings) -> list[Check]:
    """On the example, and on inputs with other values, padding and sizes than the file was traced with."""
    try:
        exported = OnnxModel(content)
    except InputError as refusal:
        return [Check("ONNX Runtime loads the file", False, str(refusal))]
    whole, batch = whole_model(model), settings.batch
    inputs = resize_batch(example, batch or min(max(batch_size(example), 3), 64))
    for given, labels in zip(exported.inputs, free_axes(whole, inputs, settings).values(), strict=True):
        for axis, label in labels.items():
            if isinstance(size := given.shape[axis], int):
                fix = f"set export.free_axes: {{{given.name}: []}}" if axis else "set export.batch"
                return [
                    Check(
                        f"the {label} axis is free",
                        False,
                        f"the model's code fixes it at {size}. Use x.size({axis}) there, or {fix}.",
                    )
                ]
    if not runs_on(model, inputs):
        return [
            Check(
                "the batch axis is free", False, "the model's code fixes it. Use x.size(0) there, or set export.batch."
            )
        ]
    others = probe(whole, example, batch or 5, lengths=any("length" in str(each.shape) for each in exported.inputs))
    trials = {
        f"at batch {batch_size(inputs)}": inputs,
        **({} if batch else {"at batch 1": take(inputs, 0, 1)}),
        "on other inputs": others,
    }
    if any(settings.free_axes.values()):
        trials["at other sizes"] = with_other_sizes(whole, others, settings.free_axes)
    # A single output may happen to be near zero, so the errors of all trials count against the largest of any.
    expected = {name: [output.nan_to_num() for output in predict(model, each)] for name, each in trials.items()}
    scales = [max(_largest(output) for output in outputs) for outputs in zip(*expected.values(), strict=True)]
    tolerance, checks = _tolerance(model, trials, expected, scales), []
    for name, each in trials.items():
        try:
            error = _error(exported.outputs(each), expected[name], scales)
            passed, detail = error <= tolerance, f"error {error:.1e} of the largest output, limit {tolerance:.1e}"
        except Exception as failure:  # ONNX Runtime's errors have no common base
            passed, detail = False, first_line(failure)
        checks.append(Check(f"ONNX Runtime matches torch {name}", passed, detail))
    return checks


def _largest(output: Tensor) -> float:
    """Of the values that are not there to mask something, as -inf and the lowest float are."""
    magnitudes = output.double().abs()
    return max(1e-20, float(F.pad(magnitudes[magnitudes < _MASKING], (1, 0)).max()))


def _error(actual: list[Tensor], wanted: list[Tensor], scales: list[float]) -> float:
    if [output.numel() for output in actual] != [output.numel() for output in wanted]:
        return float("inf")
    differences = [
        got.nan_to_num().flatten().double() - want.flatten() for got, want in zip(actual, wanted, strict=True)
    ]
    return max(
        float(F.pad(difference.abs(), (1, 0)).max()) / scale
        for difference, scale in zip(differences, scales, strict=True)
    )


def _tolerance(
    model: nn.Module, trials: dict[str, Inputs], expected: dict[str, list[Tensor]], scales: list[float]
) -> float:
    """A last-bit difference can flip a rounding, and flips spread until they amount to the rounding noise itself."""
    if not is_quantized(whole_model(model)):
        return FLOAT_TOLERANCE
    with quantizers_of(whole_model(model)).weights_alone():
        noise = max(_error(predict(model, each), expected[name], scales) for name, each in trials.items())
    return FLOAT_TOLERANCE + min(2.5 * noise, 1.0)
