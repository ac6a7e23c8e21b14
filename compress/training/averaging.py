"""An exponential moving average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from compress.core.internals import foreach_add_, foreach_copy_, foreach_lerp_, foreach_mul_, foreach_sub
from compress.core.modules import stored_tensors
from compress.core.state import Cut, is_quantized, state_of
from compress.quantization.quantized import quantizers_of


@contextmanager
def swapped_in(live: list[Tensor], values: list[Tensor]) -> Iterator[None]:
    """Temporarily overwrite the `live` tensors with `values`."""
    if not live:
        yield
        return
    saved = [tensor.clone() for tensor in live]
    foreach_copy_(live, values)
    try:
        yield
    finally:
        foreach_copy_(live, saved)


class WeightAverage:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model, self.decay, self.updates = model, decay, 0
        self.averages: dict[str, Tensor] = {}
        self.restructured({})

    def restructured(self, cuts: Mapping[str, Cut]) -> None:
        """Match the averages to the model after a structural edit, such as thinning."""
        # A zero point must stay a whole number, so quantizers are not averaged.
        grids = stored_tensors(quantizers_of(self.model)) if is_quantized(self.model) else {}
        statistics = {name: buffer for name, buffer in self.model.named_buffers() if ".running_" in f".{name}"}
        tensors, skipped = dict(self.model.named_parameters()) | statistics, set(map(id, grids.values()))
        self.live = {name: t.detach() for name, t in tensors.items() if t.is_floating_point() and id(t) not in skipped}
        earlier = {name: cuts[name].take(value) if name in cuts else value for name, value in self.averages.items()}
        self.averages = {
            name: torch.empty_like(live).copy_(earlier.get(name, live)) for name, live in self.live.items()
        }

    def next_weight(self) -> float:
        """Count an update, and return its interpolation weight, which is 1 - decay after a warm-up."""
        self.updates += 1
        return 1 - min(self.decay, self.updates / (self.updates + 9))  # early on, forget the initial weights quickly

    def update(self, weight: Tensor | float) -> None:
        averages, live = list(self.averages.values()), list(self.live.values())
        if isinstance(weight, Tensor):  # the batched lerp takes no single tensor for its weight
            foreach_mul_(changes := foreach_sub(live, averages), weight)
            foreach_add_(averages, changes)
        else:
            foreach_lerp_(averages, live, weight)
        if masked := list(state_of(self.model).masks.items()):
            foreach_mul_([self.averages[name] for name, _ in masked], [mask for _, mask in masked])

    def in_place(self) -> AbstractContextManager[None]:
        """Return a context in which the model has the averaged weights."""
        return swapped_in(list(self.live.values()), list(self.averages.values()))

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "averages": self.averages}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates = state["updates"]
        for name, average in self.averages.items():
            average.copy_(state["averages"][name])
