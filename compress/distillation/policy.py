"""Training a student to imitate one or more teachers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compress.config.distillation import DistillSettings
from compress.config.times import Window
from compress.core.answers import AnswerCache
from compress.core.inputs import Inputs, as_inputs, call, cloned, named_inputs, shapes_of
from compress.core.modules import device_of, preserve_state
from compress.core.outputs import class_axis, main_output
from compress.core.padding import mean_without_padding, real_tokens, sequences_among
from compress.core.plans import Numbers
from compress.core.policy import Plan, Policy
from compress.core.samples import Batch, Samples
from compress.distillation.features import FeatureMatcher
from compress.errors import InputError, first_line, under

DEFAULT_TEMPERATURE = 2.0
_MASKED = -1e30
"""Stands in for a logit of -inf, with which a class that both models rule out would give NaN."""


def soft_target_loss(
    logits: Tensor, teacher_probabilities: Tensor, temperature: float, axis: int = 1, masks: Sequence[Tensor] = ()
) -> Tensor:
    """From "Distilling the Knowledge in a Neural Network" (Hinton 2015): T²·KL, summed over classes, batch mean."""
    log_probabilities = F.log_softmax(logits.clamp_min(_MASKED) / temperature, dim=axis)
    divergences = F.kl_div(log_probabilities, teacher_probabilities, reduction="none").sum(axis)
    return mean_without_padding(divergences, list(masks)) * temperature**2


@dataclass
class Teachers:
    models: Mapping[str, nn.Module] = field(default_factory=dict)
    classify: bool = True
    """Whether their outputs are logits."""
    training_examples: int = 0
    """How many answers there are to cache."""
    unit: float = 1.0
    """What a distance between outputs is measured in, as the task's own loss is."""
    caches: dict[tuple[Any, ...], AnswerCache] | None = None
    """For runs that have the same teachers and data, so that only the first has to ask."""


