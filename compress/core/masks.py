"""The one store of a model's pruning masks."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from compress.core import devices
from compress.core.internals import foreach_mul_
from compress.core.layers import layer_weights
from compress.core.modules import device_of


class Masks:
    """Masks of ones and zeros by parameter name, all of them views of one buffer."""

    resets = 0
    """Counts the times that the masks have moved in memory, or that pruned weights may have returned."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.original_weights = sum(weight.numel() for weight in layer_weights(model).values())
        self.awaits_thinning = False
        self._masks: dict[str, Tensor] = {}
        self.replace({})

    def __getitem__(self, name: str) -> Tensor:
        return self._masks[name]

    def __contains__(self, name: str) -> bool:
        return name in self._masks

    def items(self) -> Iterable[tuple[str, Tensor]]:
        return self._masks.items()

    def replace(self, masks: Mapping[str, Tensor]) -> None:
        """Lay the store out anew, for the parameters that the model has now."""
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
        if missing := [name for name in names if name not in self._masks]:
            self.replace(self._masks | {name: torch.ones(()) for name in missing})

    def narrow(self, names: list[str], keep: list[Tensor]) -> None:
        """Prune where `keep` is zero. What was pruned before stays pruned."""
        self.reserve(names)
        foreach_mul_([self._masks[name] for name in names], keep)
        self._sparsity = None
        self.apply()

    def assign(self, masks: Mapping[str, Tensor]) -> None:
        """Put these in the place of the tensors' masks, so pruned weights may return. Nothing is applied yet."""
        self.reserve(masks)
        for name, mask in masks.items():
            self._masks[name].copy_(mask)
        self.resets += 1
        self._sparsity = None

    def release(self, names: Iterable[str]) -> None:
        if gone := self._masks.keys() & set(names):
            self.replace({name: mask for name, mask in self._masks.items() if name not in gone})

    def apply(self) -> None:
        if self._views:
            if self._views[0].device != self._parameters[0].device:
                self.replace(self._masks)
            with torch.no_grad():
                foreach_mul_(self._parameters, self._views)

    @property
    def sparsity(self) -> Tensor:
        """The share of the original weights that is masked or removed. It stays on the device, so nothing waits."""
        # A replayed step changes the masks without running any of this class.
        if self._sparsity is None or not devices.reads_are_free(self._sparsity.device):
            total = max(self.original_weights, 1)
            self._sparsity = (total - self._unmasked - self._of_weights.count_nonzero()) / total
        return self._sparsity

    def trained_by(self, optimizer: torch.optim.Optimizer) -> bool:
        masked = set(map(id, self._parameters))
        return any(id(parameter) in masked for group in optimizer.param_groups for parameter in group["params"])

    def outline(self) -> dict[str, Any]:
        """A state that only names the masked tensors. Loading it takes their zeros for the masks."""
        masks = dict.fromkeys(self._masks)
        return {"masks": masks, "original_weights": self.original_weights, "awaits_thinning": self.awaits_thinning}

    def state_dict(self) -> dict[str, Any]:
        return self.outline() | {"masks": {name: mask.bool().cpu().contiguous() for name, mask in self._masks.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.original_weights, self.awaits_thinning = state["original_weights"], state["awaits_thinning"]
        parameters = dict(self.model.named_parameters())
        self.replace({name: parameters[name] != 0 if mask is None else mask for name, mask in state["masks"].items()})


def _shaped_like(flat: Tensor, parameter: Tensor) -> Tensor:
    """A view in the parameter's memory format, which keeps batched operations on their fast path."""
    return flat.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
