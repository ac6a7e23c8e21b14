"""int8 ResNets beside ONNX Runtime's quantizer and NNCF: distance from the float model, and latency."""

import argparse
import logging
import resource
import statistics
import time
from functools import partial
from pathlib import Path

import onnx
import timm
import torch
from torch import Tensor
from torch.nn import functional as F

import compress
from benchmarks.common import WORK, interleaved, kodak_images, median_ratio
from compress.data.images import open_image, to_pixels
from compress.exporting.latency import latencies_ms
from compress.exporting.runtime import FULL_RANGE_KEY, OnnxModel
from compress.reporting.tables import table

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def crops(paths: list[Path], count: int, seed: int) -> Tensor:
    generator, pictures = torch.Generator().manual_seed(seed), [to_pixels(open_image(path)) for path in paths]
    batch = torch.empty(count, 3, 224, 224)
    for index in range(count):
        picture = pictures[index % len(pictures)]
        top, left = (int(torch.randint(side - 223, (), generator=generator)) for side in picture.shape[1:])
        batch[index] = (picture[:, top : top + 224, left : left + 224] / 255 - MEAN) / STD
    return batch


def logits(path: Path, inputs: Tensor) -> Tensor:
    model = OnnxModel(path)
    return torch.cat([model.outputs(batch)[0] for batch in inputs.split(4)])


def distance(quantized: Tensor, reference: Tensor) -> tuple[float, float]:
    """KL from the float model's softmax to the quantized one's, and the percentage of equal answers."""
    kl = F.kl_div(quantized.log_softmax(1), reference.log_softmax(1), log_target=True, reduction="batchmean")
    return float(kl), 100 * float((quantized.argmax(1) == reference.argmax(1)).float().mean())


def mark_full_range(path: Path) -> None:
    """So that a peer's accuracy doesn't suffer on a CPU without VNNI."""
    model = onnx.load(path)
    model.metadata_props.add(key=FULL_RANGE_KEY, value="true")
    onnx.save(model, path)


def with_onnx_runtime(source: Path, target: Path, calibration: Tensor, **options: object) -> None:
    from onnxruntime import quantization

    name = OnnxModel(source).inputs[0].name

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{name: image[None].numpy()} for image in calibration])

        def get_next(self) -> dict | None:
            return next(self.feeds, None)

    prepared = target.with_suffix(".prepared.onnx")
    quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
    quantization.quantize_static(prepared, target, Reader(), **options)
    if not options.get("reduce_range"):
        mark_full_range(target)


def with_nncf(source: Path, target: Path, calibration: Tensor, mixed: bool = False) -> None:
    import nncf

    nncf.set_log_level(logging.ERROR)
    name, preset = OnnxModel(source).inputs[0].name, nncf.QuantizationPreset.MIXED if mixed else None
    data = nncf.Dataset([{name: image[None].numpy()} for image in calibration])
    onnx.save(nncf.quantize(onnx.load(source), data, preset=preset, subset_size=len(calibration)), target)
    mark_full_range(target)


def peer_files(folder: Path, calibration: Tensor) -> dict[str, Path]:
    from onnxruntime.quantization import QuantType

    unsigned = {"activation_type": QuantType.QUInt8, "per_channel": True}
    peers = {
        "quantize_static, defaults": (with_onnx_runtime, {}),
        "quantize_static, uint8 and 7-bit weights": (with_onnx_runtime, unsigned | {"reduce_range": True}),
        "quantize_static, uint8 and 8-bit weights": (with_onnx_runtime, unsigned),
        "NNCF": (with_nncf, {}),
    }
    files = {name: folder / f"peer{index}.onnx" for index, name in enumerate(peers)}
    for name, (quantize, options) in peers.items():
        if not files[name].exists():
            quantize(folder / "float.onnx", files[name], calibration, **options)
    return files


def compare(name: str, timed: bool) -> None:
    images, folder = kodak_images(), WORK / name
    calibration, held_out = crops(images[:6], 96, seed=0), crops(images[6:], 300, seed=1)
    files = {"float": folder / "float.onnx", "nncompress": folder / "ours.onnx"}
    if not files["nncompress"].exists():
        model = timm.create_model(name, pretrained=True).eval()
        compress.export(model, calibration[:2], files["float"], pack=False)
        start = time.perf_counter()
        compress.quantize(model, calibration.split(8))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"calibration: {time.perf_counter() - start:.0f} s on {torch.get_num_threads()} threads, peak {peak:.1f} GB"
        )
        compress.export(model, calibration[:4], files["nncompress"])
    files |= peer_files(folder, calibration)
    if timed:
        # A few percent apart, the files need many turns, so the two slow ones are timed by themselves.
        slow = [files.pop(label) for label in ("float", "quantize_static, defaults")]
        in_float, defaults, ours = latencies_ms([*slow, files["nncompress"]], held_out[:1], seconds=2)
        print(f"speed-up over float: {in_float / ours:.2f}; with quantize_static's defaults: {in_float / defaults:.2f}")
        feed = {"input": held_out[:1].numpy()}
        runs = {label: partial(OnnxModel(path, threads=1).session.run, None, feed) for label, path in files.items()}
        times = interleaved(runs, 150)
        rows = [
            [label, 1000 * statistics.median(own), median_ratio(times["nncompress"], own)]
            for label, own in times.items()
        ]
        print(table([name, "ms", "nncompress takes × this"], rows))
    else:
        reference = logits(files.pop("float"), held_out)
        print(
            table(
                [name, "KL", "agreement"],
                [[k, *distance(logits(path, held_out), reference)] for k, path in files.items()],
            )
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18.a1_in1k", "resnet50.a1_in1k"])
    parser.add_argument("--only", choices=("accuracy", "latency"))
    args = parser.parse_args()
    for model_name in args.models:
        for measure in [args.only] if args.only else ["accuracy", "latency"]:
            compare(model_name, timed=measure == "latency")
