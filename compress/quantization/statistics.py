"""Activation ranges from a few statistics, which are measured or read from a file."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from compress.calibration.engine import Batches, observe
from compress.config.quantization import ActivationRule
from compress.config.reader import parse_file
from compress.core.placement import Placement
from compress.errors import InputError
from compress.graph.folding import by_key
from compress.graph.operators import source_of
from compress.quantization.rules import is_relu, node_names

Record = Mapping[str, float]
"""An activation's `min`, `max`, `avg_min`, `avg_max`, `mean`, `std`, and `b`, the mean absolute deviation."""

# ACIQ's clipping factors for 2 to 9 bits, from "Post training 4-bit quantization" (Banner 2019).
_ACIQ = {
    "gauss": ("std", (1.71, 2.15, 2.55, 2.93, 3.28, 3.61, 3.92, 4.2)),
    "laplace": ("b", (2.83, 3.89, 5.03, 6.2, 7.41, 8.64, 9.89, 11.16)),
}
_NEEDS = {
    "minmax": ("min", "max"),
    "average": ("avg_min", "avg_max"),
    "std": ("min", "max", "mean", "std"),
    "gauss": ("avg_min", "mean", "std"),
    "laplace": ("avg_min", "mean", "b"),
}


def clipped_range(record: Record, rule: ActivationRule, before_relu: bool) -> tuple[float, float]:
    if rule.clip == "minmax":
        low, high = record["min"], record["max"]
    elif rule.clip == "average":
        low, high = record["avg_min"], record["avg_max"]
    elif rule.clip == "std":
        reach = (rule.n_stds or 0) * record["std"]
        low, high = max(record["min"], record["mean"] - reach), min(record["max"], record["mean"] + reach)
    else:
        half = (before_relu or rule.half_range) and rule.grid == "asymmetric"
        spread, factors = _ACIQ[rule.clip]
        alpha = factors[rule.bits - 2 + half] * record[spread]
        if rule.grid == "asymmetric":
            low = max(record["avg_min"], record["mean"] - alpha, 0 if before_relu else -math.inf)
            high = low + alpha * (1 if half else 2)
        else:
            high = abs(record["mean"]) + alpha
            low = -high
    return (max(low, 0), max(high, 0)) if before_relu else (low, high)


def ranges_by_rule(
    model: nn.Module, graph: fx.Graph, placement: Placement, file: str | None, batches: Batches
) -> dict[str, tuple[float, float]]:
    """Return the range of each activation whose placement has a rule. Either all have one, or none."""
    if not any("rule" in entry for entry in placement["activations"].values()):
        return {}
    records = read_records(Path(file), model, graph, placement) if file else _measure(model, graph, placement, batches)
    nodes = by_key(graph)
    return {
        key: clipped_range(records[key], ActivationRule.parse(entry["rule"]), is_relu(nodes[key], model))
        for key, entry in placement["activations"].items()
    }


def _described(model: nn.Module, graph: fx.Graph, placement: Placement) -> dict[str, fx.Node]:
    """Return the node whose statistics set each quantizer's range. For a ReLU, that is its input."""
    nodes = by_key(graph)
    return {
        key: source_of(nodes[key]) if is_relu(nodes[key], model) else nodes[key] for key in placement["activations"]
    }


def _measure(model: nn.Module, graph: fx.Graph, placement: Placement, samples: Batches) -> dict[str, Record]:
    described = _described(model, graph, placement)
    figures: dict[fx.Node, list[Tensor]] = {node: [] for node in described.values()}

    def see(node: fx.Node, value: Tensor) -> None:
        x = value.float().reshape(len(value), -1)
        figures[node].append(
            torch.stack([x.amin(1), x.amax(1), x.mean(1), x.square().mean(1), (x - x.mean()).abs().mean(1)]).cpu()
        )

    observe(model, graph, samples, outputs={node: partial(see, node) for node in figures})
    records: dict[str, Record] = {}
    for key, node in described.items():
        rows = torch.cat(figures[node], 1).double()
        low, high, mean, square, deviation = rows.mean(1).tolist()
        extremes = {"min": float(rows[0].min()), "max": float(rows[1].max()), "avg_min": low, "avg_max": high}
        records[key] = extremes | {"mean": mean, "std": max(square - mean**2, 0) ** 0.5, "b": deviation}
    return records


def _lookup(content: Any, *path: str) -> Any:
    for part in path:
        content = content.get(part) if isinstance(content, dict) else None
    return content if isinstance(content, dict) else None


def read_records(path: Path, model: nn.Module, graph: fx.Graph, placement: Placement) -> dict[str, Record]:
    """Read each activation quantizer's statistics from a file.

    The file has, for each module's name, a record under `output` and one for each index under `inputs`.
    """
    content = parse_file(path).data
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no statistics. Expected `inputs` and `output` under each module's name.")
    modules = {f".{name}".replace(".module.", ".", 1)[1:]: entry for name, entry in content.items()}
    names = node_names(graph)
    records: dict[str, Record] = {}
    for key, node in _described(model, graph, placement).items():
        found = [_lookup(modules, name, "output") for name in names[node]] + [
            _lookup(modules, name, "inputs", str(user.all_input_nodes.index(node)))
            for user in node.users
            for name in names[user]
        ]
        records[key] = next(filter(None, found), {})
        for field in _NEEDS[placement["activations"][key]["rule"]["clip"]]:
            if not isinstance(records[key].get(field), int | float):
                fix = "Use a file made for this model and clipping mode, or none, and they are measured."
                raise InputError(f"{path} has no `{field}` for the output of {names[node][0]}. {fix}")
    return records
