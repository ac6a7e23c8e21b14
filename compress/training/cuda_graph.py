"""Replaying the device's half of a step as one CUDA graph, which removes the cost of launching its kernels."""

import logging
import random
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from compress.core.devices import random_state, set_random_state
from compress.core.inputs import cloned, map_tensors, tensors_in
from compress.core.internals import foreach_copy_
from compress.core.modules import device_of
from compress.core.plans import Numbers
from compress.errors import first_line
from compress.training.capturing import CudaCaptures
from compress.training.recording import Recording

log = logging.getLogger(__name__)
_MOST_GRAPHS = 32
DeviceHalf = Callable[[Any], None]
"""The part of a step that runs on the device. Its argument is the tensors that were fetched for the step."""


class StepGraph:
    """The static input buffers and the captured graph for one kind of step."""

    def __init__(self, count: int, fetched: Any, device: torch.device) -> None:
        self.numbers = torch.empty(count, dtype=torch.float64, device=device)  # it holds any index exactly
        self.fetched = cloned(fetched)
        self.visits, self.failed = 0, False
        self.recording: Recording | None = None
        self.graph: Recording | torch.cuda.CUDAGraph | None = None

    def load(self, values: list[Any], fetched: Any) -> None:
        # The host runs ahead, so each step gets a new buffer. torch reuses a pinned one only once its copy is done.
        staged = torch.empty(len(self.numbers), dtype=torch.float64, pin_memory=self.numbers.is_cuda)
        np.concatenate(values, axis=None, out=staged.numpy())
        self.numbers.copy_(staged, non_blocking=self.numbers.is_cuda)
        if tensors := tensors_in(fetched):
            foreach_copy_(tensors_in(self.fetched), tensors)

    def run(self, device_half: DeviceHalf, places: list[tuple[Numbers, str]], values: list[Any]) -> None:
        """Run the step eagerly, with the planned numbers replaced by tensors on the device."""
        reals, integers, start = self.numbers.float(), self.numbers.long(), 0
        for (numbers, name), value in zip(places, map(np.asarray, values), strict=True):
            source = reals if value.dtype.kind == "f" else integers
            numbers[name], start = source[start : start + value.size].view(value.shape), start + value.size
        with _transformers_told_of_capture():
            device_half(self.fetched)


