"""Extracting entities from a sentence's tags by the rules of the CoNLL evaluation, for IOB1, IOB2, IOBES and BILOU."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_TAG = re.compile(r"([BIESLU])[-_](.+)")
_SYNONYMS = {"L": "E", "U": "S"}


class Entity(NamedTuple):
    """An entity that covers `words[start:stop]`. `type` is an index into `TagScheme.types`."""

    type: int
    start: int
    stop: int


class TagScheme:
    """A parsed tag set: each tag's entity type, and whether the tag can continue an entity or be continued."""

    def __init__(self, tags: Sequence[str]) -> None:
        matches = [_TAG.fullmatch(tag) for tag in tags]
        self.has_entities = any(matches)
        prefixes = [_SYNONYMS.get(match[1], match[1]) if match else "I" for match in matches]
        names = [match[2] if match else tag for match, tag in zip(matches, tags, strict=True)]
        self.types = list(dict.fromkeys(name for name in names if name != "O"))
        self.type_of = [None if name == "O" else self.types.index(name) for name in names]
        self.continues = [prefix in "IE" for prefix in prefixes]
        self.is_open = [prefix in "BI" for prefix in prefixes]

    def entities(self, tags: Sequence[int]) -> set[Entity]:
        found: list[Entity] = []
        for word, tag in enumerate(tags):
            if (kind := self.type_of[tag]) is None:
                continue
            follows_its_type = word > 0 and self.type_of[tags[word - 1]] == kind
            if follows_its_type and self.continues[tag] and self.is_open[tags[word - 1]]:
                found[-1] = found[-1]._replace(stop=word + 1)
            else:
                found.append(Entity(kind, word, word + 1))
        return set(found)

    def expected_counts(self, probabilities: np.ndarray, predicted: set[Entity]) -> tuple[float, float]:
        """Return the expected number of correct entities in `predicted`, and the expected number of true entities.

        Each word's true tag is assumed to be drawn independently from its row of `probabilities`.
        """
        tags = probabilities.shape[1]
        membership = np.array([[kind == each for each in range(len(self.types))] for kind in self.type_of[:tags]])
        inside = probabilities @ (membership & np.array(self.continues[:tags])[:, None])
        left_open = probabilities @ (membership & np.array(self.is_open[:tags])[:, None])
        starts = probabilities @ membership
        starts[1:] -= inside[1:] * left_open[:-1]
        hits = 0.0
        for kind, start, stop in predicted:
            goes_on = inside[stop, kind] * left_open[stop - 1, kind] if stop < len(inside) else 0
            hits += starts[start, kind] * inside[start + 1 : stop, kind].prod() * (1 - goes_on)
        return float(hits), float(starts.sum())
