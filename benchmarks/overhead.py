"""What a SIREN step costs with AGP and the tracker acting at every step, against plain PyTorch without either.

Each loop lives in a process of its own, as this project tunes the allocator and the others don't. They take turns.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from benchmarks.common import median_ratio
from compress.core.devices import choose_device, synchronize
from compress.reporting.tables import table

NETS = {"10×28, 1,024 coordinates": (10, 28, 32, 100), "5×256, 4,096 coordinates": (5, 256, 64, 3)}
"""Depth, width, the image's side, and the steps of one turn."""
EPOCHS = 20_000
Advance = Callable[[int], None]


def recipe(depth: int, width: int, side: int, epochs: int, **train: Any) -> dict[str, Any]:
    return {
        "task": "siren",
        "model": {"args": {"depth": depth, "width": width}},
        "data": {"size": side},
        "train": {"epochs": epochs, "optimizer": {"name": "adam", "lr": 1e-4}, "validate_every": 1, **train},
        "schedule": {"policies": [{"prune": {"initial_sparsity": 0.05, "sparsity": 0.8, "ramp": "cubic"}, "every": 1}]},
    }


def ours(depth: int, width: int, side: int, **train: Any) -> Advance:
    from compress.pipeline.recipes import load_recipe
    from compress.pipeline.running import Run

    trainer = Run(load_recipe(recipe(depth, width, side, EPOCHS, **train)).recipe, Path()).rehearsal()
    trainer.metrics_log.open(0, 0)
    steps = trainer.steps()

    def advance(count: int) -> None:
        for done in islice(steps, count):
            if trainer.logs.due(done):
                trainer.log()

    return advance


