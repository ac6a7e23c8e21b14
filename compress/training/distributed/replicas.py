"""Keeping the workers' copies of a model together: by gradients at every step, or by weights now and then."""

import inspect
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from compress.config.distributed import CompressionSettings, DistributedSettings, SyncSettings
from compress.core.internals import foreach_copy_, remove_ddp_hooks
from compress.core.modules import preserve_state, stored_tensors
from compress.core.state import Cut, is_quantized
from compress.errors import InputError
from compress.quantization.quantized import quantizers_of
from compress.training.averaging import swapped_in
from compress.training.distributed import compressors
from compress.training.distributed.hooks import Bucket, Compressed, Exchange, PowerSgd
from compress.training.process_group import ProcessGroup, Replica
from compress.training.stepper import Stepper

# Buffers are averaged when they are needed, not broadcast at each step. torch has renamed the argument for that.
_IS_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_LEAVE_BUFFERS: dict[str, Any] = {"forward_sync_buffers" if _IS_RENAMED else "broadcast_buffers": False}


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _unflatten(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    return [piece.view(tensor.shape) for piece, tensor in zip(flat.split([t.numel() for t in like]), like, strict=True)]


class _Distributed(Replica):
    def __init__(self, group: ProcessGroup, handle: Any, settings: DistributedSettings, stepper: Stepper) -> None:
        if stepper.settings.cuda_graph:
            raise InputError("can't be used with several workers.", ("cuda_graph",))
        self.group, self.handle, self.settings, self.stepper, self.model = (
            group,
            handle,
            settings,
            stepper,
            stepper.model,
        )
        self.outside_ddp: list[nn.Parameter] = []
        self.figures = {"steps": 0.0, "bytes_sent": 0.0, "compression_seconds": 0.0, "communication_seconds": 0.0}

    def _mean(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return _unflatten(self.group.all_reduce(_flatten(tensors)) / self.group.size, tensors) if tensors else []

    def _united(self) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors that differ between workers, and their common values. A zero point can't be averaged."""
        grids = list(quantizers_of(self.model).buffers()) if is_quantized(self.model) else []
        stored = {
            id(t): t
            for t in stored_tensors(self.model).values()
            if t.is_floating_point() and all(t is not g for g in grids)
        }
        own = [t.detach() for t in stored.values() if self.trains_apart or not isinstance(t, nn.Parameter)]
        return [*own, *grids], [
            *self._mean(own),
            *(_unflatten(self.group.broadcast(_flatten(grids)), grids) if grids else ()),
        ]

    def unite(self) -> None:
        live, values = self._united()
        if live:
            foreach_copy_(live, values)

    @contextmanager
    def consensus(self) -> Iterator[None]:
        with swapped_in(*self._united()):
            yield

    def after_step(self) -> None:
        self.figures["steps"] += 1
        if is_quantized(self.model) and (tracked := [q for q in quantizers_of(self.model).activations if q.tracking]):
            for quantizer, bounds in zip(tracked, self._mean([q.bounds for q in tracked]), strict=True):
                quantizer.cover(*bounds)

    def after_backward(self) -> None:
        own = [parameter for policy in self.stepper.scheduler.active for parameter in policy.own_parameters()]
        if gradients := [parameter.grad for parameter in (*own, *self.outside_ddp) if parameter.grad is not None]:
            foreach_copy_(gradients, self._mean(gradients))

    def traffic(self) -> dict[str, float]:
        return dict(self.figures)


class AveragingReplica(_Distributed):
    def __init__(self, group: ProcessGroup, handle: Any, settings: DistributedSettings, stepper: Stepper) -> None:
        super().__init__(group, handle, settings, stepper)
        self.exchange = self._exchange(settings.compression)
        self.ddp: DistributedDataParallel | None = None
        self._rehearsing, self._last_sent = False, (0.0, 0.0)

    def _exchange(self, settings: CompressionSettings | None) -> Exchange:
        if settings is None:
            return Exchange(self.handle)
        if settings.name in ("fp16", "bf16"):
            return Exchange(self.handle, getattr(default_hooks, f"{settings.name}_compress_hook"), 2)
        if settings.name == "powersgd":
            return PowerSgd(self.handle, settings.rank, self.stepper.task.device)
        warmup, clip = self.stepper.scheduler.timeline.steps(settings.warmup), settings.clip
        momentum = self._take_over_momentum() if settings.name == "dgc" else 0.0
        compressor: compressors.Compressor = {
            "randomk": compressors.RandomK(settings.ratio, warmup),
            "sign": compressors.Sign(),
            "qsgd": compressors.Qsgd(settings.levels, self.group.rank),
        }.get(settings.name) or compressors.TopK(
            settings.ratio, warmup, momentum, clip and clip * math.sqrt(self.group.size)
        )
        scaler, one = self.stepper.scaler, torch.ones((), device=self.stepper.task.device)
        return Compressed(self.handle, compressor, self.model, (lambda: scaler.scale(one)) if scaler else None)

    def _take_over_momentum(self) -> float:
        """Momentum must act once. Weight decay would have passed through it, so it is raised to match."""
        momentum: float = self.stepper.optimizer.defaults["momentum"]
        for group in self.stepper.optimizer.param_groups:
            group.update(momentum=0, weight_decay=group["weight_decay"] / (1 - momentum))
        return momentum

    def wrap(self, model: nn.Module) -> nn.Module:
        self.unite()
        if self.ddp:
            remove_ddp_hooks(self.ddp)
        # DDP waits for every parameter that it knows, so it is not told of those that the task's loss doesn't reach.
        # Nor of single numbers, such as a quantizer's scale, on which torch's PowerSGD fails.
        scalars = [parameter for parameter in model.parameters() if parameter.requires_grad and not parameter.ndim]
        self.outside_ddp = [*scalars, *(parameter for parameter in self._rehearse(model) if parameter.ndim)]
        for parameter in self.outside_ddp:
            parameter.requires_grad_(False)
        self.ddp = DistributedDataParallel(model, process_group=self.handle, **_LEAVE_BUFFERS)
        for parameter in self.outside_ddp:
            parameter.requires_grad_(True)
        self.ddp.register_comm_hook(self, _send)
        # DDP rebuilds its buckets after its first pass. Taking that now makes a resumed run select as an unbroken one.
        self._rehearse(self.ddp)
        return self.ddp

    def _rehearse(self, model: nn.Module) -> list[nn.Parameter]:
        """A pass that changes and sends nothing. Returns the parameters that got no gradient."""
        self._rehearsing, task = True, self.stepper.task
        with preserve_state(self.model, training=True):
            batch = next(task.load("train", [(torch.arange(2) % task.size_of("train"), None)]))
            task.loss(model(batch.inputs), batch.targets).backward()
        unused = [
            parameter for parameter in self.model.parameters() if parameter.requires_grad and parameter.grad is None
        ]
        self.model.zero_grad()
        self._rehearsing = False
        return unused

    def send(self, bucket: Bucket) -> Future[Tensor]:
        if self._rehearsing:
            untouched: Future[Tensor] = Future()
            untouched.set_result(bucket.buffer())
            return untouched
        self.exchange.step = self.stepper.scheduler.steps_done
        future = self.exchange.send(bucket)
        self._last_sent = (time.perf_counter(), self.exchange.coding_seconds)
        return future

    def accumulating(self) -> AbstractContextManager[object]:
        assert self.ddp
        return self.ddp.no_sync()

    def after_backward(self) -> None:
        # Communication is what the backward pass had to wait for after its last bucket had left.
        waited = time.perf_counter() - self._last_sent[0] - (self.exchange.coding_seconds - self._last_sent[1])
        self.figures["communication_seconds"] += max(waited, 0)
        self.figures.update(bytes_sent=self.exchange.bytes_sent, compression_seconds=self.exchange.coding_seconds)
        super().after_backward()

    def cut(self, cuts: Mapping[str, Cut]) -> None:
        self.exchange.cut(cuts)

    def state_dict(self) -> dict[str, Any]:
        return {"figures": self.figures, "exchange": self.exchange.state_dict()}

    def load_state_dict(self, states: Sequence[Mapping[str, Any]]) -> None:
        if states[0]:
            self.figures = dict(states[0]["figures"])
            self.exchange.bytes_sent, self.exchange.coding_seconds = (
                self.figures["bytes_sent"],
                self.figures["compression_seconds"],
            )
            self.exchange.load_state_dict([state["exchange"] for state in states])


def _send(replica: AveragingReplica, bucket: Bucket) -> Future[Tensor]:
    return replica.send(bucket)


def exchange_weights(rule: SyncSettings, weights: Tensor, centre: Tensor, group: ProcessGroup) -> None:
    """In place, on flat tensors."""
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


class PeriodicReplica(_Distributed):
    trains_apart = True

    def wrap(self, model: nn.Module) -> nn.Module:
        self.weights = [parameter.detach() for parameter in model.parameters()]
        self.period = self.stepper.scheduler.timeline.interval(self.settings.sync.period)
        self.unite()
        return model

    def unite(self) -> None:
        super().unite()
        self.centre = _flatten(self.weights)

    def after_step(self) -> None:
        if self.stepper.scheduler.steps_done % self.period == 0:
            started, flat = time.perf_counter(), _flatten(self.weights)
            exchange_weights(self.settings.sync, flat, self.centre, self.group)
            foreach_copy_(self.weights, _unflatten(flat, self.weights))
            self.stepper.scheduler.masks.apply()
            self.figures["communication_seconds"] += time.perf_counter() - started
            self.figures["bytes_sent"] += 2 * (self.group.size - 1) / self.group.size * flat.nbytes
        super().after_step()

    def state_dict(self) -> dict[str, Any]:
        return {"figures": self.figures, "centre": self.centre.cpu()}

    def load_state_dict(self, states: Sequence[Mapping[str, Any]]) -> None:
        self.centre = _flatten(self.weights)
        if len(states) == self.group.size:
            self.figures = dict(states[0]["figures"])
            self.centre.copy_(states[0]["centre"])
