"""The schema of a recipe."""

from typing import Annotated, Any, Self

import yaml
from pydantic import AfterValidator, Field, model_validator

from compress.config.answer import KIND_OF_TASK, AnswerBlock, AnswerSettings
from compress.config.data import DataSettings
from compress.config.distributed import DistributedSettings
from compress.config.exporting import NO_FLOAT16_WITH_INTEGERS, ExportSettings
from compress.config.models import ModelSettings
from compress.config.schedule import PolicySpec, Schedule
from compress.config.schema import AsWritten, Count, Settings
from compress.config.training import TrackSettings, TrainSettings
from compress.config.usercode import names_code
from compress.errors import InputError, suggest, under

_TASKS = ("classification", "regression", "segmentation", "siren")


def _known_task(name: str) -> str:
    if not names_code(name) and name.lower() not in _TASKS:
        raise ValueError(f"'{name}' is not a task. {suggest(name, _TASKS)} Your own is named file.py:Class.")
    return name if names_code(name) else name.lower()


def _usual_data(task: str, answer: Any, block: dict[str, Any]) -> str:
    path = str(block.get("path") or "")
    is_boxes = answer == "boxes" or (
        isinstance(answer, dict) and (answer.get("kind") == "boxes" or answer.get("decode"))
    )
    if path.lower().endswith(".npz"):
        return "arrays"
    if path and (task == "segmentation" or is_boxes):
        return "folder"
    return {"siren": "image", "segmentation": "shapes"}.get(task, "fashion-mnist-sample")


class TeacherSettings(Settings):
    model: ModelSettings
    """The teacher, with the keys of the `model` block."""
    train: TrainSettings | None = None
    """Train it first. It takes `train`'s keys, and inherits their values."""
    crop: Count | None = None
    """`data.crop` while the teacher trains. The student can then use cached outputs for unaugmented images."""
    flip: bool | None = None
    """`data.flip` while the teacher trains."""

    @model_validator(mode="after")
    def _knows_something(self) -> Self:
        if self.train is None:
            self.refuse("without a train block", "crop", "flip")
        if self.train is None and self.model.weights is None:
            raise InputError("this teacher would be untrained. Give it model.weights or a train block.")
        return self


class Recipe(Settings):
    task: Annotated[str, AfterValidator(_known_task)] | None = None
    """`classification`, `regression`, `segmentation`, `siren`, `file.py:Class` or `package.module:Class`. Default:
    whatever suits the answer."""
    answer: AnswerBlock = Field(default_factory=AnswerSettings)
    """What the model's user takes from its outputs. It decides the metric, the losses and the usage code."""
    seed: Annotated[Count, Field(lt=2**63)] = 0
    """Seeds the initial weights, the order of the data and everything else that is random."""
    device: str = "auto"
    """`auto` takes CUDA or MPS where present. Otherwise torch's name for it, such as `cpu` or `cuda:1`."""
    model: ModelSettings = Field(default_factory=ModelSettings)
    data: DataSettings = Field(default_factory=DataSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    pretrain: TrainSettings | None = None
    """Train the dense baseline first. It takes `train`'s keys, and inherits their values."""
    teacher: TeacherSettings | None = None
    """A teacher for the `distill` policy."""
    control: bool = False
    """Also train the student without `distill`, with the same seed and steps, and report both."""
    schedule: Schedule | None = None
    """A schedule's file or shipped name, or the same mapping inline."""
    track: TrackSettings = Field(default_factory=TrackSettings)
    export: ExportSettings = Field(default_factory=ExportSettings)
    distributed: DistributedSettings = Field(default_factory=DistributedSettings)

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}
        if isinstance(block := data.get("data", {}), dict) and block.get("name") is None:
            data["data"] = block | {"name": _usual_data(str(data.get("task")).lower(), data.get("answer"), block)}
        if "pretrain" in data:
            data["pretrain"] = _inherit(data["pretrain"], data.get("train"))
        if isinstance(teacher := data.get("teacher"), dict) and teacher.get("train") is not None:
            data["teacher"] = teacher | {"train": _inherit(teacher["train"], data.get("train"))}
        return data

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        for stage in filter(None, (self.train, self.pretrain, self.teacher.train if self.teacher else None)):
            with under("distributed"):
                self.distributed.check_against(stage)
        is_trained = self.model.weights or (names_code(self.model.name or "") and not self.pretrain)
        has_targets = self.data.target or self.answer.kind == "next_token" or names_code(self.task or "")
        if self.data.name == "table" and not (has_targets or is_trained):
            message = "without it the model is compared with itself, untrained. Name the column, or give model.weights."
            raise InputError(message, ("data", "target"))
        kind = self.answer.kind
        if kind and self.task in ("siren", "segmentation") and kind != KIND_OF_TASK[self.task]:
            raise InputError(f"task: {self.task} implies another answer. Remove one of the keys.", ("answer",))
        shape = self.train.lr_schedule
        if any(entry.learning_rate for entry in self.policies) and (shape.name != "constant" or shape.warmup):
            message = "the schedule sets the learning rate too. Make this constant, or remove that policy."
            raise InputError(message, ("train", "lr_schedule"))
        if self.export.precision == "float16" and any(each.quantize or each.fake_quantize for each in self.policies):
            raise InputError(NO_FLOAT16_WITH_INTEGERS, ("export", "precision"))
        lessons = [entry.distill for entry in self.policies if entry.distill]
        if self.teacher and not any(lesson.teacher is None or "teacher" in lesson.teacher for lesson in lessons):
            raise InputError("no distill policy learns from this teacher. Add one, or remove the block.", ("teacher",))
        if self.control and not lessons:
            raise InputError("compares training with and without a distill policy, but there is none.", ("control",))
        if self.pretrain and self.pretrain.epochs == 0 and self.model.weights is None:
            raise InputError(
                "0 epochs would leave the baseline untrained. Give more, or remove pretrain.", ("pretrain", "epochs")
            )
        return self

    @property
    def policies(self) -> list[PolicySpec]:
        return self.schedule.policies if self.schedule else []

    def as_data(self) -> dict[str, Any]:
        data = self.model_dump()
        if self.schedule:
            data["schedule"] = self.schedule.model_dump(exclude_none=True)
        return data

    @classmethod
    def json_schema(cls) -> dict[str, Any]:
        """Return the JSON schema for editors. It also accepts short forms that the fields' types alone would reject."""
        schema = cls.model_json_schema(schema_generator=AsWritten)
        schema["properties"]["schedule"]["anyOf"].append({"type": "string"})
        return schema

    def as_yaml(self) -> str:
        return to_yaml(self.as_data())


def to_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None)


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that quotes strings such as `1e-4`, which our reader would parse as numbers but PyYAML does not."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "'" if text[:1] in "+-.0123456789" else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def _inherit(own: Any, inherited: Any) -> Any:
    """Merge `own` over `inherited`, recursively.

    An optimizer or a schedule with a different `name` inherits nothing, because its keys differ.
    """
    are_mappings = isinstance(own, dict) and isinstance(inherited, dict)
    if not are_mappings or ("name" in own and own["name"] != inherited.get("name")):
        return own
    return inherited | {key: _inherit(value, inherited.get(key)) for key, value in own.items()}
