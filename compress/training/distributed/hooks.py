"""DDP communication hooks. Each bucket is sent while the backward pass computes the next."""

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.futures import Future

from compress.core.internals import foreach_mul_
from compress.core.state import Cut
from compress.scheduling.scheduler import PolicyScheduler
from compress.training.distributed.compressors import BLOCK, Compressor, TopK
from compress.training.distributed.group import ProcessGroup

if TYPE_CHECKING:
    Bucket = Any  # torch's stubs lack the class
else:
    Bucket = dist.GradBucket


class Exchange:
    """Exchanges gradients with one of torch's own hooks.

    Exchanges add to `traffic` the bytes that this worker sends, and any time that they spend on compression.
    """

    def __init__(self, group: ProcessGroup, traffic: dict[str, float], half: str | None = None) -> None:
        self.group, self.traffic, self.half = group, traffic, half

    def _count(self, values: int) -> None:
        self.traffic["bytes_sent"] += self.group.bytes_to_all_reduce(values * (2 if self.half else 4))

    def send(self, bucket: Bucket, step: int) -> Future[Tensor]:
        self._count(len(bucket.buffer()))
        hook = getattr(default_hooks, f"{self.half}_compress_hook" if self.half else "allreduce_hook")
        future: Future[Tensor] = hook(self.group.tensors, bucket)
        return future

    def cut(self, cuts: Mapping[str, Cut]) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, states: Sequence[Mapping[str, Any]]) -> None:
        pass


class PowerSgd(Exchange):
    _SAVED = ("error_dict", "p_memory_dict", "q_memory_dict")

    def __init__(self, group: ProcessGroup, traffic: dict[str, float], rank: int) -> None:
        super().__init__(group, traffic)
        self.rank = rank

    def cut(self, cuts: Mapping[str, Cut]) -> None:
        """Reset the state after a structural edit, since torch keeps it by bucket."""
        self.state = powerSGD_hook.PowerSGDState(self.group.tensors, self.rank, start_powerSGD_iter=2)

    def send(self, bucket: Bucket, step: int) -> Future[Tensor]:
        before, is_plain = self.state.total_numel_after_compression, self.state.iter < self.state.start_powerSGD_iter
        future = powerSGD_hook.powerSGD_hook(self.state, bucket)
        if self.group.device.type == "cpu":
            future.wait()  # gloo's callbacks would otherwise start two buckets' collectives in any order
        self._count(len(bucket.buffer()) if is_plain else self.state.total_numel_after_compression - before)
        return future

    def state_dict(self) -> dict[str, Any]:
        return {"iter": self.state.iter} | {
            key: {i: t.cpu() for i, t in getattr(self.state, key).items()} for key in self._SAVED
        }

    def load_state_dict(self, states: Sequence[Mapping[str, Any]]) -> None:
        if len(states) == self.group.size:
            own = states[self.group.rank]
            self.state.iter = own["iter"]
            for key in self._SAVED:
                setattr(self.state, key, {index: tensor.to(self.group.device) for index, tensor in own[key].items()})


