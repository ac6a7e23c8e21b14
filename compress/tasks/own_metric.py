"""Metrics for a task that defines its own `measure` and `summarize`, or its own `evaluate`."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from compress.answers.evaluation import Drop, Evaluation, Predictor
from compress.core.answer import Examples, Figures, Metric
from compress.core.inputs import batch_size
from compress.core.statistics import Columns, Statistics

_OWN = "own."
"""The prefix of a task's columns, which keeps them apart from the answer's statistics."""


class Measuring(Protocol):
    """The part of `Task` that `OwnMetric` uses."""

    metric: str
    higher_is_better: bool

    def measure(self, outputs: Any, targets: Any) -> dict[str, Tensor]: ...

    def summarize(self, means: dict[str, Tensor]) -> dict[str, Tensor]: ...

    def chance(self) -> float | None: ...


class OwnMetric(Metric):
    """Adapts a task's `measure` and `summarize` to the `Metric` interface."""

    def __init__(self, task: Measuring) -> None:
        self.task, self.metric, self.higher_is_better = task, task.metric, task.higher_is_better
        self.unit = {"psnr": "dB of PSNR", "top1": "points of top-1 accuracy"}.get(task.metric, f"in {task.metric}")
        self.counts_decisions = task.metric == "top1"
        self._of_whole_batches: set[str] = set()
        """The names of the measures that came as a batch's mean. Each example's row repeats that mean."""

    def measure(self, outputs: Any, examples: Examples) -> Columns:
        count, columns = batch_size(examples.inputs), {}
        for name, values in self.task.measure(outputs, examples.targets).items():
            if values.shape[:1] != (count,):
                self._of_whole_batches.add(name)
                values = values.float().mean().expand(count)
            columns[_OWN + name] = values.float().reshape(count, -1).mean(1)
        return columns

    def metrics(self, rows: Statistics) -> Figures:
        means = _means(rows)
        if rows.weights is None:
            return self.task.summarize(means)
        # `summarize` expects single numbers, so it is called once for each resample.
        resamples = (dict(zip(means, each, strict=True)) for each in zip(*means.values(), strict=True))
        return {self.metric: torch.tensor([float(self.task.summarize(each)[self.metric]) for each in resamples])}

    def has_interval(self, rows: Statistics) -> bool:
        """Tell whether the metric uses only per-example measures. The test is to set all batch means to NaN."""
        means = _means(rows) | dict.fromkeys(self._of_whole_batches, torch.tensor(torch.nan))
        return not torch.as_tensor(self.task.summarize(means)[self.metric]).isnan()

    def default_bound(self, baseline: float | None) -> float:
        """Return 0.1 dB for PSNR, and 1 point for a score. An error metric may grow by 1% of its baseline."""
        if self.metric == "psnr":
            return 0.1
        return 1.0 if self.higher_is_better or baseline is None else abs(baseline) / 100

    def chance(self, rows: Statistics) -> float | None:
        return self.task.chance()

    def is_guessing(self, rows: Statistics) -> bool:
        return False


class _Reported(OwnMetric):
    """Passes on the figures that a task's own `evaluate` has computed."""

    def measure(self, outputs: Any, examples: Examples) -> Columns:
        return {}

    def metrics(self, rows: Statistics) -> Figures:
        return _means(rows)

    def has_interval(self, rows: Statistics) -> bool:
        return False


class OwnEvaluation(Evaluation):
    """Compares models by a task's own `evaluate`, which gives figures for a whole split and none for an example."""

    def __init__(self, plain: Evaluation, task: Measuring, evaluate: Callable[[Predictor], Mapping[str, Any]]) -> None:
        super().__init__(plain.answer, plain.batches, _Reported(task), plain.original, plain.measured_part)
        self._evaluate = evaluate

    def run(self, predict: Predictor) -> Statistics:
        rows = super().run(predict)
        for name, value in self._evaluate(predict).items():
            rows.columns[_OWN + name] = torch.full((len(rows),), float(value))
        return rows

    @cached_property
    def baseline(self) -> Statistics:
        assert self.original
        return self.run(self.original)

    def drop_of(self, predict: Predictor, is_lost: Callable[[Drop], bool] | None = None) -> Drop:
        """Return the drop on the whole split. `is_lost` is ignored, since `evaluate` can't score part of a split."""
        return self.compare(self.baseline, self.run(predict))


def _means(rows: Statistics) -> dict[str, Tensor]:
    return {name.removeprefix(_OWN): rows.mean(name) for name in rows.columns if name.startswith(_OWN)}
