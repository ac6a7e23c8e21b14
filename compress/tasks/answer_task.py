"""The built-in task. Its loss and its metric are those of the model's answer, whatever kind that is."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from compress.answers.evaluation import Evaluation, Predictor
from compress.answers.inference import sample_of, settle_answer
from compress.config.answer import REGRESSION_KINDS, VECTOR_KINDS
from compress.config.exporting import ExportSettings
from compress.core.answer import NO_TARGET, Examples, Metric
from compress.core.answer_cache import AnswerCache
from compress.core.inputs import Inputs, batch_size, call, cloned, values_per_input
from compress.core.modules import copy_model
from compress.core.padding import shortened
from compress.core.plans import Numbers, PendingBatch
from compress.core.probes import has_gradients
from compress.core.samples import Batch
from compress.core.signature import signature_of
from compress.data.dataset import Data
from compress.exporting.writer import exportable
from compress.generation.teacher_forcing import generated_tokens
from compress.graph.network import Network, network_of
from compress.models.standardize import STANDARDIZE
from compress.tasks.task import Task

log = logging.getLogger(__name__)
_TEMPERATURE = 2.0
"""The distillation temperature for training a model to imitate the original."""
_KINDS_WITH_CLASSES = (None, "class", "labels", "tags", "mask")
_KINDS_WITH_LABELS = (*_KINDS_WITH_CLASSES, "boxes")
"""The kinds whose files store class names. Detectors do too, though their heads are never rebuilt for the data."""
# The scale of the targets is taken from a sample of this size, in examples or in their inputs' values.
_MOST_TARGETS, _MOST_TARGET_VALUES = 8192, 1 << 23


class AnswerTask(Task):
    """A task that takes its loss and metric from the model's `Answer`.

    Without targets, the original model's answers serve as the targets, and the metric is `agreement`.
    """

    assumes_logits = False
    """Whether to read ambiguous outputs as logits, because the recipe or the model's name says that they are."""

    def __init__(self, data: Data, seed: int, export: ExportSettings) -> None:
        super().__init__(data, seed)
        self.export, self.has_targets = export, data.labelled
        self.original: Predictor | None = None
        """The model as it was loaded. It is kept only if training imitates it."""
        self._evaluations: dict[tuple[str, int], Evaluation] = {}
        self._cache: AnswerCache | None = None
        self._is_own_target = False

    # Inferring the answer

    def model_facts(self) -> dict[str, Any]:
        facts = super().model_facts()
        if self.kind in _KINDS_WITH_CLASSES and self.data.labels:
            facts["num_classes"] = len(self.data.labels)
        if self.kind == "values" and self.has_targets:
            moments = self.data.moments(lambda _, targets: targets.reshape(len(targets), -1))
            standardize = facts.get(STANDARDIZE, {}) | {"targets": moments.tolist()}
            facts |= {"num_classes": moments.shape[1], STANDARDIZE: standardize}
        elif self.kind in VECTOR_KINDS and self.has_targets:
            facts["num_classes"] = next(self._target_sample())[0].numel()
        elif self.kind in REGRESSION_KINDS and self.has_targets:
            facts["num_classes"] = 1  # Models take the number of their outputs by this name.
        return facts

    def read_model(self, model: Predictor) -> None:
        """Infer the answer, and choose the metric. `model` is the torch model as it was loaded, or an ONNX file."""
        original = model
        if isinstance(model, nn.Module) and signature_of(model):
            self.can_train = has_gradients(model, self.example())
        elif (
            isinstance(model, nn.Module)
            and (self.kind == "boxes" or not self.has_targets)
            and self.context.tokenizer is None
        ):
            original = exportable(model, self.example(), self.export)
            self.can_train = original is model
        if isinstance(original, Network) and self.kind in (None, "boxes") and original.gives_detections(self.example()):
            self.kind, self.context.finish = "boxes", original.finish
        inputs, targets = next(self._raw_samples(32))
        examples = Examples(inputs, targets if self.has_targets else None)
        self.answer = settle_answer(self.kind, self.context, original, examples, self.assumes_logits)
        if self.has_targets and not self.answer.accepts_targets:
            log.warning(f"The data's targets don't apply to the answer '{self.answer.kind}', so they are ignored.")
        self.kind = self.answer.kind
        self.has_targets = (self.has_targets and self.answer.accepts_targets) or self.answer.is_own_target
        if self.data.labels is None and self.kind in _KINDS_WITH_LABELS:
            self.data.labels = self.context.labels
        if not (self.has_targets and self.answer.fit_targets(self._target_sample())):
            self._fit_to(original)
        self._choose_metric(model)
        if self.context.decoding:
            self.data.force_with(partial(generated_tokens, self.original, rules=self.context.decoding))

    def example(self, count: int = 2) -> Inputs:
        """Return example inputs. A language model's are shortened, unless the file must have the example's length."""
        example = super().example(count)
        is_short = self.kind == "next_token" and not self.export.free_axes and not self.data.signature
        return shortened(nn.Identity(), example) if is_short and self.data.tokenizer else example

    def _raw_samples(self, size: int) -> Iterator[tuple[Inputs, Any]]:
        """Yield training examples in a fixed random order, with the data's own targets."""
        size = max(2, min(size, self.batch_size, (1 << 21) // values_per_input(self.example())))
        if self.kind in ("next_token", "transcript", "boxes"):
            size = 2  # Their outputs or activations are far larger than their inputs.
        return self.data.load("train", ((piece, None) for piece in self._sample_order().split(size)), self.seed)

    def _target_sample(self) -> Iterator[Tensor]:
        seen = 0
        for inputs, targets in self._raw_samples(256):
            yield targets
            if (seen := seen + batch_size(inputs)) >= min(_MOST_TARGETS, _MOST_TARGET_VALUES // targets[0].numel()):
                return

    def _fit_to(self, original: Predictor) -> None:
        self.answer.fit(sample_of(self.answer, original, (inputs for inputs, _ in self._raw_samples(32))))

    def _choose_metric(self, model: Predictor) -> None:
        self.metric = self.answer.metric if self.has_targets else "agreement"
        self.higher_is_better = self.answer.higher_is_better or not self.has_targets
        self.imitates = not (self.has_targets and self.answer.learns_from_targets)
        self._is_own_target = self.answer.is_own_target
        self._evaluations.clear()
        if self.imitates and isinstance(model, nn.Module):
            self.original = copy_model(model).eval().requires_grad_(False)
        elif self.imitates:
            self.original = model

    def compare_with(self, original: Predictor) -> None:
        """From now on, evaluate against this model's answers instead of the data's targets."""
        self.has_targets = False
        self._fit_to(self.measured_part(original))
        self._choose_metric(original)

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | ({} if self.kind in _KINDS_WITH_LABELS else {"labels": None})

    # Training

    @property
    def keeps_inputs(self) -> bool:
        return True

    def prepare(self, inputs: Inputs, targets: Any) -> tuple[Inputs, Any]:
        """Return the inputs and the targets. When imitating, the targets are (inputs, cached answers or None).

        `loss` runs the original only when it needs to, so a batch that is only used for calibration costs no forward
        pass of the original.
        """
        if self.imitates:
            return inputs, (inputs, None)
        return inputs, self._targets(inputs, targets)

    def _targets(self, inputs: Inputs, given: Tensor) -> Tensor:
        if not self._is_own_target:
            return given
        own = self.answer.own_targets(inputs)
        return own.where(given != NO_TARGET, NO_TARGET) if given.shape == own.shape else own

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        if not self.imitates:
            return self.answer.loss(outputs, targets)
        inputs, known = targets
        soft_targets = self._soft_targets(inputs) if known is None else [known]
        return self.answer.imitation_loss(self.answer.read(outputs, inputs), soft_targets, _TEMPERATURE)

    @torch.no_grad()
    def _soft_targets(self, inputs: Inputs) -> list[Tensor]:
        assert self.original
        return self.answer.soft_targets(self.answer.read(call(self.original, cloned(inputs)), inputs), _TEMPERATURE)

    def remember_answers(self) -> None:
        """Turn on caching of the original's answer to each training example, if the answers have a fixed size.

        An answer's floating-point rounding then depends on the batch in which its example first came.
        """
        if self.imitates and self.can_train:
            answers = self._soft_targets(self.example())
            if len(answers) == 1 and (answers[0].ndim == 2 or self.lengths("train") is None):
                self._cache = AnswerCache(self.size_of("train"))
                # The stage is created once, since a replayed step is recognized by its stages.
                self._recall = partial(self._recalled, self._cache)

    @property
    def remembered_share(self) -> float:
        """The share of the training examples whose answers are cached."""
        is_filled = self._cache is not None and self._cache.values is not None
        return float(self._cache.asked.mean()) if self._cache and is_filled else 0.0

    def _with_targets(self, pending: PendingBatch, ids: np.ndarray | None, is_training: bool) -> PendingBatch:
        if ids is None or self._cache is None or not is_training:
            return super()._with_targets(pending, ids, is_training)
        return pending.then(self._recall, ids=ids, cached=self._cache.plan(ids))

    def _recalled(self, cache: AnswerCache, numbers: Numbers, batch: Batch) -> Batch:
        known = cache.answers(numbers["ids"], numbers["cached"], lambda: self._soft_targets(batch.inputs)[0])
        return Batch(batch.inputs, (batch.inputs, known), numbers["ids"])

    # Judging

    @property
    def scorer(self) -> Metric | None:
        return self.answer if self.has_targets else None

    def measured_part(self, predict: Predictor) -> Predictor:
        if self.can_train or not isinstance(predict, nn.Module) or signature_of(predict):
            return predict
        return network_of(predict, self.example()) or predict

    def examples(self, split: str, pieces: tuple[Tensor, ...]) -> Iterator[Examples]:
        chosen, batches = self.data.splits[split], self.data.load(split, ((at, None) for at in pieces), self.seed)
        groups = chosen.groups
        for positions, (inputs, given) in zip(pieces, batches, strict=True):
            targets = self._targets(inputs, given) if self.has_targets or self.data.marks_words else None
            yield Examples(
                inputs, targets, chosen.records(positions), positions, None if groups is None else groups[positions]
            )

    def _own_evaluation(self, split: str, pieces: tuple[Tensor, ...]) -> Evaluation:
        if self.has_targets:
            return super()._own_evaluation(split, pieces)
        key = split, sum(map(len, pieces))
        if key not in self._evaluations:  # it keeps the original's answers for the next validation
            self._evaluations[key] = self._evaluation(split, pieces, self.original)
        return self._evaluations[key]
