"""The answer of a regression model: numbers. Errors are relative to each output's spread (standard deviation)."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from compress.core.answer import Answer, Examples, Figures, NameOf, Reading, mean_of_each, random_signs
from compress.core.inputs import Inputs, batch_size, tensors_in
from compress.core.statistics import Columns, Statistics
from compress.errors import InputError

ALLOWED_ERROR = 0.03
"""The default bound on the RMS error without targets, as a share of the standard deviation.

Such an error adds 1% to the RMSE of a model whose R² is 0.95.
"""
_MOST_JUDGED_ALONE = 32
"""A tensor with more channels than this is treated as a feature map, and its channels' errors are averaged."""
_SHOWN_VALUES = 6
_CLEAR_DAMAGE = 0.1
"""An output gets a warning if its error exceeds this share of its spread, which costs 0.01 of R²."""


class Values(Answer):
    kind = "values"
    summary = "numbers"
    metric = "rmse"
    unit = "in RMSE"
    higher_is_better = False

    spreads: list[Tensor] | None = None
    """For each output tensor, the standard deviation of each channel. Until it is fitted, 1 is used."""
    reads_all_outputs = True

    def read(self, outputs: Any, inputs: Inputs) -> Reading:
        if self.context.output or not self.reads_all_outputs or inputs is None:
            return super().read(outputs, inputs)
        count, parts = batch_size(inputs), []
        for output in tensors_in(outputs):
            if not (output.is_floating_point() and output.numel() and output.numel() % count == 0):
                continue
            if output.shape[:1] != (count,):
                output = output.transpose(0, 1) if output.shape[1:2] == (count,) else output.reshape(count, -1)
            parts.append(output.float().nan_to_num(torch.nan, 0, 0))
        masks = [mask for part in parts if (mask := self.mask_for(part, inputs)) is not None]
        return Reading(tuple(parts), masks[0] if masks else None)

    def _by_channel(self, values: Tensor) -> Tensor:
        """Return the values as (batch, positions, channels)."""
        if values.ndim < 2:
            return values.reshape(-1, 1, 1)
        values = values.movedim(self.context.axis if values.ndim == 3 else 1, -1)
        return values.reshape(len(values), -1, values.shape[-1])

    def _real(self, values: Tensor, mask: Tensor | None) -> Tensor:
        """Flag the positions of (batch, positions, channels) that are not padding."""
        fits = mask is not None and mask.shape == values.shape[:2]
        return mask if mask is not None and fits else values.new_ones(values.shape[:2], dtype=torch.bool)

    def check(self, outputs: Any, examples: Examples) -> None:
        if examples.targets is None:
            if not self.read(outputs, examples.inputs).parts:
                raise self.misfit(tensors_in(outputs)[0].shape, "real numbers for each input")
        elif (given := self.select(outputs)[0].numel()) != (wanted := examples.targets[0].numel()):
            raise InputError(f"the model gives {given} values for an input, but its target has {wanted}.", ("model",))

    def fit(self, original: Iterable[tuple[Reading, Examples]]) -> None:
        samples = []
        for reading, _ in original:
            parts = map(self._by_channel, reading.parts)
            samples.append([part[self._real(part, reading.mask)] for part in parts])
        self.spreads = [_spread(torch.cat(parts)) for parts in zip(*samples, strict=True)]

    def fit_targets(self, targets: Iterable[Tensor]) -> bool:
        values = torch.cat([self._by_channel(each.float()).flatten(0, 1) for each in targets])
        spread = values.std(0, correction=0)
        self.spreads, self.reads_all_outputs = [spread.where(spread > 0, 1)], False
        self.distance_unit = float(self.spreads[0].mean())
        return True

    def _scaled(self, values: Tensor, part: int = 0) -> Tensor:
        """Return the values by channel, in units of each channel's spread."""
        values = self._by_channel(values)
        if self.spreads is None:
            return values
        spread = self.spreads[part].to(values.device)
        return values / (spread if len(spread) == values.shape[2] else spread.mean())

    def _errors(self, outputs: Any, targets: Tensor) -> Tensor:
        return self.select(outputs).float().reshape(targets.shape) - targets

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        """Return the MSE in units of the standard deviation, so that a learning rate suits targets in any unit."""
        return self._scaled(self._errors(outputs, targets)).square().mean()

    def _relative_errors(self, reading: Reading, wanted: Iterable[Tensor]) -> list[Tensor]:
        """Return, for each output tensor, the squared errors as shares of the variance, as (batch, channels)."""
        errors = []
        for part, (values, original) in enumerate(zip(reading.parts, wanted, strict=False)):
            squares = self._scaled(values.clamp_min(-1e30) - original.clamp_min(-1e30), part).square()
            real = self._real(squares, reading.mask)[..., None]
            errors.append(squares.where(real, 0).sum(1) / real.sum(1).clamp_min(1))
        return errors

    def imitation_loss(self, student: Reading, soft_targets: list[Tensor], temperature: float) -> Tensor:
        return torch.stack([errors.mean() for errors in self._relative_errors(student, soft_targets)]).mean()

    def fisher_projection(self, reading: Reading, generator: torch.Generator) -> Tensor:
        total = torch.zeros((), device=reading.values.device)
        for part, values in enumerate(reading.parts):
            scaled = self._scaled(values.nan_to_num(0, 0, 0), part)
            real = scaled[self._real(scaled, reading.mask)]
            size = real.numel() if self.spreads else real.detach().square().sum().clamp_min(1e-20)
            total = total + (real * random_signs(real, generator)).sum() * (len(values) / size) ** 0.5
        return total

    def measure(self, outputs: Any, examples: Examples) -> Columns:
        errors = self._errors(outputs, examples.targets)
        columns = {"squared": errors.square(), "absolute": errors.abs(), "loss": self._scaled(errors).square()}
        truth = examples.targets.reshape(len(errors), -1)[:, :_SHOWN_VALUES].float()
        return {name: mean_of_each(values) for name, values in columns.items()} | {"truth": truth}

    def metrics(self, rows: Statistics) -> Figures:
        return {"rmse": rows.mean("squared").sqrt(), "mae": rows.mean("absolute"), "loss": rows.mean("loss")}

    @property
    def _typical_spread(self) -> float:
        return float(self.spreads[0].square().mean().sqrt()) if self.spreads else 1.0

    def default_bound(self, baseline: float | None) -> float:
        return ALLOWED_ERROR * self._typical_spread if baseline is None else abs(baseline) / 100

    def chance(self, rows: Statistics) -> float:
        return self._typical_spread

    def is_guessing(self, rows: Statistics) -> bool:
        return not float(self.metrics(rows)["rmse"]) < 0.97 * self.chance(rows)

    def compare(self, reading: Reading, original: Reading, examples: Examples) -> Columns:
        count, errors = batch_size(examples.inputs), []
        if [part.shape for part in reading.parts] == [part.shape for part in original.parts]:
            errors = self._relative_errors(reading, original.parts)
        errors = [each if each.shape[1] <= _MOST_JUDGED_ALONE else each.mean(1, keepdim=True) for each in errors]
        relative = torch.cat(errors, 1) if errors else torch.full((count, 1), torch.nan)
        shown = reading.values.reshape(count, -1)[:, :_SHOWN_VALUES] if errors else relative
        shown = F.pad(shown, (0, _SHOWN_VALUES - shown.shape[1]), value=torch.nan)
        return {"relative": relative, "divergence": relative.mean(1), "change": relative.amax(1), "shown": shown}

    def relative_error(self, rows: Statistics) -> Tensor:
        """Return the RMS error of the worst output, as a share of its spread."""
        return rows.mean("relative").amax(-1).sqrt()

    def agreement(self, rows: Statistics) -> Figures:
        """Return the worst output's R² against the original, in percent."""
        return {"agreement": 100 * (1 - self.relative_error(rows).square())}

    def estimate_drop(self, before: Statistics, after: Statistics) -> Tensor:
        """Return the RMS distance from the original, which is an upper bound on the rise in RMSE.

        Every output is given the worst output's relative error, so that outputs with large values can't hide the error
        of one with small values.
        """
        return self.relative_error(after) * self._typical_spread

    def suspected_drop(self, estimate: float, divergence: float, has_targets: bool) -> float:
        """Ignore the estimate if there are targets. Errors add in quadrature, so it is far above the real drop."""
        return 0.0 if has_targets else estimate

    def show_change(self, before: Statistics, after: Statistics, row: int, name_of: NameOf) -> dict[str, Any]:
        was, now = (_listed(rows["shown"][row].tolist()) for rows in (before, after))
        label = _listed(after["truth"][row].tolist()) if "truth" in after else None
        return {"label": label, "baseline": was, "compressed": now}

    def findings(self, before: Statistics, after: Statistics, has_targets: bool) -> list[str]:
        subject = "The worst output" if after["relative"].shape[1] > 1 else "The output"
        return [f"{subject} differs from the baseline's by {self.relative_error(after):.2%} of its spread (RMS)."]

    def hidden_damage(self, before: Statistics, after: Statistics) -> list[str]:
        errors = after.mean("relative").sqrt()
        if errors.max() <= max(_CLEAR_DAMAGE, 2 * float(errors.min())):
            return []
        return [
            f"Output {int(errors.argmax())} differs from the baseline's by {errors.max():.0%} of its spread, far more "
            "than the others do, and an RMSE over all outputs hides that. If it matters, compress less."
        ]


def _spread(values: Tensor) -> Tensor:
    """Return each channel's standard deviation, with a floor for channels that are constant or nearly dead."""
    values = values.nan_to_num(0, 0, 0).clamp(-1e18, 1e18)
    spread, mean = torch.std_mean(values, 0, correction=0)
    if len(spread) > _MOST_JUDGED_ALONE:
        spread = spread.clamp_min(0.1 * float(spread.mean()))
    is_constant = spread <= 1e-6 * mean.abs()
    return torch.where(is_constant, mean.abs(), spread).where(~is_constant | (mean != 0), spread.max()).clamp_min(1e-12)


def _listed(values: list[float]) -> str:
    return ", ".join(f"{value:.5g}" for value in values if not math.isnan(value))
