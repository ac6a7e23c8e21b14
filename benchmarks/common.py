"""What the benchmarks share: trained baselines, finished runs, and interleaved timing."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from compress.config.sources import RecipeSource
from compress.pipeline import launch
from compress.pipeline.recipes import load_recipe

WORK = Path(os.environ.get("NNCOMPRESS_BENCHMARKS", "runs/benchmarks"))
BASELINE_EPOCHS = {"lenet5": 6, "resnet20_cifar": 12, "mobilenet_v3_tiny": 4}
os.environ["NNCF_CI"] = os.environ["CI"] = "true"  # turns off NNCF's and OpenVINO's telemetry


def kodak_images() -> list[Path]:
    folder = Path(os.environ.get("NNCOMPRESS_SHARED", "")) / "kodak"
    if not (images := sorted(folder.glob("kodim*.png"))):
        raise SystemExit("skipped: set NNCOMPRESS_SHARED to a folder that has the Kodak images in kodak/")
    return images


def finished(name: str, recipe: RecipeSource, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The report of a run, which is started, resumed or just read."""
    folder = WORK / name
    if (folder / "recipe.yaml").exists():
        return launch.resume(folder)
    return launch.start(load_recipe(recipe, (overrides or {}).items()), folder)[1]


def training(epochs: int, lr: float = 0.05) -> dict[str, Any]:
    optimizer = {"name": "sgd", "lr": lr, "momentum": 0.9, "weight_decay": 5e-4}
    return {"epochs": epochs, "optimizer": optimizer, "lr_schedule": {"name": "one_cycle"}}


def baseline(model: str) -> Path:
    """A float model trained on all of Fashion-MNIST."""
    recipe = {
        "model": {"name": model},
        "data": {"name": "fashion-mnist"},
        "pretrain": training(BASELINE_EPOCHS[model], 0.05 if model == "lenet5" else 0.1),
        "train": {"epochs": 0},
    }
    finished(f"{model}-baseline", recipe)
    return (WORK / f"{model}-baseline" / "baseline.ckpt").resolve()


def from_baseline(model: str, epochs: int, *policies: Mapping[str, Any], lr: float = 0.05) -> dict[str, Any]:
    return {
        "model": {"weights": str(baseline(model))},
        "data": {"name": "fashion-mnist"},
        "train": training(epochs, lr),
        "schedule": {"policies": list(policies)},
    }


def interleaved(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds for each call. Contenders take turns, so a slow moment of the machine hits them all."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for index in range(rounds + 1):
        for name, call in contenders.items():
            start = time.perf_counter()
            call()
            if index:  # the first round warms up
                times[name].append(time.perf_counter() - start)
    return times


def median_ratio(times: list[float], reference: list[float]) -> float:
    return statistics.median(own / other for own, other in zip(times, reference, strict=True))
