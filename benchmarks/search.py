"""`search` beside a uniform schedule: the same methods, budget and epochs, but one amount for every layer."""

import argparse

import numpy as np

from benchmarks.common import WORK, from_baseline
from compress.pipeline.baselines import trained_baseline
from compress.pipeline.folder import read_report
from compress.recipe import load_recipe
from compress.reporting.tables import table
from compress.search import budget
from compress.search.landscape import Allocation, Landscape

CASES = {
    "lenet5": ({}, {"bytes": 20_000, "macs": 300_000}),
    "resnet20_cifar": ({"data.limit": 16_000}, {"bytes": 60_000, "macs": 6_000_000}),
}


def uniformly(bits: int) -> object:
    def allot(landscape: Landscape, cost: object, limit: float, sparse: bool, start: Allocation) -> Allocation:
        for share in 1 - np.geomspace(1, 0.002, 2000):
            if sparse:
                option = Allocation(start.filters, np.full_like(start.sparsity, share), np.full_like(start.bits, bits))
            else:
                option = Allocation(np.round(share * landscape.widths) / landscape.widths, start.sparsity, start.bits)
            if cost(option) <= limit:
                break
        return option

    return allot


def run(model: str, key: str, label: str, allot: object) -> list[object]:
    overrides, limits = CASES[model]
    folder = WORK / f"search-{model}-{key}-{label.replace(' ', '')}"
    if not list(folder.glob("*/report.json")):
        budget.allot = allot
        loaded = load_recipe(from_baseline(model, 1), overrides.items())
        budget.Search(*trained_baseline(loaded, folder), folder, {key: limits[key]}, None).run(seconds=7200)
    result = read_report(max(folder.glob("*/report.json")))["compressed"]
    return [f"{model}, {key} <= {limits[key]:,}, {label}", result[key], result["metric"]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(CASES))
    contenders = {"search": budget.allot, "uniform": uniformly(4)}
    rows = [
        run(model, key, *item)
        for model in parser.parse_args().models
        for key in ("bytes", "macs")
        for item in contenders.items()
    ]
    print(table(["", "achieved", "test top-1"], rows))
