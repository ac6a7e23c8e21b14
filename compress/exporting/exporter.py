"""Export from end to end: thin, write, pack, verify, and only then save."""

import json
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from compress.config.answer import GENERATED_KINDS
from compress.config.exporting import NO_FLOAT16_WITH_INTEGERS, ExportSettings
from compress.config.targets import TARGETS
from compress.core.generators import generates, is_decoder
from compress.core.heap import collect_garbage
from compress.core.inputs import Inputs, as_float32, moved
from compress.core.modules import copy_model
from compress.core.placement import LayerPlacement, fits_four_bits
from compress.core.signature import signature_of
from compress.core.state import is_quantized, state_of
from compress.errors import InputError
from compress.exporting import cache_ports, cached
from compress.exporting.accounting import large_weight_warnings
from compress.exporting.axis_checks import AxisCheck
from compress.exporting.cache_checks import verify_cached
from compress.exporting.cached_files import CachedFile
from compress.exporting.decoder_passes import has_fused_attention
from compress.exporting.errors import Check, ExportMismatch, FreeAxisError, Unexportable
from compress.exporting.float16 import KEPT_KEY, convert_to_float16
from compress.exporting.merged_padding import merged_padding
from compress.exporting.merging import merge_branches
from compress.exporting.original_nodes import sink_constants
from compress.exporting.packing import FOUR_BIT_OPSET, PackWeights
from compress.exporting.rewrites import ShortenNames
from compress.exporting.runtime import FLOAT_INPUTS_KEY, FULL_RANGE_KEY, full_range_overflows
from compress.exporting.saving import Content, as_bytes, save, staged, weight_bytes
from compress.exporting.verification import opened, verify
from compress.exporting.writer import ASSUMPTIONS, exportable, to_onnx, whole_model
from compress.generation.decoding import described_generation, rotary_switch
from compress.graph.network import Network
from compress.pruning.thinning import thin_model
from compress.quantization.quantized import quantizers_of
from compress.quantization.widening import widen

__all__ = ["ExportMismatch", "FreeAxisError", "deployable", "serialize", "write_checked"]
log = logging.getLogger(__name__)
_LARGE_FILE = 20_000_000
_ATTENTION_OPSET = 23
_KEEPS_ITS_NAMES_ABOVE = 200_000


def deployable(model: nn.Module, example: Inputs) -> nn.Module:
    """Return a float32 copy on the CPU in evaluation mode, without the channels that have been masked.

    The copy is for reading only, as it may share the model's weights.
    """
    model = widen(copy_model(model, shares_weights=True).cpu()).eval().requires_grad_(False)
    for parameter in model.parameters():
        # A 1×1 kernel in channels-last order counts as contiguous, so only its strides show that order.
        if parameter.stride() != torch.empty(parameter.shape, device="meta").stride():
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    if state_of(model).masks.awaits_thinning and not is_quantized(model):
        thin_model(model, _on_host(example))
    return model


def _on_host(example: Inputs) -> Inputs:
    return as_float32(moved(example, "cpu"))


def with_cache_settled(settings: ExportSettings, model: nn.Module, example: Inputs, kind: str | None) -> ExportSettings:
    """Return the settings with `cache` decided: on if the answer is generated and the model can have a KV cache."""
    if settings.cache is not None or kind not in GENERATED_KINDS or not generates(model):
        return settings
    if not (settings.may_cache and TARGETS[settings.target].is_onnx_runtime):
        obstacle: str | None = "that needs free sizes, float32 and ONNX Runtime, which the export's settings rule out"
    else:
        obstacle = cached.cache_obstacle(model, example)
    if obstacle:
        log.warning(f"The file gets no KV cache, as {obstacle}. Generating from it will be slow.")
    return settings.model_copy(update={"cache": not obstacle})


def serialize(model: nn.Module, example: Inputs, settings: ExportSettings, metadata: Mapping[str, Any]) -> bytes:
    """Return the bytes of a model's ONNX file, unchecked and without a KV cache."""
    return as_bytes(_build(model, example, settings, metadata))


def _build(
    model: nn.Module,
    example: Inputs,
    settings: ExportSettings,
    metadata: Mapping[str, Any],
    calibration: Iterable[Inputs] = (),
) -> ir.Model:
    entries = _quantized_layers(whole := whole_model(model), settings)
    needs = [
        TARGETS[settings.target].opset,
        FOUR_BIT_OPSET * (_packs_four_bits(entries, settings) or any(entry.get("group_size") for entry in entries)),
        _ATTENTION_OPSET * any(entry.get("dynamic", 0) for entry in entries),
    ]
    exported = to_onnx(model, _on_host(example), max(needs), settings)
    if settings.precision == "float16":
        metadata = {**metadata, KEPT_KEY: convert_to_float16(exported, map(_on_host, chain([example], calibration)))}
    _finish(exported, whole, settings, metadata)
    return exported


def _build_cached(
    model: nn.Module, example: Inputs, settings: ExportSettings, metadata: Mapping[str, Any], may_fuse: bool
) -> list[ir.Model]:
    """Return the decoder's graph and, after it, any encoder's."""
    _quantized_layers(model, settings)
    if obstacle := cached.cache_obstacle(model, example):
        raise InputError(f"this model can't get a KV cache, as {obstacle}. Set this to false.", ("cache",))
    metadata = {**described_generation(model), **metadata}
    if is_decoder(model):
        decoder = cached.decoder_to_onnx(model, example, settings, may_fuse)
        about = {cache_ports.CACHE_KEY: cache_ports.DECODER, cache_ports.IN_PLACE_KEY: has_fused_attention(decoder)}
        _finish(decoder, model, settings, {**metadata, **about})
        return [decoder]
    encoder, decoder = cached.encoder_decoder_to_onnx(model, example, settings)
    _finish(encoder, model, settings, {})
    _finish(decoder, model, settings, {**metadata, cache_ports.CACHE_KEY: cache_ports.ENCODER_DECODER})
    merge_branches(decoder)
    return [decoder, encoder]


