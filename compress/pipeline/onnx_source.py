"""Inferring an ONNX file's preprocessing and kind of answer from its inputs, its metadata and the files beside it."""

import ast
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from compress.answers.sentence_modules import SentenceModules
from compress.config.answer import DECODERS, KINDS
from compress.config.data import PREPROCESSING, DataSettings
from compress.config.hub import from_hub
from compress.config.spelling import setting
from compress.config.text import read_text
from compress.core.signature import Signature
from compress.data.declared import Declared
from compress.data.ports import fixed_length, picture_layout
from compress.errors import InputError, first_line
from compress.models import hub
from compress.models.processors import processor_settings

_OWN_KEYS = (
    *("answer", "answer_output", "answer_axis", "answer_probabilities", "answer_decode"),
    *("labels", "inputs", "pad_token_id", "pooling", "max_length", *PREPROCESSING),
)
_RAW_PIXELS = {"mean": [0.0], "std": [1 / 255]}
_PIXEL_RANGES = {
    "nominalrange_0_255": _RAW_PIXELS,
    "normalized_0_1": {"mean": [0.0], "std": [1.0]},
    "normalized_1_1": {"mean": [0.5], "std": [0.5]},
}
"""These are the values that the ONNX standard defines for the key Image.NominalPixelRange."""
_USUAL_POSITIONS = 512


@dataclass
class OnnxSource:
    signature: Signature
    path: Path | None = None

    @cached_property
    def _folders(self) -> list[Path]:
        """The folders to search for config files. A hub repository has the model in onnx/, and those one level up."""
        folder = self.path.absolute().parent if self.path else None
        return [] if folder is None else [folder, folder.parent] if folder.name == "onnx" else [folder]

    def _beside(self, *names: str) -> Path | None:
        return next((folder / name for folder in self._folders for name in names if (folder / name).is_file()), None)

    @cached_property
    def own_metadata(self) -> dict[str, Any]:
        """These are the entries that nncompress has written, if the file comes from it."""
        found = {}
        if self.signature.metadata.keys() >= {"mean", "std", "labels"}:
            for key in _OWN_KEYS:
                with suppress(ValueError):
                    found[key] = json.loads(self.signature.metadata.get(key, "null"))
        return {key: value for key, value in found.items() if value is not None}

    def _literal(self, key: str) -> Any:
        """Return a metadata value parsed as a Python literal, which is how Ultralytics writes them, or None."""
        with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            return ast.literal_eval(self.signature.metadata.get(key, "None"))
        return None

    @cached_property
    def _config(self) -> dict[str, Any]:
        if (file := self._beside("config.json")) is None:
            return {}
        try:
            config = json.loads(read_text(file))
        except ValueError as error:
            raise InputError(f"{file} is not valid JSON ({first_line(error)}). Repair or remove it.") from None
        return config if isinstance(config, dict) and "model_type" in config else {}

    @cached_property
    def declared(self) -> Declared:
        own, outputs = self.own_metadata, {port.name for port in self.signature.outputs}
        modules = SentenceModules.fetch(lambda name: file.read_bytes() if (file := self._beside(name)) else None)
        declared = Declared(signature=self.signature, sentence_modules=modules, metadata=dict(own))
        declared.pad_token_id = own.get("pad_token_id", self._config.get("pad_token_id"))
        declared.inputs, declared.assumes_logits = own.get("inputs"), "labels" in own or "logits" in outputs
        if (
            modules
            or "pooling" in own
            or (outputs & {"last_hidden_state", "sentence_embedding"} and "logits" not in outputs)
        ):
            declared.kind = "embedding"
        elif self._config.get("architectures"):
            declared.kind = hub.kind_of({}, self._config)
            declared.labels = hub.labels_of(self._config) if "id2label" in self._config else None
        self._read_ultralytics(declared)
        declared.kind = own["answer"] if own.get("answer") in KINDS else declared.kind
        declared.labels = own.get("labels") or declared.labels
        if declared.metadata.get("answer_decode") not in DECODERS:  # A file must never name code to run.
            declared.metadata.pop("answer_decode", None)
        return declared

    def _read_ultralytics(self, declared: Declared) -> None:
        names, task = self._literal("names"), self.signature.metadata.get("task")
        if not isinstance(names, dict | list) or "stride" not in self.signature.metadata:
            return
        declared.labels = list(map(str, names.values() if isinstance(names, dict) else names))
        shape = self.signature.outputs[0].shape
        if task == "classify":
            declared.kind = "class"
        elif task in ("detect", None) and len(shape) == 3:
            is_final = task and shape[2] == 6 and shape[1] != 4 + len(names)
            declared.kind = "boxes"
            declared.metadata.setdefault("answer_decode", "end_to_end" if is_final else "yolov8" if task else "yolov5")

    @cached_property
    def expected_inputs(self) -> dict[str, Any]:
        """The values for a recipe's `data` block that the file determines."""
        if layout := picture_layout(self.signature):
            shape = self.signature.inputs[0].shape
            channels, size = (shape[3], shape[1:3]) if layout == "nhwc" else (shape[1], shape[2:])
            fixed: dict[str, Any] = {"channels": channels} if isinstance(channels, int) else {}
            if all(isinstance(side, int) for side in size):
                fixed["size"] = size
            return self._preprocessing(fixed.get("channels", 3)) | fixed
        tokenizer = self._beside("tokenizer.json", "tokenizer_config.json")
        if not any(port.name == "input_ids" for port in self.signature.inputs):
            return {}
        positions = min(self._config.get("max_position_embeddings") or _USUAL_POSITIONS, _USUAL_POSITIONS)
        known = {"max_length": fixed_length(self.signature) or self.own_metadata.get("max_length") or positions}
        known |= {"pooling": self.own_metadata["pooling"]} if "pooling" in self.own_metadata else {}
        return known | {"tokenizer": str(tokenizer.parent) if tokenizer else None}

    def _preprocessing(self, channels: int) -> dict[str, Any]:
        if "mean" in self.own_metadata:
            return {key: value for key, value in self.own_metadata.items() if key in PREPROCESSING}
        if file := self._beside("preprocessor_config.json"):
            return processor_settings(from_hub("AutoImageProcessor", str(file.parent)), channels)
        if "stride" in self.signature.metadata and self._literal("names"):
            size = self._literal("imgsz")
            crop = {"crop_mode": "center" if self.declared.kind == "class" else "letterbox"}
            return _PIXEL_RANGES["normalized_0_1"] | crop | ({"size": list(size)} if isinstance(size, list) else {})
        standard = {key.lower(): value.lower() for key, value in self.signature.metadata.items()}
        found = dict(_PIXEL_RANGES.get(standard.get("image.nominalpixelrange", ""), {}))
        if self.signature.inputs[0].type == "uint8":
            found |= _RAW_PIXELS
        return found | ({"channel_order": "bgr"} if standard.get("image.bitmappixelformat") == "bgr8" else {})


