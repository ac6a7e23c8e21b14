"""Finds out whether a GPU spends its steps waiting for the host to launch kernels."""

import logging
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from compress.core import devices

log = logging.getLogger(__name__)
TRY_CUDA_GRAPHS = "Try train.cuda_graph: auto, which launches each step as one CUDA graph."
_WARM_UP_STEPS, _TIMED_STEPS = 10, 5
_HOST_BOUND_BELOW = 0.1
"""A step is host-bound if the GPU finishes within this fraction of the launch time after the last launch."""


class HostBoundCheck:
    """Times a few early steps, and suggests CUDA graphs if the GPU finishes as soon as the host has launched them."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._steps = device, 0
        self._lags: list[float] = []

    @contextmanager
    def around_step(self) -> Iterator[None]:
        self._steps += 1
        if not _WARM_UP_STEPS < self._steps <= _WARM_UP_STEPS + _TIMED_STEPS:
            yield
            return
        devices.synchronize(self.device)
        started = time.perf_counter()
        yield
        launched = time.perf_counter()
        devices.synchronize(self.device)
        self._lags.append((time.perf_counter() - launched) / (launched - started))
        if len(self._lags) == _TIMED_STEPS and statistics.median(self._lags) < _HOST_BOUND_BELOW:
            log.info(f"The GPU waits for the host to launch its kernels. {TRY_CUDA_GRAPHS}")
