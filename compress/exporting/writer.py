"""Converting a torch model to a simplified ONNX graph."""

import io
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from compress.config.exporting import ExportSettings
from compress.config.targets import TARGETS
from compress.core.inputs import Inputs, call, cloned, named_inputs, resize_batch, shapes_of, tensors_in, with_tensors
from compress.core.modules import copy_model, predict, preserve_state
from compress.core.padding import sequences_among, with_other_length
from compress.core.probes import takes_other_lengths
from compress.core.signature import signature_of
from compress.core.state import is_quantized
from compress.errors import InputError, first_line
from compress.exporting.assumptions import Assumptions
from compress.exporting.errors import Unexportable
from compress.exporting.interface import FreeAxes, free_axes, output_names
from compress.exporting.original_nodes import forget_stand_in_sizes, write_back
from compress.exporting.qdq import use_onnx_operators
from compress.exporting.replacing import axes_of, one_call, require_own_axes, restore_signature
from compress.exporting.rewrites import tidy
from compress.exporting.simplifying import simplify
from compress.graph.attention import encoders_spelled_out
from compress.graph.network import Network, network_of
from compress.graph.rewritten import Rewritten
from compress.graph.stand_ins import LenWatcher, free_lengths
from compress.quantization.quantized import without_rounding

ASSUMPTIONS = "assumptions"


class _Flat(nn.Module):
    """The model as a function from tensors to tensors, which is all that a file can be."""

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        super().__init__()
        self.run, self.as_example = partial(call, model), partial(with_tensors, example)
        parts = _plainly_named(model)
        self.model = model if parts == [model] else nn.ModuleList(parts)
        self.eval()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensors_in(self.run(self.as_example(tensors))))


def _plainly_named(module: nn.Module) -> list[nn.Module]:
    """Return the largest submodules whose inner names are plain. torch writes names into code without escaping them."""
    if all(re.fullmatch(r"[\w.]*", path) for path, _ in module.named_modules()):
        return [module]
    return [part for child in module.children() for part in _plainly_named(child)]


def to_onnx(model: nn.Module, example: Inputs, opset: int, settings: ExportSettings) -> ir.Model:
    """Export a model that `exportable` returned. The result's `meta` has torch's assumptions about the free axes."""
    whole, batch = whole_model(model), example
    with without_rounding(whole):
        if signature := signature_of(whole):
            require_own_axes(signature, settings)
            example = one_call(whole, signature, example)
        else:
            batch = example = _traced_example(whole, example, settings)
        outputs = _outputs_on(model, example)
        axes = axes_of(signature) if signature else free_axes(whole, example, settings)
    if is_quantized(whole):
        model = copy_model(model, shares_weights=True)
        use_onnx_operators(whole_model(model), batch)
    program = trace(model, example, axes, output_names(outputs, axes), opset, whole)
    _label_axes(program.model.graph, axes)
    tidied = tidy(program.model, TARGETS[settings.target], is_quantized(whole))
    if signature:
        write_back(tidied)
        restore_signature(tidied, signature)
    assert program.exported_program is not None
    tidied.meta[ASSUMPTIONS] = Assumptions.of(program.exported_program, axes)
    return tidied


def _outputs_on(model: nn.Module, example: Inputs) -> Any:
    try:
        with preserve_state(model), torch.no_grad(), LenWatcher():
            return call(model, cloned(example))
    except RuntimeError as error:
        problem = f"the model can't take a batch of shape {shapes_of(example)} ({first_line(error)})"
        raise InputError(f"{problem}. If its code fixes the batch size, give that as the export's `batch`.") from error


def trace(
    model: nn.Module, example: Inputs, axes: FreeAxes, outputs: list[str], opset: int, whole: nn.Module
) -> torch.onnx.ONNXProgram:
    """Run torch's exporter, and simplify its graph. `whole` is the user's model, of which `model` may be a wrapper."""
    try:
        with _tracing(model):
            flat, tensors, shapes = _arguments(model, example, axes)
            names: dict[str, Any] = {"input_names": list(axes), "output_names": outputs}
            program = torch.onnx.export(
                flat, tensors, dynamic_shapes=shapes, opset_version=opset, optimize=False, verbose=False, **names
            )
            assert program is not None
            forget_stand_in_sizes(program.model)
            # torch would go on to fuse rotary embeddings into an operator that fails on a batch.
            simplify(program.model)
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise Unexportable(f"torch cannot export {type(whole).__name__} to ONNX: {cause}{_advice(whole)}") from error
    return program


