"""Synchronizing the workers' copies of a model, by gradients at every step or by weights periodically."""

import inspect
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from compress.config.distributed import DistributedSettings, SyncSettings
from compress.core.inputs import call
from compress.core.internals import foreach_copy_, remove_ddp_hooks
from compress.core.modules import preserve_state, stored_tensors
from compress.core.state import Cut, is_quantized
from compress.quantization.quantized import quantizers_of
from compress.quantization.quantizers import ActivationQuantizer
from compress.scheduling.scheduler import PolicyScheduler
from compress.tasks.task import Task
from compress.training.averaging import swapped_in
from compress.training.distributed import compressors
from compress.training.distributed.group import ProcessGroup
from compress.training.distributed.hooks import Bucket, Compressed, Exchange, PowerSgd

# Buffers are averaged when they are needed, not broadcast at each step. torch has renamed the argument for that.
_IS_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_LEAVE_BUFFERS: dict[str, Any] = {"forward_sync_buffers" if _IS_RENAMED else "broadcast_buffers": False}


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _unflatten(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    return [piece.view(tensor.shape) for piece, tensor in zip(flat.split([t.numel() for t in like]), like, strict=True)]


class Replica:
    """One worker's copy of a model, and its synchronization with the others."""

    trains_apart = False
    """Whether workers have weights and optimizer states of their own between exchanges."""

    def __init__(
        self, group: ProcessGroup, settings: DistributedSettings, scheduler: PolicyScheduler, task: Task
    ) -> None:
        self.group, self.settings, self.scheduler, self.task = group, settings, scheduler, task
        self.model = scheduler.model
        self.outside_ddp: list[nn.Parameter] = []
        self.traffic = {"steps": 0.0, "bytes_sent": 0.0, "compression_seconds": 0.0, "communication_seconds": 0.0}

    def bind_optimizer(self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler | None) -> None:
        """Take note of the optimizer and the loss scaler. This is called once, before `wrap`."""

    def wrap(self, cuts: Mapping[str, Cut]) -> nn.Module:
        """Return the module to run the forward pass through. Call this again after each structural edit."""
        self.unite()
        return self.model

    def accumulating(self) -> AbstractContextManager[object]:
        """Return the context for gradient accumulation, which surrounds all passes of a step but the last."""
        return nullcontext()

    def _mean(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return _unflatten(self.group.all_reduce(_flatten(tensors)) / self.group.size, tensors) if tensors else []

    def _united(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the tensors that differ between workers, and their common values.

        These are means, except that quantizers' buffers come from rank 0, since a zero point can't be averaged.
        """
        grids = list(quantizers_of(self.model).buffers()) if is_quantized(self.model) else []
        stored = {id(t): t for t in stored_tensors(self.model).values() if t.is_floating_point()}
        for grid in grids:
            stored.pop(id(grid), None)
        own = [t.detach() for t in stored.values() if self.trains_apart or not isinstance(t, nn.Parameter)]
        firsts = _unflatten(self.group.broadcast(_flatten(grids)), grids) if grids else []
        return own + grids, self._mean(own) + firsts

    def unite(self) -> None:
        """Make all workers' models identical, as they must be before a policy acts."""
        live, values = self._united()
        if live:
            foreach_copy_(live, values)

    def consensus(self) -> AbstractContextManager[None]:
        """Return a context in which the model temporarily has the values that `unite` would give it."""
        return swapped_in(*self._united())

    def after_step(self, step: int) -> None:
        self.traffic["steps"] += 1
        activations = quantizers_of(self.model).activations if is_quantized(self.model) else ()
        tracked = [each for each in activations if isinstance(each, ActivationQuantizer) and each.tracking]
        for quantizer, bounds in zip(tracked, self._mean([each.bounds for each in tracked]), strict=True):
            quantizer.set_range(*bounds)

    def after_backward(self) -> None:
        own = [parameter for policy in self.scheduler.active for parameter in policy.own_parameters()]
        if gradients := [parameter.grad for parameter in (*own, *self.outside_ddp) if parameter.grad is not None]:
            foreach_copy_(gradients, self._mean(gradients))

    def state_dict(self) -> dict[str, Any]:
        return {"figures": self.traffic}

    def load_state_dict(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Restore from the states of all earlier workers, whose number may differ from the present one."""
        self.traffic.update(states[0].get("figures", {}))


class AveragingReplica(Replica):
    """Averages the workers' gradients at every step, with DDP."""

    ddp: DistributedDataParallel | None = None
    _rehearsing, _last_sent = False, (0.0, 0.0)

    def bind_optimizer(self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler | None) -> None:
        self.exchange = self._exchange(optimizer, scaler)

    def _exchange(self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler | None) -> Exchange:
        settings, group, traffic = self.settings.compression, self.group, self.traffic
        if settings is None:
            return Exchange(group, traffic)
        if settings.name in ("fp16", "bf16"):
            return Exchange(group, traffic, settings.name)
        if settings.name == "powersgd":
            return PowerSgd(group, traffic, settings.rank)
        warmup, clip = self.scheduler.timeline.steps(settings.warmup), settings.clip
        momentum = _take_over_momentum(optimizer) if settings.name == "dgc" else 0.0
        top_k = compressors.TopK(settings.ratio, warmup, momentum, clip and clip * math.sqrt(group.size))
        compressor = {
            "randomk": compressors.RandomK(settings.ratio, warmup, settings.feedback),
            "sign": compressors.Sign(),
            "qsgd": compressors.Qsgd(settings.levels, group.rank),
        }.get(settings.name, top_k)
        return Compressed(group, traffic, compressor, self.scheduler, scaler)

    def wrap(self, cuts: Mapping[str, Cut]) -> nn.Module:
        self.exchange.cut(cuts)
        model = super().wrap(cuts)
        if self.ddp:
            remove_ddp_hooks(self.ddp)
        # DDP waits for a gradient of every parameter that it knows, so those that the task's loss doesn't reach are
        # hidden from it. So are scalars, such as a quantizer's scale, on which torch's PowerSGD fails.
        scalars = [parameter for parameter in model.parameters() if parameter.requires_grad and not parameter.ndim]
        self.outside_ddp = [*scalars, *(parameter for parameter in self._rehearse(model) if parameter.ndim)]
        for parameter in self.outside_ddp:
            parameter.requires_grad_(False)
        self.ddp = DistributedDataParallel(model, process_group=self.group.tensors, **_LEAVE_BUFFERS)
        for parameter in self.outside_ddp:
            parameter.requires_grad_(True)
        self.ddp.register_comm_hook(self, AveragingReplica.send)
        # DDP rebuilds its buckets after its first pass. Doing that now gives a resumed run the same buckets, and so the
        # same selected gradients, as an uninterrupted one.
        self._rehearse(self.ddp)
        return self.ddp

    def _rehearse(self, model: nn.Module) -> list[nn.Parameter]:
        """Run a forward and backward pass that changes and sends nothing. Return the parameters without a gradient."""
        self._rehearsing, task = True, self.task
        with preserve_state(self.model, training=True):
            batch = next(task.load("train", [(torch.arange(2) % task.size_of("train"), None)]))
            task.loss(call(model, batch.inputs), batch.targets).backward()
        unused = [p for p in self.model.parameters() if p.requires_grad and p.grad is None]
        self.model.zero_grad()
        self._rehearsing = False
        return unused

    def send(self, bucket: Bucket) -> Future[Tensor]:
        if self._rehearsing:
            untouched: Future[Tensor] = Future()
            untouched.set_result(bucket.buffer())
            return untouched
        future = self.exchange.send(bucket, self.scheduler.steps_done)
        self._last_sent = (time.perf_counter(), self.traffic["compression_seconds"])
        return future

    def accumulating(self) -> AbstractContextManager[object]:
        assert self.ddp
        return self.ddp.no_sync()

    def after_backward(self) -> None:
        # Communication is what the backward pass had to wait for after its last bucket had left.
        sent_at, coding_before = self._last_sent
        waited = time.perf_counter() - sent_at - (self.traffic["compression_seconds"] - coding_before)
        self.traffic["communication_seconds"] += max(waited, 0)
        super().after_backward()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"exchange": self.exchange.state_dict()}

    def load_state_dict(self, states: Sequence[Mapping[str, Any]]) -> None:
        super().load_state_dict(states)
        if states[0]:
            self.exchange.load_state_dict([state["exchange"] for state in states])


def _take_over_momentum(optimizer: torch.optim.Optimizer) -> float:
    """Turn off the optimizer's momentum and return it, for DGC to apply instead.

    Weight decay no longer passes through the momentum, so it is divided by 1 - momentum.
    """
    momentum: float = optimizer.defaults["momentum"]
    for group in optimizer.param_groups:
        group.update(momentum=0, weight_decay=group["weight_decay"] / (1 - momentum))
    return momentum


def exchange_weights(rule: SyncSettings, weights: Tensor, centre: Tensor, group: ProcessGroup) -> None:
    """Synchronize the flat `weights` and `centre` in place, by EASGD, Downpour or plain averaging."""
    if rule.name == "easgd":
        # "Deep learning with Elastic Averaging SGD" (Zhang 2015)
        pull = (weights - centre) * (rule.elasticity / group.size)
        weights -= pull
        centre += group.all_reduce(pull)
    elif rule.name == "downpour":
        # "Large Scale Distributed Deep Networks" (Dean 2012)
        centre += group.all_reduce(weights - centre) / (group.size if rule.averaged else 1)
        weights.copy_(centre)
    else:
        weights.copy_(group.all_reduce(weights) / group.size)


class PeriodicReplica(Replica):
    """Lets each worker train on its own, and exchanges the weights every `sync.period`."""

    trains_apart = True

    def wrap(self, cuts: Mapping[str, Cut]) -> nn.Module:
        self.weights = [parameter.detach() for parameter in self.model.parameters()]
        self.period = self.scheduler.timeline.interval(self.settings.sync.period)
        return super().wrap(cuts)

    def unite(self) -> None:
        super().unite()
        self._take_first_masks()
        self.centre = _flatten(self.weights)

    @contextmanager
    def consensus(self) -> Iterator[None]:
        own = {name: mask.clone() for name, mask in self.scheduler.masks.items()}
        with super().consensus():
            self._take_first_masks()
            yield
        self.scheduler.masks.assign(own)

    def _take_first_masks(self) -> None:
        """Give every worker rank 0's masks. A policy that masks between its updates sees only one worker's weights."""
        masks = self.scheduler.masks
        masks.assign({name: self.group.broadcast(mask) for name, mask in masks.items()})
        masks.apply()

    def after_step(self, step: int) -> None:
        if (step + 1) % self.period == 0:
            started, flat = time.perf_counter(), _flatten(self.weights)
            exchange_weights(self.settings.sync, flat, self.centre, self.group)
            foreach_copy_(self.weights, _unflatten(flat, self.weights))
            self.scheduler.masks.apply()
            self.traffic["communication_seconds"] += time.perf_counter() - started
            self.traffic["bytes_sent"] += self.group.bytes_to_all_reduce(flat.nbytes)
        super().after_step(step)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"centre": self.centre.cpu()}

    def load_state_dict(self, states: Sequence[Mapping[str, Any]]) -> None:
        self.centre = _flatten(self.weights)
        if len(states) == self.group.size:
            super().load_state_dict(states)
            self.centre.copy_(states[0]["centre"])


def replicate(group: ProcessGroup, scheduler: PolicyScheduler, task: Task) -> Replica:
    assert group.settings
    kind = AveragingReplica if group.settings.sync.name == "average" else PeriodicReplica
    return kind(group, group.settings, scheduler, task)
