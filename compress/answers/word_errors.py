"""Counting word errors for the word error rate (WER)."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

_WITHOUT_SPACES = re.compile("([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff])")
"""Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words, so each character counts as one."""
_APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"


def words_of(text: str) -> list[str]:
    """Return the text's words in lower case, without punctuation. An apostrophe does not split a word."""
    letters = (each for each in unicodedata.normalize("NFKC", text).casefold() if each not in _APOSTROPHES)
    plain = "".join(" " if unicodedata.category(each).startswith("P") else each for each in letters)
    return _WITHOUT_SPACES.sub(r" \1 ", plain).split()


def written_words_of(text: str) -> list[str]:
    """Return the text's words as they are written, with each punctuation mark as a word of its own."""
    spaced = "".join(f" {each} " if unicodedata.category(each).startswith("P") else each for each in text)
    return _WITHOUT_SPACES.sub(r" \1 ", spaced).split()


def word_errors(reference: Sequence[str], found: Sequence[str]) -> int:
    """Return the word-level edit distance: the fewest substitutions, deletions and insertions."""
    places, others = np.arange(len(found) + 1), np.array(found, object)
    distances = places
    for word in reference:
        substituted = np.minimum(distances[1:] + 1, distances[:-1] + (others != word))
        # An insertion adds 1 to the entry on its left, which a running minimum does for the whole row.
        distances = np.minimum.accumulate(np.append(distances[0] + 1, substituted) - places) + places
    return int(distances[-1])