class Distillation(Policy):
    replayable = True

    def __init__(
        self,
        settings: DistillSettings,
        window: Window,
        model: nn.Module,
        samples: Samples,
        seed: int,
        teachers: Teachers,
    ) -> None:
        super().__init__(model, window)
        self.settings, self.samples, self.unit = settings, samples, teachers.unit
        self.distance = settings.distance or (None if teachers.classify else "mse")
        if self.distance and settings.temperature is not None:
            raise InputError("has no meaning here, as outputs are matched by a distance. Remove it.", ("temperature",))
        self.temperature = settings.temperature or DEFAULT_TEMPERATURE
        names = settings.teacher or ["teacher" if "teacher" in teachers.models else "baseline"]
        with under("teacher"):
            self.teachers = [self._checked_teacher(name, teachers.models) for name in names]
        if settings.features and len(self.teachers) > 1:
            raise InputError("feature matching needs a single teacher, not an ensemble.", ("features",))
        self.features = (
            FeatureMatcher(settings.features, samples, seed, self.teachers[0]) if settings.features else None
        )
        self._axis = 0
        self._cache = AnswerCache(teachers.training_examples)
        if teachers.caches is not None:
            self._cache = teachers.caches.setdefault((*names, self.distance, self.temperature), self._cache)
        how = f"{self.distance} distance" if self.distance else f"temperature {self.temperature:g}"
        self.plan = Plan(f"distill from {', '.join(names)} ({how}, weight {settings.weight:g})")
        self.plan.notes = [f"{match.student} imitates {match.teacher or match.student}" for match in settings.features]

    def _checked_teacher(self, name: str, models: Mapping[str, nn.Module]) -> nn.Module:
        if name not in models:
            raise InputError(f"there is no '{name}' to learn from. Add pretrain, model.weights or a teacher block.")
        teacher = models[name].to(device_of(self.model)).eval()
        if not self.samples.has_example:
            return teacher
        example = self.samples.example()
        try:
            taught = self._answer_shape(teacher)
        except (RuntimeError, AssertionError, TypeError, IndexError) as error:
            shape = shapes_of(example)
            raise InputError(f"{name} can't take the student's inputs of shape {shape}: {first_line(error)}") from None
        if taught != (own := self._answer_shape(self.model)):
            message = f"{name} gives {list(taught)} outputs, but the student {list(own)}. They need the same classes."
            raise InputError(message)
        return teacher

    @torch.no_grad()
    def _answer_shape(self, model: nn.Module) -> torch.Size:
        with preserve_state(model):
            return main_output(call(model, cloned(self.samples.example()))).shape[1:]

    def own_parameters(self) -> list[nn.Parameter]:
        return self.features.adapters if self.features else []

    def update(self, step: int) -> None:
        if self.features:
            self.features.attach()

    def adjust_loss(self, loss: Tensor, batch: Batch | None, outputs: Any) -> Tensor:
        if batch is None:
            raise InputError("distillation needs the batch: call scheduler.loss(loss, inputs, outputs).")
        student = main_output(outputs).float()
        target = self._targets(batch, student)
        masks = real_tokens(self.model, as_inputs(batch.inputs)) if student.ndim > 2 else []
        if self.distance:
            distance = F.mse_loss if self.distance == "mse" else F.l1_loss
            imitation = mean_without_padding(
                distance(student.clamp_min(_MASKED), target.clamp_min(_MASKED), reduction="none"), masks
            ) / self.unit ** (2 if self.distance == "mse" else 1)
        elif student.ndim < 2 or student.shape[self._class_axis(student)] < 2:
            raise InputError("a single output has no softmax to imitate. Give the distill policy `distance: mse`.")
        else:
            imitation = soft_target_loss(student, target, self.temperature, self._class_axis(student), masks)
        loss = torch.lerp(loss.float(), imitation, self.settings.weight)
        return loss + self.features.loss(real_tokens(self.model, as_inputs(batch.inputs))) if self.features else loss

    def _class_axis(self, logits: Tensor) -> int:
        self._axis = self._axis or class_axis(self.model, logits.shape)
        return self._axis

    @torch.no_grad()
    def _ask_teachers(self, inputs: Inputs) -> Tensor:
        answers = []
        for teacher in self.teachers:
            answer = main_output(call(teacher.eval() if teacher.training else teacher, inputs)).float()
            answers.append(
                answer if self.distance else F.softmax(answer / self.temperature, dim=self._class_axis(answer))
            )
        return answers[0] if len(answers) == 1 else torch.stack(answers).mean(0)

    def teacher_outputs(self, *args: Any, **kwargs: Any) -> Tensor:
        """The answer of the teacher, or of the ensemble, in a form that the task can measure."""
        answers = self._ask_teachers(kwargs or args)
        return answers if self.distance else answers.clamp_min(1e-30).log()

    def plan_step(self, step: int, ids: np.ndarray | None) -> Numbers:
        numbers: Numbers = {"progress": (step - self.window.start) / (self.window.end - self.window.start)}
        if ids is not None and self.settings.cache and not self.features and len(self._cache.asked):
            numbers["cached"] = self._cache.plan(ids)
        return numbers

    def _targets(self, batch: Batch, student: Tensor) -> Tensor:
        has_length = student.ndim > 2 and sequences_among(named_inputs(self.model, batch.inputs))
        if batch.ids is None or "cached" not in self.planned or has_length:
            return self._ask_teachers(batch.inputs)
        return self._cache.answers(batch.ids, self.planned["cached"], lambda: self._ask_teachers(batch.inputs))

    def after_step(self, step: int) -> None:
        if self.features:
            self.features.step(self.planned["progress"])

    def close(self) -> None:
        if self.features:
            self.features.detach()

    def restructured(self) -> None:
        if self.features:
            self.features.fit_adapters()

    def state_dict(self) -> dict[str, Any]:
        # An answer's last bits depend on its batch, so an exact resume needs the cache itself.
        return {
            "cache": self._cache.values,
            "cached": torch.from_numpy(self._cache.asked),
            "features": self.features and self.features.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cache.values = None if state["cache"] is None else state["cache"].to(device_of(self.model))
        self._cache.asked = state["cached"].numpy()
        if self.features:
            self.features.load_state_dict(state["features"])
