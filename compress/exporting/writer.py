"""From a torch model to a tidy ONNX graph."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import onnx_ir as ir
import torch
from torch import Tensor, nn

from compress.core.inputs import resize_batch
from compress.core.modules import copy_model, predict
from compress.core.state import is_quantized
from compress.errors import CompressError, InputError, first_line
from compress.exporting.qdq import use_onnx_operators
from compress.exporting.rewrites import TIDY
from compress.graph.rewritten import Rewritten


def to_onnx(model: nn.Module, example: Tensor, opset: int, batch: int | None) -> ir.Model:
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
    return TIDY(program.model).model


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
