"""Distiller's CompressionScheduler, for training loops that were written for it."""

import copy
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from compress.config.schedule import PolicySpec
from compress.config.sources import RecipeSource
from compress.config.times import Timeline, Window
from compress.core.internals import replace_children
from compress.core.modules import unwrap
from compress.core.samples import Samples
from compress.core.state import QUANTIZERS, is_quantized, state_of
from compress.distiller.arguments import without_module
from compress.distiller.checkpoints import masks_for
from compress.distiller.knowledge import KnowledgeDistillationPolicy
from compress.distiller.schedules import load_schedule
from compress.epoch_policies.learning_rate import RatePolicy
from compress.epoch_policies.mask import Masker
from compress.epoch_policies.penalize import Penalty
from compress.epoch_policies.policy import EpochPolicy
from compress.errors import InputError, under
from compress.graph.rewritten import Rewritten
from compress.quantization.quantized import quantizers_of
from compress.scheduling import structure
from compress.scheduling.policies import PolicyFactory

log = logging.getLogger(__name__)
_ENDLESS = Timeline(10**9, 1)
Kind = TypeVar("Kind")


class LossComponent(NamedTuple):
    name: str
    value: Tensor


class PolicyLoss(NamedTuple):
    overall_loss: Tensor
    loss_components: list[LossComponent]


class ParameterMasker(NamedTuple):
    mask: Tensor | None


class _Maskers(dict[str, ParameterMasker]):
    def __missing__(self, name: str) -> ParameterMasker:
        """Look the name up again, ignoring DataParallel's `module`."""
        return {without_module(key): masker for key, masker in self.items()}[without_module(name)]


def _without_wrappers(model: nn.Module) -> nn.Module:
    """Return the unwrapped model or, if a child is in DataParallel, an unwrapped view that shares all its layers."""
    model = unwrap(model)
    if all(unwrap(child) is child for child in model.children()):
        return model
    state = state_of(model)
    view = copy.copy(model)
    modules = model.named_modules(remove_duplicate=False)
    replace_children(view, {name: unwrap(child) for name, child in modules if name and "." not in name})
    state.model = state.masks.model = view
    return view


