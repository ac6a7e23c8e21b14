"""Spending a budget: always the step that saves the most for the harm that it does."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from compress.core.layers import layer_name
from compress.optimizing.landscape import FILTER_PRUNING, Allocation, Landscape

Cost = Callable[[Allocation], float]
_SHRINK = 0.9
_NARROW = 0.97
_FEWEST_FILTERS = 2
_FEWEST_WEIGHTS = 32


def allot(landscape: Landscape, cost: Cost, budget: float, sparse: bool, start: Allocation | None = None) -> Allocation:
    """The least harmful allocation within the budget or, if there is none, the smallest."""
    allocation = start or landscape.untouched()
    while (now := cost(allocation)) > budget:
        best, best_price = None, np.inf
        for option, harm in _steps(landscape, allocation, sparse):
            # Saving more than is still needed is worth nothing.
            if (saved := min(now - cost(option), now - budget)) > 0 and harm / saved < best_price:
                best, best_price = option, harm / saved
        if best is None:
            break
        allocation = best
    return allocation


def _steps(landscape: Landscape, allocation: Allocation, sparse: bool) -> Iterator[tuple[Allocation, float]]:
    def changed(field: str, index: int, value: float) -> Allocation:
        values = getattr(allocation, field).copy()
        values[index] = value
        return replace(allocation, **{field: values})

    for group, (share, width) in enumerate(zip(allocation.filters, landscape.widths, strict=True)):
        if (kept := int(round(width * (1 - share)) * _NARROW)) >= _FEWEST_FILTERS:
            before, after = (landscape.harm_of_group(group, amount, sparse) for amount in (share, 1 - kept / width))
            yield changed("filters", group, 1 - kept / width), after - before
    remaining = landscape.sizes * landscape.kept(allocation)[1]
    for layer, (sparsity, bits) in enumerate(zip(allocation.sparsity, allocation.bits, strict=True) if sparse else ()):
        now = landscape.harm_of_layer(layer, sparsity, bits)
        # Positions cost bytes too, so the first step must be a long one.
        further = 1 - (1 - sparsity) * _SHRINK if sparsity else 0.5
        if remaining[layer] * (1 - further) >= _FEWEST_WEIGHTS:
            yield changed("sparsity", layer, further), landscape.harm_of_layer(layer, further, bits) - now
        if bits > 4:
            yield changed("bits", layer, 4), landscape.harm_of_layer(layer, sparsity, 4) - now


def as_schedule(
    landscape: Landscape, allocation: Allocation, quantize: dict[str, Any] | None, trains: bool
) -> dict[str, Any]:
    """An ordinary schedule, with these keys in its `quantize` policy. Without training, all happens at once."""

    def pruning(amounts: Iterable[tuple[float, list[str]]], **keys: Any) -> list[dict[str, Any]]:
        targets: dict[float, list[str]] = {}
        for amount, weights in amounts:
            if amount > 0:
                targets.setdefault(round(float(amount), 4), []).extend(map(layer_name, weights))
        return [{"prune": keys | {"sparsity": amount, "targets": names}} for amount, names in targets.items()]

    groups = zip(allocation.filters, (part.weights for part in landscape.groups), strict=True)
    policies = pruning(groups, **FILTER_PRUNING)
    if policies:
        policies.append({"thin": {}})
    layers = zip(allocation.sparsity, ([name] for name in landscape.layers), strict=True)
    policies += [policy | {"end": "60%"} for policy in pruning(layers, ramp="cubic")] if trains else pruning(layers)
    if trains:
        policies.append({"distill": {"teacher": "baseline"}})
    if quantize is not None:
        narrow = [layer_name(name) for name, bits in zip(landscape.layers, allocation.bits, strict=True) if bits < 8]
        overrides = {"overrides": [{"targets": narrow, "weight_bits": 4}]} if narrow else {}
        is_qat = trains and bool(narrow)  # with 8 bits, PTQ is as good and costs no training time
        keys = {"method": "qat" if is_qat else "ptq"} | quantize | overrides
        policies.append({"quantize": keys} | ({"start": "80%"} if is_qat else {}))
    return {"policies": policies}
