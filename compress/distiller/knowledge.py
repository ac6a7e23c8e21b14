"""Distiller's knowledge distillation policy, for loops that call its `forward`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compress.answers.logits import soft_target_loss
from compress.errors import InputError


class DistillationLossWeights(NamedTuple):
    distill: float
    student: float
    teacher: float


class KnowledgeDistillationPolicy:
    def __init__(
        self,
        student_model: nn.Module,
        teacher_model: nn.Module,
        temperature: float = 1.0,
        loss_weights: Sequence[float] = (0.5, 0.5, 0),
    ) -> None:
        if len(loss_weights) != 3 or loss_weights[2] != 0:
            raise InputError("loss_weights are (distill, student, teacher), and the teacher's must be 0.")
        if temperature <= 0:
            raise InputError(f"the temperature must be above 0, but is {temperature}.")
        self.student, self.teacher, self.temperature = student_model, teacher_model, temperature
        self.loss_weights = DistillationLossWeights(*loss_weights)
        self.active = False
        self._logits: tuple[Tensor, Tensor] | None = None

    def forward(self, *inputs: Any) -> Any:
        """Return the student's outputs. While the policy is active, also run the teacher and keep both for `blend`."""
        if not self.active:
            return self.student(*inputs)
        with torch.no_grad():
            taught = self.teacher.eval()(*inputs)
        outputs = self.student(*inputs)
        self._logits = (outputs, taught)
        return outputs

    def blend(self, loss: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weighted sum of `loss` and the distillation loss, and the KL divergence without its factor T²."""
        if self._logits is None:
            raise InputError("distillation has seen no batch. Call the policy's forward(inputs) instead of the model.")
        (student, teacher), self._logits = self._logits, None
        soft = soft_target_loss(student.float(), (teacher.float() / self.temperature).softmax(1), self.temperature)
        return self.loss_weights.student * loss + self.loss_weights.distill * soft, soft / self.temperature**2
