"""Profiling the time and memory of a training step."""

import re
import sys
import time
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch

from compress.core.devices import synchronize
from compress.core.files import replacing
from compress.data.sources import Streamed
from compress.errors import InputError
from compress.training.host_bound import TRY_CUDA_GRAPHS
from compress.training.loop import Trainer
from compress.training.step import Step

PHASES = ("data", "transfer", "forward", "backward", "optimizer", "compression", "communication")
WARM_UP_STEPS = 3
_TRACED_STEPS = 3
_CAPTURING_STEPS = 50


@dataclass
class Profile:
    phases: dict[str, float]
    """The seconds per step in each phase, with the device synchronized after each phase."""
    step_seconds: float
    """The seconds per step without that synchronization, as in real training."""
    epoch_seconds: float
    examples_per_second: float
    peak_bytes: int
    """The peak resident memory of the process, less that after the imports."""
    device_peak_bytes: int | None
    busy_share: float | None
    bytes_sent: float | None
    """The bytes that each worker sends per step."""


class _Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.totals: dict[str, float] = defaultdict(float)
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        synchronize(self.device)
        now = time.perf_counter()
        self.totals[phase], self._last = self.totals[phase] + now - self._last, now


def peak_resident_bytes() -> int:
    if (status := Path("/proc/self/status")).exists() and (found := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return 1024 * int(found[1])
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def steps_needed(steps: int) -> int:
    return WARM_UP_STEPS + 2 * steps + _TRACED_STEPS + 1


def profile(trainer: Trainer, steps: int, after_imports: int, trace: Path | None = None) -> Profile:
    device, task = trainer.task.device, trainer.task
    if trainer.timeline.total - trainer.scheduler.steps_done < steps_needed(steps):
        raise InputError("too little of the run is left to profile. Raise train.epochs, or lower --steps or --at.")
    trainer.step.host_bound_check = None  # Its waits would distort the timing, and `advice` makes the same suggestion.
    running = trainer.steps()

    def advance(count: int) -> float:
        start = time.perf_counter()
        for _ in islice(running, count):
            pass
        synchronize(device)
        return time.perf_counter() - start

    replayer, spare = trainer.step.replayer, trainer.timeline.total - trainer.scheduler.steps_done - steps_needed(steps)
    advance(WARM_UP_STEPS + (min(spare, _CAPTURING_STEPS) if replayer else 0))
    step_seconds = advance(steps) / steps
    stopwatch, before = _Stopwatch(device), trainer.traffic()
    source = task.data.splits["train"].source if hasattr(task, "data") else None
    watched: list[Step | Streamed] = [trainer.step, source] if isinstance(source, Streamed) else [trainer.step]
    for part in watched:
        part.lap = stopwatch.lap
    with replayer.paused() if replayer else nullcontext():  # a graph has no phases
        advance(steps)
    for part in watched:
        part.lap = lambda phase: None
    traffic = {key: value - before[key] for key, value in trainer.traffic().items()}
    # Gradients are coded and sent inside the backward pass, and weights after the policies have acted.
    within = "compression" if trainer.replica and trainer.replica.trains_apart else "backward"
    if traffic:
        for phase in ("compression", "communication"):
            stopwatch.totals[within] -= traffic[f"{phase}_seconds"]
            stopwatch.totals[phase] += traffic[f"{phase}_seconds"]
    peak, on_cuda, busy_share = peak_resident_bytes() - after_imports, device.type == "cuda", None
    if trace or on_cuda or trainer.group.size > 1:  # workers must take the same steps
        with torch.profiler.profile() as profiler:
            advance(_TRACED_STEPS)
        busy_share = min(1.0, device_seconds(profiler) / (_TRACED_STEPS * step_seconds)) if on_cuda else None
        if trace:
            with replacing(trace) as scratch:
                profiler.export_chrome_trace(str(scratch))
    return Profile(
        {phase: stopwatch.totals[phase] / steps for phase in PHASES},
        step_seconds,
        step_seconds * trainer.timeline.steps_per_epoch,
        min(task.batch_size, task.size_of("train")) / step_seconds,
        peak,
        torch.cuda.max_memory_allocated(device) if on_cuda else None,
        busy_share,
        traffic["bytes_sent"] / steps if traffic else None,
    )


def device_seconds(profiler: torch.profiler.profile) -> float:
    kernels = [event for event in profiler.events() or () if event.device_type.name == "CUDA"]
    return float(sum(event.time_range.elapsed_us() for event in kernels if not event.is_user_annotation)) / 1e6


def advice(result: Profile, trainer: Trainer) -> str:
    """Return a message that names the bottleneck and the setting that would help."""
    phases = result.phases
    costs = {**phases, "the model": phases["forward"] + phases["backward"], "forward": 0.0, "backward": 0.0}
    worst, settings = max(costs, key=costs.__getitem__), trainer.settings
    gpu_waits = result.busy_share is not None and result.busy_share < 0.6
    if gpu_waits and trainer.step.could_replay and worst in ("the model", "optimizer", "compression"):
        return f"The GPU waits for kernel launches. {TRY_CUDA_GRAPHS} Or raise data.batch_size."
    if gpu_waits and worst in ("the model", "optimizer"):
        eager = f" Steps are not replayed as a CUDA graph, as {why}." if (why := trainer.step.obstacle) else ""
        return f"The GPU waits for kernel launches.{eager} Raise data.batch_size, or try train.compile."
    remedies = {
        "data": "Raise data.memory_mb until the set fits, set data.cache, or raise data.workers.",
        "transfer": "Raise data.memory_mb, so that the set lives on the device.",
        "the model": "Try train.precision: bf16, if the hardware has it."
        if settings.precision == "fp32"
        else "Try train.compile, or thin the model earlier.",
        "optimizer": "Use sgd, adam or adamw, which are fused, or raise data.batch_size.",
        "compression": "Raise `every` in the schedule, or avoid augmentation so that a teacher's outputs are cached.",
        "communication": "Set distributed.compression to dgc, or raise train.accumulate with data.batch_size.",
    }
    if result.bytes_sent is not None:
        remedies["compression"] += " Gradient compression costs most during its warm-up, which --at can skip."
    return f"The bottleneck is {worst}, at {costs[worst] / sum(phases.values()):.0%} of a step. {remedies[worst]}"
