"""`optimize` on ONNX files as their makers ship them: how well each imports, and what comes out."""

import argparse
import importlib.metadata
import textwrap
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

import compress
from benchmarks.common import WORK
from benchmarks.optimize import optimized
from benchmarks.pretrained import shared
from compress.core.inputs import call, tensors_in
from compress.exporting.runtime import OnnxModel
from compress.pipeline.experiment import Experiment
from compress.pipeline.recipes import load_recipe
from compress.reporting.tables import table

DATA = WORK / "onnx-data"
YOLOX = ["answer.decode=yolox", "data.mean=0", "data.std=1/255", "data.channel_order=bgr"]
_PADDLE = ["data.mean=0.5", "data.std=0.5", "data.channel_order=bgr", "data.crop_mode=squash"]


def settings(*assignments: str) -> list[str]:
    return [word for assignment in assignments for word in ("--set", assignment)]


def shipped(package: str, pattern: str) -> Path:
    return next(Path(str(file.locate())) for file in importlib.metadata.files(package) or () if file.match(pattern))


def sentences() -> list[str]:
    return [line.split("\t")[1] for line in (shared("sst2") / "train.tsv").read_text().splitlines()[1:]]


def printed(name: str, count: int, size: tuple[int, int], turns: bool = False) -> Path:
    """Draw sentences in several sizes and greys, as lines or as pages. With `turns`, half of them are upside down."""
    random, texts, folder = np.random.default_rng(0), sentences(), DATA / name
    for number in range(count):
        picture = Image.new("RGB", size, tuple(random.integers(170, 256, 3).tolist()))
        height = int(random.integers(22, 36) if size[1] == 48 else random.integers(14, 26))
        lines = textwrap.wrap(" ".join(texts[4 * number : 4 * number + 4]), int(1.8 * size[0] / height))
        ink, font = tuple(random.integers(0, 110, 3).tolist()), ImageFont.load_default(height)
        for row, line in enumerate(lines[: max(1, size[1] // (2 * height))]):
            ImageDraw.Draw(picture).text((int(random.integers(2, 12)), 4 + 2 * height * row), line, ink, font)
        place = folder / str(number % 2) if turns else folder
        place.mkdir(parents=True, exist_ok=True)
        picture.rotate(180 * (turns and number % 2)).save(place / f"{number}.png")
    return folder


def voice_frames(model: Path) -> Path:
    """Save 32 ms frames of speech, each with the state that the detector has when it streams the recording."""
    file, frames, states = OnnxModel(model), [], []
    for recording in sorted((shared("speech") / "unlabelled").iterdir())[:8]:
        samples, state = torch.from_numpy(soundfile.read(recording, dtype="float32")[0]), torch.zeros(2, 1, 128)
        for frame in samples.unfold(0, 576, 512):
            frames.append(frame)
            states.append(state[:, 0])
            state = file.outputs((frame[None], state, torch.tensor(16000)))[1]
    np.savez(path := DATA / "voice.npz", input=torch.stack(frames), state=torch.stack(states), sr=16000)
    return path


def file_ends() -> Path:
    """Save the first and the last 1,024 bytes of files of many types, which is what Magika reads."""
    files = [each.locate() for name in ("torch", "matplotlib") for each in importlib.metadata.files(name) or ()]
    by_type: dict[str, list[np.ndarray]] = {}
    for file in map(Path, map(str, files)):
        if len(by_type.setdefault(file.suffix, [])) < 40 and file.is_file() and 2048 < file.stat().st_size < 10**6:
            content = file.read_bytes()
            by_type[file.suffix].append(np.frombuffer(content[:1024] + content[-1024:], np.uint8))
    np.savez(path := DATA / "files.npz", bytes=np.stack([row for rows in by_type.values() for row in rows]))
    return path


def minilm() -> list[object]:
    names = ("config.json", "tokenizer.json", "tokenizer_config.json", "onnx/model.onnx")
    *_, model = (hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in names)
    return [Path(model), shared("stsb"), *settings("data.pooling=mean")]


def rapidocr(part: str, data: Path, size: str, *others: str) -> list[object]:
    return [shipped("rapidocr", f"*_{part}_*.onnx"), data, *settings(f"data.size={size}", *_PADDLE, *others)]


def silero() -> list[object]:
    model = shipped("silero-vad", "silero_vad.onnx")
    return [model, voice_frames(model)]


CASES: dict[str, Callable[[], list[object]]] = {
    "minilm": minilm,
    "ocr-detection": lambda: rapidocr("det", printed("pages", 100, (320, 320)), "320", "answer.kind=mask"),
    "ocr-direction": lambda: rapidocr("cls", printed("turned", 600, (192, 48), turns=True), "[48,192]"),
    "ocr-recognition": lambda: rapidocr("rec", printed("lines", 200, (320, 48)), "[48,320]", "answer.kind=tags"),
    "silero-vad": silero,
    "yolox": lambda: [shared("onnx") / "yolox_nano.onnx", shared("coco"), *settings(*YOLOX)],
    "magika": lambda: [shipped("magika", "model.onnx"), file_ends()],
}


@torch.no_grad()
def import_error(model: Path, folder: Path) -> float:
    """Return the largest difference between the module and ONNX Runtime on the data, relative to outputs above 1."""
    example = Experiment(load_recipe(folder / "recipe.yaml").recipe).task.example(4)
    pairs = zip(tensors_in(call(compress.load(model), example)), OnnxModel(model).outputs(example), strict=True)
    return max(float((ours - theirs).abs().max() / theirs.abs().max().clamp_min(1)) for ours, theirs in pairs)


def row(name: str, seconds: int) -> list[object]:
    arguments, folder = CASES[name](), WORK / f"onnx-{name}"
    report, took, _ = optimized(arguments, seconds, folder)
    gains = [report["baseline"][key] / report["compressed"][key] for key in ("latency_ms", "bytes")]
    chosen = next(each["name"] for each in report["candidates"] if each["chosen"])
    error = f"{import_error(Path(str(arguments[0])), folder):.0e}"
    return [name, error, took, *gains, f"{report['drop']['points']:.3g} {report['unit']}", chosen]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seconds", type=int, default=180)
    args = parser.parse_args()
    DATA.mkdir(parents=True, exist_ok=True)
    header = ["", "import error", "took", "× as fast", "× smaller", "drop", "chosen"]
    print(table(header, [row(name, args.seconds) for name in args.cases]))
