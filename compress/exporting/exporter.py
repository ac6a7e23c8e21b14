"""Export from end to end: thin, write, pack, verify, and only then save."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from compress.config.exporting import ExportSettings
from compress.config.targets import TARGETS
from compress.core.files import write_file
from compress.core.inputs import Inputs, as_float32, moved
from compress.core.modules import copy_model, tensor_at
from compress.core.state import is_quantized, state_of
from compress.errors import CheckError, InputError
from compress.exporting.packing import FOUR_BIT_OPSET, PackWeights
from compress.exporting.rewrites import ShortenNames
from compress.exporting.runtime import FULL_RANGE_KEY, full_range_overflows
from compress.exporting.verification import Check, verify
from compress.exporting.writer import exportable, to_onnx, whole_model
from compress.graph.network import Network
from compress.pruning.thinning import thin_model

log = logging.getLogger(__name__)
_LARGEST_FILE = 2**31 - 2**24
_ATTENTION_OPSET = 23
_KEEPS_ITS_NAMES_ABOVE = 200_000


def deployable(model: nn.Module, example: Inputs) -> nn.Module:
    """A float32 copy on the CPU in evaluation mode, without the channels that have been masked."""
    if not state_of(model).masks.awaits_thinning:
        require_writable(model)
    model = copy_model(model).to("cpu", torch.float32).eval().requires_grad_(False)
    for parameter in model.parameters():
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
    placement = state_of(whole := whole_model(model)).placement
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
    exported.metadata_props.update({key: json.dumps(value, separators=(",", ":")) for key, value in metadata.items()})
    proto = ir.to_proto(exported)
    del proto.graph.value_info[:]  # it only repeats the initializers' shapes
    return bytes(proto.SerializeToString())


def write_checked(
    model: nn.Module, example: Inputs, path: Path, settings: ExportSettings, metadata: Mapping[str, Any]
) -> list[Check]:
    """Export a `deployable` model. A file that fails a check is kept under another name."""
    written = exportable(model, example := _on_host(example), settings)
    if isinstance(written, Network):
        metadata = {**metadata, "ends_after": written.names}
        log.warning(
            f"The file ends after {', '.join(written.names)}: torch can't export the code that follows, such as a "
            "detector's decoding and filtering of boxes. Apply that to the file's outputs."
        )
    content = serialize(written, example, settings, metadata)
    checks = verify(content, written, example, settings)
    if failed := [check for check in checks if not check.passed]:
        rejected = path.with_suffix(".failed.onnx")
        write_file(rejected, content)
        raise ExportMismatch(
            f"this check failed: {failed[0].name} ({failed[0].detail}). The file is in {rejected}.", checks
        )
    write_file(path, content)
    if is_quantized(model) and TARGETS[settings.target].full_range and full_range_overflows():
        log.warning(
            f"This CPU's integer kernels overflow on the {settings.target} target's weights, so the file was checked "
            "without them. To run it on CPUs like this one, use the portable target."
        )
    return checks


class ExportMismatch(CheckError):
    def __init__(self, message: str, checks: list[Check]) -> None:
        super().__init__(message)
        self.checks = checks
