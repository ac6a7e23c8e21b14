"""Run and time an exported model without torch. It needs onnxruntime and numpy, and pillow or tokenizers.

python run_onnx.py model.onnx [picture.png]
python run_onnx.py model.onnx "a sentence" ["the second of a pair"]
python run_onnx.py model.onnx 12.5 40 ...      (a table's numeric columns)
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime

path, given = Path(sys.argv[1]), sys.argv[2:]
session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
names, (batch, *shape) = [each.name for each in session.get_inputs()], session.get_inputs()[0].shape


def from_text():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(path.with_name("tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.enable_truncation(about["max_length"])
    tokens = tokenizer.encode(*given or ["An example."])
    fields = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
    return {name: np.array(fields[name], np.int64) for name in names}


def from_picture():
    from PIL import Image, ImageOps

    height, width = about.get("size", shape[1:])
    picture = ImageOps.exif_transpose(Image.open(given[0])) if given else Image.new("RGB", (width, height))
    picture, mode = picture.convert("L" if shape[0] == 1 else "RGB"), about.get("crop_mode")
    if mode == "border":
        zoom, fill = max(picture.width / width, picture.height / height), tuple(round(255 * x) for x in about["mean"])
        picture = ImageOps.pad(picture, (round(width * zoom), round(height * zoom)), Image.Resampling.NEAREST, fill)
    zoom = min(picture.width / width, picture.height / height)
    kept = np.array(picture.size if mode == "squash" else (width * zoom, height * zoom)) * about.get("center_crop", 1)
    margin = np.maximum(picture.size - kept, 0) / 2
    resampling = Image.Resampling[about.get("interpolation", "bilinear").upper()]
    picture = picture.resize((width, height), resampling, (*margin, *(picture.size - margin)))
    pixels = (np.atleast_3d(picture) / 255 - about["mean"]) / about["std"]
    return {names[0]: pixels.transpose(2, 0, 1).astype(np.float32)}


def from_numbers():
    if len(given) != shape[0]:
        sys.exit(f"Give {shape[0]} numbers: {', '.join(about.get('inputs', []))}")
    return {names[0]: np.array(given, np.float32)}


one = from_text() if "input_ids" in names else from_picture() if len(shape) == 3 else from_numbers()
inputs = {name: value[None].repeat(batch if isinstance(batch, int) else 1, axis=0) for name, value in one.items()}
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
