"""The search beside uniform schedules: the same methods, budget and epochs, but one amount for every layer."""

import argparse
import itertools
import statistics
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from benchmarks.common import WORK, from_baseline
from compress.optimizing import allocation
from compress.optimizing.cost_model import Allocation, CostModel
from compress.optimizing.goal import Goal
from compress.optimizing.search import search_recipe
from compress.pipeline.folder import read_report
from compress.pipeline.recipes import load_recipe
from compress.reporting.tables import table

CASES = {
    "lenet5": ({}, {"bytes": 20_000, "macs": 300_000}),
    "resnet20_cifar": ({"data.limit": 16_000}, {"bytes": 60_000, "macs": 6_000_000}),
}


def uniformly(costs: CostModel, cost: object, limit: float, sparse: bool, start: Allocation) -> Allocation:
    """Sparsity at 4 bits for a byte budget, and filters for others."""
    for share in 1 - np.geomspace(1, 0.002, 2000):
        if sparse:
            option = replace(start, sparsity=np.full_like(start.sparsity, share), bits=np.full_like(start.bits, 4))
        else:
            filters = [curve.removed[np.abs(curve.removed - share).argmin()] for curve in costs.curves]
            option = replace(start, filters=np.array(filters))
        if cost(option) <= limit:
            break
    return option


def run(model: str, key: str, uniform: bool, seed: int) -> dict[str, float]:
    overrides, limits = CASES[model]
    folder = WORK / f"{'uniform' if uniform else 'search'}-{model}-{key}-{seed}"
    if not (folder / "report.json").exists():
        loaded = load_recipe(from_baseline(model, 1), [*overrides.items(), ("seed", seed)])
        with patch.object(allocation, "descend", uniformly) if uniform else nullcontext():
            search_recipe(loaded, folder, Goal(limits={key: limits[key]}), seconds=7200)
    return read_report(folder)["compressed"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(CASES))
    parser.add_argument("--budgets", nargs="+", choices=("bytes", "macs"), default=["bytes", "macs"])
    parser.add_argument("--seeds", type=int, default=1)
    args, rows = parser.parse_args(), []
    for model, key, uniform in itertools.product(args.models, args.budgets, (False, True)):
        results = [run(model, key, uniform, seed) for seed in range(args.seeds)]
        name = f"{model}, {key} <= {CASES[model][1][key]:,}, {'uniform' if uniform else 'search'}"
        metrics = [result["metric"] for result in results]
        rows.append([name, max(result[key] for result in results), *metrics, statistics.mean(metrics)])
    print(table(["", "achieved", *(f"seed {seed}" for seed in range(args.seeds)), "mean top-1"], rows))
