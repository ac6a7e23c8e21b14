"""Layers: weights with an input axis and an output axis. A new type of layer is a row of `LAYER_TYPES`."""

import fnmatch
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from compress.core.internals import own_parameters


@dataclass(frozen=True)
class LayerType:
    """A family of modules that apply their weight in the same way. Lists of names are separated by spaces."""

    kind: str
    """How the weight is applied: as a `conv`, a `transposed_conv`, a `linear` map or an `embedding`."""
    package: str
    classes: str
    functions: str = ""
    """The names of torch's functions that compute the same from (input, weight, bias)."""
    output_axis: int = 0
    """The weight's output axis, 0 or 1. The other of the two has the inputs, and any further axes are the kernel."""
    widths: tuple[str, ...] = ()
    """The names of the module's attributes that hold its numbers of outputs and inputs."""
    weights: str = "weight"
    """The attribute names of the module's weights, or globs that match them."""

    @property
    def modules(self) -> tuple[type[nn.Module], ...]:
        """The module classes, or none if their package isn't imported, since no instances can exist then."""
        package = sys.modules.get(self.package)
        return tuple(getattr(package, name) for name in self.classes.split()) if package else ()

    @property
    def input_axis(self) -> int:
        return 1 - self.output_axis


_CHANNELS = ("out_channels", "in_channels")
LAYER_TYPES = [
    LayerType("conv", "torch.nn", "Conv1d Conv2d Conv3d", "conv1d conv2d conv3d", 0, _CHANNELS),
    LayerType(
        "transposed_conv",
        "torch.nn",
        "ConvTranspose1d ConvTranspose2d ConvTranspose3d",
        "conv_transpose1d conv_transpose2d conv_transpose3d",
        1,
        _CHANNELS,
    ),
    LayerType("linear", "torch.nn", "Linear", "linear", 0, ("out_features", "in_features")),
    LayerType("linear", "transformers.pytorch_utils", "Conv1D", "", 1, ("nf", "nx")),
    LayerType("embedding", "torch.nn", "Embedding", "embedding", 1, ("embedding_dim", "num_embeddings")),
    LayerType(
        "attention",
        "torch.nn",
        "MultiheadAttention",
        weights="in_proj_weight q_proj_weight k_proj_weight v_proj_weight",
    ),
    LayerType("recurrent", "torch.nn", "RNNBase RNNCellBase", weights="weight_*"),
    # Like a recurrent layer's, the weights of untranslated ONNX nodes can be stored in int8, but compute in float.
    LayerType("recurrent", "compress.importing.runtime_nodes", "RuntimeNodes", weights="weight_[0-9]*"),
]


def type_of(module: nn.Module) -> LayerType | None:
    return next((row for row in LAYER_TYPES if isinstance(module, row.modules)), None)


def plain_type_of(module: nn.Module) -> LayerType | None:
    """Return the module's layer type, or None if it has none or overrides `forward` and so may compute otherwise."""
    found = type_of(module)
    return found if found and any(type(module).forward is base.forward for base in found.modules) else None


def type_of_function(name: str) -> LayerType | None:
    return next((row for row in LAYER_TYPES if name in row.functions.split()), None)


@dataclass(frozen=True)
class Layer:
    type: LayerType
    module: Any
    weight: nn.Parameter

    @property
    def groups(self) -> int:
        return int(getattr(self.module, "groups", 1))

    def outputs_first(self, tensor: Tensor) -> Tensor:
        """Rearrange a weight-shaped tensor to (outputs, inputs per group, kernel...). A second call undoes it."""
        return swap_axes(tensor, self.groups) if self.type.output_axis else tensor


def swap_axes(weight: Tensor, groups: int = 1) -> Tensor:
    """Exchange a weight's inputs and outputs, within each group."""
    return (
        torch.unflatten(weight, 0, (groups, -1)).transpose(1, 2).flatten(0, 1) if groups > 1 else weight.transpose(0, 1)
    )


def layers_of(model: nn.Module) -> dict[str, Layer]:
    """Return the model's layers by the name of their weight. A tied weight appears once, with its first layer."""
    found: dict[int, Layer] = {}
    for module in model.modules():
        if row := type_of(module):
            for weight in (
                _stored(module, name)
                for glob in row.weights.split()
                for name in fnmatch.filter(own_parameters(module), glob) or [glob]
            ):
                if weight is not None:
                    found.setdefault(id(weight), Layer(row, module, weight))
    return {name: found[id(parameter)] for name, parameter in model.named_parameters() if id(parameter) in found}


def _stored(module: nn.Module, attribute: str) -> nn.Parameter | None:
    """Return the weight's parameter. Under weight norm, spectral norm and the like, return the underlying one."""
    if parametrize.is_parametrized(module, attribute):
        return max(module.get_submodule(f"parametrizations.{attribute}").parameters(), key=Tensor.numel)
    own = dict(module.named_parameters(recurse=False))
    return next((own[name] for name in (attribute, f"{attribute}_v", f"{attribute}_orig") if name in own), None)


def layer_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the weights that are multiplied with inputs, and so count towards sparsity: all but embeddings."""
    return {name: layer.weight for name, layer in layers_of(model).items() if layer.type.kind != "embedding"}


def layer_name(weight: str) -> str:
    return weight.removesuffix(".weight")
