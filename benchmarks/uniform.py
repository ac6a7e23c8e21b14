"""What `benchmarks.optimize` chose, beside one share for every layer: the same latency, methods and epochs."""

import argparse
from pathlib import Path

import compress
from benchmarks.common import WORK, finished
from compress.core.modules import copy_model
from compress.exporting.latency import latencies_ms
from compress.pipeline.experiment import Experiment
from compress.pipeline.folder import read_report
from compress.pipeline.latency import latency_inputs
from compress.pipeline.recipes import load_recipe
from compress.reporting.tables import table

WIDTHS = {"pattern": "filter", "round_to": 8}
SLOWER_AT_LEAST = 0.98


def slowness(path: Path, chosen: Path, experiment: Experiment) -> float:
    own, other = latencies_ms([path, chosen], latency_inputs(experiment), seconds=4)
    return own / other


def equal_share(experiment: Experiment, chosen: Path) -> float:
    """By bisection. A doubt goes to the uniform file, which may be the slower one."""
    low, high, example, path = 0.3, 0.94, experiment.task.example(8), WORK / "uniform.onnx"
    for _ in range(5):
        model, share = copy_model(experiment.initial.model).eval(), (low + high) / 2
        compress.prune(model, example, sparsity=share, **WIDTHS)
        compress.quantize(model, [example], rounding="nearest", equalize=False, bias_correction=False)
        compress.export(model, example, path)
        low, high = (share, high) if slowness(path, chosen, experiment) >= SLOWER_AT_LEAST else (low, share)
    return low


def rows(name: str) -> list[list[object]]:
    folder = WORK / f"optimize-{name}"
    experiment = Experiment(load_recipe(folder / "recipe.yaml").recipe)
    recipe, share = experiment.recipe.as_data(), equal_share(experiment, folder / "model.onnx")
    policies = [each for each in recipe["schedule"]["policies"] if not each.get("bypass")]
    [prune] = [each["prune"] for each in policies if each.get("prune")]
    prune |= WIDTHS | {"sparsity": share, "targets": [], "overrides": []}
    uniform = finished(f"uniform-{name}", recipe | {"schedule": {"policies": policies}})
    ratio = slowness(WORK / f"uniform-{name}" / "model.onnx", folder / "model.onnx", experiment)
    return [
        [label, latency, report["baseline"]["metric"], report["compressed"]["metric"], report["drop"]["divergence"]]
        for label, latency, report in ((name, 1, read_report(folder)), (f"uniform, {share:.0%}", ratio, uniform))
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["distilbert", "resnet20"])
    print(
        table(["", "latency", "before", "after", "KL"], [r for case in parser.parse_args().cases for r in rows(case)])
    )
