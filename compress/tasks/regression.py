"""Regression, with the root of the mean squared error in the targets' own units."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from compress.core.inputs import tensors_in
from compress.core.modules import predict
from compress.errors import InputError
from compress.models.standardize import STANDARDIZE
from compress.tasks.task import Task


class Regression(Task):
    metric = "rmse"

    @cached_property
    def _moments(self) -> Tensor:
        return self.data.moments(lambda _, targets: targets.reshape(len(targets), -1))

    @property
    def deviation(self) -> float:
        return float(self._moments[1].mean())

    def _errors(self, outputs: Any, targets: Tensor) -> Tensor:
        return tensors_in(outputs)[0].float().reshape(len(targets), -1) - targets.reshape(len(targets), -1)

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        """In standard deviations, so that a learning rate means the same whatever the units."""
        return (self._errors(outputs, targets) / self._moments[1]).square().mean()

    def measure(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        errors = self._errors(outputs, targets)
        return {"rmse": errors.square(), "mae": errors.abs(), "loss": self.loss(outputs, targets)}

    def summarize(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        return means | {"rmse": torch.sqrt(means["rmse"])}

    def model_facts(self) -> dict[str, Any]:
        facts = super().model_facts()
        standardize = facts.get(STANDARDIZE, {}) | {"targets": self._moments.tolist()}
        return facts | {"num_classes": self._moments.shape[1], STANDARDIZE: standardize}

    def check_model(self, model: nn.Module) -> None:
        if (given := predict(model, self.example())[0][0].numel()) != (wanted := self._moments.shape[1]):
            raise InputError(f"the model gives {given} values for an input, but its target has {wanted}.", ("model",))

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {"labels": None}
