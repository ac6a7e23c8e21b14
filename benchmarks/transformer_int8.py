"""Transformers in int8 and 4 bits beside ONNX Runtime's quantizers and NNCF: size, distance from float, and speed."""

import argparse
import logging
import resource
import time
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxruntime import quantization

import compress
from benchmarks.common import WORK, interleaved, median_ratio
from benchmarks.pretrained import SUBJECTS, Subject
from benchmarks.quantization import distance, mark_full_range
from compress.config.exporting import ExportSettings
from compress.core.inputs import split_batch
from compress.exporting.runtime import OnnxModel
from compress.exporting.writer import to_onnx
from compress.reporting.tables import table

OURS = {"nncompress": {}, "nncompress, 4 bits": {"weight_bits": 4, "embedding_bits": 4, "group_size": 64}}


def dynamic(source: Path, target: Path, feeds: list[Any], **options: Any) -> None:
    quantization.quantize_dynamic(source, target, **options)
    if not options.get("reduce_range"):
        mark_full_range(target)


def static(source: Path, target: Path, feeds: list[Any]) -> None:
    class Reader(quantization.CalibrationDataReader):
        get_next = partial(next, iter(feeds), None)

    options = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
    quantization.quantize_static(source, target, Reader(), op_types_to_quantize=["MatMul", "Gemm", "Gather"], **options)
    mark_full_range(target)


def with_nncf(source: Path, target: Path, feeds: list[Any]) -> None:
    import nncf

    nncf.set_log_level(logging.ERROR)
    options = {"subset_size": len(feeds), "model_type": nncf.ModelType.TRANSFORMER}
    onnx.save(nncf.quantize(onnx.load(source), nncf.Dataset(feeds), **options), target)
    mark_full_range(target)


LINEAR = {"op_types_to_quantize": ["MatMul", "Gemm", "Gather"]}
PEERS = {
    "quantize_dynamic, defaults": (20, dynamic),
    "quantize_dynamic, per channel, 7 bits": (20, partial(dynamic, per_channel=True, reduce_range=True, **LINEAR)),
    "quantize_dynamic, per channel, fused attention": (23, partial(dynamic, per_channel=True, **LINEAR)),
    "quantize_static": (23, static),
    "NNCF": (20, with_nncf),
}
"""Each with the opset of the float file that it starts from."""


def peer_files(subject: Subject, folder: Path) -> dict[str, Path]:
    import onnx_ir

    for opset in (20, 23):
        if not (path := folder / f"float{opset}.onnx").exists():
            proto = onnx_ir.to_proto(to_onnx(subject.model, subject.calibration[-1], opset, ExportSettings()))
            del proto.graph.value_info[:]
            onnx.save(proto, path)
    files = {"float": folder / "float20.onnx"} | {name: folder / f"peer{n}.onnx" for n, name in enumerate(PEERS)}
    singles = [single for batch in subject.calibration for single in split_batch(batch, 1)]
    for name, (opset, quantize) in PEERS.items():
        if not files[name].exists():
            feeds = list(map(OnnxModel(files["float"]).feed, singles[:: max(1, len(singles) // 256)]))
            quantize(folder / f"float{opset}.onnx", files[name], feeds)
    return files


def build(name: str, label: str, path: Path, samples: int | None) -> None:
    subject, start = SUBJECTS[name](*filter(None, [samples])), time.perf_counter()
    compress.quantize(subject.model, subject.calibration, **OURS[label])
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    compress.export(subject.model, subject.calibration[0], path)
    print(f"{label}: {seconds:.0f} s on {torch.get_num_threads()} threads, peak {peak:.1f} GB before the export")


def measured(subject: Subject, path: Path) -> torch.Tensor:
    if not (kept := path.with_suffix(".pt")).exists() or kept.stat().st_mtime < path.stat().st_mtime:
        torch.save(subject.answers(OnnxModel(path, threads=1)), kept)
    return torch.load(kept)


def compare(name: str, ours: dict[str, Path], folder: Path) -> None:
    subject = SUBJECTS[name]()
    files = ours | peer_files(subject, folder)
    answers = {label: measured(subject, path) for label, path in files.items()}
    some = subject.held_out[: 2 if name == "vit" else 20]
    times = interleaved({k: partial(subject.answers, OnnxModel(p, 1, as_is=True), some) for k, p in files.items()}, 9)

    def divergence(own: torch.Tensor) -> float:
        is_embedding = name == "minilm"
        return (
            float(1 - torch.cosine_similarity(own, answers["float"]).mean())
            if is_embedding
            else distance(own, answers["float"])[0]
        )

    rows = [
        [
            label,
            path.stat().st_size / 1e6,
            subject.score(answers[label]),
            divergence(answers[label]),
            median_ratio(times["float"], times[label]),
        ]
        for label, path in files.items()
    ]
    print(table([name, "MB", "score", "1 - cosine" if name == "minilm" else "KL", "× as fast"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=("distilbert", "minilm", "vit"))
    parser.add_argument("--samples", type=int, help="how many inputs to calibrate on")
    args = parser.parse_args()
    (work := WORK / f"{args.model}-{args.samples or 'default'}").mkdir(parents=True, exist_ok=True)
    own_files = {label: work / f"ours{n}.onnx" for n, label in enumerate(OURS) if n == 0 or args.model == "distilbert"}
    for own_label, own_path in own_files.items():
        if not own_path.exists():
            build(args.model, own_label, own_path, args.samples)
    compare(args.model, own_files, work)
