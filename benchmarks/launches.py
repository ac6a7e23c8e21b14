"""How many ATen operators the host issues in a training step, eagerly and replayed. It needs no GPU."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

from torch.utils._python_dispatch import _disable_current_modes

from benchmarks import overhead
from compress.core import devices
from compress.core.internals import TorchDispatchMode
from compress.pipeline.recipes import load_recipe
from compress.pipeline.running import Run
from compress.reporting.tables import table
from compress.training.loop import Trainer
from compress.training.recording import Recording

AGP = {"prune": {"sparsity": 0.8, "ramp": "cubic"}}
QAT = {"quantize": {"method": "qat"}}


def rehearsing_cuda() -> AbstractContextManager[Any]:
    """Makes the CPU take a GPU's code path, with recorded calls in the place of CUDA graphs."""
    return mock.patch.multiple(devices, reads_are_free=lambda _: False, has_graphs=lambda _: True)


def with_graphs(recipe: dict[str, Any]) -> dict[str, Any]:
    """The recipe with `cuda_graph: auto` in each training stage that doesn't set the key itself."""
    recipe = copy.deepcopy(recipe)
    for stage in (recipe.setdefault("train", {}), recipe.get("pretrain"), recipe.get("teacher", {}).get("train")):
        if stage is not None:
            stage.setdefault("cuda_graph", "auto")
    return recipe


class _Calls(TorchDispatchMode):
    def __init__(self, seen: list[Any]) -> None:
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen += [func] * (func.namespace == "aten")
        return func(*args, **(kwargs or {}))


@contextmanager
def issued() -> Iterator[list[Any]]:
    """Collects the host's operators. A replay counts as one, since a CUDA graph is one launch."""
    seen: list[Any] = []
    replay = Recording.replay

    def as_one_launch(recording: Recording) -> None:
        seen.append("graph")
        with _disable_current_modes():
            replay(recording)

    with mock.patch.object(Recording, "replay", as_one_launch), _Calls(seen):
        yield seen


def computing(operators: list[Any]) -> int:
    """Views launch nothing."""
    return sum(not getattr(operator, "is_view", False) for operator in operators)


def classifier(model: str, *policies: dict[str, Any], batch: int = 8, size: int = 32, **train: Any) -> dict[str, Any]:
    return {
        "model": {"name": model},
        "data": {"name": "random", "size": size, "limit": 10 * batch, "batch_size": batch, "crop": 4, "flip": True},
        "train": {
            "epochs": 100,
            "optimizer": {"name": "sgd", "lr": 0.01, "momentum": 0.9},
            "lr_schedule": "cosine",
            "validate_every": "100%",
            **train,
        },
        "schedule": {"policies": list(policies)},
    }


def trainer_of(recipe: dict[str, Any]) -> Trainer:
    return Run(load_recipe(recipe).recipe, Path()).rehearsal()


def one_step(recipe: dict[str, Any], mode: bool | str) -> list[Any]:
    steps = trainer_of(recipe | {"device": "cpu", "train": recipe["train"] | {"cuda_graph": mode}}).steps()
    list(islice(steps, 7 if mode else 2))
    with issued() as operators:
        next(steps)
    return operators


if __name__ == "__main__":
    recipes = {
        "SIREN 10×28, AGP, tracker": overhead.recipe(10, 28, 32, 100),
        "ResNet-20, AGP": classifier("resnet20_cifar", AGP),
        "ResNet-20, QAT": classifier("resnet20_cifar", QAT),
    }
    rows = []
    for name, recipe in recipes.items():
        rows.append([name])
        for path, mode in ((nullcontext, False), (rehearsing_cuda, False), (rehearsing_cuda, "auto")):
            with path():
                operators = one_step(recipe, mode)
            rows[-1].append(f"{computing(operators)} ({len(operators)})")
    print(table(["operators a step (with views)", "eager, CPU", "eager, CUDA's path", "replayed"], rows))
