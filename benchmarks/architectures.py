"""Real architectures, thinned by half or quantized, then exported and checked in ONNX Runtime."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import compress
from benchmarks.families import FAMILIES, check_family
from compress.core.heap import keep_freed_memory
from compress.core.inputs import tensors_in
from compress.core.modules import predict, relative_error
from compress.exporting.latency import latencies_ms
from compress.exporting.runtime import operator_counts
from tests.helpers import enliven, parameter_count

TORCHVISION = """alexnet vgg11_bn resnet18 resnet50 resnext50_32x4d wide_resnet50_2 densenet121 googlenet inception_v3
squeezenet1_1 mobilenet_v2 mobilenet_v3_small mnasnet0_5 efficientnet_b0 efficientnet_v2_s regnet_x_400mf regnet_y_400mf
convnext_tiny shufflenet_v2_x0_5 vit_b_32 swin_t maxvit_t"""


def prepared(name: str) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    model = compress.models.build(name)
    fixed = any(family in name for family in ("vit", "swin", "deit", "mixer", "coat", "mlp"))
    side = 299 if "inception" in name else 224 if fixed else 96
    example = torch.randn(4, 3, side, side)
    return enliven(model, example), example


def thin(name: str, path: Path | None) -> str:
    model, example = prepared(name)
    before, fresh = parameter_count(model), torch.randn_like(example[:2])
    masked = predict(compress.prune(model, example, pattern="filter", sparsity=0.5), fresh)
    error = relative_error(predict(compress.thin(model, example), fresh), masked)
    if path:
        compress.export(model, example[:2], path, pack=False)
    sum(output.square().mean() for output in tensors_in(model.train()(fresh))).backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()
    return f"{1 - parameter_count(model) / before:.1%} of parameters removed, error {error:.1e}"


def quantize(name: str, path: Path | None) -> str:
    model, example = prepared(name)
    compress.quantize(model, [example])
    if path is None:
        return "quantized"
    counts = operator_counts(compress.export(model, example[:2], path))
    return f"{sum(counts['integer'].values())} integer operators; in float: {counts['float']}"


def speed(name: str, path: Path, step: Callable[[nn.Module, Tensor], nn.Module]) -> str:
    model, example = prepared(name)[0].eval(), torch.randn(1, 3, 224, 224)
    dense = compress.export(model, example, path.with_name("dense.onnx"))
    compress.export(step(model, example), example, path)
    before, after = latencies_ms([dense, path], example, seconds=5)
    return f"{before:.1f} ms, then {after:.1f} ms: {before / after:.2f} times as fast"


SPEEDS = {
    "speed": lambda model, example: compress.prune(model, example, pattern="filter", sparsity=0.5),
    "int8-speed": lambda model, example: compress.quantize(model, [example]),
    "weights-only-speed": lambda model, example: compress.quantize(model, [example], weights_only=True),
}


def family(name: str, path: Path) -> str:
    return ", ".join(f"{key} {value:.2g}" for key, value in check_family(FAMILIES[name], path.parent).items())


if __name__ == "__main__":
    actions = {"thin": thin, "quantize": quantize, "families": family}
    actions |= {name: partial(speed, step=step) for name, step in SPEEDS.items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=actions)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--no-export", action="store_true")
    args, failures = parser.parse_args(), 0
    keep_freed_memory()
    usual = FAMILIES if args.action == "families" else [f"torchvision/{name}" for name in TORCHVISION.split()]
    for model_name in args.models or usual:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = actions[args.action](model_name, None if args.no_export else Path(folder) / "model.onnx")
            except Exception as error:
                result, failures = f"FAILED: {type(error).__name__}: {str(error)[:400]}", failures + 1
        print(f"{model_name:36} {result} ({time.perf_counter() - start:.0f} s)", flush=True)
    raise SystemExit(failures > 0)