class Compressed(Exchange):
    """Exchanges gradients through a `Compressor`, with an all-gather of its messages.

    Residuals are flat like their bucket, but are also indexed by parameter name, since buckets and shapes change.
    """

    def __init__(
        self,
        group: ProcessGroup,
        traffic: dict[str, float],
        compressor: Compressor,
        scheduler: PolicyScheduler,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        super().__init__(group, traffic)
        self.compressor, self.scheduler, self.model, self.scaler = compressor, scheduler, scheduler.model, scaler
        self.residuals: dict[str, list[Tensor]] = {}
        self._flat: dict[int, tuple[list[int], list[Tensor]]] = {}

    def _residuals_of(self, bucket: Bucket) -> list[Tensor]:
        parameters = bucket.parameters()
        layout = list(map(id, parameters))
        if self._flat.get(bucket.index(), (None,))[0] != layout:
            names, buffer = {id(p): name for name, p in self.model.named_parameters()}, bucket.buffer()
            flats = [
                buffer.new_zeros(len(buffer) + -len(buffer) % BLOCK) for _ in range(self.compressor.residual_count)
            ]
            start = 0
            for parameter in parameters:
                views = [flat.as_strided(parameter.shape, parameter.stride(), start) for flat in flats]
                for view, earlier in zip(views, self.residuals.get(names[id(parameter)], ()), strict=False):
                    view.copy_(earlier)
                self.residuals[names[id(parameter)]], start = views, start + parameter.numel()
            self._flat = {index: entry for index, entry in self._flat.items() if not set(entry[0]) & set(layout)}
            self._flat[bucket.index()] = (layout, flats)
        return self._flat[bucket.index()][1]

    def _drop_pruned(self, bucket: Bucket, flats: list[Tensor]) -> None:
        """Zero the gradients and residuals of pruned weights.

        A pruned weight never moves, so its gradient persists and would crowd the others out of the top k.
        """
        masks = {id(self.model.get_parameter(name)): mask for name, mask in self.scheduler.masks.items()}
        if any(policy.needs_gradients for policy in self.scheduler.active):
            return  # The policy may need those gradients to score or regrow pruned weights.
        start = 0
        for parameter in bucket.parameters():
            if (mask := masks.get(id(parameter))) is not None:
                views = [flat.as_strided(parameter.shape, parameter.stride(), start) for flat in flats]
                foreach_mul_(views, [mask] * len(views))
            start += parameter.numel()

    def send(self, bucket: Bucket, step: int) -> Future[Tensor]:
        gradient: Tensor = bucket.buffer()
        started = time.perf_counter()
        scale = self.scaler.scale(gradient.new_ones(())) if self.scaler else None
        if scale is not None:
            # Residuals are kept unscaled and finite. An overflow travels as a NaN, so that all workers skip the step.
            is_finite = gradient.isfinite().all()
            gradient.div_(scale).masked_fill_(~is_finite, 0)
        residuals = self._residuals_of(bucket)
        if isinstance(self.compressor, TopK):
            self._drop_pruned(bucket, [gradient, *residuals])
        message = self.compressor.encode(gradient, residuals, step)
        if scale is not None:
            message = torch.cat([message, torch.where(is_finite, 0.0, torch.nan)[None].view(message.dtype)])
        messages = message.new_empty(self.group.size, len(message))
        work = dist.all_gather(list(messages), message, self.group.tensors, async_op=True)
        self.traffic["bytes_sent"] += (self.group.size - 1) * message.nbytes
        self.traffic["compression_seconds"] += time.perf_counter() - started

        def decode(done: Future[Any]) -> Tensor:
            done.value()  # raises if the exchange failed
            started, payload = time.perf_counter(), len(message) - (0 if scale is None else 4 // message.itemsize)
            self.compressor.decode(messages[:, :payload], gradient, step)
            if scale is not None:
                gradient.mul_(scale + messages[:, payload:].contiguous().view(torch.float32).sum())
            self.traffic["compression_seconds"] += time.perf_counter() - started
            return gradient

        assert work
        future: Future[Tensor] = work.get_future().then(decode)
        return future

    def cut(self, cuts: Mapping[str, Cut]) -> None:
        for name in self.residuals.keys() & cuts.keys():
            self.residuals[name] = [cuts[name].take(residual) for residual in self.residuals[name]]
        self._flat = {}

    def state_dict(self) -> dict[str, Any]:
        return {name: [residual.to("cpu", copy=True) for residual in kept] for name, kept in self.residuals.items()}

    def load_state_dict(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Load the residuals. If the number of workers has changed, each gets the mean, which preserves the average."""
        own = [states[self.group.rank]] if len(states) == self.group.size else states
        self.residuals = {
            name: [torch.stack(parts).mean(0) for parts in zip(*(state[name] for state in own), strict=True)]
            for name in own[0]
        }
        self._flat = {}