class Sine(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.sin(30 * x)


def plain_siren(depth: int, width: int) -> nn.Module:
    import compress

    siren = compress.models.build("siren", depth=depth, width=width)
    return nn.Sequential(*(part for layer in siren.layers for part in (layer, Sine())), siren.output)


def peer(depth: int, width: int, side: int, pruning: str = "") -> Advance:
    model = plain_siren(depth, width).to(device := choose_device("auto"))
    x, y = torch.rand(side * side, 2, device=device) * 2 - 1, torch.rand(side * side, 3, device=device)
    linears, after = {name: m for name, m in model.named_children() if isinstance(m, nn.Linear)}, []
    if pruning == "utils":
        from torch.nn.utils import prune

        for layer in linears.values():
            prune.l1_unstructured(layer, "weight", 0.5)
    elif pruning == "ao":
        from torch.ao.pruning import CubicSL, WeightNormSparsifier

        sparsifier = WeightNormSparsifier(0.8, (1, 1), 1)
        sparsifier.prepare(model, [{"tensor_fqn": f"{name}.weight"} for name in linears])
        after = [sparsifier.step, CubicSL(sparsifier, init_sl=0.05, delta_t=1, total_t=EPOCHS).step]
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def advance(count: int) -> None:
        for _ in range(count):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            for call in after:
                call()

    return advance


def thread_ticks() -> dict[str, int]:
    """The CPU time of each of this process's threads, where Linux tells it."""
    files = Path("/proc/self/task").glob("*/stat")
    return {path.parent.name: sum(map(int, path.read_text().rpartition(")")[2].split()[11:13])) for path in files}


def busy_threads(before: dict[str, int]) -> int | None:
    """Those that did over 2% of the work. More than there are cores means that two pools compete."""
    spent = [ticks - before.get(thread, 0) for thread, ticks in thread_ticks().items()]
    return sum(ticks > 0.02 * sum(spent) for ticks in spent) or None


def serve(pipe: Any, build: Callable[..., Advance], sizes: tuple[int, ...], options: dict[str, Any]) -> None:
    from compress.training.profiling import device_seconds

    advance, device = build(*sizes, **options), choose_device("auto")
    ticks = thread_ticks()
    while count := pipe.recv():
        advance(1)  # wakes the threads and warms the caches
        synchronize(device)
        start = time.perf_counter()
        advance(count)
        synchronize(device)
        pipe.send((time.perf_counter() - start) / count)
    if device.type == "cuda":
        with torch.profiler.profile() as profiler:
            advance(20)
            synchronize(device)
    pipe.send((device_seconds(profiler) / 20 if device.type == "cuda" else None, busy_threads(ticks)))


def compare(name: str, rounds: int, with_compile: bool, with_peers: bool = True) -> None:
    *sizes, count = NETS[name]
    loops = {
        "plain PyTorch": (peer, {}),
        "torch.nn.utils.prune, a fixed mask": (peer, {"pruning": "utils"}),
        "torch.ao.pruning, cubic": (peer, {"pruning": "ao"}),
        "nncompress": (ours, {}),
    }
    loops = {label: loop for label, loop in loops.items() if with_peers or not label.startswith("torch.")}
    loops |= {"nncompress, compile": (ours, {"compile": True})} if with_compile else {}
    loops |= {"nncompress, CUDA graph": (ours, {"cuda_graph": "auto"})} if torch.cuda.is_available() else {}
    context, pipes = multiprocessing.get_context("spawn"), {}
    for label, (build, options) in loops.items():
        pipes[label], far_end = context.Pipe()
        context.Process(target=serve, args=(far_end, build, sizes, options), daemon=True).start()
        far_end.close()
    times: dict[str, list[float]] = {label: [] for label in loops}
    for _ in range(rounds + 1):
        for label, pipe in pipes.items():
            pipe.send(count)
            times[label].append(pipe.recv())
            time.sleep(0.03)  # lets that process's threads stop spinning
    rows = []
    for label, pipe in pipes.items():
        pipe.send(0)
        step, (busy, threads) = statistics.median(times[label][1:]), pipe.recv()
        ratio = median_ratio(times[label][1:], times["plain PyTorch"][1:])
        rows.append([label, 1000 * step, ratio, threads, busy and busy / step])
    print(table([name, "ms a step", "× plain", "busy threads", "GPU busy share"], rows), flush=True)


def endurance(epochs: int) -> None:
    """A real run: does it slow down, grow in memory, or fill the disk?

    A machine's speed drifts over minutes, so at each log point a plain loop takes a turn, as the yardstick.
    """
    import compress
    from compress.training.metrics_log import MetricsLog

    torch.set_num_threads(1)
    yardstick, record, ratios, resident = peer(2, 8, 8), MetricsLog.record, [], []
    yardstick(100)
    marks = [time.process_time()]

    def recording(*args: Any) -> None:
        record(*args)
        ended = time.process_time()
        yardstick(100)
        marks.append(time.process_time())
        ratios.append((ended - marks[-2]) / (marks[-1] - ended))
        resident.append(4096 * int(Path("/proc/self/statm").read_text().split()[1]))

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(MetricsLog, "record", recording):
        compress.run(recipe(2, 8, 8, epochs), out=folder)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
    tenth = len(ratios) // 10
    tenths = [statistics.median(ratios[start : start + tenth]) for start in range(0, 10 * tenth, tenth)]
    print("each tenth against the first:", " ".join(f"{value / tenths[0]:.2f}" for value in tenths))
    print(f"memory grew {(resident[-1] - resident[0]) / 2**20:.1f} MB; the folder has {size / 2**20:.2f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--compile", action="store_true", help="also time train.compile")
    parser.add_argument(
        "--endurance", type=int, metavar="EPOCHS", help="instead, one real run of this length on a tiny net"
    )
    parser.add_argument("--quick", action="store_true", help="only the small network, and no other pruners")
    args = parser.parse_args()
    for net in [] if args.endurance else list(NETS)[: 1 if args.quick else None]:
        compare(net, args.rounds, args.compile, not args.quick)
    if args.endurance:
        endurance(args.endurance)
