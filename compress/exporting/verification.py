"""Checking that an ONNX file computes what its torch model does."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from compress.core.inputs import resize_batch
from compress.core.modules import predict, relative_error
from compress.core.state import is_quantized
from compress.errors import InputError, first_line
from compress.exporting.runtime import OnnxModel
from compress.quantization.quantized import quantizers_of

FLOAT_TOLERANCE = 1e-3


@dataclass
class Check:
    name: str
    passed: bool
    detail: str


def verify(content: bytes, model: nn.Module, example: Tensor, batch: int | None) -> list[Check]:
    """At two batch sizes, neither of them the one that was traced, unless the batch is fixed."""
    try:
        exported = OnnxModel(content)
    except InputError as refusal:
        return [Check("ONNX Runtime loads the file", False, str(refusal))]
    if exported.fixed_batch != batch:
        detail = f"the model's code fixes it at {exported.fixed_batch}. Use x.size(0) there, or set export.batch."
        return [Check("the batch axis is free", False, detail)]
    inputs = resize_batch(example, batch or min(max(len(example), 3), 64))
    expected = predict(model, inputs)
    tolerance = _tolerance(model, inputs, expected)
    checks = []
    for size in [batch] if batch else [len(inputs), 1]:
        name = f"ONNX Runtime matches torch at batch {size}"
        try:
            actual = exported.outputs(inputs[:size])
        except Exception as failure:  # ONNX Runtime's errors have no common base
            checks.append(Check(name, False, first_line(failure)))
            continue
        error = _error(actual, expected if size == len(inputs) else predict(model, inputs[:size]), expected)
        checks.append(
            Check(name, error <= tolerance, f"error {error:.1e} of the largest output, limit {tolerance:.1e}")
        )
    return checks


def _error(actual: list[Tensor], wanted: list[Tensor], whole: list[Tensor]) -> float:
    """Relative to the whole batch's outputs, since a single one may happen to be near zero."""
    if [output.numel() for output in actual] != [output.numel() for output in wanted]:
        return float("inf")
    padded = [
        [torch.cat([part.flatten(), full.flatten()]) for part, full in zip(side, whole, strict=True)]
        for side in (actual, wanted)
    ]
    return relative_error(*padded)


def _tolerance(model: nn.Module, inputs: Tensor, expected: list[Tensor]) -> float:
    """A last-bit difference can flip a rounding, and flips spread until they amount to the rounding noise itself."""
    if not is_quantized(model):
        return FLOAT_TOLERANCE
    quantizers = quantizers_of(model)
    with quantizers.only(*quantizers.layers):
        noise = relative_error(predict(model, inputs), expected)
    return FLOAT_TOLERANCE + min(2.5 * noise, 1.0)
