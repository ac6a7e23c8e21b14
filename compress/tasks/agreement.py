"""For data without labels: the outputs of the float model, as it was loaded, stand in for them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compress.config.exporting import ExportSettings
from compress.core.answers import AnswerCache
from compress.core.inputs import Inputs, batch_size, call, tensors_in
from compress.core.modules import copy_model
from compress.core.plans import Numbers, PendingBatch, Stage
from compress.core.samples import Batch
from compress.data.dataset import Data
from compress.exporting.writer import exportable
from compress.graph.network import network_of
from compress.tasks.classification import Classification
from compress.tasks.task import Predictor


class Agreement(Classification):
    """In percent: how often a classifier's answer is the same, and for other outputs their cosine."""

    metric = "agreement"
    reference: Predictor | None = None

    def __init__(self, data: Data, seed: int, may_classify: bool, export: ExportSettings) -> None:
        super().__init__(data, seed)
        self.classifies, self.export = may_classify, export
        self._caches: dict[str, AnswerCache] = {}
        self._recalls: dict[str, Stage] = {}
        """Made once, as a replayed step is known by its stages."""

    def check_model(self, model: nn.Module) -> None:
        self.compare_with(reference := copy_model(model).eval().requires_grad_(False))
        self.classifies &= getattr(model, "num_classes", None) != 0  # timm's models without a head
        if self.classifies:
            super().check_model(model)
        elif self.data.tokenizer is None:
            self.reference = exportable(reference, self.example(), self.export)
            self.can_train = self.reference is reference

    @torch.no_grad()
    def compare_with(self, reference: Predictor) -> None:
        self.reference, outputs = reference, call(reference, self.example())
        first = tensors_in(outputs)[0]
        is_plain = next(iter(outputs)) == "logits" if isinstance(outputs, Mapping) else not isinstance(outputs, list)
        self.classifies &= is_plain and first.ndim == 2 and first.shape[1] > 1
        self.classifies = self.classifies and not torch.allclose(first.norm(dim=1), first.new_ones(()))  # an embedding

    def measured_part(self, predict: Predictor) -> Predictor:
        if self.can_train or not isinstance(predict, nn.Module):
            return predict
        return network_of(predict, self.example()) or predict

    @property
    def keeps_inputs(self) -> bool:
        return True

    @torch.no_grad()
    def prepare(self, inputs: Inputs, targets: Tensor) -> tuple[Inputs, Any]:
        return inputs, targets if self.reference is None else self._targets(inputs, self._answers(inputs))

    def _answers(self, inputs: Inputs) -> list[Tensor]:
        assert self.reference
        outputs = call(self.reference, inputs)
        if self.classifies:
            return [tensors_in(outputs)[0].argmax(1)]
        return self.vectors(outputs, _mask_of(inputs), batch_size(inputs))

    def _targets(self, inputs: Inputs, answers: list[Tensor]) -> Any:
        return answers[0] if self.classifies else (answers, _mask_of(inputs))

    def remember_answers(self) -> None:
        """Where each example has one, of a fixed size. Their last bits then depend on what ran before."""
        answers = self._answers(example := self.example())
        has_length = not (self.classifies or self.settings.pooling or _mask_of(example) is None)
        if [len(each) for each in answers] == [batch_size(example)] and not has_length:
            self._caches = {split: AnswerCache(self.size_of(split)) for split in self.data.splits}
            self._recalls = {split: partial(self._recalled, cache) for split, cache in self._caches.items()}

    def _with_targets(self, pending: PendingBatch, split: str, ids: np.ndarray | None) -> PendingBatch:
        if ids is None or split not in self._caches:
            return super()._with_targets(pending, split, ids)
        return pending.then(self._recalls[split], ids=ids, cached=self._caches[split].plan(ids))

    @torch.no_grad()
    def _recalled(self, cache: AnswerCache, numbers: Numbers, batch: Batch) -> Batch:
        """In the place of `prepare`."""
        answers = cache.answers(numbers["ids"], numbers["cached"], lambda: self._answers(batch.inputs)[0])
        return Batch(batch.inputs, self._targets(batch.inputs, [answers]), numbers["ids"])

    def vectors(self, outputs: Any, mask: Tensor | None, count: int) -> list[Tensor]:
        """Each real-valued output as a row for each input, in which padding is zero."""
        vectors = []
        for output in (output.float() for output in tensors_in(outputs) if output.is_floating_point()):
            if mask is not None and output.ndim == 3 and output.shape[:2] == mask.shape:
                output = output.where(mask[..., None] != 0, 0)
                if self.settings.pooling:
                    return [output[:, 0] if self.settings.pooling == "cls" else output.sum(1) / mask.sum(1, True)]
            has_rows = output.shape[:1] == (count,) and output.numel() > count
            vectors.append(output.nan_to_num(torch.nan, 0, 0).reshape(count if has_rows else 1, -1))
        return vectors

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        return super().loss(outputs, targets) if self.classifies else self.measure(outputs, targets)["loss"]

    def measure(self, outputs: Any, targets: Any) -> dict[str, Tensor]:
        if self.classifies:
            return super().measure(outputs, targets)
        wanted, mask = targets
        pairs = list(zip(self.vectors(outputs, mask, max(map(len, wanted))), wanted, strict=False))
        cosine = torch.stack(torch.broadcast_tensors(*(F.cosine_similarity(*pair) for pair in pairs))).mean(0)
        errors = [(got - want).square().sum() / want.square().sum().clamp_min(1e-20) for got, want in pairs]
        return {self.metric: 100 * cosine, "cosine": cosine, "loss": torch.stack(errors).mean()}


def _mask_of(inputs: Inputs) -> Tensor | None:
    return inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
