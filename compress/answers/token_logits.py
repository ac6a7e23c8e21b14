"""The base of the answers whose outputs are logits over a large vocabulary, for each token."""

import torch
from torch import Tensor

from compress.answers.logits import LOWEST_LOGIT, Logits
from compress.core.answer import Examples, Reading
from compress.core.devices import seeded
from compress.core.statistics import Columns, Statistics

_SAMPLED_TOKENS = 128
"""The original's distribution is cached as this many samples per position. In full it would take 200 kB a token."""


class TokenLogits(Logits):
    """Logits of (batch, tokens, vocabulary). The KL divergence is estimated from samples of the original's tokens."""

    counts_decisions = False
    sensitivity_temperature = 1.0
    """No softening: text has many uncertain tokens, and it would shift weight to thousands of impossible ones."""

    @property
    def axis(self) -> int:
        return 2

    def remember(self, original: Reading, examples: Examples) -> Reading:
        """Keep the most likely token and stratified samples from the distribution, with their log-probabilities."""
        log_probabilities = original.values.clamp_min(LOWEST_LOGIT).log_softmax(2)
        cumulative = log_probabilities.exp().cumsum_(2)
        offsets = torch.rand(*cumulative.shape[:2], 1, generator=seeded("next tokens"))
        levels = ((torch.arange(_SAMPLED_TOKENS) + offsets) / _SAMPLED_TOKENS).to(cumulative.device)
        drawn = torch.searchsorted(cumulative, levels * cumulative[..., -1:]).clamp_(max=cumulative.shape[2] - 1)
        tokens = torch.cat([log_probabilities.argmax(2, keepdim=True), drawn], 2)
        return Reading((tokens, log_probabilities.gather(2, tokens), *original.parts[1:]), original.mask)

    def divergences(self, reading: Reading, original: Reading) -> Columns:
        """Return each example's number of tokens, and its KL divergence from the original, summed and averaged."""
        (tokens, wanted, *_), logits = original.parts, reading.values.clamp_min(LOWEST_LOGIT)
        real = real_positions(reading)
        log_ratios = wanted - (logits.gather(2, tokens) - logits.logsumexp(2, keepdim=True))
        summed, counts = log_ratios[..., 1:].mean(2).where(real, 0).sum(1), real.sum(1).float()
        return {"tokens": counts, "summed_divergence": summed, "divergence": summed / counts.clamp_min(1)}


def real_positions(reading: Reading) -> Tensor:
    """Return a (batch, tokens) mask of the positions that are not padding."""
    return torch.ones_like(reading.values[..., 0], dtype=torch.bool) if reading.mask is None else reading.mask


def mean_divergence(rows: Statistics) -> Tensor:
    """Return the mean KL divergence per token."""
    return rows.mean("summed_divergence") / rows.mean("tokens")
