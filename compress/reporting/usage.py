"""How to use an exported file: its inputs, their preparation, and Python that runs it.

Users' names enter that code through `repr` alone.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from compress.core.inputs import Inputs
from compress.exporting.runtime import OnnxModel

_Way = tuple[str, list[str]]
"""The preparation in words, and lines that end with `inputs`, a batch of one."""


def describe_usage(model: OnnxModel, example: Inputs, about: Mapping[str, Any]) -> dict[str, Any]:
    """`about` is the file's metadata, or empty where a task of the user's prepares the inputs."""
    feed = model.feed(example)
    name, first = next(iter(feed.items()))
    if "input_ids" in feed and "max_length" in about:
        words, lines = _text(list(feed), about)
    elif len(feed) == 1 and first.ndim == 4 and "crop_mode" in about:
        words, lines = _picture(name, first.shape[1], about)
    elif len(feed) == 1 and first.shape[1:] == (len(about.get("inputs", ())),):
        words = f"Give the columns {', '.join(about['inputs'])}, in this order and in the table's own units."
        row = {column: float(f"{value:.6g}") for column, value in zip(about["inputs"], first[0], strict=True)}
        lines = [f"row = {row!r}", f"inputs = {{{name!r}: np.array([list(row.values())], np.float32)}}"]
    elif first.shape[1:] == (2,) and "size" in about:
        words = "Give a pixel's row and column, each from -1 to 1 across the image. Colours come out in -1 to 1."
        lines = [f"inputs = {{{name!r}: np.array([[0, 0]], np.float32)}}  # the image's centre"]
    else:
        words, lines = _tensors(feed)
    if (batch := model.fixed_batch or 1) > 1:
        lines.append(f"inputs = {{name: np.resize(x, ({batch}, *x.shape[1:])) for name, x in inputs.items()}}")
    if ends := model.metadata("ends_after"):
        words += f" The file ends after {', '.join(ends)}: apply the model's own post-processing to its outputs."
    code = [
        "import json",
        "import numpy as np",
        "import onnxruntime",
        *(line for line in lines if line.startswith("from ")),
        "",
        "session = onnxruntime.InferenceSession('model.onnx', providers=['CPUExecutionProvider'])",
        *(line for line in lines if not line.startswith("from ")),
        "output = session.run(None, inputs)[0]",
        *_answer(model.session.get_outputs()[0].shape, about),
    ]
    return {
        "inputs": [_port(each) for each in model.inputs],
        "outputs": [_port(each) for each in model.session.get_outputs()],
        "preprocessing": words,
        "code": "\n".join(code if any("json." in line for line in code) else code[1:]),
    }


def _port(port: Any) -> dict[str, Any]:
    kind = port.type.removeprefix("tensor(").removesuffix(")")
    return {"name": port.name, "type": {"float": "float32", "double": "float64"}.get(kind, kind), "shape": port.shape}


def _text(names: list[str], about: Mapping[str, Any]) -> _Way:
    is_pair = len(about.get("inputs", ())) == 2 and about.get("pairs") is not False
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    entries = [f"    {name!r}: np.array([tokens.{fields.get(name, 'type_ids')}], np.int64)," for name in names]
    words = (
        f"Tokenize {'each pair of texts' if is_pair else 'the text'} with tokenizer.json, which lies beside the file. "
        f"Truncate to {about['max_length']} tokens, and pad a batch on the right."
    )
    return words, [
        "from tokenizers import Tokenizer",
        "tokenizer = Tokenizer.from_file('tokenizer.json')",
        "tokenizer.no_padding()",
        f"tokenizer.enable_truncation({about['max_length']})",
        "tokens = tokenizer.encode('A text.', 'Its pair.')" if is_pair else "tokens = tokenizer.encode('A text.')",
        *("inputs = {", *entries, "}"),
    ]


def _picture(name: str, channels: int, about: Mapping[str, Any]) -> _Way:
    (height, width), mode, share = about["size"], about["crop_mode"], about["center_crop"]
    colours, margin = "L" if channels == 1 else "RGB", round((1 - share) / 2, 6)
    size, how = (width, height), f"Image.Resampling.{about['interpolation'].upper()}"
    lines = [
        "from PIL import Image, ImageOps",
        f"picture = ImageOps.exif_transpose(Image.open('picture.png')).convert({colours!r})",
    ]
    if mode == "border":
        fill = tuple(round(255 * value) for value in about["mean"])
        lines += [
            f"zoom = max(picture.width / {width}, picture.height / {height})",
            f"picture = ImageOps.pad(picture, (round({width} * zoom), round({height} * zoom)), 0, {fill})",
        ]
    if mode == "squash":
        lines += [
            f"box = np.tile(picture.size, 2) * {[margin, margin, 1 - margin, 1 - margin]}",
            f"picture = picture.resize({size}, {how}, tuple(box))",
        ]
    else:
        lines.append(f"picture = ImageOps.fit(picture, {size}, {how}{f', bleed={margin}' * (margin > 0)})")
    lines += [
        f"pixels = (np.atleast_3d(picture) / 255 - {about['mean']}) / {about['std']}",
        f"inputs = {{{name!r}: pixels.transpose(2, 0, 1)[None].astype(np.float32)}}",
    ]
    verb = {"center": "Crop", "squash": "Stretch", "border": "Pad"}[mode]
    words = (
        f"{verb} the {'grey' if channels == 1 else 'RGB'} picture to the input's aspect, "
        f"{f'keep the central {share:.1%}, ' * (share < 1)}and resize it to {width} wide and {height} high "
        f"({about['interpolation']}). Scale pixels to 0..1, subtract {about['mean']} and divide by {about['std']}."
    )
    return words, lines


def _tensors(feed: Mapping[str, np.ndarray]) -> _Way:
    entries = [f"    {name!r}: np.ones({(1, *x.shape[1:])[: x.ndim]}, {x.dtype.name!r})," for name, x in feed.items()]
    return "Prepare the inputs as your data does for the torch model.", ["inputs = {  # put yours here", *entries, "}"]


def _answer(shape: list[Any], about: Mapping[str, Any]) -> list[str]:
    if about.get("pooling") and len(shape) == 3:
        return [f"print(output[0]{'[0]' if about['pooling'] == 'cls' else '.mean(0)'})  # the embedding"]
    if not about.get("labels") or shape[1:2] != [len(about["labels"])]:
        return ["print(output)"]
    labels = "labels = json.loads(session.get_modelmeta().custom_metadata_map['labels'])"
    each = "print(np.array(labels)[output[0].argmax(0)])  # for each pixel"
    return [labels, "print(labels[output[0].argmax()])" if len(shape) == 2 else each]
