"""A cache of a frozen model's answer to each training example, so that the model runs only once on each."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

CACHE_BYTES = 1 << 29


class AnswerCache:
    """Holds one answer per example. It stays empty if all the answers together would exceed `CACHE_BYTES`."""

    def __init__(self, examples: int) -> None:
        self.values: Tensor | None = None
        self.asked = np.zeros(examples, bool)

    def plan(self, ids: np.ndarray) -> bool:
        """Tell, on the host, whether all these examples are cached. A call of `answers` for them must follow."""
        known = self.values is not None and bool(self.asked[ids].all())
        self.asked[ids] = True
        return known

    def answers(self, ids: Tensor, known: bool, ask: Callable[[], Tensor]) -> Tensor:
        """Return the cached answers if `known`. Otherwise compute them with `ask`, and store them if there is room."""
        if known and self.values is not None:
            return self.values[ids]
        answers = ask()
        if self.values is None and answers[0].nbytes * len(self.asked) <= CACHE_BYTES:
            self.values = answers.new_zeros(len(self.asked), *answers.shape[1:])
        if self.values is not None:
            self.values[ids] = answers
        return answers
