"""Activation checkpointing on ResNet-50, and how time and memory grow with a streamed folder."""

import copy
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import compress
from compress.core.modules import relative_error
from compress.reporting.tables import table
from compress.training.layout import checkpoint_activations
from compress.training.profiling import peak_resident_bytes


def peak_allocation(model: nn.Module, inputs: torch.Tensor) -> int:
    """The most that a forward and backward pass holds at once, beyond the weights and their gradients."""
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    with torch.profiler.profile(profile_memory=True) as profiler:
        model(inputs).square().mean().backward()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max())


def checkpointing() -> None:
    original, inputs, rows, states = compress.models.build("torchvision/resnet50"), torch.randn(8, 3, 224, 224), [], []
    for where in (None, ["layer?.*"], 6):
        model = copy.deepcopy(original)
        if where:
            checkpoint_activations(model, inputs[:2], where)
        megabytes = peak_allocation(model, inputs) / 2**20
        states.append([*(parameter.grad for parameter in model.parameters()), *model.buffers()])
        rows.append([str(where), megabytes, relative_error(states[-1], states[0])])
    print(table(["ResNet-50, batch 8", "peak MB", "difference in gradients and statistics"], rows), flush=True)


def one_epoch(folder: str) -> tuple[float, float]:
    from compress.pipeline.recipes import load_recipe
    from compress.pipeline.running import Run

    recipe = {
        "model": {"args": {"widths": [4, 4, 8]}},
        "data": {"name": "folder", "path": folder, "memory_mb": 0, "workers": 0, "batch_size": 32},
    }
    torch.optim.SGD([nn.Parameter(torch.zeros(1))]).step()  # the last of torch's imports
    start = time.perf_counter()
    Run(load_recipe(recipe).recipe, Path()).rehearsal().fit(lambda: None)
    return time.perf_counter() - start, peak_resident_bytes() / 2**20


def streaming() -> None:
    rng, rows = np.random.default_rng(0), []
    for count in (1000, 10_000):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            for index in range(count):
                Path(folder, str(index % 10)).mkdir(exist_ok=True)
                Image.fromarray(rng.integers(0, 256, (96, 96, 3), np.uint8)).save(
                    Path(folder, str(index % 10), f"{index}.jpg")
                )
            rows.append([count, *pool.submit(one_epoch, folder).result()])
    print(table(["96-pixel images", "seconds to scan and train an epoch", "peak MB"], rows))


if __name__ == "__main__":
    checkpointing()
    streaming()
