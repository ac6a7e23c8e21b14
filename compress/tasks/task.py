"""The base class of all tasks. It is the only interface to a task that the training loop uses."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import islice, tee
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from compress.answers.evaluation import Evaluation, Predictor
from compress.answers.inference import settle_answer
from compress.answers.values import Values
from compress.core.answer import Answer, AnswerContext, Examples, Metric
from compress.core.devices import seeded
from compress.core.inputs import Inputs, take, tensors_in, values_per_input
from compress.core.plans import Numbers, PendingBatch
from compress.core.samples import Batch
from compress.core.statistics import Statistics
from compress.data.dataset import Data
from compress.errors import InputError
from compress.models.standardize import STANDARDIZE
from compress.tasks.own_metric import OwnEvaluation, OwnMetric

Parts = list[tuple[Batch | PendingBatch, float]]
"""One step's batch in parts, each with its share of the batch's examples."""
_DEFAULT_BATCH = 128
_INPUTS_FOR_RANGES = 128
_VALUES_PER_EVALUATION = 1 << 18
_TOKENS_PER_BATCH, _SAMPLES_SORTED_TOGETHER = 2048, 512
_BATCHES_SORTED_TOGETHER = 50


class Task:
    """Supplies the batches, the loss and the metric for training and evaluation.

    A subclass defines `loss`. It also overrides `prepare` if the model's inputs and targets are not the data's own, and
    `measure` and `metric` for a metric other than the loss.
    """

    metric = "loss"
    higher_is_better = False
    classifies = False
    """Whether the outputs are logits, which distillation then softens."""
    trains_on_validation_batch = False
    """Whether each step's batch is the whole validation split, so that its outputs also give the metric."""
    can_train = True
    """Whether the model can be trained.

    It can't if the metric is taken from inside the model, as before a detector's post-processing.
    """
    has_targets = True
    imitates = False
    """Whether training imitates the original model, since there are no targets to learn from."""
    kind: str | None = None
    """The kind of answer, as far as it is known before the model has run."""

    def __init__(self, data: Data, seed: int) -> None:
        self.data, self.seed, self.device, self.settings = data, seed, data.device, data.settings
        self.batch_size = self.settings.batch_size or _DEFAULT_BATCH

    def prepare(self, inputs: Inputs, targets: Any) -> tuple[Inputs, Any]:
        """Turn a batch of the data, already on the device, into the model's inputs and the loss's targets."""
        return inputs, targets

    @property
    def keeps_inputs(self) -> bool:
        """Whether the model gets the data's inputs as they are, and nothing random goes into the targets."""
        return type(self).prepare is Task.prepare

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """Return the batch's mean loss."""
        raise InputError(f"{type(self).__name__} must define loss(self, outputs, targets).", ("task",))

    def measure(self, outputs: Any, targets: Any) -> dict[str, Tensor]:
        """Return the values to average over a split, per example or as the batch's mean. One of them is `metric`."""
        return {"loss": self.loss(outputs, targets)}

    def summarize(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        """Turn the split's means of `measure` into metrics. Override it for a function of a mean, such as PSNR."""
        return means

    def model_facts(self) -> dict[str, Any]:
        """Return facts about the data, such as `num_classes`. A model's factory gets those it has parameters for."""
        shape = tensors_in(self.example())[0].shape
        facts: dict[str, Any] = {"in_channels": shape[1], "input_size": list(shape[2:])} if len(shape) == 4 else {}
        if self.data.tokenizer is not None:
            facts = {"vocab_size": len(self.data.tokenizer), "pad_token_id": self.data.tokenizer.pad_token_id}
        elif len(shape) == 2 and self.data.audio_reader is None:
            facts = {"in_features": shape[1]}
            if self.settings.name == "table":
                facts[STANDARDIZE] = {"inputs": self.data.moments(lambda inputs, _: inputs).tolist()}
        return facts | ({"num_classes": len(self.data.labels)} if self.classifies and self.data.labels else {})

    @cached_property
    def context(self) -> AnswerContext:
        return self.data.answer_context()

    @cached_property
    def answer(self) -> Answer:
        """What the model's outputs mean. They are plain numbers until `read_model` finds otherwise."""
        plain = Values(self.context)
        plain.reads_all_outputs = False
        return plain

    def read_model(self, model: Predictor) -> None:
        """Infer the model's answer if `kind` or `classifies` is set. Distillation and pruning use the answer."""
        if self.kind or self.classifies:
            self.answer = settle_answer(self.kind, self.context, model, Examples(self.example()), assume_logits=True)

    def chance(self) -> float | None:
        """Return the metric of a constant answer, if it is known."""
        return None

    def check_model(self, model: nn.Module) -> None:
        """Check the model as it was loaded, before anything trains."""

    def metadata(self) -> dict[str, Any]:
        """Return what a user of the ONNX file needs to know, such as the preprocessing and the labels."""
        settings = self.settings
        known = settings.model_dump(include={"inputs", "target", "max_length", "pairs"}, exclude_none=True)
        known |= self.data.metadata | (self.answer.metadata() if self.kind else {})
        if self.data.signature:
            known["imported"] = True
        if self.data.is_pixels:
            known |= self.data.picture_metadata()
        return {"mean": settings.mean, "std": settings.std, "labels": self.data.labels} | known

    def measured_part(self, predict: Predictor) -> Predictor:
        """Return the part of the model whose outputs `measure` takes. By default it is the whole model."""
        return predict

    def lengths(self, split: str) -> Tensor | None:
        """Return each example's length in tokens, or None if the examples are not text."""
        return self.data.splits[split].lengths if hasattr(self, "data") else None

    def conclude(self, predict: Predictor, folder: Path, file_bytes: int) -> dict[str, float]:
        """Save what the exported model produces, and return further figures for the report."""
        return {}

    def pictures(self, folder: Path) -> dict[str, bytes]:
        """Return PNG files for the report's page, by caption."""
        return {}

    def size_of(self, split: str) -> int:
        return len(self.data.splits[split])

    def load(self, split: str, requests: Iterable[tuple[Tensor, int | None]]) -> Iterator[Batch]:
        """Yield a batch for each request of (positions in the split, epoch). With epoch None, it is deterministic."""
        ahead, behind = tee(requests)
        for pending, (positions, epoch) in zip(self._pending(split, ahead), behind, strict=False):
            if epoch is not None or self.keeps_inputs:
                yield pending.ready(self.device)
                continue
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                torch.manual_seed(int(positions[0]))
                batch = pending.ready(self.device)
            yield batch

    def _pending(self, split: str, requests: Iterable[tuple[Any, int | None]]) -> Iterator[PendingBatch]:
        repeats = self.data.repeats_exactly() and self.keeps_inputs
        ahead, behind = tee(requests)
        for pending, (positions, epoch) in zip(self.data.pending(split, ahead, self.seed), behind, strict=False):
            yield self._with_targets(pending, np.asarray(positions) if repeats else None, epoch is not None)

    def _with_targets(self, pending: PendingBatch, ids: np.ndarray | None, is_training: bool) -> PendingBatch:
        return pending.then(self._prepared, **({} if ids is None else {"ids": ids}))

    def _prepared(self, numbers: Numbers, batch: Batch) -> Batch:
        return Batch(*self.prepare(batch.inputs, batch.targets), numbers.get("ids"))

    def steps_per_epoch(self) -> int:
        """Return the number of batches. A single leftover example joins the last one, as batch norm needs two."""
        whole, rest = divmod(self.size_of("train"), self.batch_size)
        return max(1, whole + (rest > 1))

    def steps(self, first: int, stop: int, parts: int = 1, mine: range = range(1)) -> Iterator[Parts]:
        """Yield the batches of steps `first` to `stop - 1`, each cut into `parts`. Load only the parts in `mine`."""
        ahead, behind = tee(self._positions(first, stop, parts))
        requests = ((pieces[part], epoch) for pieces, epoch in ahead for part in mine)
        batches: Iterator[Batch | PendingBatch] = self._pending("train", requests)
        if type(self).load is not Task.load:
            batches = self.load("train", ((torch.from_numpy(positions), epoch) for positions, epoch in requests))
        for pieces, _ in behind:
            total = sum(map(len, pieces))
            yield [(next(batches), len(pieces[part]) / total) for part in mine]

    def _positions(self, first: int, stop: int, parts: int) -> Iterator[tuple[list[np.ndarray], int]]:
        per_epoch, order = self.steps_per_epoch(), None
        for step in range(first, stop):
            epoch, index = divmod(step, per_epoch)
            if order is None or index == 0:
                order = self._order(epoch).numpy()
            end = None if index == per_epoch - 1 else (index + 1) * self.batch_size
            batch = order[index * self.batch_size : end]
            # A last batch too small for its parts is repeated whole, which leaves its mean as it is.
            batch = np.concatenate([batch] * -(-min(2 * parts, self.batch_size) // len(batch)))
            yield np.array_split(batch, parts) if parts > 1 else [batch], epoch

    def _order(self, epoch: int) -> Tensor:
        """Return the shuffled order of the training examples for an epoch.

        Texts of similar length share a batch, and the batches are shuffled. The last one, whose size may differ, stays
        last.
        """
        generator = seeded(self.seed, "order", epoch)
        order, whole = torch.randperm(self.size_of("train"), generator=generator), self.steps_per_epoch() - 1
        if whole and (lengths := self.lengths("train")) is not None:
            pools = order[: whole * self.batch_size].split(_BATCHES_SORTED_TOGETHER * self.batch_size)
            batches = torch.cat([pool[lengths[pool].argsort(stable=True)] for pool in pools]).view(whole, -1)
            order[: batches.numel()] = batches[torch.randperm(whole, generator=generator)].flatten()
        return order

    def samples(self) -> Iterator[Batch]:
        """Return training batches in a fixed random order and without augmentation, for scoring and calibration."""
        return self.load("train", ((piece, None) for piece in self._sample_order().split(self.batch_size)))

    def calibration_inputs(self) -> Iterator[Inputs]:
        """Yield the inputs of the first `samples`, enough to estimate the ranges of the model's activations."""
        batches = islice(self.samples(), -(-_INPUTS_FOR_RANGES // self.batch_size))
        yield from (take(batch.inputs, 0, _INPUTS_FOR_RANGES) for batch in batches)

    @property
    def groups_samples(self) -> bool:
        """Whether `grouped_samples` can stand in for `samples`."""
        return type(self).samples is Task.samples and self.lengths("train") is not None

    def grouped_samples(self, batches: int | None, limit: int) -> Iterator[Inputs]:
        """Yield the texts of the first `samples`, regrouped by length so that little time is spent on padding."""
        lengths, count = self.lengths("train"), limit if batches is None else min(limit, batches * self.batch_size)
        assert lengths is not None
        for window in self._sample_order()[:count].split(_SAMPLES_SORTED_TOGETHER):
            pieces = self._by_length(window, lengths, self.answer.evaluation_batch)
            # A reader that stops early must not see only the short texts.
            order = torch.randperm(len(pieces), generator=seeded(self.seed, "pieces")).tolist()
            yield from (batch.inputs for batch in self.load("train", ((pieces[index], None) for index in order)))

    def _sample_order(self) -> Tensor:
        return torch.randperm(self.size_of("train"), generator=seeded(self.seed, "samples"))

    def example(self, count: int = 2) -> Inputs:
        """Return a batch of `count` training inputs.

        For text, the first has the median length and the others are shorter, so that the batch is typical and has
        padding.
        """
        positions = torch.arange(count) % self.size_of("train")
        if (lengths := self.lengths("train")) is not None:
            positions = lengths.argsort(stable=True)[(torch.linspace(0.5, 0.1, count) * len(lengths)).long()]
        return next(self.load("train", [(positions, None)])).inputs

    @cached_property
    def _evaluation_batch_size(self) -> int:
        return max(8, min(_VALUES_PER_EVALUATION // values_per_input(self.example()), 4096))

    def evaluation_batches(self, split: str) -> tuple[Tensor, ...]:
        """Return each evaluation batch's positions in the split. Texts of similar length share a batch."""
        if (lengths := self.lengths(split)) is None:
            return torch.split(torch.arange(self.size_of(split)), self._evaluation_batch_size)
        return self._by_length(torch.arange(len(lengths)), lengths, self.answer.evaluation_batch)

    def _by_length(self, positions: Tensor, lengths: Tensor, most: int) -> tuple[Tensor, ...]:
        """Cut positions into batches of at most `most` texts of similar length. Long texts get smaller batches."""
        order, sizes, previous = positions[lengths[positions].argsort(stable=True)], list[int](), None
        for length in lengths[order].tolist():
            # Rows that were already padded keep their padding, so only rows of equal length may share a batch.
            may_join = bool(sizes) and (length == previous or not self.data.keeps_padding)
            if may_join and sizes[-1] < most and (sizes[-1] + 1) * length <= _TOKENS_PER_BATCH:
                sizes[-1] += 1
            else:
                sizes.append(1)
            previous = length
        return order.split(sizes) if sizes else ()

    @cached_property
    def scorer(self) -> Metric | None:
        """The metric against the data's targets, or None if there are none."""
        return OwnMetric(self)

    def examples(self, split: str, pieces: tuple[Tensor, ...]) -> Iterator[Examples]:
        for positions, batch in zip(pieces, self.load(split, ((piece, None) for piece in pieces)), strict=False):
            yield Examples(batch.inputs, batch.targets, positions=positions)

    def _evaluation(self, split: str, pieces: tuple[Tensor, ...], original: Predictor | None) -> Evaluation:
        batches = partial(self.examples, split, pieces)
        return Evaluation(self.answer, batches, self.scorer, original, self.measured_part)

    def _own_evaluation(self, split: str, pieces: tuple[Tensor, ...]) -> Evaluation:
        return self._evaluation(split, pieces, None)

    def comparison(self, original: Predictor | None, split: str) -> Evaluation:
        """Return an `Evaluation` that compares models with `original` on a split, or only with the targets if None."""
        evaluation = self._evaluation(split, self.evaluation_batches(split), original)
        if type(self).evaluate is Task.evaluate:
            return evaluation
        return OwnEvaluation(evaluation, self, partial(self.evaluate, split=split))

    def evaluate(
        self,
        predict: Predictor,
        split: str,
        worker: int = 0,
        workers: int = 1,
        total: Callable[[Tensor], Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """Return the metrics on a split, as tensors on the device.

        In a distributed run, each worker evaluates some of the batches, and `total` sums a tensor over all workers.
        """
        pieces = self.evaluation_batches(split)
        # A worker without a batch of its own still has to learn the statistics' names.
        evaluation = self._own_evaluation(split, pieces[worker::workers] or pieces[:1])
        rows = evaluation.collect(predict)
        if total and workers > 1:
            rows = _gathered(rows, self.size_of(split), total, counts=worker < len(pieces))
        return evaluation.figures(evaluation.collate(rows))


def _gathered(rows: Statistics, size: int, total: Callable[[Tensor], Tensor], counts: bool) -> Statistics:
    """Gather all workers' rows. Each writes its own into a table of zeros, and the tables are summed.

    `counts` is false for a worker that had no batch of its own, whose rows are left out.
    """
    columns = {}
    for name, column in rows.tensors().items():
        table = column.new_zeros(size, *column.shape[1:])
        if counts:
            table[rows["position"]] = column
        columns[name] = total(table)
    return Statistics(columns)
