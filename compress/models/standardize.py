"""Standardization inside a model, so that its inputs and outputs are in a table's original units."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

STANDARDIZE = "standardize"
"""The model argument that holds the means and standard deviations."""


class Standardize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, moments: list[list[float]], inverse: bool = False) -> None:
        super().__init__()
        self.inverse = inverse
        for name, values in zip(("mean", "std"), moments, strict=True):
            self.register_buffer(name, torch.tensor(values))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.std + self.mean if self.inverse else (x - self.mean) / self.std


def standardized(model: nn.Module, moments: Mapping[str, Any] | None) -> nn.Module:
    """Wrap the model so that it standardizes its inputs and returns its predictions in the original units.

    `moments` has the means and standard deviations of the `inputs`, the `targets` or both. For a model that returns
    more than a tensor, `moments["head"]` names the layer that gives the prediction, and only that layer is wrapped.
    """
    if not moments or any(isinstance(module, Standardize) for module in model.modules()):
        return model
    head = moments.get("head", "")
    steps = OrderedDict[str, nn.Module]({"standardize": Standardize(moments["inputs"])} if "inputs" in moments else {})
    steps |= {"model": model.get_submodule(head)}
    steps |= {"restore": Standardize(moments["targets"], inverse=True)} if "targets" in moments else {}
    if not head:
        return nn.Sequential(steps)
    model.set_submodule(head, nn.Sequential(steps))
    return model
