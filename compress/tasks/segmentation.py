"""Semantic segmentation, with the mean intersection over union in percent."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compress.core.inputs import tensors_in
from compress.core.modules import predict
from compress.data.sources import IGNORED
from compress.errors import InputError
from compress.tasks.task import Task


class Segmentation(Task):
    metric = "miou"
    higher_is_better = True
    classifies = True

    def _logits(self, outputs: Any, masks: Tensor) -> Tensor:
        logits = tensors_in(outputs)[0].float()
        return (
            logits if logits.shape[2:] == masks.shape[1:] else F.interpolate(logits, masks.shape[1:], mode="bilinear")
        )

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        losses = F.cross_entropy(self._logits(outputs, targets), targets.long(), ignore_index=IGNORED, reduction="none")
        return losses.mean()  # over all pixels, so that a batch's parts add up, and one without labels gives 0

    def measure(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        logits, counted = self._logits(outputs, targets), targets != IGNORED
        count, classes = logits.shape[:2]
        first = classes * torch.arange(count, device=logits.device).view(-1, 1, 1)  # each image has its own bins
        found, true = (logits.argmax(1) + first)[counted], (targets.long() + first)[counted]
        pixels = true[found == true], found, true
        both, *each = (torch.bincount(x, minlength=count * classes).view(count, classes) for x in pixels)
        areas = torch.cat([both, sum(each, -both)], 1).t()
        return {"loss": self.loss(logits, targets)} | {str(index): area for index, area in enumerate(areas)}

    def by_class(self, measures: dict[str, Tensor]) -> Tensor:
        """Areas are added up over the split first. A class that neither occurs nor is predicted gets NaN."""
        intersections, unions = torch.stack([area.sum() for name, area in measures.items() if name != "loss"]).chunk(2)
        return 100 * intersections / unions

    def summarize(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"miou": self.by_class(means).nanmean(), "loss": means["loss"]}

    def check_model(self, model: nn.Module) -> None:
        shape, masks = predict(model, self.example())[0].shape, next(self.samples()).targets
        if masks.ndim != 3:
            raise InputError("segmentation needs a mask for each image, as in images/ and masks/.", ("data",))
        classes = len(self.data.labels or ()) or int(masks[masks != IGNORED].max()) + 1
        if len(shape) != 4 or shape[1] < classes:
            wanted = f"[batch, {classes}, height, width], as unet gives"
            raise InputError(f"the model gives outputs of shape {list(shape)}, but this needs {wanted}.", ("model",))
        self.data.labels = self.data.labels or [str(number) for number in range(shape[1])]
