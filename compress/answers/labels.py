"""The answer of a multi-label classifier: a yes or no for each label, by the sign of its logit."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from compress.answers.logits import SENSITIVITY_TEMPERATURE, labels_line
from compress.answers.recall import recall_rows
from compress.core.answer import Answer, Examples, Figures, NameOf, Reading, random_signs
from compress.core.inputs import Inputs
from compress.core.statistics import Columns, Statistics

_SUREST = 1e-7
"""Probabilities are clamped this far from 0 and 1, so that their logits stay finite in float32."""


class Labels(Answer):
    kind = "labels"
    summary = "an independent logit for each label"
    metric = "f1"
    unit = "points of F1"
    has_temperature = True
    counts_decisions = True

    def read(self, outputs: Any, inputs: Inputs = None) -> Reading:
        values = self.select(outputs).float()
        logits = values.logit(_SUREST) if self.context.gives_probabilities else values
        return Reading((logits.reshape(len(logits), -1),))

    def check(self, outputs: Any, examples: Examples) -> None:
        shape = self.select(outputs).shape
        wanted = shape[1:].numel() if examples.targets is None else examples.targets[0].numel()
        if len(shape) > 2 or shape[1:].numel() != wanted:
            raise self.misfit(shape, f"[batch, {'labels' if examples.targets is None else wanted}]")
        if len(self.context.labels or ()) != wanted:
            self.context.labels = [str(number) for number in range(wanted)]

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        logits = self.read(outputs).values
        return F.binary_cross_entropy_with_logits(logits, targets.float().view_as(logits))

    def soft_targets(self, teacher: Reading, temperature: float) -> list[Tensor]:
        return [(teacher.values / temperature).sigmoid()]

    def as_outputs(self, soft_targets: list[Tensor]) -> Any:
        return soft_targets[0] if self.context.gives_probabilities else soft_targets[0].logit(_SUREST)

    def imitation_loss(self, student: Reading, soft_targets: list[Tensor], temperature: float) -> Tensor:
        return _kl_divergence(student.values / temperature, soft_targets[0]).mean() * temperature**2

    def fisher_projection(self, reading: Reading, generator: torch.Generator) -> Tensor:
        chances = (reading.values.detach() / SENSITIVITY_TEMPERATURE).sigmoid()
        return (reading.values * (chances * (1 - chances)).sqrt() * random_signs(chances, generator)).sum()

    def measure(self, outputs: Any, examples: Examples) -> Columns:
        logits = self.read(outputs).values
        truth, chosen = examples.targets.float().view_as(logits), (logits > 0).float()
        losses = F.binary_cross_entropy_with_logits(logits, truth, reduction="none").mean(1)
        truth = truth.round()
        counts = {"hits": (truth * chosen).sum(1), "predicted": chosen.sum(1), "true": truth.sum(1)}
        return counts | {"truth": truth, "chosen": chosen, "right": (truth == chosen).all(1).float(), "loss": losses}

    def metrics(self, rows: Statistics) -> Figures:
        return {"f1": rows.f1("hits", "predicted", "true"), "loss": rows.mean("loss")}

    def chance(self, rows: Statistics) -> float:
        """Return the F1 of random predictions that choose each label as often as the model does."""
        true, chosen = rows.mean("truth"), rows.mean("chosen")
        return float(200 * (true * chosen).sum() / (true + chosen).sum().clamp_min(1e-9))

    def compare(self, reading: Reading, original: Reading, examples: Examples) -> Columns:
        chances, was, now = original.values.sigmoid(), (original.values > 0).float(), (reading.values > 0).float()
        regret = ((2 * chances - 1).abs() * (was != now)).sum(1)
        return {
            "chosen": now,
            "predicted": now.sum(1),
            "original_hits": (was * now).sum(1),
            "original_true": was.sum(1),
            "expected_hits": (chances * now).sum(1),
            "expected_true": chances.sum(1),
            "divergence": _kl_divergence(reading.values, chances),
            "regret": regret,
            "change": regret + 1e-6 * (was != now).any(1),
        }

    def agreement(self, rows: Statistics) -> Figures:
        return {"agreement": rows.f1("original_hits", "predicted", "original_true")}

    def estimate_drop(self, before: Statistics, after: Statistics) -> Tensor:
        """Return the fall in the expected F1, with the original's probabilities as the ground truth.

        Predicting too many labels can raise the expected F1. So the expected number of decisions that the changes make
        wrong, relative to the F1's denominator, is a lower bound.
        """
        was, now = (rows.f1("expected_hits", "predicted", "expected_true") for rows in (before, after))
        decisions = after.mean("predicted") + after.mean("expected_true")
        return torch.maximum(was - now, 100 * after.mean("regret") / decisions.clamp_min(1e-9))

    def by_class(self, before: Statistics | None, after: Statistics) -> list[dict[str, Any]]:
        truth = after["truth"] if "truth" in after else (before or after)["chosen"]
        names = [self.label(number) for number in range(truth.shape[1])]
        return recall_rows(names, truth, None if before is None else truth * before["chosen"], truth * after["chosen"])

    def show_change(self, before: Statistics, after: Statistics, row: int, name_of: NameOf) -> dict[str, Any]:
        def listed(decisions: Tensor) -> str:
            return ", ".join(map(self.label, decisions[row].nonzero().flatten())) or "(none)"

        label = listed(after["truth"]) if "truth" in after else None
        return {"label": label, "baseline": listed(before["chosen"]), "compressed": listed(after["chosen"])}

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        threshold = 0.5 if self.context.gives_probabilities else 0
        return [labels_line(about), f"print([labels[number] for number in np.flatnonzero(output[0] > {threshold})])"]


def _kl_divergence(logits: Tensor, chances: Tensor) -> Tensor:
    """Return each example's KL divergence from these probabilities, summed over its labels."""
    entropy = -torch.xlogy(chances, chances) - torch.xlogy(1 - chances, 1 - chances)
    return (F.binary_cross_entropy_with_logits(logits, chances, reduction="none") - entropy).sum(1).clamp_min(0)
