"""The answer of a classifier: one class for each input."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from compress.answers.logits import Logits, kl_divergence, labels_line
from compress.answers.recall import recall_rows
from compress.core.answer import Examples, Figures, NameOf, Reading, is_near_chance
from compress.core.inputs import tensors_in
from compress.core.statistics import Columns, Statistics
from compress.errors import InputError

_AUXILIARY_WEIGHT = 0.3  # the loss weight of auxiliary heads, as in GoogLeNet
_POINTS_PER_NAT = 30
"""The estimated drop for a KL divergence of 1. It measured 25 to 37 on validation data for most pruned models."""
_NEARLY_PERFECT = 97
"""A model with this accuracy may have been trained on the rows. DistilBERT has 98.9 on the SST-2 rows that it saw."""


class Class(Logits):
    kind = "class"
    summary = "logits over classes"
    metric = "top1"
    unit = "points of top-1 accuracy"

    def check(self, outputs: Any, examples: Examples) -> None:
        shape, labels = self.select(outputs).shape, self.context.labels
        if len(shape) != 2 or shape[1] < max(len(labels or ()), 2):
            raise self.misfit(shape, f"[batch, {len(labels) if labels else 'classes'}]")
        if examples.targets is not None and (highest := int(_numbers(examples.targets).max())) >= shape[1]:
            message = (
                f"the data has a class {highest}, but the model's {shape[1]} outputs are the classes 0 to "
                f"{shape[1] - 1}. Count the classes from 0, or give their number if the model is to get a new head."
            )
            raise InputError(message, ("data", "classes"))
        self.context.labels = labels or [str(number) for number in range(shape[1])]

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        main, classes = self.select(outputs), _numbers(targets)
        loss = F.cross_entropy(self.logits(outputs), classes)
        for extra in tensors_in(outputs):
            if extra is not main and extra.shape == main.shape and self.context.output is None:
                loss = loss + _AUXILIARY_WEIGHT * F.cross_entropy(extra.float(), classes)
        return loss

    def measure(self, outputs: Any, examples: Examples) -> Columns:
        logits, truth = self.logits(outputs), _numbers(examples.targets)
        columns = {"truth": truth, "predicted": logits.argmax(1), "right": 100.0 * (logits.argmax(1) == truth)}
        if logits.shape[1] > 5:
            columns["top5"] = 100.0 * (logits.topk(5).indices == truth[:, None]).any(1)
        return columns | {"loss": F.cross_entropy(logits, truth, reduction="none")}

    def metrics(self, rows: Statistics) -> Figures:
        return {"top1": rows.mean("right")} | {name: rows.mean(name) for name in ("top5", "loss") if name in rows}

    def chance(self, rows: Statistics) -> float:
        return 100 * int(rows["truth"].bincount().max()) / len(rows)

    def is_guessing(self, rows: Statistics) -> bool:
        """Tell whether the accuracy is near that of random predictions with the model's own class frequencies.

        A constant answer is the wrong yardstick: a model that finds a rare class may score below it without guessing.
        """
        classes = int(max(rows["truth"].max(), rows["predicted"].max())) + 1
        true, given = (rows[name].bincount(minlength=classes) / len(rows) for name in ("truth", "predicted"))
        return is_near_chance(float(rows.mean("right")), 100 * float((true * given).sum()), len(rows))

    def compare(self, reading: Reading, original: Reading, examples: Examples) -> Columns:
        probabilities = original.values.softmax(1)
        (was_sure, was), (is_sure, now) = probabilities.max(1), reading.values.softmax(1).max(1)
        return {
            "predicted": now,
            "probability": is_sure,
            "same": 100.0 * (now == was),
            "expected": 100 * probabilities.gather(1, now[:, None])[:, 0],
            "divergence": kl_divergence(reading.values, original.values, 1),
            "change": was_sure * (now != was),  # Confident answers that flip rank above near ties.
        }

    def agreement(self, rows: Statistics) -> Figures:
        return {"agreement": rows.mean("same")}

    def estimate_drop(self, before: Statistics, after: Statistics) -> Tensor:
        return before.mean("expected") - after.mean("expected")

    def may_be_memorized(self, rows: Statistics) -> bool:
        return float(rows.mean("right")) >= _NEARLY_PERFECT

    def suspected_drop(self, estimate: float, divergence: float, has_targets: bool) -> float:
        """Use the larger of the estimate and the drop that the KL divergence implies.

        On a few hundred examples few predictions change, while every probability does.
        """
        return super().suspected_drop(max(estimate, _POINTS_PER_NAT * divergence), divergence, has_targets)

    def by_class(self, before: Statistics | None, after: Statistics) -> list[dict[str, Any]]:
        truth = after["truth"] if "truth" in after else (before or after)["predicted"]
        classes = truth.unique()
        support = truth[:, None] == classes
        found_before = None if before is None else support & (before["predicted"] == truth)[:, None]
        found_after = support & (after["predicted"] == truth)[:, None]
        return recall_rows(list(map(self.label, classes)), support, found_before, found_after)

    def show_change(self, before: Statistics, after: Statistics, row: int, name_of: NameOf) -> dict[str, Any]:
        shown: dict[str, Any] = {"label": self.label(after["truth"][row]) if "truth" in after else None}
        for side, rows in (("baseline", before), ("compressed", after)):
            shown[side] = self.label(rows["predicted"][row])
            shown[f"{side}_probability"] = round(float(rows["probability"][row]), 4)
        return shown

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        if not about.get("labels"):
            return ["print(output[0].argmax())"]
        return [labels_line(about), "print(labels[output[0].argmax()])"]


def _numbers(targets: Tensor) -> Tensor:
    """Return the targets as class indices. They may also be one-hot rows or a single column."""
    is_one_hot = targets.ndim == 2 and targets.shape[1] > 1
    return targets.argmax(1) if is_one_hot else targets.flatten().to(torch.long)
