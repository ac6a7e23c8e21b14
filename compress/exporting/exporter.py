"""Export from end to end: thin, write, pack, verify, and only then save."""

import gc
import json
import logging
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from compress.config.exporting import NO_FLOAT16_WITH_INTEGERS, ExportSettings
from compress.config.targets import TARGETS
from compress.core.files import write_file
from compress.core.inputs import Inputs, as_float32, moved
from compress.core.modules import copy_model, tensor_at
from compress.core.signature import signature_of
from compress.core.state import is_quantized, state_of
from compress.errors import InputError
from compress.exporting.accounting import large_weight_warnings
from compress.exporting.axis_checks import AxisCheck
from compress.exporting.errors import Check, ExportMismatch, FreeAxisError, Unexportable
from compress.exporting.float16 import KEPT_KEY, convert_to_float16
from compress.exporting.packing import FOUR_BIT_OPSET, PackWeights
from compress.exporting.rewrites import ShortenNames
from compress.exporting.runtime import FLOAT_INPUTS_KEY, FULL_RANGE_KEY, full_range_overflows
from compress.exporting.verification import verify
from compress.exporting.writer import ASSUMPTIONS, exportable, to_onnx, whole_model
from compress.graph.network import Network
from compress.pruning.thinning import thin_model
from compress.quantization.quantized import quantizers_of

__all__ = ["ExportMismatch", "FreeAxisError", "deployable", "require_writable", "serialize", "write_checked"]
log = logging.getLogger(__name__)
_LARGEST_FILE = 2**31 - 2**24
_LARGE_FILE = 20_000_000
_ATTENTION_OPSET = 23
_KEEPS_ITS_NAMES_ABOVE = 200_000


def deployable(model: nn.Module, example: Inputs) -> nn.Module:
    """Return a float32 copy on the CPU in evaluation mode, without the channels that have been masked.

    The copy is for reading only, as it may share the model's weights.
    """
    if not state_of(model).masks.awaits_thinning:
        require_writable(model)
    model = copy_model(model, shares_weights=True).to("cpu", torch.float32).eval().requires_grad_(False)
    for parameter in model.parameters():
        # A 1×1 kernel in channels-last order counts as contiguous, so only its strides show that order.
        if parameter.stride() != torch.empty(parameter.shape, device="meta").stride():
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    if state_of(model).masks.awaits_thinning and not is_quantized(model):
        thin_model(model, _on_host(example))
        require_writable(model)
    return model


def _on_host(example: Inputs) -> Inputs:
    return as_float32(moved(example, "cpu"))


