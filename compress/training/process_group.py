"""What the training loop asks of the processes that train together. This is the group of one."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor, nn

from compress.core.state import Cut

if TYPE_CHECKING:
    from compress.training.stepper import Stepper

T = TypeVar("T")


class ProcessGroup:
    rank, size = 0, 1

    def share(self, work: Callable[[], T]) -> T:
        """The first worker does the work, and every worker gets its result or its error."""
        return work()

    def gather(self, value: T) -> list[T]:
        return [value]

    def all_reduce(self, values: Tensor) -> Tensor:
        return values

    def broadcast(self, values: Tensor) -> Tensor:
        return values

    def any(self, flags: Sequence[bool]) -> Sequence[bool]:
        """Whether any worker has raised each flag. All hear of it at the same step, which may be the next."""
        return flags

    def replica(self, stepper: "Stepper") -> "Replica":
        return Replica()


class Replica:
    """One worker's copy of a model, and how it keeps up with the others. Alone, there is nothing to do."""

    trains_apart = False
    """Whether workers have weights and optimizer states of their own between exchanges."""

    def wrap(self, model: nn.Module) -> nn.Module:
        """To be repeated after each structural edit."""
        return model

    def cut(self, cuts: Mapping[str, Cut]) -> None:
        pass

    def accumulating(self) -> AbstractContextManager[object]:
        """Around the passes of a step but its last."""
        return nullcontext()

    def after_backward(self) -> None:
        pass

    def after_step(self) -> None:
        pass

    def unite(self) -> None:
        """Give all workers one model, as they need before a policy acts on it."""

    def consensus(self) -> AbstractContextManager[object]:
        """That one model, for a moment only."""
        return nullcontext()

    def traffic(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, states: Sequence[Mapping[str, Any]]) -> None:
        """From the states of all the workers that there were, whose number may have changed."""
