"""From a torch model to a tidy ONNX graph."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from compress.core.inputs import resize_batch
from compress.core.modules import copy_model, predict
from compress.core.state import is_quantized
from compress.errors import CompressError, InputError, first_line
from compress.exporting.qdq import use_onnx_operators
from compress.graph.rewritten import Rewritten


def to_onnx(model: nn.Module, example: Tensor, opset: int, batch: int | None) -> onnx.ModelProto:
    # A batch of one would be taken for a constant.
    example = resize_batch(example, batch or 2)
    try:
        names = [f"output_{index}" if index else "output" for index in range(len(predict(model, example)))]
    except RuntimeError as error:
        problem = f"the model can't take a batch of shape {list(example.shape)} ({first_line(error)})"
        raise InputError(f"{problem}. If its code fixes the batch size, give that as the export's `batch`.") from error
    if is_quantized(model):
        model = copy_model(model)
        use_onnx_operators(model)
    if rewritten := Rewritten.of(model):
        rewritten.prepare()
    try:
        with _quiet():
            program = torch.onnx.export(
                model,
                (example,),
                input_names=["input"],
                output_names=names,
                dynamic_shapes=None if batch else ({0: "batch"},),
                opset_version=opset,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        if "user-specified ranges" in cause:
            cause = "its code fixes the batch size. Use x.size(0) there, or give the export a `batch`."
        raise CompressError(f"torch cannot export {type(model).__name__} to ONNX: {cause}") from error
    assert program is not None
    proto = program.model_proto
    _restore_global_pools(proto.graph)
    _strip(proto)
    return proto


def require_exportable(model: nn.Module, example: Tensor) -> None:
    """The exporter's first step alone, which is the one that fails on a model's code."""
    if rewritten := Rewritten.of(model):
        rewritten.prepare()
    try:
        with _quiet():
            torch.export.export(model, (example,))
    except Exception as error:  # it has many errors, with no common base
        fix = "Replace branches on a tensor's values with torch.where or torch.cond."
        raise InputError(
            f"torch.export fails on this model, so no ONNX file could be written: {first_line(error)[:200]} {fix}"
        ) from None


@contextmanager
def _quiet() -> Iterator[None]:
    earlier = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(earlier)


def _restore_global_pools(graph: onnx.GraphProto) -> None:
    """The exporter writes them as ReduceMean, which has no integer kernel."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in (*graph.value_info, *graph.input)}
    for node in graph.node:
        if node.op_type == "ReduceMean" and node.input[-1] in constants and (rank := ranks.get(node.input[0], 0)) > 2:
            axes = sorted(numpy_helper.to_array(constants[node.input[-1]]).ravel() % rank)
            if axes == list(range(2, rank)) and all(option.i for option in node.attribute if option.name == "keepdims"):
                node.op_type = "GlobalAveragePool"
                del node.input[1:], node.attribute[:]


def _strip(model: onnx.ModelProto) -> None:
    """Drop the exporter's notes, which hold paths of this machine and outweigh a small model's weights."""
    graph = model.graph
    del graph.value_info[:]
    for item in (model, graph, *graph.node, *graph.initializer, *graph.input, *graph.output):
        del item.metadata_props[:]  # type: ignore[attr-defined]
    if not any(option.HasField("g") for node in graph.node for option in node.attribute):
        used = {name for node in graph.node for name in node.input} | {value.name for value in graph.output}
        for tensor in [tensor for tensor in graph.initializer if tensor.name not in used]:
            graph.initializer.remove(tensor)
    opset = next(entry.version for entry in model.opset_import if entry.domain == "")
    for node in graph.node:
        if not node.domain:
            defaults = onnx.defs.get_schema(node.op_type, opset).attributes
            for option in list(node.attribute):
                default = defaults[option.name].default_value
                if default.name and onnx.helper.get_attribute_value(default) == onnx.helper.get_attribute_value(option):
                    node.attribute.remove(option)
    model.producer_name, model.producer_version = "nncompress", ""
    model.ir_version = onnx.helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
