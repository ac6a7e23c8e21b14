"""The evaluation loop, and the comparison of a model with its original."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor, nn

from compress.answers.bootstrap import paired_interval, spread_of_one_row
from compress.core.answer import Answer, Examples, Figures, Metric, Reading
from compress.core.heap import HeapTrimmer
from compress.core.inputs import batch_size, cloned, map_tensors, moved, tensors_in
from compress.core.modules import in_mode
from compress.core.statistics import Columns, Statistics

Predictor = Callable[..., Any]
"""A torch model, or an ONNX file."""
_FEWEST_TO_GIVE_UP = 64
"""An evaluation stops early only after at least this many examples."""
_KEPT_BYTES = 1 << 28
"""The original's answers are cached up to this size. Batches beyond it are recomputed for each model."""


@dataclass(frozen=True)
class Drop:
    """How much worse a model is than its original."""

    points: float
    """The drop in the metric's own unit. Positive is worse."""
    low: float | None
    high: float | None
    """`low` and `high` are a 95% confidence interval, or None if the metric has no per-example statistics."""
    examples: int
    kind: Literal["measured", "estimated"]
    expected: float
    """The drop as estimated without targets."""
    divergence: float
    """The mean KL divergence for probabilities. For other outputs, the squared error relative to their variance."""
    metric: float
    """The model's own value of the metric."""
    suspected: float = 0.0
    """The drop that the change in the outputs suggests. `adjusted` uses it where `points` is uncertain."""
    may_be_memorized: bool = False
    """Whether the original does so well on these examples that it may have been trained on them."""

    @property
    def adjusted(self) -> float:
        """The drop by which a search judges a candidate: `points`, shrunk upwards towards `suspected`.

        A few hundred examples measure a drop poorly, and among many candidates one is lucky. So the wider the
        confidence interval, the more weight `suspected` gets. Memorized examples stay right long after new ones have
        gone wrong, so on those `suspected` counts in full.
        """
        if self.may_be_memorized:
            return max(self.points, self.suspected)
        if self.high is None or self.high <= self.points or self.suspected <= 0:
            return self.points
        variance, prior = ((self.high - self.points) / 2) ** 2, self.suspected
        return max(self.points, (self.points * prior**2 + prior * variance) / (prior**2 + variance))


