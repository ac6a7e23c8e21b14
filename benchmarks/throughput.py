"""Images a second with AGP on, beside a stock DataLoader loop with the same augmentation and no pruning.

Each loop lives in a process of its own, and they take turns.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image

import compress
from benchmarks.common import median_ratio
from compress.config.data import DataSettings
from compress.core.devices import choose_device, synchronize
from compress.data.standard import idx_data
from compress.reporting.tables import table

BATCH = 128
STEPS_PER_TURN = {"lenet5": 40, "resnet20_cifar": 5}


def ours(model: str, precision: str) -> Iterator[Any]:
    from compress.pipeline.recipes import load_recipe
    from compress.pipeline.running import Run

    recipe = {
        "model": {"name": model},
        "data": {"name": "fashion-mnist", "batch_size": BATCH, "crop": 4, "flip": True},
        "train": {
            "epochs": 6,
            "optimizer": {"name": "sgd", "lr": 0.01, "momentum": 0.9},
            "precision": precision,
            "validate_every": "100%",
        },
        "schedule": "agp",
    }
    return Run(load_recipe(recipe).recipe, Path()).rehearsal().steps()


class Pictures(torch.utils.data.Dataset):
    """What torchvision's FashionMNIST does for each example."""

    def __init__(self) -> None:
        from torchvision import transforms as T

        self.source = idx_data(DataSettings(name="fashion-mnist")).splits["train"]
        self.transform = T.Compose(
            [T.RandomCrop(28, 4), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(0.286, 0.353)]
        )

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.source.inputs[index, 0].numpy())), int(self.source.targets[index])


def stock(name: str, workers: int) -> Iterator[Any]:
    device = choose_device("auto")
    model = compress.models.build(name, in_channels=1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    options = {"multiprocessing_context": "fork"} if workers else {}
    loader = torch.utils.data.DataLoader(
        Pictures(), BATCH, shuffle=True, num_workers=workers, pin_memory=device.type == "cuda", **options
    )
    while True:
        for images, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()
            yield


def serve(pipe: Any, build: Callable[..., Iterator[Any]], *args: Any) -> None:
    steps, device = build(*args), choose_device("auto")
    while count := pipe.recv():
        start = time.perf_counter()
        list(islice(steps, count))
        synchronize(device)
        pipe.send((time.perf_counter() - start) / count)


def compare(model: str, rounds: int) -> None:
    loops = {f"DataLoader, {workers} workers": (stock, model, workers) for workers in (0, 1, 2)}
    loops |= {f"nncompress, {precision}": (ours, model, precision) for precision in ("fp32", "bf16")}
    context, pipes = multiprocessing.get_context("spawn"), {}
    for label, arguments in loops.items():
        pipes[label], far_end = context.Pipe()
        context.Process(target=serve, args=(far_end, *arguments)).start()
        far_end.close()
    times: dict[str, list[float]] = {label: [] for label in loops}
    for index in range(rounds + 1):
        for label, pipe in pipes.items():
            pipe.send(STEPS_PER_TURN[model])
            times[label] += [pipe.recv()][: bool(index)]
            time.sleep(0.15)  # lets that loader finish prefetching
    for pipe in pipes.values():
        pipe.send(0)
    best = min((times[label] for label in loops if label.startswith("DataLoader")), key=statistics.median)
    rows = [[label, BATCH / statistics.median(own), median_ratio(best, own)] for label, own in times.items()]
    print(table([model, "images a second", "× the best DataLoader"], rows), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(STEPS_PER_TURN))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for name in args.models:
        compare(name, args.rounds)
