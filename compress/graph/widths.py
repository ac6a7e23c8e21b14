"""Replacing a model's tensors by ones of other shapes, and updating attributes such as `out_channels` to match."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from compress.core.layers import LayerType, type_of
from compress.core.modules import BATCH_NORMS, owner_of, stored_tensors

_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


def replace_tensors(model: nn.Module, replacements: Mapping[str, Tensor]) -> None:
    """Replace the named tensors, under all of their names, so that tied weights stay tied."""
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
    """Return `values` as a parameter if `old` is one, and otherwise unchanged."""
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
    if 1 < groups == inputs:  # depthwise, so the number of groups follows the number of channels
        groups = module.groups = len(module.weight) // (1 if layer.output_axis else outputs // groups)
    widths = (len(module.weight), module.weight.shape[1] * groups)
    vars(module).update(zip(layer.widths, (widths[layer.output_axis], widths[layer.input_axis]), strict=True))
