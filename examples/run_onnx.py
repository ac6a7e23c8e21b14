"""Run and time an exported model without torch. It needs onnxruntime and numpy, and pillow or tokenizers.

python run_onnx.py model.onnx [picture.png]
python run_onnx.py model.onnx "a sentence" ["the second of a pair"]
python run_onnx.py model.onnx 12.5 40 ...      (a table's numeric columns)
"""

import contextlib
import json
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime

path, given = Path(sys.argv[1]), sys.argv[2:]
session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
about = {}
for key, value in session.get_modelmeta().custom_metadata_map.items():
    with contextlib.suppress(ValueError):  # Entries from another exporter need not be JSON.
        about[key] = json.loads(value)
names, (batch, *shape) = [each.name for each in session.get_inputs()], session.get_inputs()[0].shape
if about.get("layout") == "nhwc":
    shape = [shape[2], *shape[:2]]
if len(shape) == 3:
    from PIL import Image, ImageOps


def from_text():
    from tokenizers import Tokenizer

    folder = path.resolve().parents[1] if path.resolve().parent.name == "onnx" else path.parent  # as in deploy/
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(about["max_length"])
    tokens = tokenizer.encode(*given or ["An example."])
    fields = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
    return {name: np.array(fields[name], np.int64) for name in names}


def in_one_step(picture, size, resampling):
    if about.get("crop_mode") == "border":
        padded = (size * (picture.size / size).max()).round().astype(int)
        picture = ImageOps.pad(picture, tuple(padded), Image.Resampling.NEAREST, fill())
    kept = np.array(picture.size) if about.get("crop_mode") == "squash" else size * (picture.size / size).min()
    margin = np.maximum(picture.size - kept * about.get("center_crop", 1), 0) / 2
    return picture.resize(tuple(size), resampling, (*margin, *(picture.size - margin)))


def resized_then_cropped(picture, size, resampling):
    """This is how torchvision, timm and transformers do it."""
    larger = (size / about["center_crop"] + 1e-6).astype(int)
    if about["crop_mode"] == "center" and size[0] == size[1]:
        larger = larger * picture.size // min(picture.size)
    elif about["crop_mode"] != "squash":
        zoom = (max if about["crop_mode"] == "border" else min)(picture.size / larger)
        larger = np.round(picture.size / zoom).astype(int)
    halves = (larger - size) / 2
    margins = np.where((halves < 0) | (about["resizing"] == "transformers"), np.trunc(halves), halves.round())
    canvas = Image.new(picture.mode, tuple(size), fill())
    canvas.paste(picture.resize(tuple(larger), resampling), tuple(-margins.astype(int)))
    return canvas


def in_letterbox(picture, size, resampling):
    canvas = Image.new(picture.mode, tuple(size), (about.get("fill", 114),) * shape[0])
    fitted = np.round(picture.size * (size / picture.size).min()).astype(int)
    canvas.paste(picture.resize(tuple(fitted), resampling))
    return canvas


def fill():
    return tuple(round(255 * value) for value in about["mean"])


def from_picture():
    size = np.array(about.get("size", shape[1:])[::-1])
    picture = ImageOps.exif_transpose(Image.open(given[0])) if given else Image.new("RGB", tuple(size))
    resampling = Image.Resampling[about.get("interpolation", "bilinear").upper()]
    resize = in_one_step if about.get("resizing", "direct") == "direct" else resized_then_cropped
    resize = in_letterbox if about.get("crop_mode") == "letterbox" else resize
    pixels = np.atleast_3d(resize(picture.convert("L" if shape[0] == 1 else "RGB"), size, resampling))
    if about.get("channel_order") == "bgr":
        pixels = pixels[..., ::-1]
    pixels = ((pixels / 255 - about["mean"]) / about["std"]).astype(np.float32)
    return {names[0]: pixels if about.get("layout") == "nhwc" else pixels.transpose(2, 0, 1)}


def from_numbers():
    if len(given) != shape[0]:
        sys.exit(f"Give {shape[0]} numbers: {', '.join(about.get('inputs', []))}")
    return {names[0]: np.array(given, np.float32)}


one = from_text() if "input_ids" in names else from_picture() if len(shape) == 3 else from_numbers()
inputs = {name: value[None].repeat(batch if isinstance(batch, int) else 1, axis=0) for name, value in one.items()}
for port in session.get_inputs():
    if port.type != "tensor(float)":
        kind = port.type.removeprefix("tensor(").removesuffix(")")
        inputs[port.name] = (inputs[port.name] if "float" in kind else inputs[port.name].round()).astype(kind)
times = []
for _ in range(60):
    start = time.perf_counter()
    output = session.run(None, inputs)[0][0]
    times.append(time.perf_counter() - start)

# The report's own code turns the outputs of other kinds of model into an embedding, tags, a span and so on.
is_class = about.get("answer", "class") in ("class", "mask")
if is_class and about["labels"] and len(output) == len(about["labels"]):  # one class, or those among an image's pixels
    answer = ", ".join(about["labels"][number] for number in np.unique(output.argmax(0)))
else:
    answer = np.array2string(output, precision=4, threshold=8)
    if about.get("answer", "values") not in ("class", "values"):
        print("This is the file's first output as it is. report.html has the code that reads the answer from it.")
print(f"{answer}, in {1000 * np.median(times[10:]):.3f} ms")
