"""Giving a model's tensors other shapes, and its layers the attributes to match."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from compress.core.layers import LayerType, type_of
from compress.core.modules import BATCH_NORMS, owner_of, stored_tensors

_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


def replace_tensors(model: nn.Module, replacements: Mapping[str, Tensor]) -> None:
    """Put each tensor in the place of the named one, under all of its names, so that ties hold."""
    stored = stored_tensors(model)
    by_identity = {id(stored[name]): tensor for name, tensor in replacements.items()}
    changed: dict[nn.Module, Tensor] = {}
    for name, old in stored.items():
        if id(old) in by_identity:
            module, attribute = owner_of(model, name)
            setattr(module, attribute, by_identity[id(old)])
            changed[module] = by_identity[id(old)]
    for module, tensor in changed.items():
        _refit(module, tensor)


def in_place_of(old: Tensor, values: Tensor) -> Tensor:
    """`values` as the same kind of tensor as `old`."""
    return nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values


def _refit(module: nn.Module, changed: Tensor) -> None:
    if (layer := type_of(module)) and layer.widths:
        _refit_layer(module, layer)
    elif isinstance(module, (*BATCH_NORMS, *_INSTANCE_NORMS)):
        module.num_features = len(changed)
    elif isinstance(module, nn.PReLU):
        module.num_parameters = len(changed)
    elif isinstance(module, nn.MultiheadAttention):
        module.num_heads = len(module.in_proj_weight) // (3 * module.head_dim)


def _refit_layer(module: Any, layer: LayerType) -> None:
    groups, (outputs, inputs) = getattr(module, "groups", 1), (getattr(module, name) for name in layer.widths)
    if 1 < groups == inputs:  # depthwise, so its groups go with its channels
        groups = module.groups = len(module.weight) // (1 if layer.output_axis else outputs // groups)
    widths = (len(module.weight), module.weight.shape[1] * groups)
    vars(module).update(zip(layer.widths, (widths[layer.output_axis], widths[layer.input_axis]), strict=True))
