"""The answer of a token classifier: a tag for each word, which is read at the word's first token."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from compress.answers.entities import Entity, TagScheme
from compress.answers.logits import Logits, kl_divergence, labels_line
from compress.answers.recall import recall_rows
from compress.core.answer import NO_TARGET, AnswerContext, Examples, Figures, NameOf, Reading, mean_of_each
from compress.core.statistics import Columns, Statistics

_MOST_CLASSES_LISTED = 500
"""The report's table by class is left out beyond this many tags, as for a masked language model's vocabulary."""

_SHARE_OF_TRUE_ENTITIES = 0.85
"""The estimated drop in entity F1 is multiplied by this factor.

Taggers are overconfident, and losing a wrong entity costs nothing. On validation sentences, the probabilities of
bert-base-NER implied an F1 of 89, and it reached 75.
"""


class Tags(Logits):
    """A tag for each word, scored by entity F1 or, for tags without entities, by accuracy.

    Targets have the tag's index at each word's first token, and NO_TARGET elsewhere. Records are the words.
    """

    kind = "tags"
    summary = "logits for each token"

    def __init__(self, context: AnswerContext) -> None:
        super().__init__(context)
        self.has_entities = TagScheme(context.labels or ()).has_entities
        self.metric = "f1" if self.has_entities else "accuracy"
        self.unit = "points of entity F1" if self.has_entities else "points of accuracy by word"

    @cached_property
    def _scheme(self) -> TagScheme:
        return TagScheme(self.context.labels or ())

    @cached_property
    def _unannotated(self) -> set[int]:
        """The entity types that the model can predict but the data never annotates."""
        if not self.has_entities or self.context.annotated_tags is None:
            return set()
        annotated = {name.upper() for name in TagScheme(self.context.annotated_tags).types}
        return {number for number, name in enumerate(self._scheme.types) if name.upper() not in annotated}

    @property
    def _classes(self) -> list[str]:
        """The classes for which recall is reported: the entity types, or else the tags themselves."""
        labels = self.context.labels or []
        return self._scheme.types if self.has_entities else labels if len(labels) <= _MOST_CLASSES_LISTED else []

    def check(self, outputs: Any, examples: Examples) -> None:
        shape = self.select(outputs).shape
        if len(shape) != 3 or (examples.targets is not None and examples.targets.shape[1:] != (shape[3 - self.axis],)):
            raise self.misfit(shape, "[batch, tokens, tags], and a target for each token if there are any")
        if len(self.context.labels or ()) < shape[self.axis] <= _MOST_CLASSES_LISTED:
            known = self.context.labels or []
            self.context.labels = known + [str(number) for number in range(len(known), shape[self.axis])]

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        return self._losses(self.logits(outputs), targets).mean()

    def _losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return each sentence's mean cross-entropy. Tags that the model has no output for are ignored."""
        targets = targets.long().where((targets >= 0) & (targets < logits.shape[self.axis]), NO_TARGET)
        losses = F.cross_entropy(logits.movedim(self.axis, 1), targets, reduction="none")
        return mean_of_each(losses, targets != NO_TARGET)

    def _words(self, reading: Reading, examples: Examples) -> Tensor:
        """Flag the tokens to score: each word's first token if the targets mark it, or else all but the padding."""
        if examples.targets is not None:
            is_first: Tensor = examples.targets >= 0
            return is_first
        return (
            torch.ones_like(reading.values.select(self.axis, 0), dtype=torch.bool)
            if reading.mask is None
            else reading.mask
        )

    def _items(self, tags: Tensor, words: Tensor) -> Iterator[set[Entity]]:
        """Yield what is counted in each sentence: its entities or, for tags without B- and I-, its single words."""
        for row, flags in zip(tags.cpu(), words.cpu(), strict=True):
            sentence = row[flags].tolist()
            if self.has_entities:
                yield self._scheme.entities(sentence)
            else:
                yield {Entity(tag, word, word + 1) for word, tag in enumerate(sentence)}

    def _counts(self, found: list[set[Entity]], truth: list[set[Entity]], prefix: str, device: torch.device) -> Columns:
        support, recalled = torch.zeros(2, len(found), len(self._classes)).numpy()
        if self._classes:
            for sentence, (predicted, true) in enumerate(zip(found, truth, strict=True)):
                for item in true:
                    support[sentence, item.type] += 1
                    recalled[sentence, item.type] += item in predicted
        counts = {
            f"{prefix}predicted": list(map(len, found)),
            f"{prefix}true": list(map(len, truth)),
            f"{prefix}hits": [len(predicted & true) for predicted, true in zip(found, truth, strict=True)],
            f"{prefix}support": support,
            f"{prefix}recalled": recalled,
        }
        return {name: torch.as_tensor(values, dtype=torch.float32, device=device) for name, values in counts.items()}

    def measure(self, outputs: Any, examples: Examples) -> Columns:
        logits, words = self.logits(outputs), examples.targets >= 0
        found, truth = list(self._items(logits.argmax(self.axis), words)), list(self._items(examples.targets, words))
        found = [{item for item in sentence if item.type not in self._unannotated} for sentence in found]
        columns = self._counts(found, truth, "", logits.device)
        right = (columns["hits"] == columns["true"]) & (columns["hits"] == columns["predicted"])
        return columns | {"truth": truth, "right": right.float(), "loss": self._losses(logits, examples.targets)}

    def metrics(self, rows: Statistics) -> Figures:
        # With one item for each word, F1 equals accuracy.
        return {self.metric: rows.f1("hits", "predicted", "true"), "loss": rows.mean("loss")}

    def chance(self, rows: Statistics) -> float:
        if self.has_entities or not self._classes:
            return 0.0
        return float(100 * rows.mean("support").max() / rows.mean("true"))

    def compare(self, reading: Reading, original: Reading, examples: Examples) -> Columns:
        words, device = self._words(reading, examples), reading.values.device
        tags, probabilities = reading.values.argmax(self.axis), original.values.movedim(self.axis, -1).softmax(-1)
        now, was = list(self._items(tags, words)), list(self._items(probabilities.argmax(-1), words))
        columns = self._counts(now, was, "original_", device)
        if self.has_entities:
            sentences = (row[flags].numpy() for row, flags in zip(probabilities.cpu(), words.cpu(), strict=True))
            hits, true = torch.tensor(list(map(self._scheme.expected_counts, sentences, now)), device=device).t()
        else:
            hits, true = probabilities.gather(2, tags[..., None])[..., 0].where(words, 0).sum(1), words.sum(1).float()
        is_changed = torch.tensor([ours != theirs for ours, theirs in zip(now, was, strict=True)], device=device)
        flipped = words & (tags != probabilities.argmax(-1))
        return columns | {
            "found": now,
            "words": list(examples.records or [None] * len(now)),
            "expected_hits": hits,
            "expected_true": true,
            "divergence": mean_of_each(kl_divergence(reading.values, original.values, self.axis), words),
            "change": (probabilities.amax(-1) * flipped).amax(1) * is_changed,
        }

    def agreement(self, rows: Statistics) -> Figures:
        return {"agreement": rows.f1("original_hits", "original_predicted", "original_true")}

    def estimate_drop(self, before: Statistics, after: Statistics) -> Tensor:
        was, now = (rows.f1("expected_hits", "original_predicted", "expected_true") for rows in (before, after))
        return (was - now) * (_SHARE_OF_TRUE_ENTITIES if self.has_entities else 1)

    def by_class(self, before: Statistics | None, after: Statistics) -> list[dict[str, Any]]:
        prefix = "" if "support" in after else "original_"
        recalled_before = None if before is None else before[f"{prefix}recalled"]
        return recall_rows(self._classes, after[f"{prefix}support"], recalled_before, after[f"{prefix}recalled"])

    def show_change(self, before: Statistics, after: Statistics, row: int, name_of: NameOf) -> dict[str, Any]:
        was, now, words = before.columns["found"][row], after.columns["found"][row], after.columns["words"][row]
        truth = after.columns["truth"][row] if "truth" in after else None
        if not self.has_entities:  # every word has a tag, so only the changed words are shown
            changed = {item.start for item in was ^ now}
            was, now, truth = (
                {item for item in each if item.start in changed} if each else each for each in (was, now, truth)
            )
        label = None if truth is None else self._listed(truth, words)
        return {"label": label, "baseline": self._listed(was, words), "compressed": self._listed(now, words)}

    def _listed(self, items: set[Entity], words: Sequence[str] | None) -> str:
        shown = []
        for kind, start, stop in sorted(items, key=lambda item: item.start):
            text = " ".join(words[start:stop]) if words else f"tokens {start} to {stop - 1}"
            shown.append(f"{text} ({self._scheme.types[kind] if self.has_entities else self.label(kind)})")
        return ", ".join(shown) or "(none)"

    def findings(self, before: Statistics, after: Statistics, has_targets: bool) -> list[str]:
        if not (has_targets and self._unannotated):
            return []
        names = ", ".join(self._scheme.types[number] for number in sorted(self._unannotated))
        return [f"The data marks no {names}, so F1 leaves out the entities of those types that the models find."]

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        best = f"best = output[0].argmax({self.axis - 1})"
        if "max_length" not in about or not about.get("labels"):
            return [best, "print(best)  # the tag of each token"]
        return [
            labels_line(about),
            best,
            "for word in sorted(set(tokens.word_ids) - {None}):",
            "    first_token = tokens.word_ids.index(word)",
            "    start, end = tokens.word_to_chars(word)",
            f"    print({'text[word]' if about.get('words') else 'text[start:end]'}, labels[best[first_token]])",
        ]
