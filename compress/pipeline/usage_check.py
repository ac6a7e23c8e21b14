"""Running a run's own usage code, as it is printed, and comparing its result with the original model's."""

import io
import re
import tempfile
import wave
from collections.abc import Mapping
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from compress.config.data import PREPROCESSING, DataSettings
from compress.core.bundle import copy_bundle
from compress.core.files import copy_file
from compress.core.inputs import Inputs, batch_size, call, resize_batch, with_tensors
from compress.core.modules import relative_error
from compress.core.ownership import own_names
from compress.data.images import fitted_pixels, open_image
from compress.data.standard import SAMPLES
from compress.errors import first_line
from compress.exporting.errors import Check
from compress.generation.stepping import DECODER_TOKENS
from compress.pipeline.folder import DEPLOY
from compress.tasks.task import Task

_NAME = "the usage code gives the original's answer"
_TOLERANCE = 1e-2
"""The largest relative error.

Pillow's resizing may differ from the run's by one pixel level. A wrong crop or pooling differs by several times this.
"""
_SOUND_RATE = 22_050
_ROW = re.compile("^row = .*", re.MULTILINE)
_PICTURE_BOX = (0, 0, 101, 75)
"""The test picture's sides are odd and unequal, which exposes a wrong crop."""


def check_usage(folder: Path, codes: tuple[str, str], original: nn.Module, task: Task, example: Inputs) -> Check:
    """Run the usage code, and check its results.

    `codes` holds the report's code and the model card's. Both must give the same result. With the float file in place
    of model.onnx, the report's code must give the original model's answer.
    """
    with tempfile.TemporaryDirectory(dir=folder, prefix=".usage-") as name:
        scratch = Path(name).absolute()
        _copy_layout(folder, scratch)
        try:
            shipped = _result(_execute(_with_row_of(*codes), scratch / DEPLOY))
            compressed = _result(_execute(codes[0], scratch))
            copy_bundle(folder / "baseline.onnx", scratch / "model.onnx", may_link=True)
            names = _execute(codes[0], scratch)
            if "seen" in names:
                wanted = _originals_next_logits(original, task, names, scratch)
            else:
                inputs = _own_inputs(names, task, example, scratch)
                wanted = _originals_answer(original, task, inputs, "embedding" in names)
        except Exception as failure:  # ONNX Runtime's errors have no common base.
            return Check(_NAME, False, first_line(failure))
    if not np.array_equal(shipped, compressed, equal_nan=True):
        return Check(_NAME, False, f"the file in {DEPLOY}/ gives another result than model.onnx")
    found = _result(names)
    error = relative_error([found], [wanted]) if found.shape == wanted.shape else float("inf")
    return Check(
        _NAME, error <= _TOLERANCE, f"in float, error {error:.1e} of the largest value, limit {_TOLERANCE:.1e}"
    )


def _with_row_of(report_code: str, card_code: str) -> str:
    """Return the card's code with the report's example row, since the card shows no row of the user's table."""
    row = _ROW.search(report_code)
    return _ROW.sub(lambda _: row[0], card_code) if row else card_code


def _copy_layout(folder: Path, scratch: Path) -> None:
    """Fill `scratch` with links to the run's files and with sample inputs, under the names that the code uses."""
    for name in own_names(folder / DEPLOY):
        if (folder / DEPLOY / name).exists():
            copy_file(folder / DEPLOY / name, scratch / DEPLOY / name, may_link=True)
        if (folder / name).is_file():
            copy_file(folder / name, scratch / name, may_link=True)
    copy_bundle(folder / "model.onnx", scratch / "model.onnx", may_link=True)
    picture = open_image(SAMPLES / "cat.png").resize((128, 128)).crop(_PICTURE_BOX)
    for place in (scratch, scratch / DEPLOY):
        picture.save(place / "picture.png")
        _write_sound(place / "speech.wav")


