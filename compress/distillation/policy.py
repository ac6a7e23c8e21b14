"""Training a student to imitate one or more teachers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compress.answers.heads import kind_of_model
from compress.answers.inference import answer_for
from compress.answers.logits import LOWEST_LOGIT
from compress.config.distillation import DistillSettings
from compress.config.times import Window
from compress.core.answer import Answer, AnswerContext, Examples
from compress.core.answer_cache import AnswerCache
from compress.core.inputs import Inputs, as_inputs, call, cloned, named_inputs, shapes_of
from compress.core.modules import device_of, preserve_state
from compress.core.padding import mean_without_padding, real_tokens, sequences_among
from compress.core.plans import Numbers
from compress.core.policy import Plan, Policy
from compress.core.samples import Batch, Samples
from compress.distillation.features import FeatureMatcher
from compress.errors import InputError, first_line, under

DEFAULT_TEMPERATURE = 2.0


@dataclass
class Teachers:
    models: Mapping[str, nn.Module] = field(default_factory=dict)
    training_examples: int = 0
    """The number of training examples, which is the size of the cache of teacher outputs."""
    caches: dict[tuple[Any, ...], AnswerCache] | None = None
    """Caches that runs with the same teachers and data share, so that only the first computes the outputs."""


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
        self.settings, self.samples, self.distance = settings, samples, settings.distance
        self._answer = samples.answer
        is_softened = not self.distance and (self._answer is None or self._answer.has_temperature)
        if settings.temperature is not None and not is_softened:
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
        self._cache = AnswerCache(teachers.training_examples)
        if teachers.caches is not None:
            self._cache = teachers.caches.setdefault((*names, self.distance, self.temperature), self._cache)
        how = f"temperature {self.temperature:g}" if is_softened else f"{self.distance or 'mse'} distance"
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
            outputs = call(model, cloned(example := self.samples.example()))
        return self._answer_of(outputs, example).select(outputs).shape[1:]

    def _answer_of(self, outputs: Any, inputs: Inputs) -> Answer:
        """Return the `Answer` that says how to interpret the model's outputs.

        A user's own training loop has no task to provide it, so it is inferred from the first outputs. They are taken
        as logits unless the user or the model says otherwise.
        """
        if self._answer is None:
            declared, is_softened = self.samples.declared, self.settings.temperature is not None
            kind = declared.kind or (None if is_softened else kind_of_model(self.model))
            context = AnswerContext(declared.output)
            self._answer = answer_for(kind, context, self.model, outputs, Examples(inputs), assume_logits=True)
        return self._answer

    def own_parameters(self) -> list[nn.Parameter]:
        return self.features.adapters if self.features else []

    def update(self, step: int) -> None:
        if self.features:
            self.features.attach()

    def adjust_loss(self, loss: Tensor, batch: Batch | None, outputs: Any) -> Tensor:
        if batch is None:
            raise InputError("distillation needs the batch: call scheduler.loss(loss, inputs, outputs).")
        inputs = as_inputs(batch.inputs)
        answer = self._answer_of(outputs, inputs)
        if self.distance:
            student = answer.select(outputs).float().clamp_min(LOWEST_LOGIT)
            target = self._targets(batch, (student,))[0].clamp_min(LOWEST_LOGIT)
            distance, power = (F.mse_loss, 2) if self.distance == "mse" else (F.l1_loss, 1)
            masks = real_tokens(self.model, inputs) if student.ndim > 2 else []
            imitation = mean_without_padding(distance(student, target, reduction="none"), masks)
            imitation = imitation / answer.distance_unit**power
        elif answer.kind == "unknown" and self.samples.answer is None:
            raise InputError("a single output has no softmax to imitate. Give the distill policy `distance: mse`.")
        else:
            reading = answer.read(outputs, inputs)
            targets = self._targets(batch, reading.parts)
            imitation = answer.imitation_loss(reading, targets, self.temperature)
        loss = torch.lerp(loss.float(), imitation, self.settings.weight)
        return loss + self.features.loss(real_tokens(self.model, inputs)) if self.features else loss

    @torch.no_grad()
    def _ask_teachers(self, inputs: Inputs) -> list[Tensor]:
        """Return the soft targets, averaged over the teachers."""
        assert self._answer
        answers = []
        for teacher in self.teachers:
            outputs = call(teacher.eval() if teacher.training else teacher, inputs)
            if self.distance:
                answers.append([self._answer.select(outputs).float()])
            else:
                answers.append(self._answer.soft_targets(self._answer.read(outputs, inputs), self.temperature))
        return answers[0] if len(answers) == 1 else [torch.stack(parts).mean(0) for parts in zip(*answers, strict=True)]

    def teacher_outputs(self, *args: Any, **kwargs: Any) -> Any:
        """Return the outputs of the teacher, or of the ensemble, in a form that the task can measure."""
        assert self._answer
        if len(self.teachers) == 1:
            return self.teachers[0].eval()(*args, **kwargs)
        targets = self._ask_teachers(kwargs or args)
        outputs = targets[0] if self.distance else self._answer.as_outputs(targets)
        return {name: outputs} if (name := self._answer.context.output) else outputs

    def plan_step(self, step: int, ids: np.ndarray | None) -> Numbers:
        numbers: Numbers = {"progress": (step - self.window.start) / (self.window.end - self.window.start)}
        if ids is not None and self.settings.cache and not self.features and len(self._cache.asked):
            numbers["cached"] = self._cache.plan(ids)
        return numbers

    def _targets(self, batch: Batch, student: tuple[Tensor, ...]) -> list[Tensor]:
        has_length = student[0].ndim > 2 and sequences_among(named_inputs(self.model, batch.inputs))
        if batch.ids is None or "cached" not in self.planned or has_length or len(student) > 1:
            return self._ask_teachers(batch.inputs)
        return [self._cache.answers(batch.ids, self.planned["cached"], lambda: self._ask_teachers(batch.inputs)[0])]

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
        # Rounding makes a teacher's output depend on its batch, so an exact resume needs the cache itself.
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
