"""All that needs a GPU, in under 8 minutes and without a network: the CUDA tests, the shipped recipes, and timings.

Each job is a process of its own, so a failure or a hang stops no other. Without a GPU, the CPU rehearses the jobs,
for as long as that takes.
"""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn

import compress
from benchmarks import overhead
from benchmarks.common import interleaved, median_ratio
from benchmarks.launches import AGP, classifier, rehearsing_cuda, trainer_of, with_graphs
from compress.core.devices import synchronize
from compress.reporting.tables import table
from compress.training.profiling import device_seconds
from tests.texts import save_bert, write_reviews

ROOT = Path(__file__).parents[1]
HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
SECONDS, SECONDS_FOR_CHECKS = (460, 300) if HAS_GPU else (7200, 5400)
"""A GPU is often rented by the minute. A rehearsal's limits only end a hang, since a CPU may be slow or busy."""
CLASSIFIERS = {"ResNet-20": ("resnet20_cifar", 128, 32), "ResNet-50": ("torchvision/resnet50", 64, 224)}
"""The model, the batch size and the images' side."""
AIMS = {"SIREN 10×28": 0.25, "ResNet-20": 0.5, "ResNet-50": 1.02}
PLAIN, OURS, COMPILED = "plain PyTorch", "nncompress, AGP", "torch.compile, reduce-overhead"
STEPS_PER_TURN, TURNS = (20, 5) if HAS_GPU else (1, 2)


def shortened(path: Path, batch: int, epochs: int) -> dict[str, Any]:
    """A shipped recipe with 8 steps an epoch. For text, it writes a tiny model and table into the working folder."""
    recipe = yaml.safe_load(path.read_text(encoding="utf-8"))
    data, model = recipe["data"], recipe["model"]
    if model["name"].startswith("transformers/"):
        save_bert("bert", "BertForSequenceClassification" if "target" in data else "BertModel")
        write_reviews("reviews.csv", 10 * batch + 40)
        data["path"], model["name"] = "reviews.csv", "transformers/bert"
    elif data["name"] == "table":
        data["path"] = str(path.parent / data["path"])
    elif data["name"] in ("fashion-mnist", "tiny-imagenet"):
        data, model["name"] = {"name": "fashion-mnist-sample"}, "lenet5"
    recipe["data"] = data | ({"size": [8, batch]} if data["name"] == "image" else {"limit": 8 * batch})
    recipe["data"]["batch_size"] = batch
    for block in (recipe.get("pretrain"), recipe.get("teacher", {}).get("train")):
        (block or {}).update(epochs=1)
    recipe["train"]["epochs"] = recipe["train"]["epochs"] and epochs
    if isinstance(recipe["schedule"], str):
        recipe["schedule"] = yaml.safe_load((path.parent / recipe["schedule"]).read_text(encoding="utf-8"))
    return recipe


def run_recipe(name: str) -> str:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        recipe = shortened(ROOT / "recipes" / f"{name}.yaml", 32 if HAS_GPU else 4, 5)
        training = compress.run(with_graphs(recipe) | {"device": DEVICE.type}, out="run")["training"]
    if training["epochs"] and training["not_replayed_because"]:
        raise SystemExit(f"not replayed, as {training['not_replayed_because']}")
    return f"{training['replayed_steps']} steps replayed"


