"""What a trained model's files say about it. Data is read to fit that."""

from dataclasses import dataclass, field
from typing import Any

from compress.answers.sentence_modules import SentenceModules
from compress.core.signature import Signature


@dataclass
class Declared:
    """The facts about a trained model that decide how its data is read."""

    kind: str | None = None
    """The kind of its answer."""
    labels: list[str] | None = None
    """The class names of its outputs."""
    inputs: list[str] | None = None
    """The columns that it was trained on, in their order."""
    pad_token_id: int | None = None
    """A decoder's classifier finds the end of a text by this token, so batches must be padded with it."""
    sentence_modules: SentenceModules | None = None
    assumes_logits: bool = False
    """Whether it is a known classifier architecture, whose outputs count as logits unless they show otherwise."""
    has_background_class: bool = False
    """Whether it is a detector whose class 0 is the background, as torchvision's are."""
    reads_audio: bool = False
    generation: dict[str, Any] = field(default_factory=dict)
    """The config of a model that generates, joined with its generation config."""
    generation_file: bytes | None = None
    """Its generation_config.json."""
    signature: Signature | None = None
    """The inputs and outputs of an ONNX file, which data has to fit exactly."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """The metadata of an ONNX file. It is needed because a file can't be inspected as a module can."""