def unknown_preprocessing(data: DataSettings) -> str | None:
    """Return a request for the settings that neither the user nor the file has given, if there are any."""
    if not (missing := [f"data.{key}" for key in ("size", "mean", "std") if getattr(data, key) is None]):
        return None
    return (
        f"the ONNX file does not say how its pictures were prepared, and a guess would give wrong results. Give "
        f"{' and '.join(missing)}. The model gets (pixel / 255 - mean) / std, so pixels in 0..1 are "
        f"{setting('data.mean', 0)} {setting('data.std', 1)}, pixels in 0..255 have a std of 1/255, pixels in -1..1 "
        "have 0.5 for both, and ImageNet's are mean [0.485,0.456,0.406] and std [0.229,0.224,0.225]. Check "
        "data.channel_order (rgb or bgr) and data.crop_mode (center, squash, border or letterbox) too."
    )


def describe_preprocessing(data: DataSettings) -> str:
    assert data.size
    colours = "grey" if data.channels == 1 else (data.channel_order or "rgb").upper()
    mean, std = ([round(value, 4) for value in values or ()] for values in (data.mean, data.std))
    return (
        f"Pictures are prepared as {colours}, at {data.size[1]}×{data.size[0]} pixels by crop_mode "
        f"{data.crop_mode or 'center'}, with mean {mean} and std {std}."
    )