def _quantized_layers(model: nn.Module, settings: ExportSettings) -> list[LayerPlacement]:
    """Return the placement's layers, or raise if the model's quantization does not fit the settings."""
    placement = state_of(model).placement
    if placement and settings.precision == "float16":
        raise InputError(NO_FLOAT16_WITH_INTEGERS, ("precision",))
    if parts := [path for path, module in model.named_modules() if path and is_quantized(module)]:
        raise InputError(
            f"{parts[0]} was quantized by itself, and would be exported in float. "
            "Quantize the whole model, with targets."
        )
    if placement and placement["target"] != settings.target:
        raise InputError(
            f"the model was quantized for the {placement['target']} target, whose types and ranges differ from "
            f"{settings.target}'s. Quantize it again with target: {settings.target}."
        )
    return list(quantizers_of(model).placement["layers"].values()) if placement else []


def _packs_four_bits(entries: list[LayerPlacement], settings: ExportSettings) -> bool:
    return any(map(fits_four_bits, entries)) and settings.packs_four_bits


def _finish(exported: ir.Model, model: nn.Module, settings: ExportSettings, metadata: Mapping[str, Any]) -> None:
    """Pack the graph's weights, and write its metadata."""
    entries, target = _quantized_layers(model, settings), TARGETS[settings.target]
    if settings.packs or _packs_four_bits(entries, settings):
        PackWeights(sparse=settings.packs)(exported)
        if weight_bytes(exported) < _KEEPS_ITS_NAMES_ABOVE or is_quantized(model):
            ShortenNames()(exported)
    if is_quantized(model) and target.full_range:
        metadata = {**metadata, FULL_RANGE_KEY: True}
    if any(entry.get("group_size") for entry in entries) and not target.is_onnx_runtime:
        metadata = {**metadata, FLOAT_INPUTS_KEY: True}
    exported.metadata_props.update({key: json.dumps(value, separators=(",", ":")) for key, value in metadata.items()})
    if signature := signature_of(model):
        exported.metadata_props.update(signature.metadata)
        sink_constants(exported.graph)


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
    if settings.cache:
        with merged_padding(model) if settings.merge_padding else nullcontext():
            return _write_cached(model, example, path, settings, metadata)
    if settings.merge_padding:
        raise InputError("is only for Whisper's files with a KV cache. Remove it, or set cache.", ("merge_padding",))
    written = model if is_whole else exportable(model, example, settings)
    if isinstance(written, Network):
        metadata = {**metadata, "ends_after": written.names}
        log.warning(
            f"The file ends after {', '.join(written.names)}: torch can't export the code that follows, such as a "
            "detector's decoding and filtering of boxes. Apply that to the file's outputs."
        )
    try:
        graphs = [_build(written, example, settings, metadata, calibration)]
    except Unexportable as error:
        if any(settings.free_axes.values()) and _exports_at_fixed_sizes(written, example, settings):
            raise FreeAxisError(f"{error}\nIt does export at a fixed size. Remove export.free_axes.", []) from error
        raise
    check = partial(verify, model=written, example=example, settings=settings, assumptions=graphs[0].meta[ASSUMPTIONS])
    return _save_if_right(graphs, model, path, settings, check)


def _write_cached(
    model: nn.Module, example: Inputs, path: Path, settings: ExportSettings, metadata: Mapping[str, Any]
) -> list[Check]:
    """Export with a KV cache. If ONNX Runtime's fused attention fails the checks, use the model's own attention."""

    def check(content: Content) -> list[Check]:
        file = opened(content)
        return verify_cached(content, file, model, example) if isinstance(file, CachedFile) else [file]  # type: ignore[list-item]

    graphs = _build_cached(model, example, settings, metadata, may_fuse=True)
    if switch := rotary_switch(model):
        log.warning(
            f"This model changes its rotary frequencies after {switch:,} tokens, which makes its KV cache wrong. The "
            "file's metadata limits generation to that length. To go beyond it, run the whole text again with an "
            "empty cache."
        )
    if has_fused_attention(graphs[0]):
        with suppress(ExportMismatch):
            return _save_if_right(graphs, model, path, settings, check, keeps_rejected=False)
        log.info("ONNX Runtime's fused attention does not fit this model, so its own attention is exported.")
        graphs = _build_cached(model, example, settings, metadata, may_fuse=False)
    return _save_if_right(graphs, model, path, settings, check)


def _save_if_right(
    graphs: list[ir.Model],
    model: nn.Module,
    path: Path,
    settings: ExportSettings,
    check: Callable[[Content], list[Check]],
    keeps_rejected: bool = True,
) -> list[Check]:
    """Check the graphs, and save them at `path` only if they pass."""
    warnings = [each for graph in graphs if is_quantized(model) for each in large_weight_warnings(graph, model)]
    is_large = sum(map(weight_bytes, graphs)) > _LARGE_FILE
    with staged(path, graphs) as content:
        if is_large:  # Free the traced copy for the checks. It has reference cycles.
            collect_garbage()
        with quantizers_of(model).frozen() if is_quantized(model) else nullcontext():
            checks = check(content)
        if failed := [each for each in checks if not each.passed]:
            problem = f"this check failed: {failed[0].name}: {failed[0].detail}."
            if isinstance(failed[0], AxisCheck):
                raise FreeAxisError(problem, checks)
            rejected = path.with_suffix(".failed.onnx")
            if keeps_rejected:
                save(content, rejected)
            raise ExportMismatch(f"{problem} The file is in {rejected}.", checks)
        save(content, path)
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
