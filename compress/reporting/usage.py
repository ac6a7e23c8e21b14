"""How to use an exported file: its inputs, their preprocessing, and Python code that runs it.

User-supplied names enter that code only through `repr`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from compress.core.answer import Answer
from compress.core.inputs import Inputs
from compress.core.signature import Port
from compress.exporting.cache_ports import ENCODER_MASK, PAST, PRESENT
from compress.exporting.cached_files import DecoderFile, EncoderDecoderFile
from compress.exporting.runtime import OnnxModel
from compress.reporting.generation_usage import decoder_usage, encoder_decoder_usage, recording_usage
from compress.reporting.picture_usage import Preparation, resized_picture, whole_picture


@dataclass(frozen=True)
class Layout:
    """Where the usage code finds its files, relative to the folder in which it runs."""

    model: str = "model.onnx"
    encoder: str = "model.encoder.onnx"
    processor: str | None = None
    """The folder of a transformers processor that prepares pictures as the run did."""
    may_show_data: bool = True
    """Whether the usage code may contain a row of the user's data as its example."""


def describe_usage(
    model: OnnxModel, example: Inputs, about: Mapping[str, Any], answer: Answer, layout: Layout | None = None
) -> dict[str, Any]:
    """Return the file's inputs and outputs, its preprocessing in words, and Python code that runs it.

    `about` is the file's metadata. It is empty if a user-defined task prepares the inputs.
    """
    layout = layout or Layout()
    if isinstance(model, DecoderFile):
        words, lines = decoder_usage({"end_tokens": model.metadata("end_tokens"), **about})
    elif isinstance(model, EncoderDecoderFile):
        has_mask = any(port.name == ENCODER_MASK for port in model.ports.inputs)
        words, lines = encoder_decoder_usage(about, layout.encoder, has_mask)
    else:
        words, lines = _one_call(model, example, about, answer, layout)
    own = [line for line in lines if not line.startswith("from ")]
    code = [
        *(f"import {module}" for module in ("json", "math") if any(_uses(line, module) for line in own)),
        "import numpy as np",
        "import onnxruntime",
        *dict.fromkeys(line for line in lines if line.startswith("from ")),
        "",
        f"session = onnxruntime.InferenceSession({layout.model!r}, providers=['CPUExecutionProvider'])",
        *own,
    ]
    return {
        "inputs": _listed(model.ports.inputs),
        "outputs": _listed(model.ports.outputs),
        "preprocessing": words,
        "code": "\n".join(code),
    }


def _listed(ports: list[Port]) -> list[dict[str, Any]]:
    """Return the ports as dicts. A KV cache's ports repeat for each layer, so they are listed once, as layer N."""
    listed: dict[str, Port] = {}
    for port in ports:
        listed.setdefault(re.sub(rf"^({PAST}|{PRESENT})\.\d+\.", r"\1.N.", port.name), port)
    return [port._replace(name=name)._asdict() for name, port in listed.items()]