def _write_sound(path: Path) -> None:
    """Write one second of a rising tone. It is stereo at an unusual sample rate, which exposes wrong preprocessing."""
    tone = (8000 * np.sin(np.linspace(0, 60, _SOUND_RATE) ** 2)).astype("<i2")
    with wave.open(str(path), "wb") as file:
        file.setparams((2, 2, _SOUND_RATE, 0, "NONE", ""))
        file.writeframes(np.stack([tone, tone // 2], 1).tobytes())


def _execute(code: str, folder: Path) -> dict[str, Any]:
    names: dict[str, Any] = {}
    with chdir(folder), redirect_stdout(io.StringIO()):
        exec(code, names)
    del names["session"]
    names.pop("encoder", None)
    return names


def _result(names: Mapping[str, Any]) -> Tensor:
    """Return the embedding where the code pools one, and else the first answer in the output that it reads."""
    if "seen" in names:  # The code generates tokens, and its last step depends on the whole KV cache.
        return _as_values(names["output"][0, -1])
    if "embedding" in names:
        return _as_values(names["embedding"])
    return _as_values(np.atleast_1d(names["output"] if "output" in names else names["outputs"][0])[:1])


def _as_values(values: Any) -> Tensor:
    """Return the values flattened, with masked ones (-1e20 or less) set to 0, as they would hide every difference."""
    return torch.as_tensor(values).float().flatten().nan_to_num().where(torch.as_tensor(values).flatten() > -1e20, 0)


def _own_inputs(names: Mapping[str, Any], task: Task, example: Inputs, scratch: Path) -> Inputs:
    """Prepare the code's text or picture as the run does. Other inputs need no preparation, and are the code's own."""
    given, about = with_tensors(example, map(torch.from_numpy, names["inputs"].values())), task.metadata()
    if "samples" in names:
        return _heard(task, scratch)
    if "tokenizer" in names:
        text = names["prompt"] + names["text"] if "prompt" in names else names["text"]
        keys = {"truncation": True, "max_length": about["max_length"], "is_split_into_words": isinstance(text, list)}
        tokens = task.data.tokenizer(text, names.get("second_text"), return_tensors="pt", **keys)
        own: Inputs = {name: task.data.for_model(tokens).get(name, each) for name, each in given.items()}
    elif "picture" in names and task.answer.kind != "image":
        preprocessing = {key: about.get(key) for key in PREPROCESSING} | {"channels": task.settings.channels}
        settings = DataSettings.model_validate(preprocessing)
        # A model of grey pictures gets grey files, which are resized as they are.
        picture = open_image(scratch / "picture.png").convert("L" if settings.channels == 1 else "RGB")
        own = task.data.normalized(fitted_pixels(picture, settings)[None]).cpu()
    else:
        return given
    return resize_batch(own, batch_size(given))


def _heard(task: Task, scratch: Path) -> Inputs:
    return task.data.audio_reader.prepared([task.data.audio_reader.samples(scratch / "speech.wav")])


@torch.no_grad()
def _originals_next_logits(original: nn.Module, task: Task, names: Mapping[str, Any], scratch: Path) -> Tensor:
    """Return the logits that the original gives in one pass over the tokens which the code has generated."""
    inputs = {"input_ids": torch.tensor([names["tokens"][: names["seen"]]])}
    if "samples" in names:
        inputs = _heard(task, scratch) | {DECODER_TOKENS: inputs["input_ids"]}
    elif "features" in names:
        source = task.data.tokenizer(names["text"], return_tensors="pt")["input_ids"]
        inputs = {"input_ids": source, DECODER_TOKENS: inputs["input_ids"]}
    return _as_values(original(**inputs).logits[0, -1])


@torch.no_grad()
def _originals_answer(original: nn.Module, task: Task, inputs: Inputs, is_embedding: bool) -> Tensor:
    outputs = call(task.measured_part(original), inputs)
    values = task.answer.read(outputs, inputs).values if is_embedding else task.answer.select(outputs)
    return _as_values(torch.atleast_1d(values)[:1])
