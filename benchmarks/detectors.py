"""int8 detectors beside their peers: mAP by pycocotools, size, and speed against the float file."""

import argparse
import contextlib
import io
from collections.abc import Callable
from pathlib import Path

import onnx
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import compress
from benchmarks.common import WORK, finished
from benchmarks.onnx_files import YOLOX, settings
from benchmarks.optimize import optimized
from benchmarks.pretrained import shared
from benchmarks.quantization import mark_full_range, with_nncf, with_onnx_runtime
from compress.config.document import parse_assignment
from compress.core.statistics import Statistics
from compress.exporting.latency import latencies_ms
from compress.exporting.runtime import OnnxModel
from compress.pipeline.experiment import Experiment
from compress.pipeline.recipes import load_recipe
from compress.reporting.tables import table
from compress.tasks.task import Task

FOLDER = WORK / "detectors"


def reference_map(rows: Statistics) -> float:
    """Return pycocotools' mAP for the detections and the true boxes that an evaluation has collected."""

    def entries(boxes: torch.Tensor, label: int) -> list[dict]:
        return [
            {"image_id": image, "bbox": [x1, y1, x2 - x1, y2 - y1], "category_id": int(others[label])}
            | {"score": others[0], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            for image, listed in enumerate(boxes.tolist())
            for x1, y1, x2, y2, *others in listed
            if others[label] >= 0
        ]

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": number} for number in range(len(rows))],
        "categories": [{"id": number} for number in range(80)],
        "annotations": [each | {"id": number} for number, each in enumerate(entries(rows["truth"], 0), 1)],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        judge = COCOeval(truth, truth.loadRes(entries(rows["found"], 1)), "bbox")
        for step in (judge.evaluate, judge.accumulate, judge.summarize):
            step()
    return 100 * float(judge.stats[0])


def held_out(task: Task, path: Path) -> Statistics:
    """Judge a file on the pictures that nothing was calibrated on."""
    file = OnnxModel(path)
    return Statistics.joined(task.comparison(None, split).run(file).columns for split in ("validation", "test"))


def with_onnxsim(source: Path, target: Path, calibration: torch.Tensor) -> None:
    import onnxsim

    feeds = [{"images": image[None].numpy()} for image in calibration]
    simplified = onnxsim.simplify(onnx.load(source))[0]
    onnx.save(onnxsim.quantize_static(simplified, feeds), target)
    mark_full_range(target)


def with_nncompress(source: Path, target: Path, calibration: torch.Tensor) -> None:
    compress.export(compress.quantize(compress.load(source), calibration.split(8)), calibration[:2], target)


def searched(*options: object, seconds: int) -> Callable[[Path, Path, torch.Tensor], None]:
    def search(source: Path, target: Path, calibration: torch.Tensor) -> None:
        optimized([source, shared("coco"), *settings(*YOLOX), *options], seconds, folder := target.with_suffix(""))
        target.write_bytes((folder / "model.onnx").read_bytes())

    return search


def by_peer(peer: Callable[..., None], **options: object) -> Callable[[Path, Path, torch.Tensor], None]:
    """Give a peer the file in opset 13, because older opsets can't hold a scale for each channel."""

    def quantize(source: Path, target: Path, calibration: torch.Tensor) -> None:
        onnx.save(onnx.version_converter.convert_version(onnx.load(source), 13), newer := FOLDER / "opset13.onnx")
        peer(newer, target, calibration, **options)

    return quantize


def yolox_rows(chosen: list[str]) -> list[list[object]]:
    from onnxruntime.quantization import QuantType

    source = shared("onnx") / "yolox_nano.onnx"
    recipe = {"model": {"name": str(source)}, "data": {"name": "folder", "path": str(shared("coco")), "holdout": 0.2}}
    task = Experiment(load_recipe(recipe, map(parse_assignment, YOLOX)).recipe).task
    calibration = torch.cat([batch.inputs for batch in task.samples()])[:64]
    contenders = {
        "ort-defaults": by_peer(with_onnx_runtime),
        "ort-per-channel": by_peer(with_onnx_runtime, activation_type=QuantType.QUInt8, per_channel=True),
        "nncf": by_peer(with_nncf),
        "nncf-mixed": by_peer(with_nncf, mixed=True),
        "onnxsim": by_peer(with_onnxsim),
        "quantize": with_nncompress,
        "optimize-bytes": searched("--max-bytes", 1_470_000, seconds=240),
        "optimize": searched(seconds=600),
    }
    files = {"float": source}
    for name in chosen or contenders:
        files[name] = FOLDER / f"{name}.onnx"
        if not files[name].exists():
            contenders[name](source, files[name], calibration)
    times, rows = latencies_ms(list(files.values()), calibration[:1], seconds=3 * len(files)), []
    for (name, path), time in zip(files.items(), times, strict=True):
        found = held_out(task, path)
        ours = float(task.answer.metrics(found)["map"])
        theirs = reference_map(found) if (found["found"][..., 5] >= 0).any() else 0
        rows.append([name, path.stat().st_size / 1e6, ours, theirs, times[0] / time])
    return rows


def detr_row() -> list[object]:
    data = {"name": "folder", "path": str(shared("coco")), "size": [480, 640], "holdout": 0.3, "batch_size": 4}
    recipe = {"model": {"name": "facebook/detr-resnet-50", "weights": "pretrained"}, "data": data}
    policy = {"quantize": {"method": "ptq", "calibration_samples": 24}}
    report = finished("detr-int8", recipe | {"train": {"epochs": 0}, "schedule": {"policies": [policy]}})
    before, after = report["baseline"], report["compressed"]
    return [
        before["metric"],
        after["metric"],
        before["latency_ms"] / after["latency_ms"],
        before["bytes"] / after["bytes"],
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=("yolox", "detr"))
    parser.add_argument("contenders", nargs="*", help="default: all")
    args = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    if args.model == "yolox":
        print(table(["", "MB", "mAP", "pycocotools", "speed, of float's"], yolox_rows(args.contenders)))
    else:
        print(table(["mAP in float", "in int8", "× as fast", "× smaller"], [detr_row()]))
