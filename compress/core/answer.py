"""What every kind of answer implements.

A model's answer is what its user takes from its outputs, such as a class, a span of text or an embedding. It is decided
once for a model, and then gives the metric, the losses, the report's examples and the usage code. The kinds themselves
are in `compress.answers`.

A subclass sets `kind`, `summary`, `metric` and `unit`, and writes the methods of `Metric` and `Answer` that raise
`NotImplementedError`. `answers/labels.py` is a short example.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from compress.core.inputs import Inputs, call, named_outputs
from compress.core.statistics import Columns, Statistics
from compress.errors import InputError, suggest

NO_TARGET = -100
"""Marks a token that has no target, as it does in torch and transformers."""
Figures = dict[str, Tensor]
NameOf = Callable[[int], str]
"""Gives the text or file name of the example at a position of the split."""

# A model counts as guessing until it has closed this share of the gap between chance and a perfect score. The share
# grows from the first figure to the second as the examples get fewer. Both are judgement, not measurement.
_LEAST_SKILL, _MOST_SKILL = 0.1, 0.35


class Reading(NamedTuple):
    """A batch's answers, as they were read from a model's outputs."""

    parts: tuple[Tensor, ...]
    mask: Tensor | None = None
    """Where the answers have an axis of tokens, this flags the real ones, as (batch, tokens)."""

    @property
    def values(self) -> Tensor:
        return self.parts[0]


class Examples(NamedTuple):
    """A batch that a model is judged on."""

    inputs: Inputs
    targets: Any = None
    records: Sequence[Any] | None = None
    """What the data knows of each example beyond its tensors, such as a sentence's words."""
    positions: Tensor | None = None
    """The examples' places in their split."""
    groups: Tensor | None = None
    """Examples that are judged together, such as a query's candidates, share a number here."""


@dataclass
class AnswerContext:
    """The facts about a model and its data that an answer needs in order to read the outputs."""

    output: str | None = None
    """The name of the output to read, if it is not the kind's usual one."""
    axis: int = 1
    """The output's axis that counts classes or channels."""
    gives_probabilities: bool = False
    """Whether the model ends in a softmax or a sigmoid, and so gives probabilities rather than logits."""
    labels: list[str] | None = None
    tokenizer: Any = None
    has_groups: bool = False
    allows_no_answer: bool = False
    """Whether a question may have no answer in its context, as in SQuAD 2."""
    annotated_tags: list[str] | None = None
    """The tags that occur in the data. Predictions of an entity type that the data never marks can't be scored."""
    pooling: Any = None
    """The `Pooling` that turns an encoder's token outputs into one embedding."""
    decode: str | None = None
    """The format of the boxes in the outputs, as given by a recipe's `answer.decode`."""
    finish: Callable[[Sequence[Tensor], Inputs], Any] | None = None
    """Runs a detector's own post-processing on its network's outputs, if the exported file doesn't include it."""
    decoding: Any = None
    """The `Decoding` by which an encoder-decoder generates."""
    generates_from_text: bool = False
    """Whether an encoder-decoder reads text. Its outputs' case and punctuation then count, unlike a transcript's."""
    channels_last: bool = False
    """Whether outputs of four axes are (batch, height, width, channels), as those of an NHWC file are."""
    masks_of: Callable[[Inputs], list[Tensor]] = field(default=lambda _: [])
    """Finds the padding masks among a batch's inputs."""


class Metric:
    """A score against the data's targets. It is computed from statistics that are collected for each example."""

    metric: str
    """The name of the figure that ranks models."""
    unit: str
    """The unit of a drop in the metric, as it is written after a number.

    It is "points of X" for a metric in percent, or else "dB of X", "% in X" or "in X". X is shown as the metric's name.
    """
    higher_is_better = True
    counts_decisions = False
    """Whether one example can flip from fully right to fully wrong. A confidence interval must then allow for a flip
    that the sample did not show."""
    changes_every_example = False
    """Whether every example changes a little, as a text of many tokens does. A confidence interval then needs no
    allowance for rare, large changes."""

    def measure(self, outputs: Any, examples: Examples) -> Columns:
        """Return each example's statistics against its target."""
        raise NotImplementedError

    def collate(self, rows: Statistics) -> Statistics:
        """Turn a split's examples into independent rows, such as one for each query. The bootstrap resamples those."""
        return rows

    def metrics(self, rows: Statistics) -> Figures:
        """Return `metric` and the secondary metrics, from what `measure` has collected."""
        raise NotImplementedError

    def drop(self, before: Tensor, after: Tensor) -> Tensor:
        """Return how much worse `after` is than `before`, in `unit`."""
        return before - after if self.higher_is_better else after - before

    def has_interval(self, rows: Statistics) -> bool:
        """Tell whether the rows are enough for a bootstrap."""
        return True

    def default_bound(self, baseline: float | None) -> float:
        """Return the drop that `optimize` allows unless told otherwise. `baseline` is None without targets."""
        return 1.0

    def chance(self, rows: Statistics) -> float | None:
        """Return what an answer that ignores the input would score, if that is known."""
        return None

    def is_guessing(self, rows: Statistics) -> bool:
        """Tell whether the model does no better than chance. Override this unless the metric is an accuracy in
        percent."""
        chance = self.chance(rows)
        return chance is not None and is_near_chance(float(self.metrics(rows)[self.metric]), chance, len(rows))


