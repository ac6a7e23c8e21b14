"""Pruning without labels or training, beside magnitude pruning and Torch-Pruning. One row a process, for its peak."""

import argparse
import resource
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import compress
from benchmarks.common import WORK
from benchmarks.pretrained import Subject, distilbert, resnet50
from compress.core.inputs import call
from compress.exporting.runtime import OnnxModel

HEADS = {"pattern": "filter", "targets": ["*.attention", "*.ffn"]}
CONVOLUTIONS = {"exclude": ["conv1", "fc"]}
ROWS: dict[str, tuple[Callable[[], Subject], dict[str, Any]]] = {
    "heads-50": (distilbert, HEADS | {"sparsity": 0.5}),
    "heads-75": (distilbert, HEADS | {"sparsity": 0.75, "scope": "global"}),
    "resnet-50": (resnet50, CONVOLUTIONS | {"sparsity": 0.5}),
    "resnet-2:4": (resnet50, CONVOLUTIONS | {"pattern": "2:4"}),
    "resnet-70": (resnet50, CONVOLUTIONS | {"sparsity": 0.7, "scope": "global"}),
}


def by_reconstruction(subject: Subject, keys: dict[str, Any]) -> None:
    compress.prune(subject.model, data=subject.calibration, criterion="reconstruction", refit=True, **keys)


@torch.no_grad()
def by_magnitude(subject: Subject, keys: dict[str, Any]) -> None:
    """With the batch norms' statistics estimated anew."""
    compress.prune(subject.model, subject.calibration[0], **keys)
    norms = [module for module in subject.model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().reset_running_stats()
        norm.momentum = None
    for batch in torch.cat(subject.calibration).split(32) if norms else ():
        call(subject.model, batch)
    subject.model.eval()


def by_torch_pruning(subject: Subject, keys: dict[str, Any]) -> None:
    import torch_pruning as tp

    blocks, model = subject.model.distilbert.transformer.layer, subject.model
    pruned = [layer for b in blocks for layer in (b.attention.q_lin, b.attention.k_lin, b.attention.v_lin, b.ffn.lin1)]
    ignored = [layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer not in pruned]
    tp.pruner.BasePruner(
        model,
        subject.calibration[0],
        tp.importance.GroupMagnitudeImportance(p=2),
        pruning_ratio=keys["sparsity"],
        head_pruning_ratio=keys["sparsity"],
        global_pruning="scope" in keys,
        ignored_layers=ignored,
        num_heads={layer: 12 for layer in pruned if layer.out_features == 768},
        prune_num_heads=True,
        prune_head_dims=False,
        output_transform=lambda outputs: outputs.logits,
    ).step()


METHODS = {
    "dense": lambda *_: None,
    "nncompress": by_reconstruction,
    "magnitude": by_magnitude,
    "torch-pruning": by_torch_pruning,
}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("method", choices=METHODS, nargs="?", default="nncompress")
    parser.add_argument("--int8", action="store_true", help="quantize afterwards")
    args = parser.parse_args()
    make, row = ROWS[args.row]
    own, start = make(), time.perf_counter()
    METHODS[args.method](own, row)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{args.row}, {args.method}: {seconds:.0f} s on {torch.get_num_threads()} threads, peak {peak:.1f} GB")
    path = WORK / f"{args.row.replace(':', '')}-{args.method}.onnx"
    for precision in ("float", "int8")[: 1 + args.int8]:
        if precision == "int8":
            compress.quantize(own.model, own.calibration[:12])
        compress.export(own.model, own.calibration[0], path)
        print(
            f"  {precision}: top-1 {own.score(own.answers(OnnxModel(path))):.2f}, {path.stat().st_size / 1e6:.1f} MB",
            flush=True,
        )
