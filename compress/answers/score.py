"""The answer of a reranker or a cross-encoder: one score for a pair of texts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from compress.answers.values import Values
from compress.core.answer import AnswerContext, Examples, Figures, NameOf, Reading, is_near_chance
from compress.core.inputs import Inputs
from compress.core.statistics import Columns, Statistics

_CUTOFF = 10
_SPREADS_PER_LOGIT = 0.25
"""Scores with a small spread are not logits. The softmax over them uses a temperature of min(1, this × their spread).
"""


def ndcg(scores: Tensor, gains: Tensor) -> Tensor:
    """Return one query's nDCG@10 in percent, with linear gains. Tied scores get the mean discount of their ranks."""
    places = torch.arange(len(scores), device=scores.device)
    discounts = (places < _CUTOFF) / (places + 2.0).log2()
    ranked, order = scores.nan_to_num().sort(descending=True)
    _, tie, sizes = ranked.unique_consecutive(return_inverse=True, return_counts=True)
    shared = discounts.new_zeros(len(sizes)).index_add_(0, tie, discounts) / sizes
    ideal: Tensor = (gains.sort(descending=True).values * discounts).sum()
    gained: Tensor = (gains[order] * shared[tie]).sum()
    return 100 * gained / ideal.clamp_min(1e-30)