def _one_call(
    model: OnnxModel, example: Inputs, about: Mapping[str, Any], answer: Answer, layout: Layout
) -> Preparation:
    """Return the usage of a file that gives its answer in a single call."""
    feed = model.feed(example)
    name, first = next(iter(feed.items()))
    if "sampling_rate" in about and "decoding" not in about:
        words, lines = recording_usage(about)
        lines += [
            "inputs = {",
            *(f"    {each.name!r}: features[{each.name!r}].astype({each.type!r})," for each in model.inputs),
            "}",
        ]
    elif "input_ids" in feed and "max_length" in about and "decoding" not in about:
        words, lines = _text(model.inputs, about)
    elif len(feed) == 1 and first.ndim == 4 and "crop_mode" in about and answer.kind == "image":
        words, lines = whole_picture(model.inputs[0], about)
    elif len(feed) == 1 and first.ndim == 4 and "crop_mode" in about:
        words, lines = resized_picture(model.inputs[0], about, layout.processor, answer.kind == "boxes")
    elif len(feed) == 1 and first.shape[1:] == (len(about.get("inputs", ())),):
        words = f"Give the columns {', '.join(about['inputs'])}, in this order and in the table's own units."
        if target := about.get("target"):
            words += f" The output is {target if isinstance(target, str) else ', '.join(target)}."
        values = first[0] if layout.may_show_data else np.zeros_like(first[0])
        row = {column: float(f"{value:.6g}") for column, value in zip(about["inputs"], values, strict=True)}
        lines = [
            f"row = {row!r}  # put yours here",
            f"inputs = {{{name!r}: np.array([list(row.values())], np.{first.dtype.name})}}",
        ]
    elif first.shape[1:] == (2,) and "size" in about:
        words = "Give a pixel's row and column, each from -1 to 1 across the image. Colours come out in -1 to 1."
        lines = [f"inputs = {{{name!r}: np.array([[0, 0]], np.float32)}}  # the image's centre"]
    else:
        words, lines = _tensors(feed, model.ports.is_batch_first)
    if (batch := model.fixed_batch or 1) > 1:
        repeated = f"np.resize(x, ({batch}, *x.shape[1:])[: x.ndim])"
        lines.append(f"inputs = {{name: {repeated} for name, x in inputs.items()}}")
    if ends := model.metadata("ends_after"):
        words += f" The file ends after {', '.join(ends)}: apply the model's own post-processing to its outputs."
    index = model.output_names.index(answer.output_name(model.output_names))
    if answer.kind == "span":
        lines.append(
            f"outputs = session.run(None, inputs)[{index}:]" if index else "outputs = session.run(None, inputs)"
        )
    elif answer.kind == "boxes":
        lines += ["outputs = session.run(None, inputs)", f"output = outputs[{index}]"]
    else:
        lines.append(f"output = session.run(None, inputs)[{index}]")
    if answer.context.channels_last and len(model.ports.outputs[index].shape) == 4:
        lines.append("output = output.transpose(0, 3, 1, 2)  # channels first")
    return words, lines + answer.usage_lines(about)


def _uses(line: str, module: str) -> bool:
    return f" {module}." in line or f"({module}." in line


def _text(ports: list[Port], about: Mapping[str, Any]) -> Preparation:
    is_pair = len(about.get("inputs", ())) == 2 and about.get("pairs") is not False
    fields = {
        "input_ids": "tokens.ids",
        "attention_mask": "tokens.attention_mask",
        "position_ids": "range(len(tokens))",
    }
    entries = [
        f"    {name!r}: np.array([{fields.get(name, 'tokens.type_ids')}], np.{kind})," for name, kind, _ in ports
    ]
    fixed = f"length={ports[0].shape[1]}, pad_id={about.get('pad_token_id', 0)}" if 1 not in ports[0].free_axes else ""
    padding = f" with the token {about['pad_token_id']}" if "pad_token_id" in about else ""
    words = (
        f"Tokenize {'each pair of texts' if is_pair else 'the text'} with tokenizer.json. "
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
        f"tokenizer.enable_padding({fixed})" if fixed else "tokenizer.no_padding()",
        f"tokenizer.enable_truncation({about['max_length']})",
        *texts,
        f"tokens = tokenizer.encode({arguments})",
        *("inputs = {", *entries, "}"),
    ]


def _tensors(feed: Mapping[str, np.ndarray], is_batch_first: bool) -> Preparation:
    """Return usage code with placeholder inputs of ones. A scalar is a setting, like a sample rate, and is kept."""

    def made_up(x: np.ndarray) -> str:
        shape = (1, *x.shape[1:]) if is_batch_first else x.shape
        return f"np.ones({shape}, {x.dtype.name!r})" if x.ndim else f"np.array({x.item()!r}, {x.dtype.name!r})"

    entries = [f"    {name!r}: {made_up(x)}," for name, x in feed.items()]
    return "Prepare the inputs as you do for the original model.", ["inputs = {  # put yours here", *entries, "}"]
