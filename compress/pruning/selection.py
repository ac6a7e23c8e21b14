"""Exact selection of the lowest scores, without reading anything back from an accelerator."""

import numpy as np
import torch
from torch import Tensor

from compress.core import devices

SMALLEST_SCORE = 1e-37
"""The smallest positive score allowed. Scores are float32, and either zero or at least this."""
_NEGLIGIBLE_BITS = 2**24 - 1


def lowest_flags(scores: Tensor, count: int) -> Tensor:
    """Flag the `count` lowest scores of each row. This sorts, which suits short rows and allows negative scores."""
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, scores.argsort(stable=True)[..., :count], True)


def keep_flags(scores: Tensor, drop: Tensor | int) -> Tensor:
    """Return flags that are False at the `drop` lowest scores of each row. Among ties, the first are dropped."""
    if isinstance(drop, int) and drop <= 0:
        return torch.ones_like(scores, dtype=torch.bool)
    if devices.reads_are_free(scores.device):
        return _on_host(scores, int(drop))
    # Unlike topk, a sort runs the same kernels for any count, so a CUDA graph can follow a ramp.
    kept = torch.arange(scores.shape[1], device=scores.device) >= drop
    return torch.empty_like(scores, dtype=torch.bool).scatter_(1, scores.argsort(stable=True), kept.expand_as(scores))


def _on_host(scores: Tensor, drop: int) -> Tensor:
    """Compute `keep_flags` with NumPy, whose vectorized partition is several times faster than torch's on a CPU."""
    values = scores.numpy()
    # Many equal zeros slow the partition sevenfold, so they become distinct numbers below any real score. Floats
    # that are not negative sort in the same order as their bit patterns.
    bits = np.maximum(values.view(np.int32), np.arange(values.shape[1], dtype=np.int32) & _NEGLIGIBLE_BITS)
    bits.partition(drop - 1, axis=1)
    chosen = bits[:, drop - 1 : drop]
    threshold = (chosen * (chosen > _NEGLIGIBLE_BITS)).view(np.float32)
    keep = values > threshold
    kept = values.shape[1] - drop
    if np.count_nonzero(keep) != kept * len(values):
        for row, flags, limit in zip(values, keep, threshold, strict=True):
            if missing := kept - np.count_nonzero(flags):
                flags[np.flatnonzero(row == limit)[-missing:]] = True
    return torch.from_numpy(keep)