class Score(Values):
    """A relevance score for a pair of texts.

    With groups, each group is one query's candidates, and the metric is nDCG@10. Without groups, it is the Spearman
    correlation over all pairs.
    """

    kind = "score"
    summary = "one score for a pair"
    higher_is_better = True
    reads_all_outputs = False
    _targets_are_binary = False

    def __init__(self, context: AnswerContext) -> None:
        super().__init__(context)
        self.ranks_queries = self.counts_decisions = context.has_groups
        self.metric = "ndcg" if self.ranks_queries else "spearman"
        self.unit = "points of nDCG@10" if self.ranks_queries else "points of Spearman correlation"
        self.row_name = "queries" if self.ranks_queries else "pairs"

    def read(self, outputs: Any, inputs: Inputs = None) -> Reading:
        """Read one score for each pair. Two outputs are the logits of "no" and "yes", and the score is yes - no."""
        values = self.select(outputs).float()
        values = values.reshape(len(values), -1)
        return Reading((values if values.shape[1] == 1 else values.diff(),))

    def check(self, outputs: Any, examples: Examples) -> None:
        if (shape := self.select(outputs).shape)[1:].numel() > 2:
            raise self.misfit(shape, "[batch, 1]")
        targets = examples.targets
        self._targets_are_binary = targets is not None and bool(((targets == 0) | (targets == 1)).all())

    def fit_targets(self, targets: Any) -> bool:
        return False  # Relevance grades are not on the scale of the scores.

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        scores, wanted = self.read(outputs).values[:, 0], targets.float().flatten()
        if self._targets_are_binary and not self.context.gives_probabilities:
            return F.binary_cross_entropy_with_logits(scores, wanted)
        return F.mse_loss(scores, wanted)

    def measure(self, outputs: Any, examples: Examples) -> Columns:
        return {"score": self.read(outputs).values[:, 0], "truth": examples.targets.float().flatten()}

    def compare(self, reading: Reading, original: Reading, examples: Examples) -> Columns:
        errors = self._relative_errors(reading, original.parts)[0][:, 0]
        return {
            "score": reading.values[:, 0],
            "original": original.values[:, 0],
            "divergence": errors,
            "change": errors,
        }

    def collate(self, rows: Statistics) -> Statistics:
        if not self.ranks_queries:
            return rows
        return Statistics.joined(self._of_query(rows, members) for members in rows.rows_by_group())

    def _of_query(self, rows: Statistics, members: Tensor) -> Columns:
        scores, positions = rows["score"][members], rows["position"][members]
        found = {"position": positions[0], "top": positions[scores.argmax()]}
        if "truth" in rows:
            gains = rows["truth"][members] - rows["truth"].min().clamp(max=0)
            found["ndcg"], found["chance"] = ndcg(scores, gains), ndcg(torch.zeros_like(scores), gains)
            found["true_top"], found["right"] = (
                positions[gains.argmax()],
                (gains[scores.argmax()] == gains.max()).float(),
            )
        if "original" in rows:
            original = rows["original"][members]
            relevance = (original / min(1.0, _SPREADS_PER_LOGIT * self._typical_spread)).softmax(0)
            is_reordered = (scores.argsort(descending=True) != original.argsort(descending=True))[:_CUTOFF].any()
            found["expected"], found["divergence"] = ndcg(scores, relevance), rows["divergence"][members].mean()
            found["same"] = 100.0 * (scores.argmax() == original.argmax())
            found["reordered"] = 100.0 * is_reordered
            found["change"] = (relevance.max() - relevance[scores.argmax()] + 1e-6) * (found["same"] == 0)
        return {name: value[None] for name, value in found.items()}

    def metrics(self, rows: Statistics) -> Figures:
        return {self.metric: rows.mean("ndcg") if self.ranks_queries else rows.spearman("score", "truth")}

    def default_bound(self, baseline: float | None) -> float:
        return 1.0

    def chance(self, rows: Statistics) -> float:
        return float(rows.mean("chance")) if self.ranks_queries else 0.0

    def is_guessing(self, rows: Statistics) -> bool:
        score = float(self.metrics(rows)[self.metric])
        if self.ranks_queries:
            return is_near_chance(score, self.chance(rows), len(rows))
        return is_uncorrelated(score, len(rows))

    def agreement(self, rows: Statistics) -> Figures:
        """Return the share of queries that keep their top result or, for pairs, the correlation with the original."""
        return {"agreement": rows.mean("same") if self.ranks_queries else rows.spearman("score", "original")}

    def estimate_drop(self, before: Statistics, after: Statistics) -> Tensor:
        """Estimate the drop in nDCG or in Spearman correlation from the original's scores.

        For queries, the softmax of those scores is taken as the probability that each candidate is the relevant one.
        For pairs, added noise multiplies the correlation with any ground truth by the correlation with the original.
        """
        if self.ranks_queries:
            return before.mean("expected") - after.mean("expected")
        return before.spearman("score", "original") - after.spearman("score", "original")

    def suspected_drop(self, estimate: float, divergence: float, has_targets: bool) -> float:
        return estimate / 2 if has_targets else estimate

    def show_change(self, before: Statistics, after: Statistics, row: int, name_of: NameOf) -> dict[str, Any]:
        if not self.ranks_queries:
            label = f"{after['truth'][row]:.4g}" if "truth" in after else None
            return {
                "label": label,
                "baseline": f"{before['score'][row]:.4g}",
                "compressed": f"{after['score'][row]:.4g}",
            }

        def candidate(position: Tensor) -> str:
            return name_of(int(position)).split("\n", 1)[-1]

        return {
            "input": name_of(int(after["position"][row])).partition("\n")[0],
            "label": candidate(after["true_top"][row]) if "true_top" in after else None,
            "baseline": candidate(before["top"][row]),
            "compressed": candidate(after["top"][row]),
        }

    def findings(self, before: Statistics, after: Statistics, has_targets: bool) -> list[str]:
        if not self.ranks_queries:
            return []
        moved, reordered = 100 - float(after.mean("same")), float(after.mean("reordered"))
        return [
            f"The top result changes for {moved:.1f}% of the queries, and the top ten's order for {reordered:.1f}%."
        ]

    def hidden_damage(self, before: Statistics, after: Statistics) -> list[str]:
        return []

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        score = "score = output.item() if output.size == 1 else output[0, 1] - output[0, 0]"
        return [score, "print(score)  # the higher, the better the two texts match"]


def is_uncorrelated(correlation: float, pairs: int) -> bool:
    """Tell whether a correlation in percent could come from guessing.

    (1 + r) / 2 is tested like an accuracy at 50% chance, since it has about the same standard error.
    """
    return is_near_chance(50 + correlation / 2, 50, pairs)
