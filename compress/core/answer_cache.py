"""A frozen model's answer to each training example, so that it is asked only once."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

CACHE_BYTES = 1 << 29


class AnswerCache:
    """It stays empty if all the answers would not fit."""

    def __init__(self, examples: int) -> None:
        self.values: Tensor | None = None
        self.asked = np.zeros(examples, bool)

    def plan(self, ids: np.ndarray) -> bool:
        """The host's half: whether these are known. `answers` must follow."""
        known = self.values is not None and bool(self.asked[ids].all())
        self.asked[ids] = True
        return known

    def answers(self, ids: Tensor, known: bool, ask: Callable[[], Tensor]) -> Tensor:
        if known and self.values is not None:
            return self.values[ids]
        answers = ask()
        if self.values is None and answers[0].nbytes * len(self.asked) <= CACHE_BYTES:
            self.values = answers.new_zeros(len(self.asked), *answers.shape[1:])
        if self.values is not None:
            self.values[ids] = answers
        return answers
