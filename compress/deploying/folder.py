"""Writing deploy/, which has all that is needed to use a model, and none of the user's data."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from compress.core.answer import Answer
from compress.core.files import write_file
from compress.core.inputs import Inputs, named_inputs
from compress.core.ownership import claim, own_names, remove_own_files, require_unclaimed
from compress.core.signature import signature_of
from compress.data.text import is_text_file
from compress.deploying.card import model_card
from compress.deploying.hub_files import CONFIG, PROCESSOR, is_hub_model, loader_files, own_processor
from compress.deploying.ports import with_expected_inputs
from compress.errors import InputError
from compress.exporting.runtime import OnnxModel
from compress.reporting.titles import model_title
from compress.reporting.usage import Layout, describe_usage

MODEL_FILE, CARD = "onnx/model.onnx", "README.md"


@dataclass
class Deployment:
    """What is known of a model beside its ONNX file."""

    model: nn.Module
    name: str
    """The model's name in the recipe."""
    example: Inputs
    metadata: Mapping[str, Any]
    """This is empty where a task of the user's prepares the inputs."""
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
        """Write all but the card, in the place of what an earlier deployment wrote. Return the file's usage."""
        _require_no_other_results(folder)
        require_unclaimed(folder, [MODEL_FILE, CARD, *self.files], remedy="name another folder")
        main_input = str(self.model.main_input_name) if is_hub_model(self.model) else None
        if signature_of(self.model):  # The file replaces the user's own, so it keeps all its inputs.
            content, names = source.read_bytes(), None
        else:
            content, names = with_expected_inputs(source, main_input)
        remove_own_files(folder)
        claim(folder, [MODEL_FILE, CARD, *self.files])
        for name, each in {MODEL_FILE: content, **self.files}.items():
            write_file(folder / name, each)
        named = named_inputs(self.model, self.example)
        example = {names[name]: each for name, each in named.items() if name in names} if names else self.example
        layout = Layout(MODEL_FILE, "." if self.has_processor else None, may_show_data=False)
        return describe_usage(OnnxModel(content), example, self.metadata, self.answer, layout)

    def write_card(self, folder: Path, usage: Mapping[str, Any], report: Mapping[str, Any] | None) -> None:
        title = model_title(self.name, self.model)
        write_file(folder / CARD, model_card(title, self.answer.kind, self.files, usage, report))


def _require_no_other_results(folder: Path) -> None:
    """A deployment replaces all of the toolkit's files in its folder, so those must be an earlier deployment's."""
    names = own_names(folder)
    others = [name for name in names - {MODEL_FILE, CARD, CONFIG, PROCESSOR} if not is_text_file(name)]
    if others or (names and MODEL_FILE not in names):
        raise InputError(f"{folder} holds a run or other results. Name a new folder, such as {folder / 'deploy'}.")
