"""Activation statistics for each filter, measured at the first ReLU module that runs after its layer."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from compress.core.inputs import call
from compress.core.modules import owner_of, preserve_state
from compress.core.samples import Samples
from compress.errors import InputError
from compress.pruning.criteria import ACTIVATION_CRITERIA

_BATCHES = 8


class _Hook:
    """A forward hook that does nothing in a deep copy of the model, so that only the original feeds the statistics."""

    def __init__(self, action: Callable[[nn.Module, Any], None]) -> None:
        self.action = action

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self.action(module, output)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Hook":
        return _Hook(lambda *_: None)


class Activity:
    """Collects the activation statistics by which filters are ranked.

    If `samples` has data, it runs its own forward passes. Otherwise it hooks into the user's passes, and prefers their
    latest validation to their training passes.
    """

    def __init__(self, samples: Samples, weights: Iterable[str], criterion: str) -> None:
        self.model, self.samples = samples.model, samples
        self.weights, self.measure = list(weights), ACTIVATION_CRITERIA[criterion]
        self.totals: dict[str, dict[bool, Tensor]] = {}
        """The summed scores, keyed by the weight's name and then by whether the model was in training mode."""
        self._modes: dict[str, bool] = {}
        self._waiting: set[str] = set()
        self._hooks: list[RemovableHandle] = []
        if samples.data is None:
            self._attach()

    def _attach(self) -> None:
        for name in self.weights:
            layer = owner_of(self.model, name)[0]
            self._hooks.append(layer.register_forward_hook(_Hook(partial(self._ran, name))))
        for module in self.model.modules():
            if isinstance(module, nn.ReLU | nn.ReLU6):
                self._hooks.append(module.register_forward_hook(_Hook(self._see)))

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _ran(self, name: str, layer: nn.Module, output: Any) -> None:
        self._waiting.add(name)

    def _see(self, relu: nn.Module, output: Tensor) -> None:
        training = relu.training
        while self._waiting:
            name = self._waiting.pop()
            scores = self.measure(output.detach().float().transpose(0, 1).flatten(1)) * len(output)
            totals = self.totals.setdefault(name, {})
            continues = self._modes.get(name) == training and totals[training].shape == scores.shape
            totals[training], self._modes[name] = totals[training] + scores if continues else scores, training

    def collect(self) -> None:
        """Measure the statistics anew if there is data. In either case, later passes start new sums."""
        if self.samples.data is not None:
            self.totals, self._modes = {}, {}
            self._attach()
            try:
                with preserve_state(self.model), torch.no_grad():
                    for batch in self.samples.batches(_BATCHES):
                        call(self.model, batch.inputs)
            finally:
                self.detach()
        self._modes = {}

    def scores(self, name: str, filters: int) -> Tensor:
        totals = self.totals.get(name, {})
        scores = totals.get(False, totals.get(True))
        if scores is None or len(scores) != filters:
            raise InputError(
                f"there are no activation statistics for {name}. A ReLU module must follow its layer, and the model "
                "must have run on some data before the policy starts."
            )
        return self.samples.broadcast(scores)

    def state_dict(self) -> dict[str, Any]:
        return {"totals": {name: dict(totals) for name, totals in self.totals.items()}, "modes": dict(self._modes)}

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        saved = state["totals"].items()
        self.totals = {name: {mode: total.to(device) for mode, total in totals.items()} for name, totals in saved}
        self._modes = dict(state["modes"])
