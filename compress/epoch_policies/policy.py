"""What the policies that count in whole epochs share: their hooks, and how they name and group tensors."""

from collections.abc import Iterable, Mapping, Sequence

from torch import nn

from compress.config.times import EpochWindow
from compress.core.modules import tensor_at
from compress.core.policy import Policy
from compress.core.state import QUANTIZERS
from compress.errors import InputError, suggest
from compress.pruning.patterns import Tiling


class EpochPolicy(Policy):
    """A policy that counts in epochs, so a loop can drive it without knowing their number or length beforehand."""

    window: EpochWindow
    replayable = False

    def begin_epoch(self, epoch: int) -> None:
        """Act at the start of each of the window's epochs."""

    def begin_batch(self, epoch: int, index: int, count: int) -> None:
        """Act before the forward pass of step `index` of the epoch's `count`."""

    def end_batch(self, epoch: int) -> None:
        """Act after the optimizer."""

    def end_epoch(self, epoch: int) -> None:
        """Act at the end of each of the window's epochs."""

    def update(self, step: int) -> None:
        self.begin_epoch(self.window.epoch_of(step))

    def before_step(self, step: int) -> None:
        self.begin_batch(self.window.epoch_of(step), step % self.window.length, self.window.length)

    def after_step(self, step: int) -> None:
        epoch, index = self.window.epoch_of(step), step % self.window.length
        self.end_batch(epoch)
        if index + 1 == self.window.length:
            self.end_epoch(epoch)

    def last_update_in_run(self, at_its_end: bool = False) -> int:
        """Return the first step of the last epoch that the policy acts in, or with `at_its_end` the last step.

        Return -1 if it acts in no epoch of the run.
        """
        return (
            self.window.last_update + at_its_end * (self.window.length - 1)
            if self.window.start < self.window.end
            else -1
        )


def named_amounts(model: nn.Module, amounts: Mapping[str, float]) -> dict[str, float]:
    """Return the amounts by canonical parameter name, as the mask store uses, with `*` expanded to all the others."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    canonical = {id(parameter): name for name, parameter in model.named_parameters()}
    found = {}
    for name, amount in amounts.items():
        if name in parameters:
            found[canonical[id(parameters[name])]] = amount
        elif name != "*":
            raise InputError(f"'{name}' matches no parameter of the model. {suggest(name, parameters)}", ("tensors",))
    others = [name for name in canonical.values() if "*" in amounts and name not in found]
    return found | {name: amounts["*"] for name in others if not name.startswith(f"{QUANTIZERS}.")}


def first_axis_tiling(model: nn.Module, names: Iterable[str], group: str, block: Sequence[int] = (1, 1)) -> Tiling:
    """Return the tiling for a kind of group, after checking that it fits the named tensors.

    As in Distiller, a filter lies along the first axis, whatever the layer's type.
    """
    tiling = Tiling((1, block[0] * block[1], 1), wraps=True) if block[1] > 1 else Tiling.of(group, block)
    for name in names:
        weight = tensor_at(model, name)
        lacks_axes = weight.ndim < {"channel": 2, "filter": 2, "kernel": 3, "block": 3}.get(group, 0)
        if lacks_axes or tiling.misfit(weight):
            problem = f"has no {group}s" if lacks_axes else f"can't be cut into blocks of {list(block)}"
            raise InputError(f"{name}, of shape {list(weight.shape)}, {problem}. Choose another group.", ("tensors",))
    return tiling
