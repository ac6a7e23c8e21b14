"""Shrinking a value's outlier channels and growing the weights that read them, after "SmoothQuant" (Xiao 2023)."""

from collections import Counter, defaultdict

import torch
from torch import Tensor, fx, nn

from compress.core.modules import tensor_at
from compress.core.placement import Placement
from compress.graph.folding import by_key
from compress.graph.operation import Operation
from compress.graph.operators import operator_of, source_of
from compress.quantization.grid import Grid
from compress.quantization.quantizers import round_dynamically
from compress.quantization.survey import Survey

_WORTHWHILE = 0.7
"""Smoothing must bring the error below this share of what it was, since it costs a multiplication at run time."""
_COMPENSATED = 0.5
"""About this much of the weights' error is left after compensated rounding."""
_OUTPUTS = 256


def smoothable(model: nn.Module, graph: fx.Graph, placement: Placement) -> dict[fx.Node, list[str]]:
    """Return the values that are quantized only for linear layers, each with the keys of those layers."""
    nodes, found = by_key(graph), defaultdict[fx.Node, list[str]](list)
    uses = Counter(entry["weight"] for entry in placement["layers"].values())
    for key, entry in placement["layers"].items():
        if (entry.get("dynamic") and not entry.get("group_size")) or (
            entry["source"] and placement["activations"][entry["source"]]["readers"]
        ):
            found[source_of(nodes[key])].append(key)

    def is_own_linear(key: str) -> bool:
        name = placement["layers"][key]["weight"]
        return (
            operator_of(nodes[key], model).kind == "linear"
            and uses[name] == 1
            and not placement["layers"][key].get("tied")
        )

    return {node: keys for node, keys in found.items() if all(map(is_own_linear, keys))}


@torch.no_grad()
def smoothing_factors(inputs: Tensor, weight: Tensor, grid: Grid) -> Tensor | None:
    """Return the per-channel factors that lower the quantization error most, or None if none lower it enough.

    `inputs` is a sample of shape (rows, channels), and `weight` has all (outputs, channels) that read it. Smoothing
    every layer does more harm than good.
    """
    weight = weight[:: 1 + len(weight) // _OUTPUTS]
    exact, peaks = inputs @ weight.t(), inputs.abs().amax(0)
    peaks = (peaks / peaks.median().clamp_min(1e-20)).clamp(1, 1e6)

    def error(factors: Tensor) -> float:
        x, rows = inputs / factors, weight * factors
        rounded = grid.round(rows, *grid.fit(rows.amin(1, keepdim=True), rows.amax(1, keepdim=True)))
        of_inputs, of_weights = round_dynamically(x) @ rows.t() - exact, x @ rounded.t() - exact
        return float(of_inputs.square().sum() + _COMPENSATED * of_weights.square().sum())

    candidates = [(peaks / floor).clamp_min(1) ** strength for floor in (1, 2, 4) for strength in (0.5, 0.75, 1.0)]
    best = min(candidates, key=error)
    return (
        1 / best.reciprocal().bfloat16().float() if error(best) < _WORTHWHILE * error(torch.ones_like(peaks)) else None
    )


def plan_smoothing(model: nn.Module, graph: fx.Graph, placement: Placement, survey: Survey) -> dict[str, Tensor]:
    """Choose the layers to smooth, mark them in the placement, and return their factors by layer key."""
    nodes, chosen = by_key(graph), dict[str, Tensor]()
    for node, keys in smoothable(model, graph, placement).items():
        if node not in survey.samples:  # It was on an earlier quantizer's grid when the survey was made.
            continue
        entries = [placement["layers"][key] for key in keys]
        weights = [
            Operation.of_node(nodes[key], model).outputs_first(tensor_at(model, entry["weight"]))
            for key, entry in zip(keys, entries, strict=True)
        ]
        factors = smoothing_factors(
            survey.samples[node].sample[0], torch.cat(weights).float(), Grid(*entries[0]["grid"])
        )
        if factors is not None:
            chosen |= dict.fromkeys(keys, factors)
            for entry in (*entries, *(placement["activations"][each["source"]] for each in entries if each["source"])):
                entry["smoothed"] = len(factors)
    return chosen
