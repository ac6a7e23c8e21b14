"""Statistics with a row for each example. Every metric is a function of such a table."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Columns = dict[str, Any]
"""Each column is a tensor whose first axis counts the rows, or a list for what only the report shows."""


@dataclass
class Statistics:
    """A table of statistics. With `weights`, each figure is computed once for each bootstrap resample."""

    columns: Columns
    weights: Tensor | None = None
    """How often each row counts in each bootstrap resample, as (resamples, rows)."""

    @classmethod
    def joined(cls, batches: Iterable[Columns]) -> "Statistics":
        parts = list(batches)
        columns: Columns = {}
        for name, first in parts[0].items():
            if isinstance(first, Tensor):
                columns[name] = torch.cat([part[name] for part in parts])
            else:
                columns[name] = [item for part in parts for item in part[name]]
        return cls(columns)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def __getitem__(self, name: str) -> Tensor:
        column: Tensor = self.columns[name]
        return column

    def tensors(self) -> dict[str, Tensor]:
        return {name: column for name, column in self.columns.items() if isinstance(column, Tensor)}

    def mean(self, name: str) -> Tensor:
        column = self[name].float()
        if self.weights is None:
            return column.mean(0)
        totals: Tensor = torch.tensordot(self.weights.double(), column.double(), 1)
        return totals / len(self)

    def percent(self, part: str, whole: str) -> Tensor:
        """Return one column's total as a percentage of another's. It is 100 where there was nothing to count."""
        total = self.mean(whole)
        return torch.where(total > 0, 100 * self.mean(part) / total, 100)

    def f1(self, hits: str, predicted: str, true: str) -> Tensor:
        """Return the F1 score in percent, over all rows' counts. It is 100 if nothing is true and nothing predicted."""
        total = self.mean(predicted) + self.mean(true)
        return torch.where(total > 0, 200 * self.mean(hits) / total, 100)

    def spearman(self, first: str, second: str) -> Tensor:
        """Return the rank correlation of two columns in percent. It is 0 if one of them is constant."""
        weights = torch.ones(len(self)) if self.weights is None else self.weights
        x, y = (_centred_ranks(self[name].cpu(), weights.double()) for name in (first, second))
        spread = ((weights * x * x).sum(-1) * (weights * y * y).sum(-1)).sqrt()
        correlation = 100 * (weights * x * y).sum(-1) / spread.clamp_min(1e-30)
        return correlation.float().to(self[first].device)

    def rows_by_group(self) -> list[Tensor]:
        """Return the numbers of each group's rows, in the order in which the data has them."""
        order = self["position"].argsort()
        order = order[self["group"][order].argsort(stable=True)]
        return list(order.split(self["group"][order].unique_consecutive(return_counts=True)[1].tolist()))


def _centred_ranks(values: Tensor, weights: Tensor) -> Tensor:
    """Rank the values around a mean rank of 0, as if each occurred as often as its weight says. Ties share a rank."""
    distinct, places = values.nan_to_num().unique(return_inverse=True)
    counts = weights.new_zeros(*weights.shape[:-1], len(distinct)).index_add_(-1, places, weights)
    ranks = counts.cumsum(-1) - counts / 2 - counts.sum(-1, keepdim=True) / 2
    return ranks[..., places]
