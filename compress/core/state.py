"""All that compression adds to a model, in one object that lives on the model and is copied with it."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from compress.core.masks import Masks
from compress.core.modules import Bypass, owner_of, stored_tensors, tensor_at
from compress.core.norms import RotatedNorm
from compress.core.placement import AnyPlacement

QUANTIZERS = "_quantizers"
"""The child that holds a model's quantizers, so that its state dict has them."""
_ATTRIBUTE = "_nncompress"
_held: "weakref.WeakSet[CompressionState]" = weakref.WeakSet()

Patches = dict[str, dict[str, list[Any]]]
"""The sizes that replace literals in the model's code, by mode and node key."""


@dataclass
class Cut:
    """A tensor that thinning replaced. `take` slices any tensor of the old shape in the same way."""

    old: Tensor
    new: Tensor
    take: Callable[[Tensor], Tensor]


class CompressionState:
    """A model's pruning masks, patched sizes, quantizer placement and hooks. `state_of` returns it."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.masks = model, Masks(model)
        self.patches: Patches | None = None
        """The patched sizes, or None while the model runs its own code."""
        self.rewritten: Any = None
        """The rewritten graphs that run in place of the model's own code, if it is patched."""
        self.placement: AnyPlacement | None = None
        self.untied: list[str] = []
        """The parameters that the model's code ties to another, but that have values of their own."""
        self.hooks: list[RemovableHandle] = []
        self._replaced: list[nn.Module] = []
        self._observer: weakref.WeakMethod[Callable[[Mapping[str, Cut]], None]] | None = None
        self._holds_masks = False

    def replace_forward(self, module: nn.Module, forward: Callable[..., Any] | None) -> None:
        """Replace a module's `forward`, keeping its identity, class and names. None restores its own `forward`."""
        vars(module).pop("forward", None)
        self._replaced = [other for other in self._replaced if other is not module]
        if forward is not None:
            vars(module)["forward"] = forward
            self._replaced.append(module)

    def untie(self, names: Iterable[str]) -> None:
        """Give each of these parameters a tensor of its own."""
        for name in names:
            if name not in self.untied:
                shared = tensor_at(self.model, name)
                setattr(*owner_of(self.model, name), nn.Parameter(shared.detach().clone(), shared.requires_grad))
                self.untied.append(name)

    def attach_quantizers(self, quantizers: nn.Module, placement: AnyPlacement) -> None:
        self.placement = placement
        self.model.add_module(QUANTIZERS, quantizers.train(self.model.training))

    def observe_edits(self, method: Callable[[Mapping[str, Cut]], None]) -> None:
        """Register the scheduler's method for `edited` to call. It is held weakly, and copies of the model drop it."""
        self._observer = weakref.WeakMethod(method)

    def edited(self, cuts: Mapping[str, Cut] | None = None) -> None:
        """Notify the observer. Call this after the model's shapes or graph have changed."""
        if method := self._observer and self._observer():
            method(cuts or {})

    def hold_masks(self) -> None:
        """Apply the masks after each step of any optimizer that trains this model, where no scheduler does."""
        self._holds_masks = True
        _watch_optimizers()
        _held.add(self)

    def structure(self) -> dict[str, Any]:
        """Return the edits as plain data, which `scheduling.structure.restore` repeats on a newly built model."""
        shapes = {name: list(tensor.shape) for name, tensor in stored_tensors(self.model).items()}
        edits: dict[str, Any] = {"shapes": shapes, "patches": self.patches, "quantization": self.placement}
        for key, kind in (("bypassed", Bypass), ("rotated_norms", RotatedNorm)):
            if paths := [path for path, module in self.model.named_modules() if isinstance(module, kind)]:
                edits[key] = paths
        return edits | ({"untied": self.untied} if self.untied else {})

    def state_dict(self) -> dict[str, Any]:
        return {"structure": self.structure(), "masks": self.masks.state_dict()}

    def detach(self) -> None:
        """Remove this state, leaving a plain model that runs its own code. It keeps its widths and its zeros."""
        for module in self._replaced:
            del module.forward
        for hook in self.hooks:
            hook.remove()
        if self.placement:
            delattr(self.model, QUANTIZERS)
        _held.discard(self)
        delattr(self.model, _ATTRIBUTE)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_observer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._holds_masks:
            self.hold_masks()


def state_of(model: nn.Module) -> CompressionState:
    """Return the model's compression state, creating it on first use."""
    if _ATTRIBUTE not in vars(model):
        setattr(model, _ATTRIBUTE, CompressionState(model))
    state: CompressionState = getattr(model, _ATTRIBUTE)
    return state


def untie_where_different(model: nn.Module, loaded: Mapping[str, Tensor]) -> None:
    """Untie the parameters that are about to be loaded with different values, as the last would overwrite the others.

    transformers builds Flan-T5 with its output layer tied to its embedding, although the published two differ.
    """
    first: dict[int, Tensor] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if name in loaded:
            earlier = first.setdefault(id(parameter), loaded[name])
            if earlier is not loaded[name] and not torch.equal(earlier, loaded[name]):
                state_of(model).untie([name])


def is_quantized(model: nn.Module) -> bool:
    return hasattr(model, QUANTIZERS)


@functools.cache
def _watch_optimizers() -> None:
    """Register a global hook that applies the held masks after each optimizer step.

    The hook is global because a user's optimizer may not exist yet when the model is pruned.
    """

    def apply_masks(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for state in _held:
            if state.masks.trained_by(optimizer):
                state.masks.apply()

    register_optimizer_step_post_hook(apply_masks)
