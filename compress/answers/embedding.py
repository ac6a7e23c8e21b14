"""The answer of an encoder: an embedding for each input, which is compared with others by cosine similarity."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from compress.answers.score import is_uncorrelated
from compress.core.answer import Answer, AnswerContext, Examples, Figures, NameOf, Reading, mean_of_each, random_signs
from compress.core.inputs import Inputs
from compress.core.statistics import Columns, Statistics

_NEIGHBOURS = 10
_MOST_SEARCHED = 4000
"""Nearest neighbours are searched among at most this many examples, which limits a similarity matrix to 64 MB."""
_LINEAR_POINTS, _QUADRATIC_POINTS = 12, 36
"""With x = 1 - centred cosine, the estimated drop is 12·x + 36·x² points. That is up to four times the drops that
were measured for pruned versions of MiniLM on the STS Benchmark, and about half of those of the tests' tiny encoder."""


class Embedding(Answer):
    """An embedding for each input. An encoder without pooling gives one for each token, and each is compared.

    With targets, a group is a pair of texts, and its target says how similar they are.
    """

    kind = "embedding"
    summary = "a vector"
    usual_outputs = ("sentence_embedding", "image_embeds", "text_embeds", "last_hidden_state")
    metric = "spearman"
    unit = "points of Spearman correlation"
    learns_from_targets = False

    def __init__(self, context: AnswerContext) -> None:
        super().__init__(context)
        self.accepts_targets = context.has_groups
        self.centre, self.variance = torch.zeros(()), 1.0
        """The original's mean embedding, and the mean squared distance from it. Some encoders put all inputs close
        together, so that damage shows only in the cosine after subtracting this mean (the centred cosine).
        """

    def read(self, outputs: Any, inputs: Inputs) -> Reading:
        reading = super().read(outputs, inputs)
        if reading.values.ndim != 3:
            return Reading((reading.values.flatten(1),))
        return Reading((self.context.pooling(reading.values, reading.mask),)) if self.context.pooling else reading

    def check(self, outputs: Any, examples: Examples) -> None:
        if (shape := self.select(outputs).shape)[1:].numel() < 2:
            raise self.misfit(shape, "[batch, width] or [batch, tokens, width]")

    def fit(self, original: Iterable[tuple[Reading, Examples]]) -> None:
        vectors = torch.cat([_vectors(reading) for reading, _ in original])
        self.centre = vectors.mean(0)
        if not (variance := float((vectors - self.centre).square().sum(1).mean())) > 1e-10 * self.centre.square().sum():
            # The embeddings are all nearly equal, so centring would leave only noise.
            self.centre, variance = torch.zeros(()), max(float(vectors.square().sum(1).mean()), 1e-20)
        self.variance = variance

    def _squared_errors(self, reading: Reading, wanted: Tensor) -> Tensor:
        return mean_of_each((reading.values - wanted).square().sum(-1), reading.mask) / self.variance

    def imitation_loss(self, student: Reading, soft_targets: list[Tensor], temperature: float) -> Tensor:
        return self._squared_errors(student, soft_targets[0]).mean()

    def fisher_projection(self, reading: Reading, generator: torch.Generator) -> Tensor:
        vectors = _vectors(reading)
        scale = (len(reading.values) / len(vectors) / self.variance) ** 0.5
        total: Tensor = (vectors * random_signs(vectors, generator)).sum() * scale
        return total

    def measure(self, outputs: Any, examples: Examples) -> Columns:
        return {"vector": _directions(self.read(outputs, examples.inputs)), "truth": examples.targets.float()}

    def compare(self, reading: Reading, original: Reading, examples: Examples) -> Columns:
        now, was, centre = reading.values, original.values, self.centre.to(reading.values.device)
        centred = mean_of_each(F.cosine_similarity(now - centre, was - centre, -1), reading.mask)
        return {
            "vector": _directions(reading),
            "original_vector": _directions(original),
            "cosine": mean_of_each(F.cosine_similarity(now, was, -1), reading.mask),
            "centred": centred,
            "divergence": self._squared_errors(reading, was),
        }

    def collate(self, rows: Statistics) -> Statistics:
        columns = {name: column for name, column in rows.columns.items() if not name.endswith("vector")}
        if "original_vector" in rows:
            columns |= _neighbours(rows)
        if "truth" not in rows:
            return Statistics(columns)
        pairs = torch.stack([members[[0, -1]] for members in rows.rows_by_group()])
        averaged = ("cosine", "centred", "divergence", "neighbours", "searched")
        columns = {
            name: each[pairs].mean(1) if name in averaged else each[pairs[:, 0]] for name, each in columns.items()
        }
        return Statistics(columns | {"similarity": rows["vector"][pairs].prod(1).sum(1)})

    def metrics(self, rows: Statistics) -> Figures:
        return {"spearman": rows.spearman("similarity", "truth")}

    def chance(self, rows: Statistics) -> float:
        return 0.0

    def is_guessing(self, rows: Statistics) -> bool:
        return is_uncorrelated(float(self.metrics(rows)["spearman"]), len(rows))

    def agreement(self, rows: Statistics) -> Figures:
        """Return the centred cosine in percent, the plain cosine, and how many of the 10 nearest neighbours stay."""
        kept = _NEIGHBOURS * rows.percent("neighbours", "searched") / 100
        return {"agreement": 100 * rows.mean("centred"), "cosine": rows.mean("cosine"), "neighbours": kept}

    def estimate_drop(self, before: Statistics, after: Statistics) -> Tensor:
        lost = before.mean("centred") - after.mean("centred")
        return _LINEAR_POINTS * lost + _QUADRATIC_POINTS * lost.square()

    def show_change(self, before: Statistics, after: Statistics, row: int, name_of: NameOf) -> dict[str, Any]:
        was, now = (f"nearest: {name_of(int(rows['nearest'][row]))}" for rows in (before, after))
        return {"label": None, "baseline": was, "compressed": now}

    def findings(self, before: Statistics, after: Statistics, has_targets: bool) -> list[str]:
        figures = self.agreement(after)
        return [
            f"The mean cosine similarity to the baseline's embeddings is {figures['cosine']:.4f}. With the baseline's "
            f"mean embedding subtracted from both, it is {after.mean('centred'):.4f}. On average, "
            f"{figures['neighbours']:.1f} of an input's {_NEIGHBOURS} nearest neighbours are the same for both models."
        ]

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        if self.context.pooling:
            return [*self.context.pooling.usage_lines(), "print(embedding)"]
        return ["embedding = output[0].squeeze()", "print(embedding)"]

    def metadata(self) -> dict[str, Any]:
        if (pooling := self.context.pooling) is None:
            return super().metadata()
        modes = pooling.modes[0] if len(pooling.modes) == 1 else pooling.modes
        known = super().metadata() | {"pooling": modes, "after_pooling": [step.kind for step in pooling.steps]}
        return known | {"pooling_skips": pooling.skipped_tokens} if pooling.skipped_tokens else known


