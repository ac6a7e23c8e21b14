"""Building the policies of a schedule. Each is passed only the objects that it uses."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from compress.answers.evaluation import Evaluation
from compress.config.schedule import PolicySpec, Schedule
from compress.config.times import Timeline, Window
from compress.core.policy import Policy
from compress.core.samples import Samples
from compress.core.state import is_quantized
from compress.distillation.policy import Distillation, Teachers
from compress.epoch_policies.fake_quantize import FakeQuantization
from compress.epoch_policies.learning_rate import RatePolicy
from compress.epoch_policies.mask import Masker
from compress.epoch_policies.penalize import Penalty
from compress.epoch_policies.shrink import Shrinker
from compress.errors import InputError, under
from compress.pruning.blocks import BlockRemover
from compress.pruning.channel_pruner import ChannelPruner
from compress.pruning.one_shot import OneShotPruner
from compress.pruning.regularizer import Regularizer
from compress.pruning.thinning import Thinner
from compress.pruning.weight_pruner import WeightPruner
from compress.quantization.ptq import PostTrainingQuantization
from compress.quantization.qat import QuantizationAwareTraining
from compress.scheduling.scheduler import PolicyScheduler


@dataclass
class PolicyFactory:
    samples: Samples
    timeline: Timeline = field(default_factory=lambda: Timeline(0, 1))
    seed: int = 0
    target: str = "portable"
    teachers: Teachers = field(default_factory=Teachers)
    compare_with: Callable[[nn.Module], Evaluation] | None = None
    """Takes a reference model, and returns an evaluation that compares others with it on the validation split."""
    _memories: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The state that `mask` policies of the same name share, by that name."""

    def scheduler(self, schedule: Schedule | None, starts_pruned: bool = True) -> PolicyScheduler:
        policies: list[Policy] = []
        schedule = schedule or Schedule(policies=[])
        try:
            for index, window in enumerate(schedule.windows(self.timeline, starts_pruned)):
                with under("policies", index, schedule.policies[index].kind):
                    policies.append(self.build(schedule.policies[index], window))
        except InputError:
            if policies and isinstance(policies[0], BlockRemover):
                policies[0].undo()
            raise
        return PolicyScheduler(policies, self.samples, self.timeline)

    def build(self, spec: PolicySpec, window: Window) -> Policy:
        settings, samples, model = spec.settings, self.samples, self.samples.model
        if is_quantized(model) and (spec.quantize or spec.bypass or spec.changes_widths):
            raise InputError("the model is quantized already. Start from its float version, and quantize last.")
        match spec.kind:
            case "prune":
                pruner = (
                    ChannelPruner
                    if settings.removes_channels
                    else OneShotPruner
                    if settings.reconstructs
                    else WeightPruner
                )
                return pruner(settings, window, model, samples, self.seed)
            case "thin":
                return Thinner(window, model, samples)
            case "bypass":
                return BlockRemover(settings, window, model, samples)
            case "regularize":
                return Regularizer(settings, window, model)
            case "distill":
                return Distillation(settings, window, model, samples, self.seed, self.teachers)
            case "quantize" if spec.is_ptq:
                return PostTrainingQuantization(settings, window, model, samples, self.target, self.compare_with)
            case "quantize":
                return QuantizationAwareTraining(settings, window, model, samples, self.target, self.timeline)
            case "mask":
                memory = self._memories.setdefault(settings.name, {}) if settings.name else {}
                return Masker(settings, window, samples, self.seed, memory)
            case "penalize":
                return Penalty(settings, window, model, samples)
            case "shrink":
                return Shrinker(settings, window, model, samples)
            case "fake_quantize":
                return FakeQuantization(settings, window, model, self.target)
            case "learning_rate":
                return RatePolicy(settings, window, model)
        raise NotImplementedError(spec.kind)
