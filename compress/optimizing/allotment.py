"""Spending a budget: always the step that saves the most for the harm that it does."""

import glob
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from compress.core.layers import layer_name
from compress.optimizing.landscape import Allocation, Landscape

Cost = Callable[[Allocation], float]
_SHRINK = 0.9
_FEWEST_WEIGHTS = 32


def descent(
    landscape: Landscape, cost: Cost, sparse: bool, start: Allocation, budget: float = 0
) -> Iterator[tuple[Allocation, float]]:
    """Ever cheaper allocations, down to the budget, each with the harm that it adds to the first.

    A layer's cost depends on two groups' widths, so this greedy knapsack stands in for dynamic programming.
    """
    allocation, total = start, 0.0
    yield allocation, total
    while (now := cost(allocation)) > budget:
        options = []
        for option, harm in _steps(landscape, allocation, sparse):
            # Saving more than is still needed is worth nothing.
            if (saved := min(now - cost(option), now - budget)) > 0:
                options.append((harm / saved, harm, option))
        if not options:
            return
        _, harm, allocation = min(options, key=lambda option: option[0])
        yield allocation, (total := total + harm)


def allot(landscape: Landscape, cost: Cost, budget: float, sparse: bool, start: Allocation) -> Allocation:
    """The least harmful allocation within the budget or, if there is none, the smallest."""
    return list(descent(landscape, cost, sparse, start, max(budget, 0)))[-1][0]


def _steps(landscape: Landscape, allocation: Allocation, sparse: bool) -> Iterator[tuple[Allocation, float]]:
    def changed(field: str, index: int, value: float) -> Allocation:
        values = getattr(allocation, field).copy()
        values[index] = value
        return replace(allocation, **{field: values})

    for group, (share, curve) in enumerate(zip(allocation.filters, landscape.curves, strict=True)):
        for further in curve.removed[curve.removed > share][:1]:
            before, after = (landscape.harm_of_group(group, amount) for amount in (share, further))
            yield changed("filters", group, further), after - before
    for block in np.flatnonzero(allocation.bypassed == 0).tolist():
        if np.isfinite(harm := landscape.harm_of_block(block, allocation)):
            yield changed("bypassed", block, 1), harm
    remaining = landscape.sizes * landscape.kept(allocation)[1]
    for layer, (sparsity, bits) in enumerate(zip(allocation.sparsity, allocation.bits, strict=True) if sparse else ()):
        now = landscape.harm_of_layer(layer, sparsity, bits)
        # Positions cost bytes too, so the first step must be a long one.
        further = 1 - (1 - sparsity) * _SHRINK if sparsity else 0.5
        if remaining[layer] * (1 - further) >= _FEWEST_WEIGHTS:
            yield changed("sparsity", layer, further), landscape.harm_of_layer(layer, further, bits) - now
        if bits > 4:
            yield changed("bits", layer, 4), landscape.harm_of_layer(layer, sparsity, 4) - now


def as_policies(
    landscape: Landscape, allocation: Allocation, quantize: dict[str, Any] | None, trains: bool
) -> list[dict[str, Any]]:
    """Ordinary policies, with these keys in `quantize`. Without training, all happens at once."""
    policies: list[dict[str, Any]] = []
    if blocks := [landscape.blocks[index] for index in np.flatnonzero(allocation.bypassed)]:
        policies.append({"bypass": {"targets": list(map(glob.escape, blocks))}})
    gone = {landscape.layers[index] for index in np.flatnonzero(landscape.present(allocation) == 0)}
    groups = ([name for name in part.weights if name not in gone] for part in landscape.groups)
    if widths := _by_amount(zip(allocation.filters, groups, strict=True)):
        every = {"sparsity": widths[0]["sparsity"], "targets": [name for each in widths for name in each["targets"]]}
        keys = {"pattern": "filter"} | landscape.pruning | every | ({"overrides": widths[1:]} if widths[1:] else {})
        policies += [{"prune": keys}, {"thin": {}}]
    for keys in _by_amount(zip(allocation.sparsity, ([name] for name in landscape.layers), strict=True)):
        policies.append(
            {"prune": keys | {"ramp": "cubic"}, "end": "60%"} if trains else {"prune": keys | landscape.pruning}
        )
    if quantize is not None:
        narrow = [_glob(name) for name, bits in zip(landscape.layers, allocation.bits, strict=True) if bits < 8]
        overrides = [*quantize.get("overrides", ()), *[{"targets": narrow, "weight_bits": 4}] * bool(narrow)]
        keys = {"method": "ptq"} | quantize | ({"overrides": overrides} if overrides else {})
        if trains and narrow:  # with 8 bits, PTQ is as good and costs no training time
            keys.pop("max_drop", None)
            policies.append({"quantize": keys | {"method": "qat"}, "start": "80%"})
        else:
            policies.append({"quantize": keys})
    return policies


def _by_amount(amounts: Iterable[tuple[float, list[str]]]) -> list[dict[str, Any]]:
    targets: dict[float, list[str]] = {}
    for amount, weights in amounts:
        if amount > 0 and weights:
            targets.setdefault(round(float(amount), 5), []).extend(map(_glob, weights))
    return [{"sparsity": amount, "targets": names} for amount, names in targets.items()]


def _glob(weight: str) -> str:
    return glob.escape(layer_name(weight))
