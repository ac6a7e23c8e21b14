"""Holding the best recent weights on an accelerator, without asking it which ones they are."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


class TrackedWeights:
    """Each offer overwrites the slot that ranks lowest, which the device works out by itself.

    With one slot more than the tracker keeps, no entry that it would keep is lost before the next `drain`.
    """

    def __init__(self, tensors: Sequence[Tensor], slots: int) -> None:
        self.tensors, device = list(tensors), tensors[0].device
        self.sizes = [tensor.numel() for tensor in tensors]
        self.weights = torch.empty(slots, sum(self.sizes), device=device)
        self.slot_numbers = torch.arange(slots, device=device)
        self.offers: list[tuple[int, bool]] = []
        self.figures: list[Tensor] = []
        self.ranks: Tensor | None = None

    def offer(self, step: int, meets_targets: bool, sparsity: Tensor, metric: Tensor, rank: Sequence[Any]) -> None:
        number = len(self.offers)
        # Of equal ranks the later one is the lower, as in the tracker.
        parts = [part.float() if isinstance(part, Tensor) else metric.new_full((), part) for part in (*rank, -number)]
        row = torch.stack(parts).nan_to_num(-math.inf)[None]
        if self.ranks is None:
            self.ranks = row.new_zeros(len(self.weights), len(parts))
        slot = self.slot_numbers[number : number + 1] if number < len(self.weights) else self._lowest(self.ranks)
        self.ranks.index_copy_(0, slot, row)
        self.weights.index_copy_(0, slot, torch.cat([tensor.reshape(-1) for tensor in self.tensors]).float()[None])
        self.offers.append((step, meets_targets))
        self.figures.append(torch.stack([sparsity, metric]))

    @staticmethod
    def _lowest(ranks: Tensor) -> Tensor:
        contending = torch.ones_like(ranks[:, 0], dtype=torch.bool)
        for column in ranks.unbind(1):
            contending &= column == column.where(contending, math.inf).min()
        return contending.int().argmax(0, keepdim=True)

    def drain(self) -> Iterator[tuple[int, float, float, bool, list[Tensor] | None]]:
        """Each offer as (step, sparsity, metric, meets targets, weights if they are still here). This reads the
        device."""
        if self.ranks is None or not self.offers:
            return
        offers, figures, self.offers, self.figures = self.offers, torch.stack(self.figures).tolist(), [], []
        slot_of = {round(-number): slot for slot, number in enumerate(self.ranks[: len(offers), -1].tolist())}
        for number, ((step, meets_targets), (sparsity, metric)) in enumerate(zip(offers, figures, strict=True)):
            pieces = self.weights[slot_of[number]].split(self.sizes) if number in slot_of else None
            values = pieces and [piece.view(tensor.shape) for piece, tensor in zip(pieces, self.tensors, strict=True)]
            yield step, sparsity, metric, meets_targets, values or None
