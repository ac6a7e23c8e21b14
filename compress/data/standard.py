"""The standard small data sets, and random data for benchmarks."""

import gzip
import pickle
import zlib
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from compress.config.data import DataSettings
from compress.core.devices import seeded
from compress.core.files import cache_folder
from compress.data.sources import Collection, InMemory, Source
from compress.errors import InputError, first_line

SAMPLES = Path(__file__).parent / "samples"
AUGMENTED = {"crop": 4, "flip": True}
_FASHION = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
_SYSTEM_FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
_TORCHVISION_NAMES = {"fashion-mnist": "FashionMNIST", "mnist": "MNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}


def fashion_sample(settings: DataSettings) -> Collection:
    return Collection(_idx_splits(SAMPLES / "fashion-mnist"), _FASHION)


def idx_data(settings: DataSettings) -> Collection:
    """Read MNIST or Fashion-MNIST from its IDX files."""
    fashion = settings.name == "fashion-mnist"
    inside = ("", f"{_TORCHVISION_NAMES[str(settings.name)]}/raw", "raw")
    folder = _locate(settings, inside, "train-images?idx3-ubyte*", [_SYSTEM_FASHION] * fashion)
    return Collection(_idx_splits(folder), _FASHION if fashion else list("0123456789"))


def _locate(settings: DataSettings, inside: tuple[str, ...], pattern: str, elsewhere: list[Path]) -> Path:
    """Return the folder that holds the data set's files. Without `data.path`, download them to the cache if needed."""
    roots = [Path(settings.path)] if settings.path else [cache_folder(), *elsewhere]

    def search() -> Path | None:
        return next((root / inner for root in roots for inner in inside if any((root / inner).glob(pattern))), None)

    if found := search():
        return found
    if settings.path:
        raise InputError(f"{roots[0]} has no file like {pattern}. Fix the path, or remove it to download.", ("path",))
    dataset = getattr(import_module("torchvision.datasets"), _TORCHVISION_NAMES[str(settings.name)])
    try:
        dataset(cache_folder(), download=True)
    except (OSError, RuntimeError) as error:
        problem = f"{settings.name} is not cached and can't be downloaded ({first_line(error)})."
        raise InputError(f"{problem} Put its files in a folder, and give that as data.path.", ("name",)) from None
    return search() or cache_folder()


def _idx_splits(folder: Path) -> dict[str, Source]:
    splits: dict[str, Source] = {}
    for split, prefix in (("train", "train"), ("test", "t10k")):
        images, labels = _read_idx(folder, f"{prefix}-images", 3), _read_idx(folder, f"{prefix}-labels", 1)
        if len(images) != len(labels):
            raise InputError(f"{folder} has {len(images)} {split} images but {len(labels)} labels.", ("path",))
        splits[split] = InMemory(images[:, None], labels.long())
    return splits


def _read_idx(folder: Path, stem: str, rank: int) -> torch.Tensor:
    path = next((path for path in sorted(folder.glob(f"{stem}?idx{rank}-ubyte*")) if path.is_file()), None)
    if path is None:
        raise InputError(f"{folder} has no {stem}-idx{rank}-ubyte, plain or gzipped.", ("path",))
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        if content[:4] != bytes([0, 0, 8, rank]):
            raise ValueError("it has no IDX header")
        shape = np.frombuffer(content, ">u4", rank, offset=4)
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape).copy())
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). Download it again.", ("path",)) from None


def cifar(settings: DataSettings) -> Collection:
    ten = settings.name == "cifar10"
    meta, names, key = ("batches.meta", "label_names", "labels") if ten else ("meta", "fine_label_names", "fine_labels")
    folder = _locate(settings, ("", "cifar-10-batches-py" if ten else "cifar-100-python"), meta, [])
    train, test = ([f"data_batch_{n}" for n in range(1, 6)], ["test_batch"]) if ten else (["train"], ["test"])
    splits: dict[str, Source] = {}
    for split, file_names in (("train", train), ("test", test)):
        batches = [_read_cifar(folder / name, "data", key) for name in file_names]
        images, labels = (torch.from_numpy(np.concatenate(parts)) for parts in zip(*batches, strict=True))
        splits[split] = InMemory(images.view(-1, 3, 32, 32), labels.long())
    return Collection(splits, list(_read_cifar(folder / meta, names)[0]), defaults=AUGMENTED)


class _ArraysOnly(pickle.Unpickler):
    """An unpickler that builds only plain data and NumPy arrays, since a CIFAR file may be untrusted."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return super().find_class(module.replace("numpy.core", "numpy._core"), name)
        if (module, name) == ("_codecs", "encode"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _read_cifar(path: Path, *keys: str) -> list[Any]:
    try:
        with path.open("rb") as file:
            content = _ArraysOnly(file, encoding="latin1").load()
        return [content[key] if key in content else content[key.encode()] for key in keys]
    except (OSError, EOFError, KeyError, TypeError, ValueError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is missing or damaged ({first_line(error)}). Download it again.", ("path",)) from None


def random_data(settings: DataSettings) -> Collection:
    generator, count = seeded("random data", settings.split_seed), settings.limit or 1024
    classes = len(settings.classes) if isinstance(settings.classes, list) else settings.classes or 10

    def source(size: int) -> InMemory:
        shape = (size, settings.channels or 3, *(settings.size or (32, 32)))
        images = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
        return InMemory(images, torch.randint(classes, (size,), generator=generator))

    held_out = max(2, count // 8)
    splits: dict[str, Source] = {"train": source(count), "validation": source(held_out), "test": source(held_out)}
    return Collection(splits, [str(label) for label in range(classes)])
