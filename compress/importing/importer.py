"""The pipeline that turns an ONNX file into a torch module."""

import copy
import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from compress.core.devices import seeded
from compress.core.inputs import checksum
from compress.core.modules import predict, relative_error
from compress.core.probes import runs_on
from compress.core.signature import Signature
from compress.errors import InputError
from compress.exporting.runtime import OnnxModel
from compress.importing.batching import CALLS, free_batch
from compress.importing.blocks import with_blocks
from compress.importing.fusing import fuse
from compress.importing.module import ImportedModel, Origin, paths_of
from compress.importing.normalizing import normalize
from compress.importing.program import Step
from compress.importing.reading import OnnxFile
from compress.importing.translating import NodeSorter, Translator

log = logging.getLogger(__name__)
_TRIED_SIZES = (64, 224, 512)
"""A file does not say which sizes its free axes take, so these are tried in turn."""
_CLEARLY_DIFFERENT, _CLEARLY_DIFFERENT_IN_FLOAT16 = 0.01, 0.05
"""The error, relative to the largest output, above which the import warns of a mismatch.

On random inputs, rounding alone caused errors of up to 0.003 in real float32 files.
"""


def import_onnx(path: Path) -> ImportedModel:
    file = OnnxFile(path)
    signature, graph = file.signature, file.compressible()
    normalize(graph)
    fuse(graph, signature.has_float16, kept=set(NodeSorter(graph.graph).post_processing()))
    translator = Translator(graph)
    outputs, inputs = translator.translate(), [str(value.name) for value in graph.graph.inputs]

    def module_of(steps: list[Step], takes_batches: bool) -> ImportedModel:
        model = ImportedModel(signature, steps, inputs, outputs, takes_batches)
        _fill(model, dict(paths_of(steps)), translator.tensors)
        return model.eval()

    steps, takes_batches = translator.steps, signature.is_batch_first
    if signature.fixed_batch:
        freed = copy.deepcopy(steps)
        trial = module_of(freed, False)
        calls = next((each for each in _made_up_calls(signature, CALLS) if runs_on(trial, tuple(each[0]))), None)
        takes_batches = calls is not None and free_batch(trial.net, freed, inputs, outputs, calls)
        steps = freed if takes_batches else steps
    model = module_of(with_blocks(steps, outputs), takes_batches)
    _compare_with_file(model, file)
    model.origin = Origin(path.absolute(), path.stat().st_mtime_ns, checksum(model.state_dict().values()))
    return model


def original_file(model: nn.Module) -> OnnxFile | None:
    """Return the file that a model was imported from, unless either of the two has changed since."""
    origin = model.origin if isinstance(model, ImportedModel) else None
    if origin is None or not origin.path.is_file() or origin.path.stat().st_mtime_ns != origin.modified:
        return None
    return OnnxFile(origin.path) if checksum(model.state_dict().values()) == origin.weights else None


def _fill(model: ImportedModel, paths: dict[str, str], tensors: dict[str, NDArray[Any]]) -> None:
    state = model.state_dict()
    for name, array in tensors.items():
        owner, dot, role = name.partition(".")
        np.copyto(state[paths[owner] + dot + role].numpy(), array)


def _made_up_calls(signature: Signature, count: int = 1) -> Iterator[list[list[Tensor]]]:
    """Yield random inputs for `count` calls, once for each of `_TRIED_SIZES`. Integer inputs are 0 or 1."""
    generator = seeded("made-up inputs")

    def made_up(shape: list[int], dtype: torch.dtype, is_mask: bool) -> Tensor:
        if dtype.is_floating_point:
            return torch.rand(shape, generator=generator).half().float()
        return torch.randint(int(is_mask or not shape), 2, shape, generator=generator).to(dtype)

    for size in _TRIED_SIZES:
        shapes = [[each if isinstance(each, int) else size for each in port.shape] for port in signature.inputs]
        if signature.is_batch_first and not signature.fixed_batch:
            shapes = [[1, *shape[1:]] if shape else shape for shape in shapes]
        ports = list(zip(signature.inputs, shapes, strict=True))
        yield [[made_up(shape, port.dtype, "mask" in port.name) for port, shape in ports] for _ in range(count)]


def made_up_inputs(model: ImportedModel) -> tuple[Tensor, ...] | None:
    """Return random inputs that the model accepts, or None if none of the tried sizes works."""
    return next((tuple(call) for [call] in _made_up_calls(model.signature) if runs_on(model, tuple(call))), None)


def _compare_with_file(model: ImportedModel, file: OnnxFile) -> None:
    """Warn if the module differs from the file on random inputs. It is not an error, as those may hit a tie."""
    inputs, expected = made_up_inputs(model), None
    with suppress(InputError):  # ONNX Runtime lacks kernels for some types and for the newest opset.
        expected = inputs and OnnxModel(file.content(), as_is=True).outputs(inputs)
    if not (inputs and expected):
        log.info(f"{file.path} does not run on random inputs, so its import can only be checked on real data.")
        return
    limit = _CLEARLY_DIFFERENT_IN_FLOAT16 if file.signature.has_float16 else _CLEARLY_DIFFERENT
    found = [each.nan_to_num() for each in predict(model, inputs)]
    if (error := relative_error(found, [each.nan_to_num() for each in expected])) > limit:
        log.warning(
            f"On random inputs, the imported model differs from {file.path} by {error:.2g} of the largest output. "
            "Compare the two on your own data before you rely on the result."
        )
