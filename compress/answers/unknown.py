"""The fallback answer for outputs whose kind can't be inferred. It judges them by the strictest possible kind."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from compress.answers.values import ALLOWED_ERROR, Values
from compress.config.spelling import option
from compress.core.answer import Answer, AnswerContext, Examples, Reading
from compress.core.statistics import Columns, Statistics


class Unknown(Values):
    """Outputs of an unknown kind, which are read, trained on and shown as `Values`, since that assumes the least.

    Its drop is the maximum, over all possible kinds, of the kind's estimated drop divided by its default bound.
    """

    kind = "unknown"
    summary = "outputs whose meaning is unknown"
    unit = "points by the strictest reading"
    higher_is_better = True

    def __init__(self, context: AnswerContext, others: Sequence[Answer] = ()) -> None:
        super().__init__(context)
        self.others = list(others)
        """The answers other than `Values` that the outputs could be."""

    def advice(self) -> str:
        """Return the warning for the user."""
        kinds = [answer.kind for answer in self.others] + ["values"]
        return (
            f"The model does not say what its outputs mean, and there are no targets to tell. They could be "
            f"{', '.join(kinds[:-1])} or {kinds[-1]}, so the file must stay within the bound of each. Name the kind "
            f"with {option('answer')} to compress further."
        )

    def _as_other(self, answer: Answer, reading: Reading, examples: Examples) -> Reading:
        return answer.read(reading.values, examples.inputs)

    def fit(self, original: Iterable[tuple[Reading, Examples]]) -> None:
        sample = list(original)
        super().fit(sample)
        for answer in self.others:
            answer.fit((self._as_other(answer, reading, examples), examples) for reading, examples in sample)

    def compare(self, reading: Reading, original: Reading, examples: Examples) -> Columns:
        columns, examples = super().compare(reading, original, examples), examples._replace(targets=None)
        for answer in self.others:
            now, was = self._as_other(answer, reading, examples), self._as_other(answer, original, examples)
            found = answer.compare(now, was, examples)
            columns |= {f"{answer.kind}.{name}": each for name, each in found.items() if not name.endswith("vector")}
        return columns

    def _drops(self, before: Statistics, after: Statistics) -> Iterator[tuple[str, Tensor]]:
        """Yield each possible kind with its drop, as a multiple of its default bound."""
        yield "values", self.relative_error(after) / ALLOWED_ERROR
        for answer in self.others:
            drop = answer.estimate_drop(_part_of(before, answer), _part_of(after, answer))
            yield answer.kind, drop / answer.default_bound(None)

    def estimate_drop(self, before: Statistics, after: Statistics) -> Tensor:
        return torch.stack([drop for _, drop in self._drops(before, after)]).amax(0)

    def default_bound(self, baseline: float | None) -> float:
        return 1.0

    def findings(self, before: Statistics, after: Statistics, has_targets: bool) -> list[str]:
        drops = ", ".join(f"{max(float(drop), 0):.2g} as {kind}" for kind, drop in self._drops(before, after))
        explained = f"The drop is given as a multiple of each possible kind's default bound. It is {drops}."
        return [explained, *super().findings(before, after, has_targets)]

    def hidden_damage(self, before: Statistics, after: Statistics) -> list[str]:
        return [self.advice()]


def _part_of(rows: Statistics, answer: Answer) -> Statistics:
    prefix = f"{answer.kind}."
    own = {name.removeprefix(prefix): column for name, column in rows.columns.items() if name.startswith(prefix)}
    return Statistics(own, rows.weights)