def require_writable(model: nn.Module) -> None:
    placement = state_of(model).placement or {"layers": {}}
    bits = {
        id(tensor_at(model, entry["weight"])): 4 if entry["grid"][1] <= 7 else 8
        for entry in placement["layers"].values()
    }
    if (size := sum(each.numel() * bits.get(id(each), 32) // 8 for each in model.parameters())) > _LARGEST_FILE:
        raise InputError(
            f"the model's weights take {size / 2**30:.1f} GB, and one ONNX file holds 2 GB. "
            "Thin or quantize it first, with compress.thin or compress.quantize."
        )


def serialize(model: nn.Module, example: Inputs, settings: ExportSettings, metadata: Mapping[str, Any]) -> bytes:
    return _as_bytes(_build(model, example, settings, metadata))


def _build(
    model: nn.Module,
    example: Inputs,
    settings: ExportSettings,
    metadata: Mapping[str, Any],
    calibration: Iterable[Inputs] = (),
) -> ir.Model:
    placement = state_of(whole := whole_model(model)).placement
    if placement and settings.precision == "float16":
        raise InputError(NO_FLOAT16_WITH_INTEGERS, ("precision",))
    if parts := [path for path, module in whole.named_modules() if path and is_quantized(module)]:
        raise InputError(
            f"{parts[0]} was quantized by itself, and would be exported in float. "
            "Quantize the whole model, with targets."
        )
    if placement and placement["target"] != settings.target:
        raise InputError(
            f"the model was quantized for the {placement['target']} target, whose types and ranges differ from "
            f"{settings.target}'s. Quantize it again with target: {settings.target}."
        )
    entries = placement["layers"].values() if placement else ()
    four_bits = any(entry["grid"][1] <= 7 for entry in entries) and settings.packs_four_bits
    needs = [
        TARGETS[settings.target].opset,
        FOUR_BIT_OPSET * (four_bits or any(entry.get("group_size") for entry in entries)),
    ]
    exported = to_onnx(
        model,
        _on_host(example),
        max(*needs, _ATTENTION_OPSET * any(entry.get("dynamic", 0) for entry in entries)),
        settings,
    )
    if settings.precision == "float16":
        metadata = {**metadata, KEPT_KEY: convert_to_float16(exported, map(_on_host, chain([example], calibration)))}
    if settings.packs or four_bits:
        PackWeights(sparse=settings.packs)(exported)
        if (
            sum(value.const_value.nbytes for value in exported.graph.initializers.values() if value.const_value)
            < _KEEPS_ITS_NAMES_ABOVE
            or placement
        ):
            ShortenNames()(exported)
    if placement and TARGETS[settings.target].full_range:
        metadata = {**metadata, FULL_RANGE_KEY: True}
    if any(entry.get("group_size") for entry in entries) and not TARGETS[settings.target].is_onnx_runtime:
        metadata = {**metadata, FLOAT_INPUTS_KEY: True}
    exported.metadata_props.update({key: json.dumps(value, separators=(",", ":")) for key, value in metadata.items()})
    if signature := signature_of(whole):
        exported.metadata_props.update(signature.metadata)
    return exported


def _as_bytes(exported: ir.Model) -> bytes:
    proto = ir.to_proto(exported)
    del proto.graph.value_info[:]  # it only repeats the initializers' shapes
    return bytes(proto.SerializeToString())


def write_checked(
    model: nn.Module,
    example: Inputs,
    path: Path,
    settings: ExportSettings,
    metadata: Mapping[str, Any],
    is_whole: bool = False,
    calibration: Iterable[Inputs] = (),
) -> list[Check]:
    """Export a `deployable` model. A file that fails a check is kept under another name.

    `is_whole` says that all of the model's code is known to export, which spares finding that out.
    `calibration` is read only for float16, to find the operators that would overflow.
    Raises `FreeAxisError`, and writes nothing, if the file would be wrong at some size of a free axis.
    """
    example = _on_host(example)
    written = model if is_whole else exportable(model, example, settings)
    if isinstance(written, Network):
        metadata = {**metadata, "ends_after": written.names}
        log.warning(
            f"The file ends after {', '.join(written.names)}: torch can't export the code that follows, such as a "
            "detector's decoding and filtering of boxes. Apply that to the file's outputs."
        )
    try:
        exported = _build(written, example, settings, metadata, calibration)
    except Unexportable as error:
        if any(settings.free_axes.values()) and _exports_at_fixed_sizes(written, example, settings):
            raise FreeAxisError(f"{error}\nIt does export at a fixed size. Remove export.free_axes.", []) from error
        raise
    warnings = large_weight_warnings(exported, whole_model(written)) if is_quantized(model) else []
    content, assumptions = _as_bytes(exported), exported.meta[ASSUMPTIONS]
    del exported
    if len(content) > _LARGE_FILE:  # The checks need the memory of the traced copy, which refers to itself.
        gc.collect()
    with quantizers_of(model).frozen() if is_quantized(model) else nullcontext():
        checks = verify(content, written, example, settings, assumptions)
    if failed := [check for check in checks if not check.passed]:
        problem = f"this check failed: {failed[0].name}: {failed[0].detail}."
        if isinstance(failed[0], AxisCheck):
            raise FreeAxisError(problem, checks)
        rejected = path.with_suffix(".failed.onnx")
        write_file(rejected, content)
        raise ExportMismatch(f"{problem} The file is in {rejected}.", checks)
    write_file(path, content)
    for warning in warnings:
        log.warning(warning)
    if is_quantized(model) and TARGETS[settings.target].full_range and full_range_overflows():
        log.warning(
            f"This CPU's integer kernels overflow on the {settings.target} target's weights, so the file was checked "
            "without them. To run it on CPUs like this one, use the portable target."
        )
    return checks


def _exports_at_fixed_sizes(model: nn.Module, example: Inputs, settings: ExportSettings) -> bool:
    try:
        _build(model, example, settings.model_copy(update={"free_axes": {name: [] for name in settings.free_axes}}), {})
    except Unexportable:
        return False
    return True
