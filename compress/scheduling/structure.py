"""Replaying a model's stored structural edits on a newly built one."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from compress.core.inputs import Inputs
from compress.core.modules import stored_tensors
from compress.core.norms import wrap_in_rotation
from compress.core.state import state_of
from compress.errors import InputError
from compress.graph.capture import capture, install_thinned
from compress.graph.widths import in_place_of, replace_tensors
from compress.pruning.blocks import bypass
from compress.quantization.quantized import insert_quantizers
from compress.quantization.widening import to_float32


def restore(
    model: nn.Module, structure: Mapping[str, Any], example: Callable[[], Inputs], may_widen: bool = False
) -> None:
    """Edit the model, in place, until a state dict that was saved with `structure` fits it."""
    state = state_of(model)
    if state.structure() == structure:
        return
    if state.placement not in (None, structure["quantization"]) and not any((state.patches or {}).values()):
        state.detach()
    state_of(model).untie(structure.get("untied", ()))
    try:
        bypass(model, structure.get("bypassed", []))
    except AttributeError as error:
        raise InputError(f"a block that was bypassed is not in this model: {error}.") from None
    if structure["quantization"]:
        to_float32(model)
    for path in structure.get("rotated_norms", ()):
        wrap_in_rotation(model, path)
    # The graph is traced first, while the model's own code still fits its widths.
    patches = structure["patches"]
    graphs = None if patches is None else capture(model, example(), to_run=not any(patches.values()))
    fit_widths(model, structure["shapes"], may_widen)
    if graphs:
        install_thinned(model, graphs, patches, example())
    if structure["quantization"] and not state_of(model).placement:
        by_module = "method" in structure["quantization"]
        insert_quantizers(
            model, structure["quantization"], None if by_module else capture(model, example(), to_run=True)
        )


def fit_widths(model: nn.Module, shapes: Mapping[str, list[int]], may_widen: bool = False) -> None:
    """Replace tensors whose shapes differ from these by zeros of the right shape, for a state dict to fill."""
    narrowed = {}
    for name, tensor in stored_tensors(model).items():
        shape = shapes.get(name, tensor.shape)
        if list(shape) != list(tensor.shape):
            if len(shape) != tensor.ndim or any(
                new > old and not may_widen for new, old in zip(shape, tensor.shape, strict=True)
            ):
                raise InputError(f"{name} was saved with shape {list(shape)}, which does not fit {list(tensor.shape)}.")
            narrowed[name] = in_place_of(tensor, tensor.new_zeros(shape))
    replace_tensors(model, narrowed)
