"""The processes that train together: gloo on CPUs, NCCL on GPUs."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from compress.config.distributed import DistributedSettings
from compress.errors import CompressError, InputError, first_line

T = TypeVar("T")
_RENDEZVOUS = timedelta(minutes=5)


def from_leader(value: T) -> T:
    """Join the default process group if needed, and broadcast rank 0's value."""
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=_RENDEZVOUS)
    box = [value]
    dist.broadcast_object_list(box, 0)
    return box[0]


@contextmanager
def explaining_lost_workers() -> Iterator[None]:
    """Turn a communication error into a message that says how to resume."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and not any(name in str(error).lower() for name in ("gloo", "nccl")):
            raise
        raise CompressError(
            f"worker {os.environ['RANK']} lost contact with another worker, which died or did not answer within "
            f"distributed.timeout "
            f"({first_line(error).rpartition('] ')[2][:100]}). The last checkpoint is intact: continue with --resume."
        ) from None


class ProcessGroup:
    """The workers and their collectives. Without settings, it is one process and does not use torch.distributed."""

    def __init__(self, settings: DistributedSettings | None = None, device: str = "cpu") -> None:
        self.settings, self.rank, self.size = settings, 0, 1
        if settings is None:
            return
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        on_cuda = device.startswith("cuda") or (device == "auto" and torch.cuda.is_available())
        if on_cuda:
            local = int(os.environ.get("LOCAL_RANK", 0))
            if ":" in device or local >= torch.cuda.device_count():
                raise InputError(
                    "each worker needs a GPU of its own. Use fewer workers, and auto or cpu here.", ("device",)
                )
            torch.cuda.set_device(local)
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_cuda else torch.device("cpu")
        timeout = timedelta(seconds=settings.timeout)
        self.tensors: Any = dist.new_group(timeout=timeout, backend="nccl" if on_cuda else "gloo")
        self.control: Any = dist.new_group(timeout=timeout, backend="gloo")
        self._poll: tuple[Any, Tensor] | None = None

    def share(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give every worker its result or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except CompressError as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, 0, self.control)
        if outcome[1]:
            raise outcome[1]
        result: T = outcome[0]
        return result

    def gather(self, value: T) -> list[T]:
        """Gather each worker's value. Only rank 0 gets the real list."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.gather_object(value, values if self.rank == 0 else None, 0, self.control)
        return values

    def all_reduce(self, values: Tensor) -> Tensor:
        if self.size == 1:
            return values
        summed = values.to(self.device, copy=True)
        dist.all_reduce(summed, group=self.tensors)
        return summed.to(values.device)

    def bytes_to_all_reduce(self, size: float) -> float:
        """Return the bytes that each worker sends in a ring all-reduce of `size` bytes."""
        return 2 * (self.size - 1) / self.size * size

    def broadcast(self, values: Tensor) -> Tensor:
        if self.size == 1:
            return values
        first = values.to(self.device, copy=True).contiguous()
        dist.broadcast(first, 0, self.tensors)
        return first.to(values.device)

    def any(self, flags: Sequence[bool]) -> Sequence[bool]:
        """Return whether any worker has set each flag.

        With several workers, the result is that of the previous call, so that the all-reduce overlaps with a step.
        """
        if self.size == 1:
            return flags
        earlier, votes = self._poll, torch.tensor(flags, dtype=torch.uint8)
        self._poll = (dist.all_reduce(votes, dist.ReduceOp.MAX, self.control, async_op=True), votes)
        if earlier is None:
            return [False] * len(flags)
        earlier[0].wait()
        return earlier[1].bool().tolist()
