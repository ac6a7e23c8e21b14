"""The one store of a model's pruning masks."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from compress.core import devices
from compress.core.internals import foreach_mul_
from compress.core.layers import layer_weights
from compress.core.modules import device_of


class Masks:
    """Pruning masks of ones and zeros by parameter name. All of them are views of one buffer.

    A zero that `narrow` makes is final. One that `assign` makes is replaceable: the next `assign` may unmask it.
    """

    resets = 0
    """Counts the times that the masks have moved in memory, or that pruned weights may have returned."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.original_weights = sum(weight.numel() for weight in layer_weights(model).values())
        self.awaits_thinning = False
        self._masks: dict[str, Tensor] = {}
        self._replaceable: dict[str, Tensor] = {}
        """Flags of the replaceable zeros, for the tensors that have any."""
        self._lay_out({})

    def __getitem__(self, name: str) -> Tensor:
        return self._masks[name]

    def __contains__(self, name: str) -> bool:
        return name in self._masks

    def items(self) -> Iterable[tuple[str, Tensor]]:
        return self._masks.items()

    def replace(self, masks: Mapping[str, Tensor]) -> None:
        """Replace all masks with these. Their zeros are replaceable."""
        self._lay_out(masks)
        self._replaceable = {name: mask == 0 for name, mask in self._masks.items()}

    def refresh(self, cuts: Mapping[str, Callable[[Tensor], Tensor]] | None = None) -> None:
        """Update the masks after the model's parameters were moved, removed, or sliced by the functions in `cuts`."""
        parameters, cuts = dict(self.model.named_parameters()), cuts or {}

        def followed(held: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: cuts[name](old) if name in cuts else old for name, old in held.items() if name in parameters}

        self._lay_out(followed(self._masks))
        self._replaceable = {name: flags.to(self[name].device) for name, flags in followed(self._replaceable).items()}

    def _lay_out(self, masks: Mapping[str, Tensor]) -> None:
        parameters, weights = dict(self.model.named_parameters()), layer_weights(self.model)
        names = sorted(masks, key=lambda name: name not in weights)
        sizes = [parameters[name].numel() for name in names]
        buffer = torch.empty(sum(sizes), device=device_of(self.model))
        self._masks = {
            name: _shaped_like(piece, parameters[name]).copy_(masks[name])
            for name, piece in zip(names, buffer.split(sizes) if names else (), strict=True)
        }
        self._parameters: list[Tensor] = [parameters[name] for name in names]
        self._views = list(self._masks.values())
        self._of_weights = buffer[: sum(weights[name].numel() for name in names if name in weights)]
        self._unmasked = sum(weight.numel() for name, weight in weights.items() if name not in masks)
        self._sparsity: Tensor | None = None
        self.resets += 1

    def reserve(self, names: Iterable[str]) -> None:
        """Add a mask of ones for each of these parameters that has none."""
        if missing := [name for name in names if name not in self._masks]:
            self._lay_out(self._masks | {name: torch.ones(()) for name in missing})

    def narrow(self, names: list[str], keep: list[Tensor]) -> None:
        """Prune where `keep` is zero. What was pruned before stays pruned."""
        self.reserve(names)
        foreach_mul_([self._masks[name] for name in names], keep)
        for name, kept in zip(names, keep, strict=True):
            if name in self._replaceable:
                self._replaceable[name].logical_and_(kept)
        self._sparsity = None
        self.apply()

    def assign(self, masks: Mapping[str, Tensor]) -> None:
        """Replace these tensors' replaceable zeros with the given masks.

        Final zeros stay. The masks are not yet applied to the weights.
        """
        self.reserve(masks)
        for name, mask in masks.items():
            allowed = self._masks[name].bool()
            if name in self._replaceable:
                allowed |= self._replaceable.pop(name)
            self._masks[name].copy_(mask).mul_(allowed)
            if (replaceable := allowed & (self._masks[name] == 0)).any():
                self._replaceable[name] = replaceable
        self.resets += 1
        self._sparsity = None

    def release(self, names: Iterable[str]) -> None:
        """Unmask these tensors' replaceable zeros, and drop each mask that has no zero left."""
        if held := [name for name in names if name in self._masks]:
            self.assign(dict.fromkeys(held, torch.ones(())))
            gone = {name for name in held if self._masks[name].all()}
            self._lay_out({name: mask for name, mask in self._masks.items() if name not in gone})

    def apply(self) -> None:
        """Multiply each masked parameter by its mask, in place."""
        if self._views:
            if self._views[0].device != self._parameters[0].device:
                self.refresh()
            with torch.no_grad():
                foreach_mul_(self._parameters, self._views)

    @property
    def sparsity(self) -> Tensor:
        """The fraction of the original weights that is masked or removed. It stays on the device to avoid a sync."""
        # Replaying a CUDA graph changes the masks without calling this class, so the cache is only used on the CPU.
        if self._sparsity is None or not devices.reads_are_free(self._sparsity.device):
            total = max(self.original_weights, 1)
            self._sparsity = (total - self._unmasked - self._of_weights.count_nonzero()) / total
        return self._sparsity

    def trained_by(self, optimizer: torch.optim.Optimizer) -> bool:
        """Tell whether the optimizer updates any masked parameter."""
        masked = set(map(id, self._parameters))
        return any(id(parameter) in masked for group in optimizer.param_groups for parameter in group["params"])

    def outline(self) -> dict[str, Any]:
        """Return a state dict that only names the masked tensors. Loading it rebuilds the masks from their zeros."""
        return {
            "masks": dict.fromkeys(self._masks),
            "replaceable": dict.fromkeys(self._replaceable),
            "original_weights": self.original_weights,
            "awaits_thinning": self.awaits_thinning,
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the masks and their flags. Under `replaceable`, None means that all of a mask's zeros are
        replaceable."""
        replaceable = {
            name: None if torch.equal(flags, self[name] == 0) else flags.to("cpu", copy=True)
            for name, flags in self._replaceable.items()
        }
        masks = {name: mask.bool().cpu().contiguous() for name, mask in self._masks.items()}
        return self.outline() | {"masks": masks, "replaceable": replaceable}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.original_weights, self.awaits_thinning = state["original_weights"], state["awaits_thinning"]
        parameters = dict(self.model.named_parameters())
        self._lay_out({name: parameters[name] != 0 if mask is None else mask for name, mask in state["masks"].items()})
        # In the releases that did not store this key, every zero was replaceable.
        replaceable = state.get("replaceable", dict.fromkeys(self._masks))
        self._replaceable = {
            name: self[name] == 0 if flags is None else flags.to(self[name].device, copy=True)
            for name, flags in replaceable.items()
            if name in self._masks
        }


def _shaped_like(flat: Tensor, parameter: Tensor) -> Tensor:
    """View a flat tensor in the parameter's shape and memory format, which keeps foreach operations fast."""
    return flat.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
