"""What a candidate loses against the baseline on the same examples, and how sure that is."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from compress.core.devices import seeded
from compress.core.inputs import batch_size, call, moved, tensors_in
from compress.tasks.agreement import Agreement
from compress.tasks.task import Predictor, Task

_Z = 1.96
_KEPT_VALUES = 1 << 22
_KEPT_TARGETS = 1 << 26


@dataclass(frozen=True)
class Drop:
    points: float
    """The metric lost, so positive is worse."""
    low: float | None
    high: float | None
    """A 95% interval, where the task measures each example."""
    examples: int
    kind: Literal["measured", "estimated", "cosine"]
    expected: float
    """A classifier's drop as estimated without labels. For other models it is `points`."""
    divergence: float
    """The mean KL divergence of a classifier, and otherwise the outputs' relative squared error."""
    metric: float


@dataclass
class Scores:
    """One model's pass over a split, in the order of `Paired.positions`."""

    metrics: dict[str, float] = field(default_factory=dict)
    measures: dict[str, Tensor] = field(default_factory=dict)
    """For each example. Those named in `coarse` only repeat their batch's mean."""
    coarse: set[str] = field(default_factory=set)
    outputs: Tensor = field(default_factory=lambda: torch.empty(0))
    """A classifier's log-probabilities, and otherwise a fixed sample of the output values."""

    @property
    def classifies(self) -> bool:
        return self.outputs.ndim == 2


class Paired:
    """Runs the baseline once. Each candidate then costs one pass of its own."""

    def __init__(self, task: Task, baseline: Predictor, split: str) -> None:
        self.task, self.split, self._pieces = task, split, task.evaluation_batches(split)
        self.positions = torch.cat(self._pieces)
        self.targets: list[Any] = []
        """Of each batch, where they are classes or the float model's outputs, and as far as they fit in memory."""
        self._room = _KEPT_TARGETS
        self.baseline = self.score(baseline)

    def drop(self, candidate: Predictor) -> Drop:
        return self.compare(self.score(candidate))

    @torch.no_grad()
    def score(self, predict: Predictor) -> Scores:
        task, scores, kept = self.task, Scores(), []
        measured, columns = task.measured_part(predict), dict[str, list[Tensor]]()
        for index, (inputs, targets) in enumerate(self._batches()):
            outputs, count = call(measured, inputs), batch_size(inputs)
            for name, values in task.measure(outputs, targets).items():
                if values.shape[:1] != (count,):
                    scores.coarse.add(name)
                    values = values.float().mean().expand(count)
                columns.setdefault(name, []).append(values.float().reshape(count, -1).mean(1).cpu())
            kept.append(self._kept(outputs, targets, count).cpu())
            if index == len(self.targets) and (kept[-1].ndim == 2 or isinstance(task, Agreement)):
                self._room -= sum(tensor.numel() for tensor in tensors_in(targets))
                self.targets += [moved(targets, "cpu")] * (self._room >= 0)
        scores.outputs, scores.measures = torch.cat(kept), {name: torch.cat(each) for name, each in columns.items()}
        if type(task).evaluate is Task.evaluate:
            metrics = task.summarize({name: values.mean() for name, values in scores.measures.items()})
        else:
            metrics, scores.measures = task.evaluate(predict, self.split), {}
        scores.metrics = {name: float(value) for name, value in metrics.items()}
        return scores

    def _batches(self) -> Any:
        """Without labels, a target costs a pass of the float model, so those that were kept are used again."""
        task, requests = self.task, [(piece, None) for piece in self._pieces]
        known = list(self.targets) if isinstance(task, Agreement) else []
        if known:
            for (inputs, _), targets in zip(task.data.load(self.split, requests, task.seed), known, strict=False):
                yield inputs, moved(targets, task.device)
        yield from (batch[:2] for batch in task.load(self.split, requests[len(known) :]))

    def _kept(self, outputs: Any, targets: Any, count: int) -> Tensor:
        tensors = tensors_in(outputs)
        if self.task.classifies and tensors[0].ndim == 2 and tensors[0].shape[1] > 1:
            return tensors[0].float().log_softmax(1)
        if isinstance(self.task, Agreement):
            tensors = self.task.vectors(outputs, targets[1], count)
        values = torch.cat([tensor.float().flatten() for tensor in tensors])
        share = -(-_KEPT_VALUES * count // len(self.positions))
        return (
            values if len(values) <= share else values[torch.randint(len(values), (share,), generator=seeded("kept"))]
        )

    def compare(self, scores: Scores) -> Drop:
        task, before, after = self.task, self.baseline.outputs, scores.outputs
        metric, sign = scores.metrics[task.metric], 1 if task.higher_is_better else -1
        points = expected = sign * (self.baseline.metrics[task.metric] - metric)
        kind: Literal["measured", "estimated", "cosine"] = "cosine" if isinstance(task, Agreement) else "measured"
        ours, theirs = self._influences(self.baseline), self._influences(scores)
        losses = None if ours is None or theirs is None else sign * (ours - theirs)
        if scores.classifies:
            regrets = 100 * (before.amax(1).exp() - before.gather(1, after.argmax(1, keepdim=True))[:, 0].exp())
            expected = float(regrets.mean())
            divergence = float(F.kl_div(after, before.exp(), reduction="batchmean").clamp_min(0))
            if isinstance(task, Agreement):
                kind, points, losses = "estimated", expected, regrets
        elif before.shape == after.shape:
            divergence = float((after - before).square().sum() / before.square().sum().clamp_min(1e-20))
        else:
            divergence = float("inf")
        low = high = None
        if losses is not None and ours is not None:
            in_percent = task.metric == "top1" or kind == "estimated"
            unseen = 100.0 if in_percent else float(max(losses.abs().max(), ours.std(correction=0)))
            low, high = interval(losses - losses.mean() + points, unseen)
            low = low if kind == "measured" else min(max(low, 0.0), points)
        return Drop(points, low, high, len(self.positions), kind, expected, divergence, metric)

    @torch.enable_grad()
    def _influences(self, scores: Scores) -> Tensor | None:
        """The delta method: what each example adds to a metric that is a function of means, as RMSE and mIoU are."""
        if not scores.measures:
            return None
        means = {name: values.mean().requires_grad_() for name, values in scores.measures.items()}
        try:
            metric = torch.as_tensor(self.task.summarize(dict(means))[self.task.metric])
            slopes = torch.autograd.grad(metric, list(means.values()), allow_unused=True)
        except RuntimeError:  # a task's own `summarize` need not be differentiable
            return None
        used = {name: slope.nan_to_num(0, 0, 0) for name, slope in zip(means, slopes, strict=True) if slope is not None}
        if scores.coarse & used.keys():
            return None
        return torch.stack(
            [slope * (scores.measures[name] - means[name].detach()) for name, slope in used.items()]
        ).sum(0)


def interval(losses: Tensor, unseen: float) -> tuple[float, float]:
    """For the mean of paired differences, as in Bonett and Price (2012): as if one more example had lost `unseen`,
    and one had gained it. So a few examples that all agree don't pass for certainty.
    """
    padded, mean = torch.cat([losses.double(), torch.tensor([unseen, -unseen])]), float(losses.mean())
    half = _Z * float(padded.std(correction=0)) / len(padded) ** 0.5
    return mean - half, mean + half
