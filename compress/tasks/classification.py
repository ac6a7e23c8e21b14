"""Classification, with top-1 in percent, and top-5 where there are more than five classes."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from compress.core.inputs import tensors_in
from compress.core.modules import predict
from compress.errors import InputError
from compress.tasks.task import Task

_AUXILIARY_WEIGHT = 0.3  # as GoogLeNet's extra heads are trained


class Classification(Task):
    metric = "top1"
    higher_is_better = True
    classifies = True

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        logits, *auxiliary = tensors_in(outputs)
        loss = F.cross_entropy(logits.float(), targets.long())
        for extra in auxiliary:
            if extra.shape == logits.shape:
                loss = loss + _AUXILIARY_WEIGHT * F.cross_entropy(extra.float(), targets.long())
        return loss

    def measure(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        logits = tensors_in(outputs)[0]
        measures = {self.metric: 100.0 * (logits.argmax(1) == targets)}
        if logits.shape[1] > 5:
            measures["top5"] = 100.0 * (logits.topk(5).indices == targets[:, None]).any(1)
        return measures | {"loss": self.loss(logits, targets)}

    def check_model(self, model: nn.Module) -> None:
        shape, labels = predict(model, self.example())[0].shape, self.data.labels
        if len(shape) != 2 or (labels and shape[1] < len(labels)):
            wanted = f"[batch, {len(labels) if labels else 'classes'}]"
            raise InputError(
                f"the model gives outputs of shape {list(shape)}, but this data needs {wanted}.", ("model",)
            )
        if labels is None:
            if self.data.labelled and (highest := int(next(self.samples()).targets.max())) >= shape[1]:
                raise InputError(
                    f"the data has a class {highest}, but the model {shape[1]} outputs. Give their number.",
                    ("data", "classes"),
                )
            self.data.labels = [str(number) for number in range(shape[1])]