def timed(workload: str, contender: str) -> dict[str, list[float | None]]:
    """The contender and the plain loop take turns. The plain one has one batch that stays on the device."""
    if workload in CLASSIFIERS:
        name, batch, side = CLASSIFIERS[workload] if HAS_GPU else (CLASSIFIERS[workload][0], 2, 32)
        recipe = classifier(name, AGP, batch=batch, size=side)
        model, loss = compress.models.build(name, num_classes=10), nn.functional.cross_entropy
        x, y = torch.randn(batch, 3, side, side), torch.randint(10, (batch,))
    else:
        recipe, model, loss = overhead.recipe(10, 28, 32, overhead.EPOCHS), overhead.plain_siren(10, 28), nn.MSELoss()
        x, y = torch.rand(1024, 2) * 2 - 1, torch.rand(1024, 3)
    x, y = x.to(DEVICE), y.to(DEVICE)

    def peer(wrap: Callable[[nn.Module], Any]) -> Callable[[], None]:
        own = copy.deepcopy(model).to(DEVICE)
        optimizer = (
            torch.optim.SGD(own.parameters(), 0.01, 0.9) if x.ndim == 4 else torch.optim.Adam(own.parameters(), 1e-4)
        )
        forward = wrap(own)

        def step() -> None:
            optimizer.zero_grad()
            loss(forward(x), y).backward()
            optimizer.step()

        return step

    steps = {PLAIN: peer(lambda own: own)}
    if contender == OURS:
        trainer = trainer_of(with_graphs(recipe) | {"device": DEVICE.type})
        steps[OURS] = (running := trainer.steps()).__next__
        list(islice(running, 60 if HAS_GPU else 10))  # until each kind of step has its graph
        if not trainer.replays()["replayed"]:
            raise SystemExit(f"not replayed, as {trainer.replays()['not_replayed_because']}")
    else:
        how = {"mode": "reduce-overhead"} if HAS_GPU else {"backend": "eager"}  # C++ would take minutes to build
        steps[COMPILED] = peer(lambda own: torch.compile(own, **how))

    def turn(step: Callable[[], object]) -> None:
        for _ in range(STEPS_PER_TURN):
            step()
        synchronize(DEVICE)

    times, rows = interleaved({label: lambda step=step: turn(step) for label, step in steps.items()}, TURNS), {}
    for label, step in steps.items():
        with torch.profiler.profile() as profiler:
            turn(step)
        kernels = sum(event.device_type.name == "CUDA" and not event.is_user_annotation for event in profiler.events())
        seconds = statistics.median(times[label])
        on_gpu = [kernels / STEPS_PER_TURN, device_seconds(profiler) / seconds] if HAS_GPU else [None, None]
        rows[label] = [1000 * seconds / STEPS_PER_TURN, median_ratio(times[label], times[PLAIN]), *on_gpu]
    return rows


def job(arguments: list[str], deadline: float) -> tuple[bool, str]:
    """Whether a Python process ended well before the deadline, and its last line."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "NNCOMPRESS_REHEARSE": "1", "OMP_NUM_THREADS": "1"}
    try:
        options = {"cwd": ROOT, "env": environment, "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, "-m", *arguments], timeout=deadline - time.monotonic(), **options)
    except subprocess.TimeoutExpired:
        return False, "out of time"
    if done.returncode:
        print(f"--- {' '.join(arguments)}\n{done.stdout[-4000:]}{done.stderr[-4000:]}", file=sys.stderr, flush=True)
    return not done.returncode, (done.stdout.strip() or done.stderr.strip() or "no output").splitlines()[-1]


def main() -> bool:
    start, own = time.monotonic(), "benchmarks.gpu_check"
    rehearsal = "There is no GPU, so this is a rehearsal on the CPU, with small batches. Its times mean nothing."
    print(torch.cuda.get_device_name() if HAS_GPU else rehearsal, flush=True)
    checks = {"CUDA tests": ["pytest", "-q", "--tb=short", "tests/training/test_cuda.py"]}
    checks |= {f"recipe {path.stem}": [own, "--recipe", path.stem] for path in sorted(ROOT.glob("recipes/*.yaml"))}
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        results = list(pool.map(lambda arguments: job(arguments, start + SECONDS_FOR_CHECKS), checks.values()))
    rows = [[name, "ok" if passed else "FAILED", line] for name, (passed, line) in zip(checks, results, strict=True)]
    print(table(["check", "result", ""], rows), flush=True)
    timings: dict[str, dict[str, Any]] = {workload: {} for workload in AIMS}
    for contender in (OURS, COMPILED):  # compiling is slowest, so it gets the time that is left
        for workload in AIMS:
            results.append(result := job([own, "--time", workload, contender], start + SECONDS))
            figures = json.loads(result[1]) if result[0] else {f"{contender}: FAILED, {result[1]}": [None] * 4}
            timings[workload] = timings[workload] | figures | timings[workload]  # the first plain row stays
    failed = sum(not passed for passed, _ in results)
    for workload, figures in timings.items():
        header = [f"{workload} (aim: {AIMS[workload]} × plain, 0.85 busy)", "ms a step", "× plain", "kernels", "busy"]
        print("\n" + table(header, [[label, *row] for label, row in figures.items()]))
    print(f"\n{failed} of {len(results)} jobs failed, in {time.monotonic() - start:.0f} s.")
    return not failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", help="only this shipped recipe")
    parser.add_argument("--time", nargs=2, metavar=("WORKLOAD", "CONTENDER"), help="only this timing")
    args = parser.parse_args()
    if not (args.recipe or args.time):
        sys.exit(not main())
    with nullcontext() if HAS_GPU else rehearsing_cuda():
        print(run_recipe(args.recipe) if args.recipe else json.dumps(timed(*args.time)))
