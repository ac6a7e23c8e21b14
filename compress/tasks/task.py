"""The base of all tasks. The training loop knows nothing but this."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import tee
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from compress.core.devices import seeded
from compress.core.inputs import Inputs, batch_size, call, tensors_in, values_per_input
from compress.core.plans import Numbers, PendingBatch
from compress.core.samples import Batch
from compress.data.dataset import Data
from compress.errors import InputError
from compress.models.standardize import STANDARDIZE

Predictor = Callable[..., Any]
"""A torch model in evaluation mode, or an ONNX file."""
Parts = list[tuple[Batch | PendingBatch, float]]
"""One step's batch in pieces, each with its share of the whole."""
_DEFAULT_BATCH = 128
_VALUES_PER_EVALUATION = 1 << 18
_TEXTS_PER_EVALUATION = 32
_BATCHES_SORTED_TOGETHER = 50


class Task:
    """Subclass this, and give it `loss`; also `prepare` if the model's inputs and targets are not the data's own,
    and `measure` with `metric` for a metric other than the loss.
    """

    metric = "loss"
    higher_is_better = False
    classifies = False
    """Whether the outputs are logits, which distillation then softens."""
    trains_on_validation_batch = False
    """Whether each step's batch is the whole validation split, so that its outputs give the metric for free."""
    can_train = True
    """False where the metric is taken from inside the model, as before a detector's post-processing."""

    def __init__(self, data: Data, seed: int) -> None:
        self.data, self.seed, self.device, self.settings = data, seed, data.device, data.settings
        self.batch_size = self.settings.batch_size or _DEFAULT_BATCH

    def prepare(self, inputs: Inputs, targets: Any) -> tuple[Inputs, Any]:
        """From a batch of the data, already on the device, to the model's inputs and the loss's targets."""
        return inputs, targets

    @property
    def keeps_inputs(self) -> bool:
        """Whether the model gets the data's inputs as they are, and nothing random goes into the targets."""
        return type(self).prepare is Task.prepare

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """The mean over the batch."""
        raise InputError(f"{type(self).__name__} must define loss(self, outputs, targets).", ("task",))

    def measure(self, outputs: Any, targets: Any) -> dict[str, Tensor]:
        """Values to average over a split, for each example or as the batch's mean. One of them is `metric`."""
        return {"loss": self.loss(outputs, targets)}

    def summarize(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        """For a metric that is a function of an average, as PSNR is."""
        return means

    def model_facts(self) -> dict[str, Any]:
        """Offered to a model's factory, which takes those that it has a parameter for."""
        shape = tensors_in(self.example())[0].shape
        facts: dict[str, Any] = {"in_channels": shape[1], "input_size": list(shape[2:])} if len(shape) == 4 else {}
        if self.data.tokenizer is not None:
            facts = {"vocab_size": len(self.data.tokenizer), "pad_token_id": self.data.tokenizer.pad_token_id}
        elif len(shape) == 2:
            facts = {"in_features": shape[1]}
            if self.settings.name == "table":
                facts[STANDARDIZE] = {"inputs": self.data.moments(lambda inputs, _: inputs).tolist()}
        return facts | ({"num_classes": len(self.data.labels)} if self.classifies and self.data.labels else {})

    def check_model(self, model: nn.Module) -> None:
        """Check the model as it was loaded, before anything trains."""

    def metadata(self) -> dict[str, Any]:
        """What a user of the ONNX file needs to know."""
        settings = self.settings
        known = settings.model_dump(include={"inputs", "target", "max_length", "pairs", "pooling"}, exclude_none=True)
        if self.data.is_pixels:
            known |= {"size": settings.size, "center_crop": settings.center_crop or 1}
            known |= {
                "crop_mode": settings.crop_mode or "center",
                "interpolation": settings.interpolation or "bilinear",
            }
        return {"mean": settings.mean, "std": settings.std, "labels": self.data.labels} | known

    def measured_part(self, predict: Predictor) -> Predictor:
        """What gives the outputs that `measure` takes."""
        return predict

    def lengths(self, split: str) -> Tensor | None:
        """Of each example in tokens, if they are text."""
        return self.data.splits[split].lengths if self.settings.name == "table" else None

    def conclude(self, predict: Predictor, folder: Path, file_bytes: int) -> dict[str, float]:
        """Save what the exported model produces, and return further figures for the report."""
        return {}

    def pictures(self, folder: Path) -> dict[str, bytes]:
        """PNG files for the report's page, by caption."""
        return {}

    def size_of(self, split: str) -> int:
        return len(self.data.splits[split])

    def load(self, split: str, requests: Iterable[tuple[Tensor, int | None]]) -> Iterator[Batch]:
        """A batch for each (positions in the split, epoch). Without an epoch it is the same every time."""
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
        for pending, (positions, _) in zip(self.data.pending(split, ahead, self.seed), behind, strict=False):
            yield self._with_targets(pending, split, np.asarray(positions) if repeats else None)

    def _with_targets(self, pending: PendingBatch, split: str, ids: np.ndarray | None) -> PendingBatch:
        return pending.then(self._prepared, **({} if ids is None else {"ids": ids}))

    def _prepared(self, numbers: Numbers, batch: Batch) -> Batch:
        return Batch(*self.prepare(batch.inputs, batch.targets), numbers.get("ids"))

    def steps_per_epoch(self) -> int:
        """A single example that is left over joins the batch before it, for batch norm's sake."""
        whole, rest = divmod(self.size_of("train"), self.batch_size)
        return max(1, whole + (rest > 1))

    def steps(self, first: int, stop: int, parts: int = 1, mine: range = range(1)) -> Iterator[Parts]:
        """For each step, `mine` of the `parts` that its batch is cut into."""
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
        """Texts of similar length share a batch, and the batches are shuffled. The odd-sized last one stays last."""
        generator = seeded(self.seed, "order", epoch)
        order, whole = torch.randperm(self.size_of("train"), generator=generator), self.steps_per_epoch() - 1
        if whole and (lengths := self.lengths("train")) is not None:
            pools = order[: whole * self.batch_size].split(_BATCHES_SORTED_TOGETHER * self.batch_size)
            batches = torch.cat([pool[lengths[pool].argsort(stable=True)] for pool in pools]).view(whole, -1)
            order[: batches.numel()] = batches[torch.randperm(whole, generator=generator)].flatten()
        return order

    def samples(self) -> Iterator[Batch]:
        """Training batches in a fixed random order and without augmentation, for scoring and calibration."""
        order = torch.randperm(self.size_of("train"), generator=seeded(self.seed, "samples"))
        return self.load("train", ((piece, None) for piece in order.split(self.batch_size)))

    def example(self, count: int = 2) -> Inputs:
        """Of text, the first has the median length and the others are shorter, so it is typical and has padding."""
        positions = torch.arange(count) % self.size_of("train")
        if (lengths := self.lengths("train")) is not None:
            positions = lengths.argsort(stable=True)[(torch.linspace(0.5, 0.1, count) * len(lengths)).long()]
        return next(self.load("train", [(positions, None)])).inputs

    @cached_property
    def _evaluation_batch_size(self) -> int:
        return max(8, min(_VALUES_PER_EVALUATION // values_per_input(self.example()), 4096))

    def evaluation_batches(self, split: str) -> tuple[Tensor, ...]:
        """Positions in the split. Texts of similar length share a batch."""
        if (lengths := self.lengths(split)) is None:
            return torch.split(torch.arange(self.size_of(split)), self._evaluation_batch_size)
        return torch.split(lengths.argsort(stable=True), _TEXTS_PER_EVALUATION)

    @torch.no_grad()
    def evaluate(
        self,
        predict: Predictor,
        split: str,
        worker: int = 0,
        workers: int = 1,
        total: Callable[[Tensor], Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """The metrics, which stay on the device. Workers each take some batches, and `total` adds up their sums."""
        pieces, predict, sums = self.evaluation_batches(split), self.measured_part(predict), dict[str, Tensor]()
        # A worker without a batch of its own still has to learn the measures' names.
        for batch in self.load(split, ((piece, None) for piece in pieces[worker::workers] or pieces[:1])):
            count = batch_size(batch.inputs) if worker < len(pieces) else 0
            for name, values in self.measure(call(predict, batch.inputs), batch.targets).items():
                sums[name] = sums.get(name, 0) + values.float().mean() * count
        stacked = torch.stack(list(sums.values()))
        means = (total(stacked) if total else stacked) / self.size_of(split)
        return self.summarize(dict(zip(sums, means, strict=True)))
