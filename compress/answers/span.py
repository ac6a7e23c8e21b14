"""The answer of an extractive question-answering model: a span of the context, from start and end logits."""

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from compress.answers.logits import LOWEST_LOGIT, Logits, kl_divergence
from compress.core.answer import NO_TARGET, Examples, Figures, NameOf, Reading
from compress.core.inputs import Inputs, named_outputs
from compress.core.statistics import Columns, Statistics

LONGEST_ANSWER = 30
"""The most tokens that an answer may have, as in BERT's own decoding."""
_LIKELY_SPANS = 20
"""The original's distribution over spans is approximated by this many of the most likely ones."""


class Question(NamedTuple):
    """The context and the true answers of one question, as kept in `Examples.records`."""

    context: str
    offsets: list[tuple[int, int] | None]
    """Each token's character range in the context, or None for a token outside the context."""
    answers: list[str]


def _squad_words(text: str) -> list[str]:
    """Split a text into words as SQuAD compares them: in lower case, and without punctuation or articles."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def squad_scores(predicted: str, answers: Sequence[str]) -> tuple[float, float]:
    """Return SQuAD's F1 and exact match in percent, each against the best-matching answer.

    If there are no answers, only an empty prediction is right.
    """
    words, scores = _squad_words(predicted), []
    for wanted in [each for each in map(_squad_words, answers) if each] or [[]]:
        shared = (Counter(words) & Counter(wanted)).total()
        scores.append(200 * shared / (len(words) + len(wanted)) if words or wanted else 100.0)
    is_exact = words in ([each for each in map(_squad_words, answers) if each] or [[]])
    return max(scores), 100.0 * is_exact


class Span(Logits):
    """An answer span, from logits of (batch, tokens, 2). Targets are (batch, 2): the span's first and last token."""

    kind = "span"
    summary = "start and end logits"
    usual_outputs = ("start_logits",)
    metric = "f1"
    unit = "points of F1"
    row_name = "questions"
    enough_examples = 200
    evaluation_batch = 8

    @property
    def axis(self) -> int:
        return 1

    def logits(self, outputs: Any) -> Tensor:
        named = named_outputs(outputs)
        names = list(named)
        first = names.index(self.output_name(names))
        if named[names[first]].ndim == 3:
            return named[names[first]].float()
        return torch.stack([named[name] for name in names[first : first + 2]], -1).float()

    def read(self, outputs: Any, inputs: Inputs) -> Reading:
        logits = self.logits(outputs)
        real = self.mask_for(logits, inputs)
        return Reading((logits if real is None else logits.where(real[..., None], LOWEST_LOGIT),))

    def check(self, outputs: Any, examples: Examples) -> None:
        shapes = [tensor.shape for tensor in named_outputs(outputs).values()]
        is_pair = (
            len(shapes) > 1 and len(self.select(outputs).shape) == 2 and shapes.count(self.select(outputs).shape) > 1
        )
        if not is_pair and self.select(outputs).shape[2:] != (2,):
            raise self.misfit(shapes[0], "start and end logits of [batch, tokens] each")

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        return _losses(self.logits(outputs), targets).mean()

    def _likely_spans(self, reading: Reading, examples: Examples, count: int) -> tuple[Tensor, Tensor]:
        """Return the best spans as (batch, count, 2), and their probabilities. The span (0, 0) means "no answer"."""
        start, end = reading.values.unbind(-1)
        outside = ~_context_tokens(examples, start)
        ends = F.pad(end.masked_fill(outside, LOWEST_LOGIT), (0, LONGEST_ANSWER - 1), value=LOWEST_LOGIT)
        scores = start.masked_fill(outside, LOWEST_LOGIT)[..., None] + ends.unfold(1, LONGEST_ANSWER, 1)
        if self.context.allows_no_answer:
            scores[:, 0, 0] = start[:, 0] + end[:, 0]
        best, places = scores.flatten(1).topk(count)
        first = places // LONGEST_ANSWER
        return torch.stack([first, first + places % LONGEST_ANSWER], -1), best.softmax(1)

    def measure(self, outputs: Any, examples: Examples) -> Columns:
        reading = self.read(outputs, examples.inputs)
        spans = self._likely_spans(reading, examples, 1)[0][:, 0]
        if examples.records:
            pairs = zip(_texts(spans, examples), examples.records, strict=True)
            f1, exact = torch.tensor([squad_scores(text, each.answers) for text, each in pairs]).to(spans.device).t()
            truth = [" / ".join(dict.fromkeys(each.answers)) for each in examples.records]
        else:  # batches from Python have no text, so tokens stand in for words
            f1, exact = _overlap(spans, examples.targets), 100.0 * (spans == examples.targets).all(1)
            truth = _texts(examples.targets, examples)
        return {"f1": f1, "right": exact, "truth": truth, "loss": _losses(reading.values, examples.targets)}

    def metrics(self, rows: Statistics) -> Figures:
        return {"f1": rows.mean("f1"), "exact_match": rows.mean("right"), "loss": rows.mean("loss")}

    def chance(self, rows: Statistics) -> float:
        return 0.0

    def compare(self, reading: Reading, original: Reading, examples: Examples) -> Columns:
        spans = self._likely_spans(reading, examples, 1)[0]
        likely, probabilities = self._likely_spans(original, examples, _LIKELY_SPANS)
        overlaps = _overlap(spans, likely)
        return {
            "text": _texts(spans[:, 0], examples),
            "same": overlaps[:, 0],
            "expected": (probabilities * overlaps).sum(1),
            "divergence": kl_divergence(reading.values, original.values, 1).mean(1),
            "change": probabilities[:, 0] * (100 - overlaps[:, 0]),
        }

    def agreement(self, rows: Statistics) -> Figures:
        return {"agreement": rows.mean("same")}

    def estimate_drop(self, before: Statistics, after: Statistics) -> Tensor:
        return before.mean("expected") - after.mean("expected")

    def show_change(self, before: Statistics, after: Statistics, row: int, name_of: NameOf) -> dict[str, Any]:
        label = (after.columns["truth"][row] or "(no answer)") if "truth" in after else None
        was, now = (rows.columns["text"][row] or "(no answer)" for rows in (before, after))
        return {"label": label, "baseline": was, "compressed": now}

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        if "max_length" not in about:
            return ["print(outputs)  # the start and end logits of each token"]
        lines = [
            "start, end = outputs[0][0].T if outputs[0].ndim == 3 else (outputs[0][0], outputs[1][0])",
            "inside = [number for number, part in enumerate(tokens.sequence_ids) if part == 1]",
            f"spans = [(first, last) for first in inside for last in inside if 0 <= last - first < {LONGEST_ANSWER}]",
            "first, last = max(spans, key=lambda span: start[span[0]] + end[span[1]])",
            "answer = second_text[tokens.offsets[first][0] : tokens.offsets[last][1]]",
        ]
        if self.context.allows_no_answer:
            lines += ["if start[0] + end[0] > start[first] + end[last]:", "    answer = ''  # the context has none"]
        return [*lines, "print(answer)"]