def _advice(model: nn.Module) -> str:
    """Return a sentence of advice for the kinds of model whose export is known to depend on a setting."""
    if any(type(module).__name__.endswith("Experts") for module in model.modules()):
        return (
            "\nA mixture of experts exports only if every token goes through the same operators. Load the model with "
            'experts_implementation="batched_mm", or call model.set_experts_implementation("batched_mm").'
        )
    return ""


def _traced_example(model: nn.Module, example: Inputs, settings: ExportSettings) -> Inputs:
    """Return a copy of the example to trace with, avoiding sizes of 1, which torch would take for constants.

    It is cloned because no two inputs may be the same tensor object.
    """
    example = cloned(resize_batch(example, settings.batch or 2))
    named = named_inputs(model, example)
    is_short = any(named[name].shape[1] == 1 for name in sequences_among(named))
    return with_other_length(model, example) if is_short and takes_other_lengths(model, example) else example


def _arguments(model: nn.Module, example: Inputs, axes: FreeAxes) -> tuple[nn.Module, tuple[Tensor, ...], Any]:
    if rewritten := Rewritten.of(whole_model(model)):
        rewritten.prepare()
    shapes = tuple(dict.fromkeys(labels, torch.export.Dim.AUTO) for labels in axes.values())
    return _Flat(model, example), tuple(tensors_in(example)), (shapes,) if any(shapes) else None


def _label_axes(graph: ir.Graph, axes: FreeAxes) -> None:
    labels: dict[str, str] = {}
    for value in graph.inputs:
        for axis, label in axes[str(value.name)].items():
            labels.setdefault(str((value.shape or ())[axis]), label)
    for value in (*graph.inputs, *graph.outputs):
        value.shape = ir.Shape(
            [int(str(size)) if str(size).isdigit() else labels.get(str(size)) for size in value.shape or ()]
        )


def whole_model(model: nn.Module) -> nn.Module:
    return model.model if isinstance(model, Network) else model


def exportable(model: nn.Module, example: Inputs, settings: ExportSettings) -> nn.Module:
    """Return the model or, if torch can't export the code that follows its layers, the network before that code."""
    network = None if signature_of(model) else network_of(model, example)
    return network if network and _export_failure(model, example, settings) else model


def require_exportable(model: nn.Module, example: Inputs, settings: ExportSettings) -> None:
    if (failure := _export_failure(model, example, settings, sizes_matter=False)) and not network_of(model, example):
        fix = _advice(model) or "Replace branches on a tensor's values with torch.where or torch.cond."
        raise InputError(f"torch.export fails on this model, so no ONNX file could be written: {failure[:200]} {fix}")


def _export_failure(
    model: nn.Module, example: Inputs, settings: ExportSettings, sizes_matter: bool = True
) -> str | None:
    """Return why `torch.export` fails on the model, or None. With `sizes_matter`, a fixed batch size fails too.

    Only this first step of the exporter is run, since it is the one that fails on a model's code.
    """
    model = copy_model(model, shares_weights=True)  # A model that stores its results would keep torch's fake tensors.
    example = _traced_example(model, example, settings)
    flat, tensors, shapes = _arguments(model, example, free_axes(model, example, settings))
    try:
        with LenWatcher():
            predict(model, example)
        with _tracing(model):
            program = torch.export.export(flat, tensors, dynamic_shapes=shapes)
    except Exception as error:  # it has many errors, with no common base
        return first_line(error)
    first = program.graph.find_nodes(op="placeholder")[-len(tensors)].meta["val"]
    return (
        "its code fixes the batch size"
        if sizes_matter and not settings.batch and str(first.shape[0]).isdigit()
        else None
    )


@contextmanager
def _tracing(model: nn.Module) -> Iterator[None]:
    with _quiet(), free_lengths(), encoders_spelled_out(model):
        yield


@contextmanager
def _quiet() -> Iterator[None]:
    earlier = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(earlier)