class CompressionScheduler:
    """Runs compression policies from Distiller's callbacks, such as `on_epoch_begin`.

    It learns the number of epochs and their length only from those calls.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, self._factory = model, PolicyFactory(Samples(_without_wrappers(model)), _ENDLESS)
        self._core = self._factory.scheduler(None)
        self._timed: list[tuple[EpochPolicy | KnowledgeDistillationPolicy, Sequence[int]]] = []
        self._post_training: list[PolicySpec] = []

    def _add(self, entry: PolicySpec, optimizer: Optimizer | None) -> None:
        if entry.is_ptq:
            log.warning("This schedule quantizes after training: call the scheduler's quantize(batches) to do it.")
            self._post_training.append(entry)
            return
        if not entry.counts_epochs:
            raise InputError("this is not a Distiller policy. Run the schedule with compress.Scheduler.")
        if optimizer is None and (entry.learning_rate or entry.fake_quantize):
            raise InputError("this acts on the optimizer. Pass yours to file_config.")
        if (entry.shrink or entry.fake_quantize) and isinstance(self.model, nn.parallel.DistributedDataParallel):
            raise InputError("this changes the parameters, which your DDP wrapper can't follow. Use a recipe.")
        if entry.fake_quantize and self._splits_batches():
            raise InputError("DataParallel can't copy a quantized layer to several GPUs. Use one, or a recipe.")
        policy = self._factory.build(entry, entry.window(_ENDLESS))
        assert isinstance(policy, EpochPolicy)
        self._timed.append((policy, policy.window.epochs))
        self._core.add(policy)
        if entry.fake_quantize and not is_quantized(inner := unwrap(self.model)):
            # The quantizers were added to the view. The model needs them too, for saving and for train()/eval().
            inner.add_module(QUANTIZERS, quantizers_of(self._core.model).train(inner.training))

    def _splits_batches(self) -> bool:
        return any(isinstance(part, nn.DataParallel) and len(part.device_ids) > 1 for part in self.model.modules())

    def add_policy(
        self,
        policy: KnowledgeDistillationPolicy,
        epochs: Iterable[int] | None = None,
        starting_epoch: int | None = None,
        ending_epoch: int | None = None,
        frequency: int = 1,
    ) -> None:
        if not isinstance(policy, KnowledgeDistillationPolicy):
            raise InputError("add_policy takes a KnowledgeDistillationPolicy. Write other policies in the schedule.")
        if epochs is not None:
            self._timed.append((policy, list(epochs)))
        elif starting_epoch is None or ending_epoch is None or not 0 <= starting_epoch < ending_epoch or frequency < 1:
            raise InputError("give epochs, or 0 <= starting_epoch < ending_epoch and a frequency of at least 1.")
        else:
            self._timed.append((policy, range(starting_epoch, ending_epoch, frequency)))

    def _active(self, epoch: int, optimizer: Optimizer | None) -> list[EpochPolicy]:
        if optimizer is not None:
            self._core.optimizer = optimizer
        active = [policy for policy, epochs in self._timed if epoch in epochs and isinstance(policy, EpochPolicy)]
        self._core.active = list(active)
        return active

    def on_epoch_begin(self, epoch: int, optimizer: Optimizer | None = None, **kwargs: Any) -> None:
        for lesson, epochs in self._timed:
            if isinstance(lesson, KnowledgeDistillationPolicy):
                lesson.active = epoch in epochs
        for policy in self._active(epoch, optimizer):
            policy.begin_epoch(epoch)

    def on_minibatch_begin(
        self, epoch: int, minibatch_id: int, minibatches_per_epoch: int, optimizer: Optimizer | None = None
    ) -> None:
        for policy in self._active(epoch, optimizer):
            if policy.needs_gradients and self._core.optimizer is None:
                raise InputError("double copies and masked gradients need your optimizer. Pass it to file_config.")
            policy.begin_batch(epoch, minibatch_id, int(minibatches_per_epoch))
        if any(isinstance(policy, Masker) for policy in self._core.active):
            self._core.masks.apply()  # the loop may have changed the weights since its last step
        if Rewritten.of(self._core.model) and self._core.model is not unwrap(self.model):
            raise InputError(
                "thinning had to rewrite `forward`, which DataParallel inside the model prevents. Remove it."
            )

    def before_backward_pass(
        self,
        epoch: int,
        minibatch_id: int,
        minibatches_per_epoch: int,
        loss: Tensor,
        optimizer: Optimizer | None = None,
        return_loss_components: bool = False,
    ) -> Any:
        components = []
        for policy, epochs in self._timed:
            if epoch in epochs and isinstance(policy, Penalty):
                components.append(LossComponent(f"{policy.settings.name}_loss", policy.penalty()))
                loss = loss + components[-1].value
            elif epoch in epochs and isinstance(policy, KnowledgeDistillationPolicy):
                loss, divergence = policy.blend(loss)
                components.append(LossComponent("Distill Loss", divergence))
        return PolicyLoss(loss, components) if return_loss_components else loss

    def before_parameter_optimization(
        self, epoch: int, minibatch_id: int, minibatches_per_epoch: int, optimizer: Optimizer | None = None
    ) -> None:
        self._active(epoch, optimizer)
        self._core.before_optimizer()

    def on_minibatch_end(
        self, epoch: int, minibatch_id: int, minibatches_per_epoch: int, optimizer: Optimizer | None = None
    ) -> None:
        self._core.masks.apply()
        for policy in self._active(epoch, optimizer):
            policy.end_batch(epoch)

    def on_epoch_end(self, epoch: int, optimizer: Optimizer | None = None, **kwargs: Any) -> None:
        for policy in self._active(epoch, optimizer):
            policy.end_epoch(epoch)
        metrics = kwargs.get("metrics") or {}
        self._core.observe(metrics.get("min"), metrics.get("max"))

    def _of_kind(self, kind: type[Kind]) -> list[Kind]:
        return [policy for policy in self._core.policies if isinstance(policy, kind)]

    def mask_all_weights(self) -> None:
        self._core.masks.apply()
        for masker in self._of_kind(Masker):
            masker.apply_passing()

    @property
    def zeros_mask_dict(self) -> Mapping[str, ParameterMasker]:
        masks = dict(self._core.masks.items())
        for masker in self._of_kind(Masker):
            masks |= {name: mask.float() * masker.gains.get(name, 1.0) for name, mask in masker.passing.items()}
        by_identity = {id(tensor): masks.get(name) for name, tensor in self._core.model.named_parameters()}
        return _Maskers({name: ParameterMasker(by_identity[id(p)]) for name, p in self.model.named_parameters()})

    def quantize(self, batches: Iterable[Any]) -> nn.Module:
        """Run the schedule's post-training quantizer. It takes a list or a DataLoader, and returns the model to use."""
        if not self._post_training:
            raise InputError("the schedule has no PostTrainLinearQuantizer.")
        self._core.samples.data = lambda: batches
        for entry in self._post_training:
            self._factory.build(entry, Window()).finish()
        return self._core.model

    def state_dict(self) -> dict[str, Any]:
        masks = {name: None if mask is None else mask.clone() for name, (mask,) in self.zeros_mask_dict.items()}
        return {"masks_dict": masks, "nncompress": self._core.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any], normalize_dataparallel_keys: bool = True) -> None:
        """Restore the scheduler's state. It repeats any thinning, so load the model and the optimizer afterwards."""
        if "masks_dict" not in state:
            raise InputError("this is not a scheduler's state: it has no masks_dict.")
        own = state.get("nncompress")
        if own and self._core.policies:
            self._core.load_state_dict(own)
            return
        if own:
            structure.restore(self._core.model, own["structure"], self._core.samples.example)
        self._core.masks.replace(masks_for(self._core.model, state["masks_dict"], strict=True))


def file_config(
    model: nn.Module,
    optimizer: Optimizer | None,
    filename: RecipeSource,
    scheduler: CompressionScheduler | None = None,
    resumed_epoch: int | None = None,
) -> CompressionScheduler:
    """Add a schedule's policies to `scheduler`, or to a new one, and return it.

    With `resumed_epoch`, the learning rate is set to its value after that epoch.
    """
    schedule, document = load_schedule(filename if isinstance(filename, Mapping) else Path(filename))
    scheduler = scheduler or CompressionScheduler(model)
    with document.locating(), under("schedule"):
        schedule.windows(_ENDLESS, starts_pruned=True)
        for index, entry in enumerate(schedule.policies):
            with under("policies", index, entry.kind):
                scheduler._add(entry, optimizer)
    if optimizer is not None:
        scheduler._core.optimizer = optimizer
    if resumed_epoch is not None:
        for policy in scheduler._of_kind(RatePolicy):
            policy.catch_up(resumed_epoch + 1)
    return scheduler


def dict_config(
    model: nn.Module,
    optimizer: Optimizer | None,
    sched_dict: Mapping[str, Any],
    scheduler: CompressionScheduler | None = None,
    resumed_epoch: int | None = None,
) -> CompressionScheduler:
    return file_config(model, optimizer, sched_dict, scheduler, resumed_epoch)
