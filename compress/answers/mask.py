"""The answer of a segmentation model: a class for each pixel."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from compress.answers.logits import Logits, kl_divergence, labels_line
from compress.core.answer import Examples, Figures, NameOf, Reading, mean_of_each
from compress.core.statistics import Columns, Statistics
from compress.errors import InputError

UNLABELLED_PIXEL = 255


class Mask(Logits):
    kind = "mask"
    summary = "logits for each pixel"
    usual_outputs = ("logits", "out")
    metric = "miou"
    unit = "points of mean IoU"
    counts_decisions = False
    row_name = "images"
    enough_examples = 100

    def logits(self, outputs: Any) -> Tensor:
        """Return logits for at least two classes. A single channel is the foreground's, and the background gets 0."""
        values = self.select(outputs).float()
        if values.shape[1] > 1:
            return super().logits(outputs)
        foreground = values.logit(1e-7) if self.context.gives_probabilities else values
        return torch.cat([torch.zeros_like(foreground), foreground], 1)

    def check(self, outputs: Any, examples: Examples) -> None:
        shape, masks, classes = self.select(outputs).shape, examples.targets, len(self.context.labels or ())
        if masks is not None:
            if (masks := _as_masks(masks)).ndim != 3:
                raise InputError("segmentation needs a mask for each image, as in images/ and masks/.", ("data",))
            classes = classes or int(masks.where(masks != UNLABELLED_PIXEL, 0).max()) + 1
        if len(shape) != 4 or max(shape[1], 2) < classes:
            raise self.misfit(shape, f"[batch, {classes or 'classes'}, height, width], as unet gives")
        self.context.labels = self.context.labels or [str(number) for number in range(max(shape[1], 2))]

    def _at_size_of(self, outputs: Any, masks: Tensor) -> Tensor:
        logits = self.logits(outputs)
        if logits.shape[2:] == masks.shape[1:]:
            return logits
        return F.interpolate(logits, masks.shape[1:], mode="bilinear")

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        masks = _as_masks(targets)
        return _losses(self._at_size_of(outputs, masks), masks).mean()

    def measure(self, outputs: Any, examples: Examples) -> Columns:
        masks = _as_masks(examples.targets)
        logits = self._at_size_of(outputs, masks)
        shared, covered = _areas(logits.argmax(1), masks, logits.shape[1])
        return {"shared": shared, "covered": covered, "loss": _losses(logits, masks)}

    def metrics(self, rows: Statistics) -> Figures:
        return {"miou": _ious(rows, "").nanmean(-1), "loss": rows.mean("loss")}

    def chance(self, rows: Statistics) -> float:
        return 100 / max(int((rows["covered"].sum(0) > 0).sum()), 1)

    def compare(self, reading: Reading, original: Reading, examples: Examples) -> Columns:
        now, was, probabilities = reading.values.argmax(1), original.values.argmax(1), original.values.softmax(1)
        shared, covered = _areas(now, was, probabilities.shape[1])
        chosen = torch.zeros_like(probabilities).scatter_(1, now[:, None], 1)
        expected = (probabilities * chosen).sum((2, 3))
        return {
            "original_shared": shared,
            "original_covered": covered,
            "expected_shared": expected,
            "expected_covered": (probabilities + chosen).sum((2, 3)) - expected,
            "area": chosen.mean((2, 3)),
            "divergence": mean_of_each(kl_divergence(reading.values, original.values, 1)),
            "change": mean_of_each((now != was).float()),
        }

    def agreement(self, rows: Statistics) -> Figures:
        return {"agreement": _ious(rows, "original_").nanmean(-1)}

    def estimate_drop(self, before: Statistics, after: Statistics) -> Tensor:
        """Return the fall in the expected mean IoU.

        Classes that the original never predicts are left out, since they would only dilute the mean.
        """
        occurs = before["area"].sum(0) > 0
        return (_ious(before, "expected_") - _ious(after, "expected_"))[..., occurs].nanmean(-1)

    def by_class(self, before: Statistics | None, after: Statistics) -> list[dict[str, Any]]:
        prefix, rows = "" if "shared" in after else "original_", []
        for number, iou in enumerate(_ious(after, prefix).tolist()):
            was = torch.nan if before is None else float(_ious(before, prefix)[number])
            if iou >= 0:  # it is NaN for a class that neither occurs nor is predicted
                figures = {"baseline": round(was, 2) if was >= 0 else None, "compressed": round(iou, 2)}
                rows.append({"name": self.label(number), "examples": None} | figures)
        return rows

    def show_change(self, before: Statistics, after: Statistics, row: int, name_of: NameOf) -> dict[str, Any]:
        moved = (after["area"][row] - before["area"][row]).abs().argsort(descending=True)[:2]

        def areas(rows: Statistics) -> str:
            return ", ".join(f"{self.label(number)} {rows['area'][row, number]:.1%}" for number in moved)

        changed = f"{after['change'][row]:.1%} of the pixels change"
        return {"label": None, "baseline": areas(before), "compressed": f"{areas(after)}; {changed}"}

    def usage_lines(self, about: Mapping[str, Any]) -> list[str]:
        threshold = 0.5 if self.context.gives_probabilities else 0
        classes = f"classes = output[0].argmax(0) if len(output[0]) > 1 else (output[0, 0] > {threshold}).astype(int)"
        return [labels_line(about), classes, "print(np.array(labels)[classes])  # for each pixel"]


def _as_masks(targets: Tensor) -> Tensor:
    return (targets[:, 0] if targets.ndim == 4 and targets.shape[1] == 1 else targets).long()


def _losses(logits: Tensor, masks: Tensor) -> Tensor:
    """Return each image's cross-entropy, averaged over all pixels, including the unlabelled ones.

    That way the losses of a batch's parts add up, and an image without labels gives 0.
    """
    return mean_of_each(F.cross_entropy(logits, masks, ignore_index=UNLABELLED_PIXEL, reduction="none"))


def _areas(found: Tensor, true: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Count the pixels in the intersection and in the union, for each image and class."""
    count, counted = len(found), (true != UNLABELLED_PIXEL) | (classes > UNLABELLED_PIXEL)
    first_bin = classes * torch.arange(count, device=found.device).view(-1, 1, 1)
    found, true = (found + first_bin)[counted], (true + first_bin)[counted]
    shared, predicted, wanted = (
        pixels.bincount(minlength=count * classes).view(count, classes).float()
        for pixels in (true[found == true], found, true)
    )
    return shared, predicted + wanted - shared


def _ious(rows: Statistics, prefix: str) -> Tensor:
    """Return each class's IoU in percent. Intersections and unions are summed over the whole split before dividing."""
    return 100 * rows.mean(f"{prefix}shared") / rows.mean(f"{prefix}covered")
