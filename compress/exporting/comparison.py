"""Comparing a file's outputs with its model's."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compress.core.devices import seeded
from compress.core.inputs import Inputs
from compress.core.modules import predict
from compress.core.padding import real_tokens, without_padding
from compress.errors import first_line
from compress.exporting.errors import Check
from compress.exporting.runtime import OnnxModel
from compress.exporting.writer import whole_model
from compress.quantization.quantized import quantizers_of

FLOAT_TOLERANCE = 1e-3
FLOAT16_TOLERANCE = 2e-2
"""float16 rounds by 0.0005, and a deep network adds up many such errors."""
_LOOSEST = 0.1
_MASKING = 1e30
_JITTER = 2**-8
_REDRAWS = 8


@dataclass
class Trial:
    """Inputs, and the outputs that the model gives for them."""

    inputs: Inputs
    outputs: list[Tensor]
    masks: list[Tensor]

    @classmethod
    def of(
        cls, model: nn.Module, inputs: Inputs, mode: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> Self:
        with mode():
            return cls(inputs, predict(model, inputs), real_tokens(whole_model(model), inputs))

    def unpadded(self, outputs: list[Tensor]) -> list[Tensor]:
        """Drop the padded positions. Nothing reads them, and runtimes differ where a token may attend to no other."""
        return [
            without_padding(output.reshape(*own.shape, 1), self.masks).flatten().double()
            for output, own in zip(outputs, self.outputs, strict=True)
        ]


@dataclass
class Tolerance:
    """The largest relative error that a file's outputs may have."""

    limit: float
    scales: list[float]
    """The magnitude that each output's error is divided by."""
    on_average: bool = False
    """Whether the limit applies to the RMS error instead of the largest error."""

    @classmethod
    def for_floats(cls, trials: Iterable[Trial], limit: float = FLOAT_TOLERANCE) -> Self:
        """Return a tolerance relative to each output's largest value in any trial, since one trial's may be near 0."""
        by_output = zip(*(trial.unpadded(trial.outputs) for trial in trials), strict=True)
        return cls(limit, [max(map(_largest, outputs)) for outputs in by_output])

    def check(self, name: str, file: OnnxModel, trial: Trial) -> Check:
        try:
            outputs = file.outputs(trial.inputs)
        except Exception as failure:  # ONNX Runtime's errors have no common base
            return Check(f"ONNX Runtime matches torch {name}", False, first_line(failure))
        error, kind = self.error(outputs, trial), "RMS error" if self.on_average else "error"
        detail = f"{kind} {error:.1e} of the largest output, limit {self.limit:.1e}"
        return Check(f"ONNX Runtime matches torch {name}", error <= self.limit, detail)

    def error(self, outputs: list[Tensor], trial: Trial) -> float:
        if [output.numel() for output in outputs] != [output.numel() for output in trial.outputs]:
            return float("inf")
        errors = []
        for got, wanted, scale in zip(trial.unpadded(outputs), trial.unpadded(trial.outputs), self.scales, strict=True):
            difference = F.pad((_finite(got) - _finite(wanted)).abs(), (1, 0))
            errors.append(float(difference.square().mean().sqrt() if self.on_average else difference.max()) / scale)
        return max(errors)

    def allowing_for_rounding(self, pairs: list[tuple[Trial, Trial]], sources: float) -> "Tolerance":
        """Widen the limit by the noise of rounding the activations, given each trial without and with rounding.

        A last-bit difference can flip a rounding, and flips spread until they amount to the noise of rounding itself.
        """

        def noise(tolerance: Tolerance) -> float:
            return sources * max(tolerance.error(unrounded.outputs, rounded) for unrounded, rounded in pairs)

        if (room := 2.5 * noise(self)) <= _LOOSEST:
            return Tolerance(self.limit + room, self.scales)
        # Such a loose limit on the largest error would pass anything, so the RMS error is limited instead.
        return Tolerance(self.limit + 1.5 * noise(Tolerance(0, self.scales, True)), self.scales, True)

    def allowing_for_flips(self, model: nn.Module, trial: Trial) -> "Tolerance":
        """Widen the limit to twice the largest error that jittered rounding causes in torch, over several passes.

        One pass is a single draw of the noise, and can fall far short of it on an input near a decision boundary.
        """
        with _jittered(whole_model(model)):
            spread = max(self.error(predict(model, trial.inputs), trial) for _ in range(_REDRAWS))
        return Tolerance(max(self.limit, 2 * spread), self.scales, self.on_average)


@contextmanager
def _jittered(model: nn.Module) -> Iterator[None]:
    """Perturb each activation by up to about one grid step before it is rounded, differently on every pass."""
    generator, quantizers = seeded("jitter"), quantizers_of(model)

    def jitter(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        value, *is_rounded = arguments
        if any(is_rounded):
            return None
        return (value * (1 + _JITTER * (2 * torch.rand(value.shape, generator=generator) - 1)),)

    with ExitStack() as hooks:
        for quantizer in (*quantizers.activations, *(layer for layer in quantizers.layers if layer.dynamic)):
            hooks.enter_context(quantizer.register_forward_pre_hook(jitter))
        yield


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num().clamp(-_MASKING, _MASKING)


def _largest(values: Tensor) -> float:
    """Return the largest magnitude, ignoring mask values such as -inf and the lowest float."""
    magnitudes = values.abs()
    return max(1e-20, float(F.pad(magnitudes[magnitudes < _MASKING], (1, 0)).max()))
