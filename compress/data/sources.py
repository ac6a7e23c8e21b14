"""Where examples come from: tensors on the device, or a data set that is read batch by batch."""

import atexit
import functools
import importlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from compress.core.answer import AnswerContext
from compress.core.devices import derive_seed, random_state, seed_everything, send, set_random_state
from compress.core.inputs import as_inputs, map_tensors
from compress.core.plans import Numbers, PendingBatch
from compress.core.samples import Batch
from compress.errors import InputError

_SPELLINGS = {"train": ("training",), "validation": ("val", "valid"), "test": ("testing",)}
SPLIT_NAMES = {name: split for split, others in _SPELLINGS.items() for name in (split, *others)}


class Request(NamedTuple):
    """A request for one batch from a source."""

    numbers: np.ndarray
    """The indices of the examples in the source."""
    seed: int = 0
    """The seed for any random transforms of these examples."""
    few_shapes: bool = False
    """Whether to pad more than is needed, so that a few CUDA graphs serve all batches."""


class Source(Protocol):
    """Examples that can be fetched in batches. With `repeats_exactly`, an index always gives the same input."""

    repeats_exactly: bool

    def __len__(self) -> int: ...

    def fetch(self, requests: Iterable[Request], device: torch.device) -> Iterator[PendingBatch]: ...


@dataclass
class InMemory:
    """A source whose inputs and targets are two tensors. They move to the device on the first fetch."""

    inputs: Tensor
    targets: Tensor
    repeats_exactly: bool = True
    names: list[str] | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def fetch(self, requests: Iterable[Request], device: torch.device) -> Iterator[PendingBatch]:
        self.inputs, self.targets = self.inputs.to(device), self.targets.to(device)
        return (PendingBatch.of().then(self._gather, examples=request.numbers) for request in requests)

    def _gather(self, numbers: Numbers, _: Batch) -> Batch:
        return Batch(*(table.index_select(0, numbers["examples"]) for table in (self.inputs, self.targets)))


@dataclass
class Streamed(Dataset[Any]):
    """A source that reads a map-style data set through a DataLoader. The profiler sets `lap` to time the phases."""

    dataset: Any
    workers: int
    repeats_exactly: bool
    lap: Callable[[str], None] = field(default_factory=lambda: _unwatched)
    names: list[str] | None = None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, request: tuple[list[int], int]) -> Any:
        numbers, seed = request
        state = random_state(torch.device("cpu"))
        # Seeding each batch makes the data set's random transforms independent of workers and of resuming.
        seed_everything(derive_seed(seed, numbers[0]))
        try:
            return default_collate([self.dataset[number] for number in numbers])
        except InputError as error:
            return error  # Raising it here would wrap the message in a worker's traceback.
        finally:
            set_random_state(state, torch.device("cpu"))

    def fetch(self, requests: Iterable[Request], device: torch.device) -> Iterator[PendingBatch]:
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=((numbers.tolist(), seed) for numbers, seed, _ in requests),
            num_workers=self.workers,
            pin_memory=device.type == "cuda",
            worker_init_fn=functools.partial(_leave_signals_to_the_trainer, _exit_flag()) if self.workers else None,
            generator=torch.Generator(),
        )
        for batch in loader:
            if isinstance(batch, InputError):
                raise batch
            self.lap("data")
            inputs, targets = map_tensors(lambda tensor: send(tensor, device), batch)
            self.lap("transfer")
            yield PendingBatch.of(Batch(as_inputs(inputs), targets))


def _unwatched(phase: str) -> None:
    pass


@functools.cache
def _exit_flag() -> Any:
    """Return a flag, shared with the workers, that is set when Python exits.

    It is set before multiprocessing's exit handler sends the workers SIGTERM and waits for them.
    """
    importlib.import_module("multiprocessing.util")  # This registers its exit handler first, so ours runs before it.
    flag = multiprocessing.RawValue("b", 0)
    atexit.register(setattr, flag, "value", 1)
    return flag


def _leave_signals_to_the_trainer(exiting: Any, worker: int) -> None:
    """Make a worker ignore SIGINT, and SIGTERM too until the main process exits.

    A terminal or a job scheduler signals every process, but the trainer needs its workers until it has saved.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: exiting.value and os._exit(0))


@dataclass
class Split:
    """A subset of a source's examples. `numbers` maps each position in the split to an index in the source."""

    source: Source
    numbers: Tensor

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def lengths(self) -> Tensor | None:
        """Each example's sequence length, in tokens or audio frames, or None if the source has no lengths."""
        lengths: Tensor | None = getattr(self.source, "lengths", None)
        return None if lengths is None else lengths[self.numbers]

    @property
    def groups(self) -> Tensor | None:
        """Each example's group number, or None. A group, such as a query's candidates, is evaluated together."""
        groups: Tensor | None = getattr(self.source, "groups", None)
        return None if groups is None else groups[self.numbers]

    def records(self, positions: Tensor) -> list[Any] | None:
        """Return what the source knows of these examples beyond their tensors, if anything."""
        records = getattr(self.source, "records", None)
        return [records[number] for number in self.numbers[positions].tolist()] if records else None

    def name_of(self, position: int) -> str | None:
        """Return the text or the file name by which a user knows an example."""
        names: list[str] | None = getattr(self.source, "names", None)
        return names[self.numbers[position]] if names else None


@dataclass
class Collection:
    """A data set as it was found. Missing splits are made from `train` later."""

    splits: dict[str, Source]
    labels: list[str] | None = None
    labelled: bool = True
    defaults: dict[str, Any] = field(default_factory=dict)
    """Values for the keys of the `data` block that the user left out."""
    tokenizer: Any = None
    audio_reader: Any = None
    """The `AudioReader` that prepares recordings. Their tokenizer only decodes, so it is in `context` alone."""
    files: list[str] | None = None
    """Each training example's path below the data's folder, if the examples are files."""
    passed_over: list[str] = field(default_factory=list)
    inputs: list[str] | None = None
    """A table's input columns, in the order in which the model gets them."""
    context: AnswerContext = field(default_factory=AnswerContext)
    """What the answer needs to know of this data."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """What a user of the ONNX file needs to know in order to prepare inputs in the same way."""
    tags_beyond_labels: list[str] = field(default_factory=list)
    """Tags that the data has and the model lacks. Their numbers follow those of `labels`."""
    marks_words: bool = False
    """Whether the targets mark each word's first token, which they do even without labels."""
    has_picture_targets: bool = False
    """Whether the targets are uint8 pictures, which are normalized as the inputs are."""


def groups_of(queries: Sequence[Hashable]) -> Tensor | None:
    """Number the examples by their query, if queries have at least two examples on average. Otherwise return None."""
    numbers = {query: number for number, query in enumerate(dict.fromkeys(queries))}
    return torch.tensor([numbers[query] for query in queries]) if len(queries) >= 2 * len(numbers) else None
