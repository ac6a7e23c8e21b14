"""Making the export of an imported model a drop-in replacement for the ONNX file that it came from."""

from collections.abc import Iterator

import onnx_ir as ir
import torch
from torch import Tensor, nn

from compress.config.exporting import ExportSettings
from compress.core.inputs import Inputs, cloned, resize_batch
from compress.core.probes import runs_on
from compress.core.signature import Port, Signature
from compress.errors import InputError
from compress.exporting.interface import FreeAxes

_STEPS = (1, 5, 32, 64)
"""A free axis grows by the first of these that the model takes. Networks that halve images need multiples."""


def require_own_axes(signature: Signature, settings: ExportSettings) -> None:
    for key in ("batch", "free_axes"):
        if getattr(settings, key) and getattr(settings, key) != signature.fixed_batch:
            raise InputError(
                "a model from an ONNX file keeps that file's fixed and free axes. Remove this key.", (key,)
            )


def axes_of(signature: Signature) -> FreeAxes:
    return {port.name: {axis: f"{port.name}_{axis}" for axis in port.free_axes} for port in signature.inputs}


def one_call(model: nn.Module, signature: Signature, example: Inputs) -> dict[str, Tensor]:
    """Return the inputs of one call of the file. No free axis has a size of 1, which torch would take for fixed."""
    tensors = signature.calls(signature.ordered(resize_batch(example, signature.fixed_batch or 2)))[0]
    plain, widened = {}, {}
    for port, tensor in zip(signature.inputs, tensors, strict=True):
        if not port.fits(tensor.shape):
            raise InputError(f"the file takes {port.describe()}, but the example has the shape {list(tensor.shape)}.")
        plain[port.name] = tensor if port.dtype.is_floating_point else tensor.to(port.dtype)
        repeats = [2 if axis in port.free_axes and size == 1 else 1 for axis, size in enumerate(tensor.shape)]
        widened[port.name] = plain[port.name].repeat(repeats)
    call: dict[str, Tensor] = cloned(widened if runs_on(model, widened) else plain)
    return call


def calls_at_other_sizes(model: nn.Module, signature: Signature, example: Inputs) -> Iterator[dict[str, Tensor]]:
    """Yield a larger call for each size that the free axes have. Axes of equal size grow together, as masks must."""
    call = one_call(model, signature, example)
    free = [(port.name, axis) for port in signature.inputs for axis in port.free_axes]
    for size in sorted({call[name].shape[axis] for name, axis in free}):
        for step in (*_STEPS, size):
            larger = dict(call)
            for name, axis in free:
                if call[name].shape[axis] == size:
                    larger[name] = larger[name].index_select(axis, torch.arange(size + step) % size)
            if runs_on(model, larger):
                yield larger
                break


def restore_signature(model: ir.Model, signature: Signature) -> None:
    """Give the model the original's input and output names, types and axes, and its description."""
    graph = model.graph
    for value in (each for node in graph.all_nodes() for each in node.outputs):
        if value.name in {port.name for port in (*signature.inputs, *signature.outputs)}:
            value.name = f"{value.name}/inner"
    for value, port in zip(graph.inputs, signature.inputs, strict=True):
        if value.dtype != _type_of(port):
            cast = ir.node("Cast", [None], {"to": value.dtype}, outputs=[ir.Value(name=f"{port.name}/float32")])
            value.replace_all_uses_with(cast.outputs[0])
            cast.replace_input_with(0, value)
            graph.insert_before(graph[0], cast)
        _describe(value, port)
    for index, port in enumerate(signature.outputs):
        value = graph.outputs[index]
        if value.dtype != _type_of(port) or value.producer() is None or value in graph.outputs[:index]:
            graph.append(cast := ir.node("Cast", [value], {"to": _type_of(port)}))
            graph.outputs[index] = value = cast.outputs[0]
        rank = len(value.shape or ())
        _describe(value, port if port.shape else port._replace(shape=[None] * rank))
    for key, content in signature.header.items():
        setattr(model, key, content)


def _type_of(port: Port) -> ir.DataType:
    return ir.DataType.from_numpy(torch.empty(0, dtype=port.dtype).numpy().dtype)


def _describe(value: ir.Value, port: Port) -> None:
    value.name, value.type, value.shape = port.name, ir.TensorType(_type_of(port)), ir.Shape(port.shape)
