"""Depth pruning: whole residual blocks are replaced by the identity."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from compress.config.pruning import BypassSettings
from compress.config.times import Window
from compress.core.inputs import Inputs
from compress.core.layers import layer_weights
from compress.core.modules import Bypass
from compress.core.policy import Plan, Policy
from compress.core.probes import probe, runs_on
from compress.core.samples import Samples
from compress.core.state import state_of
from compress.errors import InputError, suggest
from compress.graph.parts import record_calls
from compress.graph.rewritten import Rewritten

_LEAST_CORRELATION = 0.25


class BlockRemover(Policy):
    """The policy that bypasses blocks. It acts in its constructor, so that later policies see the remaining layers."""

    idle_between_updates = replayable = True

    def __init__(self, settings: BypassSettings, window: Window, model: nn.Module, samples: Samples) -> None:
        super().__init__(model, window)
        if Rewritten.of(model):
            raise InputError("thinning has replaced this model's code by a graph. Bypass its blocks before thinning.")
        example = samples.example()
        blocks, chosen = list(_blocks(model, example)), list[str]()
        for index, glob in enumerate(settings.targets):
            if not (matches := [path for path in blocks if fnmatchcase(path, glob)]):
                what = "member of a Sequential or ModuleList that has layers, runs once and keeps its input's shape"
                raise InputError(f"'{glob}' matches no {what}. {suggest(glob, blocks)}", ("targets", index))
            chosen += matches
        chosen = [path for path in blocks if path in chosen and not _is_inside(path, chosen)]
        self._masks, self._removed = self.masks.state_dict(), bypass(model, chosen)
        if not runs_on(model, example):
            self.undo()
            raise InputError(
                "the model does not run without these blocks. Its code may read their attributes.", ("targets",)
            )
        self.plan = Plan(f"bypass {', '.join(chosen)}")

    def undo(self) -> None:
        for path, block in self._removed.items():
            self.model.set_submodule(path, block)
        self.masks.load_state_dict(self._masks)


def bypass(model: nn.Module, paths: list[str]) -> dict[str, nn.Module]:
    """Replace these blocks by `Bypass` modules, and return the removed blocks by path."""
    masks, removed = state_of(model).masks, {path: model.get_submodule(path) for path in paths}
    for path, block in removed.items():
        model.set_submodule(path, Bypass().train(block.training))
    if removed:
        masks.refresh()
    return removed


@contextmanager
def bypassing(model: nn.Module, path: str) -> Iterator[None]:
    block = model.get_submodule(path)
    model.set_submodule(path, Bypass())
    try:
        yield
    finally:
        model.set_submodule(path, block)


def residual_blocks(model: nn.Module, example: Inputs) -> list[str]:
    """Return the innermost blocks whose output correlates with their input, and without which the model still runs."""
    found = []
    for path, (given, result) in ({} if Rewritten.of(model) else _blocks(model, probe(model, example))).items():
        if torch.corrcoef(torch.stack([given.flatten(), result.flatten()]).float())[0, 1] > _LEAST_CORRELATION:
            with bypassing(model, path):
                found += [path] * runs_on(model, example)
    return [path for path in found if not any(_is_inside(other, [path]) for other in found)]


def _blocks(model: nn.Module, inputs: Inputs) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the input and output of each candidate block, by path. A block that has a shared weight is left out."""
    owners = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    paths = [
        f"{parent}.{name}".lstrip(".")
        for parent, container in model.named_modules()
        if isinstance(container, nn.Sequential | nn.ModuleList)
        for name, member in container.named_children()
        if any(member.children()) and layer_weights(member) and all(owners[id(p)] == 1 for p in member.parameters())
    ]
    calls = record_calls(model, inputs, paths)
    counts = Counter(call.path for call in calls)
    return {
        call.path: (call.args[0], call.result)
        for call in calls
        if counts[call.path] == 1
        and call.args
        and isinstance(call.args[0], Tensor)
        and isinstance(call.result, Tensor)
        and call.args[0].shape == call.result.shape
    }


def _is_inside(name: str, paths: list[str]) -> bool:
    return name.startswith(tuple(f"{path}." for path in paths))