def _vectors(reading: Reading) -> Tensor:
    """Return the batch's vectors as rows, without those of padding."""
    return reading.values.flatten(0, -2) if reading.mask is None else reading.values[reading.mask]


def _directions(reading: Reading) -> Tensor:
    """Return a unit vector for each input. Vectors of tokens are added up first."""
    values = reading.values if reading.mask is None else reading.values.where(reading.mask[..., None], 0)
    return F.normalize(values if values.ndim == 2 else values.sum(1), dim=1)


def _neighbours(rows: Statistics) -> Columns:
    """Find each example's nearest neighbours by both models, and the share of them that they have in common."""
    searched = torch.arange(0, len(rows), -(-len(rows) // _MOST_SEARCHED), device=rows["vector"].device)
    kept, is_searched, change = torch.zeros(3, len(rows), device=searched.device)
    nearest = rows["position"].clone()
    if count := min(_NEIGHBOURS, len(searched) - 1):
        vectors = (rows[name][searched] for name in ("vector", "original_vector"))
        now, was = ((each @ each.t()).fill_diagonal_(-2) for each in vectors)
        chosen = now.topk(count).indices
        # Equal texts tie, so a neighbour stays if the original has it at least as near as its own last one.
        closeness, wanted = was.gather(1, chosen), was.topk(count).values
        kept[searched], is_searched[searched] = (closeness >= wanted[:, -1:] - 1e-6).float().mean(1), 1
        change[searched] = (wanted[:, 0] - closeness[:, 0] - 1e-6).clamp_min(0)
        nearest[searched] = rows["position"][searched[chosen[:, 0]]]
    return {"neighbours": kept, "searched": is_searched, "nearest": nearest, "change": change}
