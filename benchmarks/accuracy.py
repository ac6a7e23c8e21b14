"""Test top-1 on Fashion-MNIST, measured on the ONNX files. Finished runs are reused."""

import argparse
import json
import statistics
from collections.abc import Callable
from typing import Any

import torch

import compress
from benchmarks.common import WORK, finished, from_baseline, training
from benchmarks.peers import calibration_images, experiment_for, held_out_batches, top1, torch_pruned
from benchmarks.quantization import distance, logits, with_nncf, with_onnx_runtime
from compress.exporting.latency import latencies_ms
from compress.exporting.runtime import OnnxModel
from compress.graph.costs import total_costs
from compress.reporting.tables import table

SEEDS = (0, 1, 2)


def remembered(name: str, measure: Callable[[], Any]) -> Any:
    path = WORK / f"{name}.json"
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def sparsity() -> None:
    """LeNet-5 at 98% after 6 dense and 6 pruning epochs."""
    agp = {"prune": {"sparsity": 0.98, "ramp": "cubic", "scope": "global"}, "end": "60%", "every": "20 steps"}
    report = finished("lenet5-98", from_baseline("lenet5", 6, agp))
    print(
        table(
            ["", "top-1", "bytes"],
            [[side, report[side]["metric"], report[side]["bytes"]] for side in ("baseline", "compressed")],
        )
    )


def agreement(name: str) -> float:
    """The percentage of test answers on which the simulated model and ONNX Runtime agree."""
    simulated, exported = compress.load(WORK / name), OnnxModel(WORK / name / "model.onnx")
    batches = held_out_batches(experiment_for(WORK / name / "recipe.yaml"))
    with torch.no_grad():
        same = [simulated(batch.inputs).argmax(1) == exported(batch.inputs).argmax(1) for batch in batches]
    return 100 * float(torch.cat(same).float().mean())


def mobilenet() -> None:
    """PTQ beside NNCF, on three calibration sets. Top-1 moves by chance, so the distance from float is given too."""
    recipe, rows = from_baseline("mobilenet_v3_tiny", 0, {"quantize": {}}), []
    source = WORK / "mobilenet_v3_tiny-baseline" / "baseline.onnx"
    for seed in SEEDS:
        experiment, peer = experiment_for(recipe, seed=seed), WORK / f"mobilenet-nncf-{seed}.onnx"
        finished(f"mobilenet-ptq-{seed}", recipe, {"seed": seed})
        with_nncf(source, peer, calibration_images(experiment))
        images = torch.cat([batch.inputs for batch in held_out_batches(experiment)])
        for name, path in {"nncompress": WORK / f"mobilenet-ptq-{seed}" / "model.onnx", "NNCF": peer}.items():
            kl, same = distance(logits(path, images), logits(source, images))
            rows.append([f"{name}, seed {seed}", top1(experiment, path), f"{kl:.5f}", same])
    print(table(["", "top-1", "KL", "agreement"], [["float", top1(experiment, source), None, None], *sorted(rows)]))


def int8() -> None:
    """PTQ and QAT. QAT takes one epoch, for ResNet-20 over 16,000 of the images."""
    rows = []
    for model, bits in (("lenet5", 8), ("lenet5", 3), ("mobilenet_v3_tiny", 8), ("resnet20_cifar", 8)):
        for method in ("ptq", "qat"):
            name, policy = f"{model}-{method}{bits}", {"quantize": {"method": method, "weight_bits": bits}}
            recipe = from_baseline(model, int(method == "qat"), policy, lr=0.002 if bits == 8 else 0.01)
            report = finished(name, recipe, {"data.limit": 16_000} if name == "resnet20_cifar-qat8" else {})
            before, after = report["baseline"], report["compressed"]
            same = remembered(f"{name}-agreement", lambda name=name: agreement(name))
            rows.append([name, before["metric"], after["metric"], before["bytes"] / after["bytes"], same])
    print(table(["", "float", "quantized", "× smaller", "agreement"], rows))


def filters() -> None:
    """ResNet-20 with half of each layer's filters, after one epoch over 16,000 images, beside Torch-Pruning."""
    recipe, results = from_baseline("resnet20_cifar", 1) | {"schedule": "filter_pruning"}, {}
    for seed in SEEDS:
        overrides = {"seed": seed, "data.limit": 16_000}
        ours = finished(f"resnet20-filters-{seed}", recipe, overrides)["compressed"]
        results.setdefault("nncompress", []).append((ours["metric"], ours["macs"]))
        for importance in ("magnitude", "taylor"):

            def measure(overrides: dict[str, int] = overrides, importance: str = importance) -> tuple[float, int]:
                experiment = experiment_for(recipe, **overrides)
                model = torch_pruned(experiment, 0.5, importance)
                return experiment.evaluate(model, "test")["top1"], total_costs(model, experiment.example)["macs"]

            results.setdefault(f"Torch-Pruning, {importance}", []).append(
                remembered(f"tp-{importance}-{seed}", measure)
            )
    rows = [
        [name, *(m for m, _ in runs), statistics.mean(m for m, _ in runs), runs[0][1]] for name, runs in results.items()
    ]
    print(table(["", *(f"seed {seed}" for seed in SEEDS), "mean", "MACs"], rows))


def distill() -> None:
    """The shipped recipe, on the sample."""
    runs = [finished(f"distill-{seed}", "distill", {"seed": seed})["distillation"] for seed in SEEDS]
    rows = [[key, *(run[key] for run in runs), statistics.mean(run[key] for run in runs)] for key in runs[0]]
    print(table(["", *(f"seed {seed}" for seed in SEEDS), "mean"], rows))


def pruned_then_quantized(seed: int) -> float:
    from onnxruntime.quantization import QuantType

    weights = {"weights": str((WORK / f"combined-{seed}" / "baseline.ckpt").resolve())}
    experiment = experiment_for(
        {"seed": seed, "model": weights, "data": {"name": "fashion-mnist"}, "train": training(6)}
    )
    pruned = compress.export(
        torch_pruned(experiment, 0.6, "magnitude"), experiment.example, WORK / f"peer-{seed}-float.onnx", pack=False
    )
    options = {"activation_type": QuantType.QUInt8, "per_channel": True, "reduce_range": True}
    with_onnx_runtime(pruned, WORK / f"peer-{seed}.onnx", calibration_images(experiment), **options)
    return top1(experiment, WORK / f"peer-{seed}.onnx")


def combined() -> None:
    """The shipped recipe, beside Torch-Pruning at 60% with 6 epochs of fine-tuning and then quantize_static."""
    rows = []
    for seed in SEEDS:
        report = finished(f"combined-{seed}", "combined", {"seed": seed})
        files = [
            WORK / f"combined-{seed}" / "baseline.onnx",
            WORK / f"combined-{seed}" / "model.onnx",
            WORK / f"peer-{seed}.onnx",
        ]
        metrics = [
            report["baseline"]["metric"],
            report["compressed"]["metric"],
            remembered(f"peer-{seed}", lambda seed=seed: pruned_then_quantized(seed)),
        ]
        times = latencies_ms(files, torch.randn(64, 1, 28, 28), seconds=2)
        for name, path, metric, time in zip(("float", "nncompress", "peers"), files, metrics, times, strict=True):
            rows.append([f"{name}, seed {seed}", metric, path.stat().st_size, times[0] / time])
    print(table(["", "top-1", "bytes", "speed-up"], rows))


if __name__ == "__main__":
    studies = {study.__name__: study for study in (sparsity, int8, mobilenet, filters, distill, combined)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    studies[parser.parse_args().study]()