class Replayer:
    """Runs training steps, and replays them as CUDA graphs where that is verified to be safe.

    Each kind of step runs eagerly once and is then recorded twice. It is replayed from then on if both recordings are
    the same and a replay matches the eager step. If anything fails, the eager step's result is kept.
    """

    def __init__(self, model: nn.Module, is_required: bool) -> None:
        self.model, self.device, self.is_required = model, device_of(model), is_required
        self.graphs: dict[Hashable, StepGraph] = {}
        self.captures = CudaCaptures(self.device) if self.device.type == "cuda" else None
        """This is None without CUDA, where the recording itself is replayed."""
        self.obstacle: str | None = None
        self._paused = False

    def run(self, device_half: DeviceHalf, kind: Hashable, planned: list[Numbers], fetched: Any) -> bool:
        """Take the step, and return whether it was replayed."""
        places = [(numbers, name) for numbers in planned for name in numbers if not isinstance(numbers[name], bool)]
        values = [numbers[name] for numbers, name in places]
        layout = tuple((name, _form(value)) for numbers in planned for name, value in numbers.items())
        key = kind, layout, repr(map_tensors(_form, fetched))
        if (step := self.graphs.get(key)) is None:
            step = StepGraph(sum(map(np.size, values)), fetched, self.device)
            if len(self.graphs) < _MOST_GRAPHS:
                self.graphs[key] = step
            else:
                self._give_up(step, f"the batches come in more than {_MOST_GRAPHS} forms")
        step.load(values, fetched)
        if step.graph is not None and not self._paused:
            step.graph.replay()
            return True
        if step.failed or self._paused or not step.visits:  # the first step creates state, such as momentum
            step.run(device_half, places, values)
        elif obstacle := self._record(step, lambda: step.run(device_half, places, values)):
            self._give_up(step, obstacle)
        step.visits += 1
        return False

    def release(self) -> None:
        """Frees all graphs. Later steps are recorded and captured anew."""
        if self.captures:
            self.captures.release()
        self.graphs.clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _give_up(self, step: StepGraph, obstacle: str) -> None:
        if not self.obstacle:
            log.log(logging.WARNING if self.is_required else logging.INFO, f"Steps run eagerly, as {obstacle}.")
        step.failed, step.recording, self.obstacle = True, None, self.obstacle or obstacle

    def _record(self, step: StepGraph, eager: Callable[[], None]) -> str | None:
        if not (self.is_required or _has_room(self.device)):
            eager()
            return "the GPU has too little memory left for a graph beside the eager step"
        before, hosts = random_state(self.device), self._python_state()
        recording = Recording(self.device)
        with recording:
            eager()
        if changed := [name for name, value in self._python_state().items() if hosts.get(name) != value]:
            return recording.obstacle or f"each step changes {changed[0]}, which a replay would not"
        earlier, step.recording = step.recording, recording
        obstacle = recording.obstacle
        if earlier is not None and not obstacle:
            obstacle = recording.difference(earlier) or self._capture(step, recording, before)
        recording.written.clear()
        return obstacle

    def _python_state(self) -> dict[str, Any]:
        state = {"Python's random state": repr(random.getstate()), "NumPy's random state": repr(np.random.get_state())}
        for path, module in self.model.named_modules(prefix="model"):
            state |= {f"{path}.{name}": repr(v) for name, v in vars(module).items() if isinstance(v, int | float)}
        return state

    def _capture(self, step: StepGraph, recording: Recording, random_before: dict[str, Any]) -> str | None:
        live, before = zip(*recording.written.values(), strict=True)
        eager, random_after = cloned(live), random_state(self.device)
        try:
            graph = self.captures.capture(recording) if self.captures else recording
            replays: list[Any] = []
            for _ in range(2):
                recording.undo()
                set_random_state(random_before, self.device)
                graph.replay()
                replays.append(live if replays else cloned(live))
            drew_alike = torch.equal(random_state(self.device)[self.device.type], random_after[self.device.type])
            if not (drew_alike and all(map(_agrees, before, eager, *replays))):
                return "the first replay differed from the eager step"
        except Exception as error:  # any operator of any model may refuse
            return f"the capture failed: {first_line(error)}"
        finally:
            foreach_copy_(live, eager)
            set_random_state(random_after, self.device)
        step.graph = graph
        return None


@contextmanager
def _transformers_told_of_capture() -> Iterator[None]:
    """Make transformers skip the shortcuts that read a tensor's value, as it does during a CUDA graph capture.

    Only transformers' own query is patched. torch's is left alone, because Adam refuses to step during a capture.
    """
    utilities: Any = sys.modules.get("transformers.utils.import_utils")
    query = getattr(utilities, "is_cuda_stream_capturing", None)
    if query is None:
        yield
        return
    utilities.is_cuda_stream_capturing = lambda: True
    try:
        yield
    finally:
        utilities.is_cuda_stream_capturing = query


def _form(value: Any) -> object:
    if isinstance(value, Tensor | np.ndarray):
        return value.shape, value.dtype
    return value if isinstance(value, bool) else type(value)


def _agrees(before: Tensor, eager: Tensor, first: Tensor, second: Tensor) -> bool:
    """Return whether a replay matches the eager step.

    Some kernels sum in a nondeterministic order, so the tolerance grows with the difference between two replays.
    """

    def distance(one: Tensor, other: Tensor) -> float:
        return float(torch.dist(one.float().nan_to_num(0, 0, 0), other.float().nan_to_num(0, 0, 0)))

    return distance(first, eager) <= 10 * distance(first, second) + 0.01 * distance(before, eager)


def _has_room(device: torch.device) -> bool:
    """Return whether the GPU has enough memory for a graph.

    A graph reserves a step's working memory, and verifying it needs three copies of what the step writes.
    """
    if device.type != "cuda":
        return True
    usable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return 4 * torch.cuda.max_memory_allocated(device) < usable
