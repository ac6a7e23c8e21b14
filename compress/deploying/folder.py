"""Writing deploy/, which has all that is needed to use a model, and none of the user's data."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from compress.core.answer import Answer
from compress.core.bundle import bundle_files, copy_onnx_file, encoder_path, weights_path
from compress.core.files import write_file
from compress.core.generators import is_decoder
from compress.core.inputs import Inputs, named_inputs
from compress.core.ownership import claim, own_names, remove_own_files, require_unclaimed
from compress.core.signature import signature_of
from compress.data.text import PROCESSOR, is_text_file
from compress.deploying.card import model_card
from compress.deploying.genai import GENAI_CONFIG, genai_config
from compress.deploying.hub_files import CONFIG, as_json, is_hub_model, loader_files, own_processor, with_loading_keys
from compress.deploying.ports import has_cache, with_expected_inputs
from compress.errors import InputError
from compress.exporting.cache_ports import DECODER_FILE, ENCODER_FILE
from compress.exporting.cached_files import CachedFile, DecoderFile, open_file
from compress.reporting.titles import model_title
from compress.reporting.usage import Layout, describe_usage

MODEL_FILE, CARD = "onnx/model.onnx", "README.md"
_ENCODER_FILE, _DECODER_FILE = f"onnx/{ENCODER_FILE}", f"onnx/{DECODER_FILE}"


@dataclass
class Deployment:
    """Writes a model's deployment folder. Its fields hold what that needs besides the ONNX file."""

    model: nn.Module
    name: str
    """The model's name in the recipe."""
    example: Inputs
    metadata: Mapping[str, Any]
    """The file's metadata. It is empty if a user-defined task prepares the inputs."""
    answer: Answer
    text_files: Mapping[str, bytes]

    @cached_property
    def files(self) -> dict[str, bytes]:
        """The files that go beside the model and the card."""
        files = loader_files(self.model, self.metadata, self.text_files)
        processor = own_processor(self.name, self.metadata)
        return files | {PROCESSOR: processor} if processor else files

    @property
    def has_processor(self) -> bool:
        """Whether the folder has a transformers processor that prepares pictures exactly as the run did."""
        return PROCESSOR in self.files and self.metadata.get("resizing") == "transformers"

    def write_model(self, source: Path, folder: Path) -> dict[str, Any]:
        """Write everything but the model card, replacing an earlier deployment. Return the file's usage description."""
        _require_no_other_results(folder)
        places = _places_of(source)
        weights = [weights_path(Path(name)).as_posix() for file, name in places.items() if weights_path(file).exists()]
        names = [*places.values(), *weights, CARD, *self.files, *([GENAI_CONFIG] if is_decoder(self.model) else [])]
        require_unclaimed(folder, names, remedy="name another folder")
        remove_own_files(folder)
        claim(folder, names)
        example = self._write_onnx(places, folder)
        file, files = open_file(folder / places[source]), self.files
        if CONFIG in files:
            files[CONFIG] = with_loading_keys(files[CONFIG], isinstance(file, CachedFile), bool(weights))
        if isinstance(file, DecoderFile):
            files[GENAI_CONFIG] = as_json(genai_config(file, MODEL_FILE, json.loads(files[CONFIG])))
        for name, each in files.items():
            write_file(folder / name, each)
        layout = Layout(places[source], _ENCODER_FILE, "." if self.has_processor else None, may_show_data=False)
        return describe_usage(file, example, self.metadata, self.answer, layout)

    def _write_onnx(self, places: Mapping[Path, str], folder: Path) -> Inputs:
        """Write the ONNX files, and return the example as they take it."""
        source = next(iter(places))
        # A model imported from ONNX keeps all its inputs, and a decoder already has those that loaders expect.
        if signature_of(self.model) or len(bundle_files(source)) > 1 or has_cache(source):
            for file, name in places.items():
                copy_onnx_file(file, folder / name)
            return self.example
        main_input = str(self.model.main_input_name) if is_hub_model(self.model) else None
        content, names = with_expected_inputs(source, main_input)
        write_file(folder / MODEL_FILE, content)
        return {names[name]: each for name, each in named_inputs(self.model, self.example).items() if name in names}

    def write_card(self, folder: Path, usage: Mapping[str, Any], report: Mapping[str, Any] | None) -> None:
        title = model_title(self.name, self.model)
        write_file(folder / CARD, model_card(title, self.answer.kind, self.files, usage, report))


def _places_of(source: Path) -> dict[Path, str]:
    """Return the name within the folder of each ONNX file of a bundle. The main file comes first."""
    if encoder_path(source).exists():
        return {source: _DECODER_FILE, encoder_path(source): _ENCODER_FILE}
    return {source: MODEL_FILE}


def _require_no_other_results(folder: Path) -> None:
    """Raise an InputError if the folder holds toolkit files other than a deployment's, which would be deleted."""
    names = own_names(folder)
    others = [
        name for name in names - {CARD, CONFIG, GENAI_CONFIG} if not (is_text_file(name) or name.startswith("onnx/"))
    ]
    if others or (names and names.isdisjoint((MODEL_FILE, _DECODER_FILE))):
        raise InputError(f"{folder} holds a run or other results. Name a new folder, such as {folder / 'deploy'}.")
