"""`nncompress optimize` as a user runs it: what it chose, what that loses on the test split, and how long it took."""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torchvision

from benchmarks.common import WORK, baseline
from benchmarks.pretrained import minilm, shared
from compress.exporting.runtime import OnnxModel
from compress.pipeline.folder import read_report
from compress.reporting.tables import table

_FASTER = ["--speedup", 1.1]
"""Random weights have no accuracy to keep, so they get a speed to reach."""
CASES: dict[str, tuple[Callable[[], list[object]], int]] = {
    "distilbert": (
        lambda: ["transformers/distilbert/distilbert-base-uncased-finetuned-sst-2-english", shared("sst2")],
        300,
    ),
    "minilm": (lambda: ["transformers/sentence-transformers/all-MiniLM-L6-v2", shared("stsb")], 300),
    "resnet20": (lambda: [baseline("resnet20_cifar"), "fashion-mnist"], 600),
    "resnet18": (lambda: ["timm/resnet18.a1_in1k", shared("photos")], 60),
    "mobilenet": (
        lambda: ["torchvision/mobilenet_v3_small", shared("photos"), "--weights", mobilenet_weights(), *_FASTER],
        100,
    ),
    "resnet50": (lambda: ["timm/resnet50.a1_in1k", shared("photos")], 900),
}


def mobilenet_weights() -> Path:
    """Return random weights, with batch norms that have seen inputs. They serve for timing, and need no download."""
    torch.manual_seed(0)
    model = torchvision.models.mobilenet_v3_small()
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
    model(torch.randn(8, 3, 224, 224))
    WORK.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), path := WORK / "mobilenet.pt")
    return path


def spearman(folder: Path) -> list[float]:
    """Of the float file and the chosen one, on the STS Benchmark's pairs."""
    subject, files = minilm(), [OnnxModel(folder / name) for name in ("baseline.onnx", "model.onnx")]
    inputs = [each | {"token_type_ids": 0 * each["input_ids"]} for each in subject.held_out]
    return [subject.score(subject.answers(file, inputs)) for file in files]


def optimized(arguments: list[object], seconds: int, folder: Path) -> tuple[dict[str, Any], float, float]:
    """Run the command in a fresh folder. Return its report, its seconds and its peak memory in GB."""
    shutil.rmtree(folder, ignore_errors=True)
    command, start = ["optimize", *arguments, "--seconds", seconds, "--out", folder], time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "compress", *map(str, command)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"optimize failed in {folder}.")
    return read_report(folder), time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def row(name: str, seconds: int | None) -> list[object]:
    seconds, folder = seconds or CASES[name][1], WORK / f"optimize-{name}"
    report, took, memory = optimized(CASES[name][0](), seconds, folder)
    gains = [report["baseline"][key] / report["compressed"][key] for key in ("latency_ms", "bytes")]
    times = {"chosen" if each["chosen"] else each["name"]: each["latency_ms"] for each in report["candidates"]}
    scores = spearman(folder) if name == "minilm" else [report[model]["metric"] for model in ("baseline", "compressed")]
    over_int8 = times.get("quick int8", times["chosen"]) / times["chosen"]
    return [name, seconds, took, *gains, over_int8, report["drop"]["points"], *scores, memory]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seconds", type=int, help="default: each case's own")
    args = parser.parse_args()
    header = ["", "--seconds", "took", "× as fast", "× smaller", "× plain int8's speed", "drop", "before", "after"]
    header.append("peak memory (GB)")
    print(table(header, [row(name, args.seconds) for name in args.cases]))
