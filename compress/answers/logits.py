"""The base of the answers whose outputs are logits for a softmax: classes, tags, spans, next tokens and masks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from compress.core.answer import Answer, Reading, random_signs
from compress.core.inputs import Inputs
from compress.core.padding import mean_without_padding

LOWEST_LOGIT = -1e30
"""Replaces a logit of -inf, which would make the KL divergence NaN for a class that both models rule out."""
SENSITIVITY_TEMPERATURE = 2.0
"""The temperature of the probabilities that weight a layer's errors. At 1, a few uncertain inputs would dominate."""


def labels_line(about: Mapping[str, Any]) -> str:
    """Return the line of usage code that defines `labels`.

    It reads them from the file's metadata. An imported ONNX file has none there, so the line then lists them.
    """
    if not about.get("imported"):
        return "labels = json.loads(session.get_modelmeta().custom_metadata_map['labels'])"
    labels = about.get("labels") or []
    are_numbers = labels == [str(number) for number in range(len(labels))]
    return f"labels = list(range({len(labels)}))" if are_numbers else f"labels = {labels!r}"


def soft_target_loss(
    logits: Tensor, teacher_probabilities: Tensor, temperature: float, axis: int = 1, masks: Sequence[Tensor] = ()
) -> Tensor:
    """Return the distillation loss T²·KL(teacher ‖ student), summed over classes and averaged over the batch.

    It is from "Distilling the Knowledge in a Neural Network" (Hinton 2015).
    """
    log_probabilities = F.log_softmax(logits.clamp_min(LOWEST_LOGIT) / temperature, dim=axis)
    divergences = F.kl_div(log_probabilities, teacher_probabilities, reduction="none").sum(axis)
    return mean_without_padding(divergences, list(masks)) * temperature**2


def kl_divergence(logits: Tensor, original: Tensor, axis: int) -> Tensor:
    """Return KL(original ‖ model) at each position."""
    log_probabilities = logits.clamp_min(LOWEST_LOGIT).log_softmax(axis)
    return F.kl_div(log_probabilities, original.softmax(axis), reduction="none").sum(axis).clamp_min(0)


class Logits(Answer):
    """The base class of answers that are the logits of a softmax."""

    has_temperature = True
    counts_decisions = True
    sensitivity_temperature = SENSITIVITY_TEMPERATURE

    @property
    def axis(self) -> int:
        """The axis of the logits that the softmax runs over."""
        return self.context.axis

    def logits(self, outputs: Any) -> Tensor:
        values = self.select(outputs).float()
        return values.clamp_min(1e-30).log() if self.context.gives_probabilities else values

    def read(self, outputs: Any, inputs: Inputs) -> Reading:
        logits = self.logits(outputs)
        return Reading((logits,), self.mask_for(logits.movedim(self.axis, -1), inputs))

    def soft_targets(self, teacher: Reading, temperature: float) -> list[Tensor]:
        return [F.softmax(teacher.values / temperature, dim=self.axis)]

    def as_outputs(self, soft_targets: list[Tensor]) -> Any:
        return soft_targets[0] if self.context.gives_probabilities else soft_targets[0].clamp_min(1e-30).log()

    def imitation_loss(self, student: Reading, soft_targets: list[Tensor], temperature: float) -> Tensor:
        masks = [] if student.mask is None else [student.mask]
        return soft_target_loss(student.values, soft_targets[0], temperature, self.axis, masks)

    def fisher_projection(self, reading: Reading, generator: torch.Generator) -> Tensor:
        logits, axis = reading.values, self.axis
        if reading.mask is not None:
            logits, axis = logits.movedim(axis, -1)[reading.mask], -1
        logits = logits.nan_to_num(0, 0, -1e4).clamp_min(-1e4)
        roots = (logits.detach() / self.sensitivity_temperature).softmax(axis).sqrt()
        signs = random_signs(logits, generator)
        # These weights have the covariance diag(p) - p·pᵀ, which is the Fisher information of a softmax.
        return (logits * roots * (signs - roots * (roots * signs).sum(axis, keepdim=True))).sum()
