"""How to use an exported file: its inputs, their preparation, and Python that runs it.

Users' names enter that code through `repr` alone.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from compress.core.answer import Answer
from compress.core.inputs import Inputs
from compress.exporting.runtime import OnnxModel

_Way = tuple[str, list[str]]
"""The preparation in words, and lines that end with `inputs`, a batch of one."""


def describe_usage(model: OnnxModel, example: Inputs, about: Mapping[str, Any], answer: Answer) -> dict[str, Any]:
    """`about` is the file's metadata, or empty where a task of the user's prepares the inputs."""
    feed = model.feed(example)
    name, first = next(iter(feed.items()))
    if "input_ids" in feed and "max_length" in about:
        words, lines = _text(list(feed), about)
    elif len(feed) == 1 and first.ndim == 4 and "crop_mode" in about:
        is_whole = answer.kind == "image"
        words, lines = _whole_picture(model, about) if is_whole else _picture(name, first.shape[1], about)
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
    index = model.output_names.index(answer.output_name(model.output_names))
    if answer.kind == "span":
        lines.append(
            f"outputs = session.run(None, inputs)[{index}:]" if index else "outputs = session.run(None, inputs)"
        )
    else:
        lines.append(f"output = session.run(None, inputs)[{index}]")
    lines += answer.usage_lines(about)
    own = [line for line in lines if not line.startswith("from ")]
    code = [
        *(f"import {module}" for module in ("json", "math") if any(_uses(line, module) for line in own)),
        "import numpy as np",
        "import onnxruntime",
        *dict.fromkeys(line for line in lines if line.startswith("from ")),
        "",
        "session = onnxruntime.InferenceSession('model.onnx', providers=['CPUExecutionProvider'])",
        *own,
    ]
    return {
        "inputs": [_port(each) for each in model.inputs],
        "outputs": [_port(each) for each in model.session.get_outputs()],
        "preprocessing": words,
        "code": "\n".join(code),
    }


def _uses(line: str, module: str) -> bool:
    return f" {module}." in line or f"({module}." in line


def _port(port: Any) -> dict[str, Any]:
    kind = port.type.removeprefix("tensor(").removesuffix(")")
    return {"name": port.name, "type": {"float": "float32", "double": "float64"}.get(kind, kind), "shape": port.shape}


def _text(names: list[str], about: Mapping[str, Any]) -> _Way:
    is_pair = len(about.get("inputs", ())) == 2 and about.get("pairs") is not False
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    entries = [f"    {name!r}: np.array([tokens.{fields.get(name, 'type_ids')}], np.int64)," for name in names]
    padding = f" with the token {about['pad_token_id']}" if "pad_token_id" in about else ""
    words = (
        f"Tokenize {'each pair of texts' if is_pair else 'the text'} with tokenizer.json, which lies beside the file. "
        f"Truncate to {about['max_length']} tokens, and pad a batch on the right{padding}."
    )
    if about.get("words"):
        texts, arguments = ["text = ['A', 'text', '.']"], "text, is_pretokenized=True"
    elif is_pair:
        texts, arguments = ["text, second_text = 'A text.', 'Its pair.'"], "text, second_text"
    else:
        texts, arguments = ["text = 'A text.'"], "text"
    if about.get("prompt") or about.get("prompts"):
        others = f"  # the model's prompts are {about['prompts']!r}" if about.get("prompts") else ""
        texts, arguments = [*texts, f"prompt = {about.get('prompt', '')!r}{others}"], f"prompt + {arguments}"
    return words, [
        "from tokenizers import Tokenizer",
        "tokenizer = Tokenizer.from_file('tokenizer.json')",
        "tokenizer.no_padding()",
        f"tokenizer.enable_truncation({about['max_length']})",
        *texts,
        f"tokens = tokenizer.encode({arguments})",
        *("inputs = {", *entries, "}"),
    ]


def _whole_picture(model: OnnxModel, about: Mapping[str, Any]) -> _Way:
    """An image-to-image model gets the picture at its own size, as far as the file takes that."""
    port, multiple = model.inputs[0], about.get("size_multiple", 1)
    colours = "L" if port.shape[1] == 1 else "RGB"
    lines = [
        "from PIL import Image, ImageOps",
        f"picture = ImageOps.exif_transpose(Image.open('picture.png')).convert({colours!r})",
    ]
    if isinstance(port.shape[2], int):
        words = f"The file takes tiles that are {port.shape[3]} pixels wide and {port.shape[2]} high."
        lines.append(f"picture = picture.crop((0, 0, {port.shape[3]}, {port.shape[2]}))  # one tile")
    elif multiple > 1:
        words = f"The picture may have any size whose sides are multiples of {multiple}."
        lines.append(f"picture = picture.crop((0, 0, *(side - side % {multiple} for side in picture.size)))")
    else:
        words = "The picture may have any size."
    scaling, last_lines = _scaled_pixels(port.name, about)
    return f"{words} {scaling}", lines + last_lines


def _scaled_pixels(name: str, about: Mapping[str, Any]) -> _Way:
    return f"Scale pixels to 0..1, subtract {about['mean']} and divide by {about['std']}.", [
        f"pixels = (np.atleast_3d(picture) / 255 - {about['mean']}) / {about['std']}",
        f"inputs = {{{name!r}: pixels.transpose(2, 0, 1)[None].astype(np.float32)}}",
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
    scaling, last_lines = _scaled_pixels(name, about)
    verb = {"center": "Crop", "squash": "Stretch", "border": "Pad"}[mode]
    words = (
        f"{verb} the {'grey' if channels == 1 else 'RGB'} picture to the input's aspect, "
        f"{f'keep the central {share:.1%}, ' * (share < 1)}and resize it to {width} wide and {height} high "
        f"({about['interpolation']}). {scaling}"
    )
    return words, lines + last_lines


def _tensors(feed: Mapping[str, np.ndarray]) -> _Way:
    entries = [f"    {name!r}: np.ones({(1, *x.shape[1:])[: x.ndim]}, {x.dtype.name!r})," for name, x in feed.items()]
    return "Prepare the inputs as your data does for the torch model.", ["inputs = {  # put yours here", *entries, "}"]