class Evaluation:
    """Runs models over the same examples, and collects per-example statistics.

    With a `metric`, the statistics compare the outputs with the data's targets. With an `original`, they compare them
    with its answers, which are cached up to `_KEPT_BYTES`.
    """

    def __init__(
        self,
        answer: Answer,
        batches: Callable[[], Iterable[Examples]],
        metric: Metric | None = None,
        original: Predictor | None = None,
        measured_part: Callable[[Predictor], Predictor] = lambda predict: predict,
    ) -> None:
        """`measured_part` maps a model to the part that is evaluated, such as a detector without its box decoding."""
        self.measured_part = measured_part
        self.answer, self.batches, self.metric, self.original = answer, batches, metric, original
        self._kept: dict[int, Reading] = {}
        self._room = _KEPT_BYTES

    def collect(self, predict: Predictor) -> Statistics:
        """Return a row for each example, on the device."""
        return Statistics.joined(self._rows_by_batch(predict))

    @torch.no_grad()
    def _rows_by_batch(self, predict: Predictor) -> Iterator[Columns]:
        seen, measured, heap = 0, self.measured_part(predict), HeapTrimmer()
        for number, examples in enumerate(self.batches()):
            outputs, count = self._predictions(measured, examples), batch_size(examples.inputs)
            device = tensors_in(examples.inputs)[0].device
            positions = torch.arange(seen, seen := seen + count) if examples.positions is None else examples.positions
            columns: Columns = {"position": positions.to(device)}
            if examples.groups is not None:
                columns["group"] = examples.groups.to(device)
            if self.metric:
                columns |= self.metric.measure(outputs, examples)
            if self.original:
                reading = self.answer.read(outputs, examples.inputs)
                original = self._original_answers(number, examples, reading if predict is self.original else None)
                columns |= self.answer.compare(reading, moved(original, device), examples)
            heap.after_batch()
            yield columns

    def _predictions(self, predict: Predictor, examples: Examples) -> Any:
        """Run the model in evaluation mode on a copy of the inputs, since it may overwrite them."""
        with in_mode(predict, False) if isinstance(predict, nn.Module) and predict.training else nullcontext():
            return self.answer.predictions(predict, cloned(examples.inputs))

    def _original_answers(self, number: int, examples: Examples, known: Reading | None) -> Reading:
        if number in self._kept:
            return self._kept[number]
        reading = known or self.answer.read(self._predictions(self._measured_original, examples), examples.inputs)
        reading = self.answer.remember(reading, examples)
        if (size := sum(tensor.nbytes for tensor in tensors_in(reading))) <= self._room:
            # Copy the tensors, since a view would keep its whole base tensor alive.
            self._kept[number] = map_tensors(lambda tensor: tensor.to("cpu", copy=True), reading)
            self._room -= size
        return reading

    @cached_property
    def _measured_original(self) -> Predictor:
        assert self.original
        return self.measured_part(self.original)

    def collate(self, rows: Statistics) -> Statistics:
        return (self.metric or self.answer).collate(rows)

    def run(self, predict: Predictor) -> Statistics:
        """Return the rows that metrics are computed from, on the CPU."""
        return self._finished(self._rows_by_batch(predict))

    def _finished(self, batches: Iterable[Columns]) -> Statistics:
        rows = Statistics.joined(batches)
        return self.collate(Statistics(rows.columns | moved(rows.tensors(), "cpu")))

    @property
    def metric_name(self) -> str:
        return self.metric.metric if self.metric else "agreement"

    def figures(self, rows: Statistics) -> Figures:
        """Return the metrics of these rows, with the agreement with the original where that applies."""
        if self.metric is None:
            return self.answer.agreement(rows) | {"loss": rows.mean("divergence")}
        has_agreement = self.original is not None and self.metric is self.answer
        return self.metric.metrics(rows) | (self.answer.agreement(rows) if has_agreement else {})

    @cached_property
    def baseline(self) -> Statistics:
        """The statistics of the original itself."""
        return self._finished(self._baseline_by_batch)

    @cached_property
    def _baseline_by_batch(self) -> list[Columns]:
        assert self.original
        return list(self._rows_by_batch(self.original))

    def drop_of(self, predict: Predictor, is_lost: Callable[[Drop], bool] | None = None) -> Drop:
        """Evaluate a model, and return its drop against the original.

        If `is_lost` holds for the drop on the first quarter of the batches, stop early and return that drop. Texts are
        sorted by length, so that quarter has the shortest ones.
        """
        before, rest = self._baseline_by_batch, self._rows_by_batch(predict)
        first = list(islice(rest, len(before) // 4))
        has_groups = any("group" in columns for columns in first)  # An early stop would split pairs and queries.
        if is_lost and not has_groups and sum(len(columns["position"]) for columns in first) >= _FEWEST_TO_GIVE_UP:
            early = self.compare(self._finished(before[: len(first)]), self._finished(first))
            if is_lost(early):
                return early
        return self.compare(self.baseline, self._finished([*first, *rest]))

    def points_of(self, predict: Predictor) -> float:
        """Return only the drop's points, without the cost of the bootstrap."""
        return _or_worst(self.points(self.baseline, self.run(predict)))

    def points(self, before: Statistics, after: Statistics) -> Tensor:
        """Return the drop: measured if there are targets, and else estimated."""
        if self.metric is None:
            return self.answer.estimate_drop(before, after)
        return self.metric.drop(self._score(before), self._score(after))

    def _score(self, rows: Statistics) -> Tensor:
        assert self.metric
        return self.metric.metrics(rows)[self.metric.metric]

    def compare(self, before: Statistics, after: Statistics) -> Drop:
        """Return the drop from the original's rows (`before`) to a model's (`after`), with its confidence interval."""
        points, divergence = _or_worst(self.points(before, after)), max(_or_worst(after.mean("divergence")), 0.0)
        if self.metric is None:
            points = max(points, 0.0)
        is_memorized = self.metric is self.answer and self.answer.may_be_memorized(before)
        if self.metric in (None, self.answer):
            expected = max(_or_worst(self.answer.estimate_drop(before, after)), 0.0)
            suspected = self.answer.suspected_drop(expected, divergence, self.metric is not None and not is_memorized)
        else:  # A user-defined metric can't be estimated without targets.
            expected, suspected = points, 0.0
        if divergence == math.inf and self.metric in (None, self.answer):  # NaN outputs still have an argmax
            points = math.inf
        low, high = self._interval(before, after, points)
        kind: Literal["measured", "estimated"] = "measured" if self.metric else "estimated"
        metric = float(self.figures(after)[self.metric_name])
        return Drop(points, low, high, len(after), kind, expected, divergence, metric, suspected, is_memorized)

    def _interval(self, before: Statistics, after: Statistics, points: float) -> tuple[float | None, float | None]:
        if not math.isfinite(points) or (self.metric and not self.metric.has_interval(after)):
            return None, None
        if (self.metric or self.answer).counts_decisions:
            unseen = 100.0
        elif self.metric and not self.metric.changes_every_example:
            baseline, metric = self._score(before), self.metric
            unseen = spread_of_one_row(lambda rows: metric.drop(baseline, self._score(rows)), before)
        else:
            unseen = 0.0
        low, high = paired_interval(self.points, before, after, unseen)
        return (low, high) if self.metric else (min(max(low, 0.0), points), max(high, points))


def _or_worst(value: Tensor) -> float:
    """Return the value as a float, with NaN as infinity, so that a broken model can't pass a bound."""
    return math.inf if value.isnan() else float(value)
