"""What a trained model's files say about it. Data is read to fit that."""

from dataclasses import dataclass, field
from typing import Any

from compress.answers.sentence_modules import SentenceModules
from compress.core.signature import Signature


@dataclass
class Declared:
    kind: str | None = None
    """The kind of its answer."""
    labels: list[str] | None = None
    """What its outputs stand for."""
    inputs: list[str] | None = None
    """The columns that it was trained on, in their order."""
    pad_token_id: int | None = None
    """A decoder's classifier finds the end of a text by this token, so batches must be padded with it."""
    sentence_modules: SentenceModules | None = None
    assumes_logits: bool = False
    """Whether it is a known architecture of classifier, so that outputs which show nothing else are logits."""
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
    """The metadata of an ONNX file, which can't be looked into as a module can."""
