"""Distiller's checkpoints as a model's starting weights."""

import logging
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from compress.core.layers import layer_weights
from compress.core.state import state_of
from compress.distiller.arguments import without_module
from compress.errors import InputError
from compress.models.weights import load_weights
from compress.scheduling.structure import fit_widths

log = logging.getLogger(__name__)
PICKLED_PACKAGES = ("torch.optim.", "distiller.", "numpy.")
"""The packages of a checkpoint's pickled objects: the optimizer's class, thinning recipes, quantizer settings and
scores. None of these objects is needed."""
_OWN_KEYS = {"arch", "compression_sched", "thinning_recipes", "quantizer_metadata"}


def is_checkpoint(content: Any) -> bool:
    """Tell whether this is a Distiller checkpoint. `arch` alone is not enough, as plain training scripts save it."""
    if not (isinstance(content, Mapping) and isinstance(content.get("state_dict"), Mapping)):
        return False
    marks = content.keys() & {*_OWN_KEYS, "is_parallel", "optimizer_type", "extras"}
    return bool(marks - {"arch", "extras"}) or len(marks) > 1


def load(model: nn.Module, content: Mapping[str, Any]) -> bool:
    """Give the model the checkpoint's widths, weights and masks. Returns whether it kept a new head."""
    state = {without_module(name): value for name, value in content["state_dict"].items() if isinstance(value, Tensor)}
    if "quantizer_metadata" in content:
        state = _float_state(model, state)
    store = state_of(model).masks  # before thinning, so that sparsity counts what was removed
    if content.get("thinning_recipes"):
        _fit(model, state)
    new_head = load_weights(model, {"state_dict": state})
    saved = (content.get("compression_sched") or {}).get("masks_dict", {})
    store.replace(masks_for(model, saved, strict=False))
    return new_head


def masks_for(model: nn.Module, saved: Mapping[str, Tensor | None], strict: bool) -> dict[str, Tensor]:
    """Convert saved masks into boolean masks by the model's parameter names.

    A mask that fits no parameter is an error if `strict`, and is otherwise dropped with a warning.
    """
    parameters, masks = dict(model.named_parameters()), {}
    for written, mask in saved.items():
        name = without_module(written)
        if mask is None:
            continue
        if name in parameters and parameters[name].shape == mask.shape:
            masks[name] = mask != 0
        elif strict:
            raise InputError(f"the mask of {written} fits no parameter. Load it into the model that it was made for.")
        else:
            log.warning(f"The checkpoint's mask of {written} fits no parameter of the model, so it is dropped.")
    return masks


def _fit(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    shapes = {name: list(tensor.shape) for name, tensor in state.items()}
    head, weight = list(layer_weights(model).items())[-1]
    for name in (head, f"{head.removesuffix('weight')}bias"):
        if name in shapes:
            shapes[name][0] = len(weight)  # keep the model's number of classes, which comes from the data
    fit_widths(model, shapes)


def _float_state(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    if any(".wrapped_module." in name for name in state):
        raise InputError("this checkpoint was quantized after training. Start from the float one, and quantize again.")
    log.warning(
        "The checkpoint's float weights are loaded without its quantizer's clips and ranges. "
        "Give the same schedule to quantize the model again."
    )
    floats = {name.replace(".float_", "."): value for name, value in state.items() if ".float_" in name}
    return {name: value for name, value in (state | floats).items() if name in model.state_dict()}
