"""The keys of a recipe's `answer` block, and the table of answer kinds."""

from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from compress.config.schema import Settings
from compress.config.usercode import names_code
from compress.errors import suggest, under


class Kind(NamedTuple):
    """What has to be known about a kind of answer before torch is imported and the data is read."""

    implementation: str
    """Its subclass of `Answer`, as module:attribute within compress.answers."""
    is_regression: bool = False
    """Whether the model predicts the target as a number. A table's target column is then read as numbers."""
    takes_vectors: bool = False
    """Whether a target may be a list of numbers. A built-in model then gets an output for each, and otherwise one."""


KINDS = {
    "class": Kind("classes:Class"),
    "labels": Kind("labels:Labels"),
    "tags": Kind("tags:Tags"),
    "span": Kind("span:Span"),
    "score": Kind("score:Score", is_regression=True),
    "embedding": Kind("embedding:Embedding"),
    "next_token": Kind("next_token:NextToken"),
    "values": Kind("values:Values", is_regression=True, takes_vectors=True),
    "image": Kind("picture:Picture"),
    "mask": Kind("mask:Mask"),
    "boxes": Kind("boxes:Boxes"),
    "transcript": Kind("transcript:Transcript"),
}
"""A new kind of answer is a class in compress.answers, and a row here."""
REGRESSION_KINDS = tuple(name for name, kind in KINDS.items() if kind.is_regression)
VECTOR_KINDS = tuple(name for name, kind in KINDS.items() if kind.takes_vectors)
GENERATED_KINDS = ("next_token", "transcript")
DECODERS = ("yolov8", "yolov5", "yolox", "end_to_end", "detr")
KIND_OF_TASK = {"classification": "class", "regression": "values", "segmentation": "mask", "siren": "image"}


def _known_kind(name: str) -> str:
    kind = name.strip().lower().replace("-", "_").replace(" ", "_")
    if kind not in KINDS:
        raise ValueError(f"'{name}' is not a kind of answer. {suggest(name, KINDS)}")
    return kind


def _known_decoder(name: str) -> str:
    if names_code(name):
        return name
    spelled = name.strip().lower().replace("-", "_")
    if (spelled := "yolov8" if spelled in ("yolo11", "yolov11") else spelled) not in DECODERS:
        raise ValueError(
            f"'{name}' is not a decoder for boxes. {suggest(name, DECODERS)} Your own is file.py:function."
        )
    return spelled


class AnswerSettings(Settings):
    """A kind's name alone, as in `answer: tags`, is short for `{kind: tags}`."""

    kind: Annotated[str, AfterValidator(_known_kind)] | None = None
    """What the model's outputs mean: see [Answers](answers.md). Default: what `task` implies, or else what the model
    or the targets show."""
    output: str | None = None
    """The output to read, by its name in the ONNX file. Default: the usual one for the kind, or else the first."""
    decode: Annotated[str, AfterValidator(_known_decoder)] | None = None
    """How the outputs hold boxes: `yolov8` (also YOLO11), `yolov5`, `yolox`, `end_to_end`, `detr` or
    `file.py:function`. Default: what the model or its metadata shows."""
    use_targets: bool = True
    """If false, the data's targets are ignored, and models are judged against the baseline's answers."""

    @model_validator(mode="after")
    def _decodes_boxes(self) -> Self:
        if self.decode and self.kind is None:
            self.kind = "boxes"
        if self.kind != "boxes":
            self.refuse("for an answer other than boxes", "decode")
        return self


def _bare_name(value: Any) -> Any:
    return {"kind": value} if isinstance(value, str) else value


AnswerBlock = Annotated[AnswerSettings, BeforeValidator(_bare_name)]


def parse_answer(given: Any) -> AnswerSettings:
    """Parse the `answer` argument of a Python function: a kind's name, the long form, or None."""
    with under("answer"):
        return AnswerSettings.parse(_bare_name(given) or {})


def answer_overrides(given: Any) -> list[tuple[str, Any]]:
    """Convert the `answer` argument of a Python function into recipe overrides."""
    return [(f"answer.{key}", value) for key, value in parse_answer(given).model_dump(exclude_unset=True).items()]
