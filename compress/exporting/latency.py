"""Timing ONNX files on this machine, in the runtime that their target names."""

import functools
import importlib.util
import itertools
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from compress.config.exporting import ExportSettings
from compress.core.inputs import Inputs
from compress.exporting.cached_files import open_file
from compress.exporting.runtime import full_range_overflows

_thread_clock = time.thread_time if sys.platform == "linux" else time.perf_counter
"""The thread's CPU clock on Linux. Elsewhere that is too coarse, so the wall clock is used."""
_SECONDS_OF_A_LONG_RUN = 0.2
"""A run that takes this long gains nothing from a warm CPU cache, so it gets no warm-up run."""
_SECONDS_OF_A_TURN, _MOST_RUNS_IN_A_TURN = 0.03, 16
"""A file runs several times in its turn, because one warm-up run does not refill the CPU's cache.

With one run a turn, int8 MiniLM took 1.7 ms beside its float file, and 1.2 ms alone.
"""
_FEWEST_TURNS, _RUNS_A_SECOND = 5, 400
"""Timing ends early once a file has had this many runs for each second that was allowed."""


def runs_here(target: str) -> bool:
    """Return whether this machine can run a file as its target will."""
    is_arm = platform.machine().lower() in ("arm64", "aarch64")
    if target == "vnni":
        return not is_arm and not full_range_overflows()
    if target == "openvino":
        return importlib.util.find_spec("openvino") is not None
    return is_arm if target == "arm" else target == "portable"


def timing_runtime(target: str) -> str:
    return "OpenVINO" if target == "openvino" and runs_here(target) else "ONNX Runtime"


def latencies_ms(
    sources: Sequence[Path | bytes], inputs: Inputs, seconds: float = 0.5, settings: ExportSettings | None = None
) -> list[float]:
    """Return each file's milliseconds for one batch of inputs."""
    return latency_table(sources, [inputs], seconds, settings)[0]


def latency_table(
    sources: Sequence[Path | bytes],
    batches: Sequence[Inputs],
    seconds: float = 3.0,
    settings: ExportSettings | None = None,
) -> list[list[float]]:
    """Return a row for each batch, with each file's milliseconds in the runtime and with the threads of the settings.

    The figures hold on a busy machine. The files take turns, and the lower quartile leaves out the runs that found
    their cache emptied. With one thread in ONNX Runtime, the clock also stops while that thread waits for a core.
    """
    settings = settings or ExportSettings()
    in_openvino, threads = timing_runtime(settings.target) == "OpenVINO", settings.latency_threads
    by_source = [_prepared_runs(source, batches, threads, in_openvino) for source in sources]
    clock = time.perf_counter if in_openvino or threads > 1 else _thread_clock
    return [_in_turns(runs, clock, seconds) for runs in zip(*by_source, strict=True)]


def _in_turns(runs: Sequence[Callable[[], object]], clock: Callable[[], float], seconds: float) -> list[float]:
    times: list[list[float]] = [[] for _ in runs]
    deadline, turns = time.perf_counter() + seconds, 0
    turn_seconds = min(_SECONDS_OF_A_TURN, seconds / (_FEWEST_TURNS * len(runs)))
    while turns < _FEWEST_TURNS or (time.perf_counter() < deadline and len(times[0]) < _RUNS_A_SECOND * seconds):
        for run, samples in zip(runs, times, strict=True):
            if not samples or samples[-1] < _SECONDS_OF_A_LONG_RUN:
                run()  # This brings the model's weights back into the cache.
            samples += _one_turn(run, clock, turn_seconds)
        turns += 1
    return [1000 * statistics.quantiles(samples, method="inclusive")[0] for samples in times]


def _one_turn(run: Callable[[], object], clock: Callable[[], float], seconds: float) -> list[float]:
    """Time consecutive runs for about this many seconds, and at least one."""
    stamps = [clock()]
    while len(stamps) == 1 or (stamps[-1] - stamps[0] < seconds and len(stamps) <= _MOST_RUNS_IN_A_TURN):
        run()
        stamps.append(clock())
    return [end - start for start, end in itertools.pairwise(stamps)]


def _prepared_runs(
    source: Path | bytes, batches: Sequence[Inputs], threads: int, in_openvino: bool
) -> list[Callable[[], object]]:
    model = open_file(source, threads, as_is=True)
    if not in_openvino:
        return list(map(model.timed_run, batches))
    core = importlib.import_module("openvino").Core()
    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    run = core.compile_model(core.read_model(source), "CPU", options)
    return [functools.partial(run, model.feed(inputs)) for inputs in batches]


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()