def _losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each question's cross-entropy. Target positions that truncation has cut off are ignored."""
    targets = targets.long().where(targets < logits.shape[1], NO_TARGET)
    return F.cross_entropy(logits, targets, reduction="none").mean(1)


def _context_tokens(examples: Examples, like: Tensor) -> Tensor:
    """Flag the tokens that an answer may consist of."""
    flags = torch.zeros(like.shape, dtype=torch.bool)
    segments = examples.inputs.get("token_type_ids") if isinstance(examples.inputs, Mapping) else None
    if examples.records:
        for row, question in zip(flags, examples.records, strict=True):
            row[: len(question.offsets)] = torch.tensor([offset is not None for offset in question.offsets])
    elif segments is not None and segments.any():
        flags = segments > 0
    else:
        flags[:, 1:] = True
    return flags.to(like.device)


def _overlap(first: Tensor, second: Tensor) -> Tensor:
    """Return the F1 of two spans' tokens, in percent."""
    shared = torch.minimum(first[..., 1], second[..., 1]) - torch.maximum(first[..., 0], second[..., 0]) + 1
    return 200 * shared.clamp_min(0) / (first.diff()[..., 0] + second.diff()[..., 0] + 2)


def _texts(spans: Tensor, examples: Examples) -> list[str]:
    if not examples.records:
        return [f"tokens {first} to {last}" for first, last in spans.tolist()]
    texts = []
    for (first, last), question in zip(spans.tolist(), examples.records, strict=True):
        start, end = question.offsets[first], question.offsets[min(last, len(question.offsets) - 1)]
        texts.append(question.context[start[0] : end[1]] if start and end else "")
    return texts