class Answer(Metric):
    """One kind of answer. "The original" is the model that a compressed one is compared with."""

    kind: ClassVar[str]
    summary: ClassVar[str]
    """What the model gives, for the line that tells the user how it is judged."""
    usual_outputs: ClassVar[tuple[str, ...]] = ("logits",)
    """The outputs that hold this kind of answer by convention, the most likely first."""
    row_name = "examples"
    """What the rows of `collate` are, in the plural."""
    has_temperature = False
    """Whether the answers are probabilities, which distillation softens."""
    learns_from_targets = True
    """False where the targets only judge a model, so that training has to imitate the original."""
    accepts_targets = True
    """False where the data's targets can't judge this answer, as classes can't judge an embedding."""
    is_own_target = False
    """Whether the inputs are their own targets, as a text is for a language model."""
    enough_examples = 500
    """How many examples are enough to evaluate on when there is no time for all. The value is a guess."""
    evaluation_batch = 32
    """How many texts go through the model at once."""
    free_axes: tuple[int, ...] = ()
    """The input axes that should be dynamic in the exported file, if the model allows it."""
    distance_unit = 1.0
    """The scale by which distillation divides a plain distance between outputs, so that it matches the task's loss."""

    def __init__(self, context: AnswerContext) -> None:
        self.context = context

    # Reading the outputs

    def predictions(self, predict: Callable[..., Any], inputs: Inputs) -> Any:
        """Return the outputs that a model is judged by. For most kinds those come from one call."""
        return call(predict, inputs)

    def output_name(self, names: Iterable[str]) -> str:
        """Choose the output that holds the answer."""
        names, wanted = list(names), self.context.output
        if wanted is not None and wanted not in names:
            raise InputError(f"the model has no output '{wanted}'. {suggest(wanted, names)}", ("answer", "output"))
        return wanted or next((name for name in self.usual_outputs if name in names), names[0])

    def select(self, outputs: Any) -> Tensor:
        """Return the output that holds the answer. A single tensor does, whatever its file calls it."""
        named = named_outputs(outputs)
        output = outputs if isinstance(outputs, Tensor) else named[self.output_name(named)]
        return output.movedim(3, 1) if self.context.channels_last and output.ndim == 4 else output

    def read(self, outputs: Any, inputs: Inputs) -> Reading:
        """Extract the answers from a model's outputs, with the mask of real tokens if there is one."""
        values = self.select(outputs).float()
        return Reading((values,), self.mask_for(values, inputs))

    def mask_for(self, values: Tensor, inputs: Inputs) -> Tensor | None:
        """Find the mask of real tokens that fits values of (batch, tokens, ...), if there is one."""
        masks = self.context.masks_of(inputs) if values.ndim > 2 and inputs is not None else []
        fitting = [mask for mask in masks if mask.shape == values.shape[:2]]
        return torch.stack(fitting).all(0) if fitting else None

    def check(self, outputs: Any, examples: Examples) -> None:
        """Raise an InputError if these outputs can't be this kind of answer, or don't fit the targets."""

    def own_targets(self, inputs: Inputs) -> Tensor:
        """Return the targets that the inputs hold, for a kind that `is_own_target`."""
        raise NotImplementedError

    def misfit(self, shape: Sequence[int], wanted: str) -> InputError:
        """Return the error for outputs whose shape doesn't fit this kind of answer."""
        problem = f"the model gives outputs of shape {list(shape)}, but the answer '{self.kind}' needs {wanted}."
        return InputError(f"{problem} Check the model, or name the right kind of answer.", ("model",))

    def fit(self, original: Iterable[tuple[Reading, Examples]]) -> None:
        """Learn the scale of the original's answers from a sample. Kinds that need none leave the sample unread."""

    def fit_targets(self, targets: Iterable[Tensor]) -> bool:
        """Learn the answers' scale from the targets, which also works for an untrained model. Return whether it did."""
        return False

    # Losses

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """Return the batch's mean training loss against the data's targets."""
        raise NotImplementedError

    def soft_targets(self, teacher: Reading, temperature: float) -> list[Tensor]:
        """Return what a student should imitate, in a form that can be averaged over several teachers."""
        return list(teacher.parts)

    def as_outputs(self, soft_targets: list[Tensor]) -> Any:
        """Turn soft targets back into outputs that `read` takes, so that an ensemble can be scored."""
        return soft_targets[0] if len(soft_targets) == 1 else tuple(soft_targets)

    def imitation_loss(self, student: Reading, soft_targets: list[Tensor], temperature: float) -> Tensor:
        """Return the batch's mean distillation loss between the student's answers and the soft targets."""
        raise NotImplementedError

    def fisher_projection(self, reading: Reading, generator: torch.Generator) -> Tensor:
        """Return one number, a random projection of the answers, for estimating the Fisher information.

        For a squared error, it is the sum of the answers times `random_signs`. In expectation, its squared gradient is
        the curvature of the imitation loss. Pruning uses it to weigh the errors of different layers against each other.
        """
        raise NotImplementedError

    # Comparing with the original

    def remember(self, original: Reading, examples: Examples) -> Reading:
        """Keep what `compare` needs of the original's answers. It stays in memory while candidates are judged."""
        return original

    def compare(self, reading: Reading, original: Reading, examples: Examples) -> Columns:
        """Return each example's statistics against the original.

        They include `divergence`, the mean imitation loss, and `change`, which ranks examples for the report. `change`
        is 0 for an unchanged answer, and larger for a more notable change.
        """
        raise NotImplementedError

    def agreement(self, rows: Statistics) -> Figures:
        """Return `agreement` in percent, and related figures. It replaces the metric when there are no targets."""
        raise NotImplementedError

    def estimate_drop(self, before: Statistics, after: Statistics) -> Tensor:
        """Estimate the drop that targets would show, from what `compare` has collected for the original and another."""
        raise NotImplementedError

    def may_be_memorized(self, rows: Statistics) -> bool:
        """Tell whether the original is so nearly perfect on these targets that it may have been trained on them."""
        return False

    def suspected_drop(self, estimate: float, divergence: float, has_targets: bool) -> float:
        """Return the drop in the metric that the change in the outputs suggests.

        A search gives it more weight the more uncertain the measured drop is. `estimate` is made without targets and
        tends to be too high, so it is halved when there are targets to measure with.
        """
        return estimate / 2 if has_targets else estimate

    # Reporting

    def label(self, number: int | Tensor) -> str:
        labels = self.context.labels or ()
        return labels[int(number)] if number < len(labels) else str(int(number))

    def by_class(self, before: Statistics | None, after: Statistics) -> list[dict[str, Any]]:
        """Return the report's row for each class, where this kind has classes."""
        return []

    def show_change(self, before: Statistics, after: Statistics, row: int, name_of: NameOf) -> dict[str, Any]:
        """Put a changed answer into words, as `baseline`, `compressed` and, with targets, `label`."""
        raise NotImplementedError

    def findings(self, before: Statistics, after: Statistics, has_targets: bool) -> list[str]:
        """Return sentences that a reader needs in order to understand the figures."""
        return []

    def hidden_damage(self, before: Statistics, after: Statistics) -> list[str]:
        """Return warnings of damage that the metric averages away, beyond what `by_class` shows."""
        return []

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        """Return lines of Python that decode `output` for a batch of one.

        `about` is the file's metadata. Text from users may enter the code only through `repr`.
        """
        return ["print(output)"]

    def metadata(self) -> dict[str, Any]:
        """Return what a reader of the ONNX file needs in order to read its outputs as this does."""
        known: dict[str, Any] = {"output": self.context.output, "probabilities": self.context.gives_probabilities}
        known["axis"] = self.context.axis if self.context.axis != 1 else None
        known["may_be_empty"] = self.context.allows_no_answer
        return {"answer": self.kind} | {f"answer_{key}": value for key, value in known.items() if value}


def is_near_chance(score: float, chance: float, examples: int) -> bool:
    """Tell whether a score in percent could come from guessing: it is within 2.5 standard errors, or barely above."""
    if chance >= 100:
        return False
    standard_error = (min(1.0, chance / (100 - chance)) / examples) ** 0.5
    skill = min(max(2.5 * standard_error, _LEAST_SKILL), _MOST_SKILL)
    return not score > chance + skill * (100 - chance)


def random_signs(like: Tensor, generator: torch.Generator) -> Tensor:
    """Draw -1 or 1 for each value. They are drawn on the CPU, so that every device gets the same."""
    return (2.0 * torch.randint(2, like.shape, generator=generator) - 1).to(like.device)


def mean_of_each(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Average each example's values, leaving out padded tokens."""
    if mask is None:
        return values.reshape(len(values), -1).mean(1)
    by_token = values.reshape(*mask.shape, -1).mean(2)
    return by_token.where(mask, 0).sum(1) / mask.sum(1).clamp_min(1)
