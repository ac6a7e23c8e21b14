"""A trial is a configuration that the search tries, and a candidate is its result."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from compress.answers.evaluation import Drop

Precision = Literal[
    "float",
    "float16",
    "quick",
    "careful",
    "slow in float",
    "sensitive in float",
    "in groups",
    "weights only",
    "some weights only",
    "unknown",
]
"""How a trial is quantized.

- `quick`: int8 with round-to-nearest, calibrated on a few inputs.
- `careful`: int8 with error-compensated rounding, calibrated on many inputs.
- `slow in float`: like `careful`, but the layers that int8 slows down compute in float, from int8 weights.
- `sensitive in float`: like `careful`, but the most sensitive layers stay in float altogether.
- `in groups`: int8 with a scale for each group of weights and of inputs, for the outliers of generative models.
- `weights only`: all layers compute in float from int8 weights, which saves bytes but no time.
- `some weights only`: like `weights only`, but the most sensitive weights stay in float.
- `float16`: replaces all of these if the recipe asks for it.
- `unknown`: marks a file from a record of format 1, which did not store the precision.
"""
FLOAT_PRECISIONS = ("float", "float16")
WEIGHTS_ONLY: tuple[Precision, ...] = ("weights only", "some weights only")
FLOAT_ARITHMETIC = (*FLOAT_PRECISIONS, *WEIGHTS_ONLY)


@dataclass(frozen=True)
class Trial:
    precision: Precision = "float"
    shares: dict[str, float] = field(default_factory=dict)
    """For each figure to reduce, the fraction of the unpruned model's estimated cost that may remain."""
    small_embeddings: bool = False
    """Whether large embeddings get 4 bits."""
    merges_padding: bool = False
    """Whether Whisper's files are exported with `merge_padding`."""
    retrains: bool = False
    """Whether pruning assumes retraining: many steps at a high learning rate, rather than fine-tuning."""
    training_seconds: float = 0
    most_epochs: float | None = None
    """The limit on the epochs, if it is not the recipe's."""
    exports: bool = True
    """If false, the trial is only screened: it is judged in torch, with its layers still in float."""


@dataclass
class Candidate:
    """The result of a trial, as measured on the validation split."""

    name: str
    trial: Trial
    drop: Drop | None = None
    """This is None if the trial failed."""
    shares: dict[str, float] = field(default_factory=dict)
    """The shares that pruning has reached. They exceed the trial's where nothing more could be removed."""
    epochs: float = 0
    seconds: dict[str, float] = field(default_factory=dict)
    """The time of each stage: `plan`, `prune`, `time training`, `train`, `screen`, `quantize` and `export`, which
    includes judging."""
    file: str = ""
    """The ONNX file, relative to the search's folder. It is empty if none was exported."""
    figures: dict[str, float] = field(default_factory=dict)
    """The file's `bytes`, `macs` and `latency_ms`."""
    checks: list[dict[str, Any]] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    """The report's keys about training."""
    slow_layers: list[str] = field(default_factory=list)
    """For quick int8, the layers that should compute in float for the sake of speed."""
    is_thinned: bool = True
    """Whether channels or blocks were removed. It is false if the shares were reached without that."""
    failure: str = ""

    @property
    def adjusted_drop(self) -> float:
        return self.drop.adjusted if self.drop else math.inf

    def seconds_of(self, *stages: str) -> float:
        return sum(self.seconds.get(stage, 0) for stage in stages)
