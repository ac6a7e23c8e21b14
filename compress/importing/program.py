"""A translated file as plain data: a list of steps, without the weights.

Checkpoints store this program, so they load without the original file, even if later versions translate it differently.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

BLOCKS = "blocks"
"""The attribute that holds a program's residual blocks."""


class Operand(NamedTuple):
    form: Literal["value", "numbers", "constant"]
    """A `value` is an earlier step's result, by its name. `numbers` names an array of sizes, which is passed on as a
    Python list or number. A `constant` holds such a list or number itself, or None for an input that is left out."""
    content: Any


@dataclass
class Step:
    kind: Literal["operator", "sizes", "tensor", "layer", "runtime", "block"]
    """An `operator` is a row of the table, and `sizes` is arithmetic on shapes. A `tensor` is a stored constant. The
    others are modules: one of torch's layers, nodes that run in ONNX Runtime, or a residual block."""
    name: str
    """The name of the operator, or of the attribute that holds the tensor or the module."""
    inputs: list[Operand]
    outputs: list[str]
    options: dict[str, Any] = field(default_factory=dict)
    steps: list["Step"] = field(default_factory=list)
    """The steps inside a block."""

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        inputs, steps = [Operand(*each) for each in data["inputs"]], list(map(cls.from_data, data["steps"]))
        return cls(data["kind"], data["name"], inputs, data["outputs"], data["options"], list(steps))

    @property
    def reads(self) -> list[str]:
        return [operand.content for operand in self.inputs if operand.form != "constant"]


def values(*names: str) -> list[Operand]:
    return [Operand("value", name) for name in names]
