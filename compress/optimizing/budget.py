"""Greedy allocation of a budget. Each step is the one that adds the least estimated KL divergence per cost saved."""

import glob
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from compress.core.layers import layer_name
from compress.optimizing.cost_model import Allocation, CostModel

Cost = Callable[[Allocation], float]
Policies = list[dict[str, Any]]
_SHRINK = 0.9
"""Each step of sparsity keeps this share of a layer's remaining weights."""
_FEWEST_WEIGHTS = 32
"""A step of sparsity must leave a layer at least this many weights."""


def allocate(costs: CostModel, shares: Mapping[str, float]) -> tuple[Allocation, dict[str, float]]:
    """Return the best allocation within the target `shares`, and the shares that it reaches.

    `shares` maps `bytes`, `macs` or `latency_ms` to the fraction of the unpruned cost that may remain. Bytes come last,
    since removing channels for the other figures saves bytes too.
    """
    allocation = untouched = costs.untouched()
    estimators: dict[str, Cost] = {key: getattr(costs, key) for key in sorted(shares, key=lambda key: key == "bytes")}
    for key, cost in estimators.items():
        allocation = descend(costs, cost, shares[key] * cost(untouched), key == "bytes", allocation)
    wholes = {key: cost(untouched) for key, cost in estimators.items()}  # A model may have no layer that is timed.
    return allocation, {key: cost(allocation) / wholes[key] if wholes[key] else 1 for key, cost in estimators.items()}


def descend(costs: CostModel, cost: Cost, budget: float, sparse: bool, start: Allocation) -> Allocation:
    """Compress greedily from `start` until the cost is within the budget, or no step saves anything.

    Each step adds the least estimated KL divergence per cost saved. This replaces dynamic programming, since a layer's
    cost depends on the widths of two channel groups.
    """
    allocation = start
    while (now := cost(allocation)) > budget:
        options = []
        for option, kl in _steps(costs, allocation, sparse):
            # Saving more than is still needed is worth nothing.
            if (saved := min(now - cost(option), now - budget)) > 0:
                options.append((kl / saved, option))
        if not options:
            break
        allocation = min(options, key=lambda option: option[0])[1]
    return allocation


def _steps(costs: CostModel, allocation: Allocation, sparse: bool) -> Iterator[tuple[Allocation, float]]:
    """Yield each allocation that is one step further, with the KL divergence that the step adds."""

    def changed(field: str, index: int, value: float) -> Allocation:
        values = getattr(allocation, field).copy()
        values[index] = value
        return replace(allocation, **{field: values})

    for group, (share, curve) in enumerate(zip(allocation.filters, costs.curves, strict=True)):
        for further in curve.removed[curve.removed > share][:1]:
            before, after = (costs.kl_of_group(group, amount) for amount in (share, further))
            yield changed("filters", group, further), after - before
    for block in np.flatnonzero(allocation.bypassed == 0).tolist():
        if np.isfinite(kl := costs.kl_of_block(block, allocation)):
            yield changed("bypassed", block, 1), kl
    if not (sparse or costs.bits_save_time):
        return
    remaining = costs.sizes * costs.kept(allocation)[1]
    for layer, (sparsity, bits) in enumerate(zip(allocation.sparsity, allocation.bits, strict=True)):
        now = costs.kl_of_layer(layer, sparsity, bits)
        # A sparse encoding also stores positions, so the first step must be large to save bytes.
        further = 1 - (1 - sparsity) * _SHRINK if sparsity else 0.5
        if costs.has_sparsity and remaining[layer] * (1 - further) >= _FEWEST_WEIGHTS:
            yield changed("sparsity", layer, further), costs.kl_of_layer(layer, further, bits) - now
        if bits > 4:
            yield changed("bits", layer, 4), costs.kl_of_layer(layer, sparsity, 4) - now


def bypassed_layers(costs: CostModel, allocation: Allocation) -> set[str]:
    return {costs.layers[index] for index in np.flatnonzero(costs.present(allocation) == 0)}


def pruning_policies(costs: CostModel, allocation: Allocation) -> Policies:
    """Return the policies that remove the allocation's blocks and channels."""
    policies: Policies = []
    if blocks := [costs.blocks[index] for index in np.flatnonzero(allocation.bypassed)]:
        policies.append({"bypass": {"targets": list(map(glob.escape, blocks))}})
    gone = bypassed_layers(costs, allocation)
    groups = ([name for name in part.weights if name not in gone] for part in costs.groups)
    if widths := _by_amount(zip(allocation.filters, groups, strict=True)):
        every = {"sparsity": widths[0]["sparsity"], "targets": [name for each in widths for name in each["targets"]]}
        keys = {"pattern": "filter"} | costs.pruning | every | ({"overrides": widths[1:]} if widths[1:] else {})
        policies += [{"prune": keys}, {"thin": {}}]
    return policies


def sparsity_policies(costs: CostModel, allocation: Allocation, trains: bool) -> Policies:
    """Return the policies for unstructured pruning: gradual during training, or else one-shot with a refit."""
    amounts = _by_amount(zip(allocation.sparsity, ([name] for name in costs.layers), strict=True))
    if trains:
        return [{"prune": keys | {"ramp": "cubic"}, "end": "60%"} for keys in amounts]
    return [{"prune": keys | costs.pruning} for keys in amounts]


def quantizing_policy(costs: CostModel, allocation: Allocation, keys: dict[str, Any], trains: bool) -> dict[str, Any]:
    """Return the `quantize` policy with these keys and the allocation's bits.

    QAT is used only if some layers have 4 bits. With 8 bits, PTQ is as good and costs no training time. A generative
    model always gets PTQ: the few steps that it has time for can't beat error-compensated rounding.
    """
    narrow = [layer_glob(name) for name, bits in zip(costs.layers, allocation.bits, strict=True) if bits < 8]
    if narrow:
        keys = keys | {"overrides": [*keys.get("overrides", ()), {"targets": narrow} | costs.four_bits]}
    if trains and narrow and costs.has_sparsity:
        keys = {key: value for key, value in keys.items() if key != "max_drop"}
        return {"quantize": {"method": "qat"} | keys, "start": "80%"}
    return {"quantize": {"method": "ptq"} | keys}


def _by_amount(amounts: Iterable[tuple[float, list[str]]]) -> list[dict[str, Any]]:
    targets: dict[float, list[str]] = {}
    for amount, weights in amounts:
        if amount > 0 and weights:
            targets.setdefault(round(float(amount), 5), []).extend(map(layer_glob, weights))
    return [{"sparsity": amount, "targets": names} for amount, names in targets.items()]


def layer_glob(weight: str) -> str:
    return glob.escape(layer_name(weight))
