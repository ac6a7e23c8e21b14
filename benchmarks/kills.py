"""Kill runs at random moments with SIGKILL, resume them, and compare with a run that was never stopped."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

SETTINGS = [
    "data.name=fashion-mnist-sample",
    "data.limit=512",
    "pretrain.epochs=2",
    "train.epochs=8",
    "train.checkpoint_every=3 steps",
]
COMMAND = [sys.executable, "-m", "compress"]


def start(folder: Path) -> subprocess.Popen:
    arguments = [
        "--recipe",
        "combined",
        "--out",
        str(folder),
        *(part for setting in SETTINGS for part in ("--set", setting)),
    ]
    process = subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while not (folder / "recipe.yaml").exists():  # until then there is no run to resume
        time.sleep(0.01)
    return process


def result(folder: Path) -> tuple[bytes, list[bytes]]:
    weights = torch.load(folder / "last.ckpt")["state"].values()
    return (folder / "model.onnx").read_bytes(), [tensor.numpy().tobytes() for tensor in weights]


if __name__ == "__main__":
    trials, rng, identical = int(sys.argv[1]) if len(sys.argv) > 1 else 20, random.Random(0), 0
    with tempfile.TemporaryDirectory() as scratch:
        whole, began = start(Path(scratch, "whole")), time.perf_counter()
        whole.wait()
        duration = time.perf_counter() - began
        for _ in range(trials):
            while True:  # a run that ended before its kill shows nothing, so another is drawn
                process, delay = start(folder := Path(tempfile.mkdtemp(dir=scratch))), rng.uniform(0, duration)
                time.sleep(delay)
                process.kill()
                if process.wait() < 0:
                    break
            subprocess.run([*COMMAND, "--resume", str(folder)], check=True, capture_output=True)
            identical += (same := result(folder) == result(Path(scratch, "whole")))
            print(f"killed at {delay:.1f} of {duration:.1f} s: {'identical' if same else 'DIFFERENT'}", flush=True)
    print(f"{identical} of {trials} identical")
    raise SystemExit(identical < trials)
