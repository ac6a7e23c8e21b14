"""Checking that the baseline file matches the user's model, since a search measures everything against it."""

import copy
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from compress.core.answer import Answer, Reading
from compress.core.files import write_file
from compress.core.inputs import Inputs, batch_size, call, cloned, moved, take, tensors_in
from compress.core.modules import device_of, preserve_state, relative_error, tolerance_for
from compress.core.signature import signature_of
from compress.data.batches import Batches
from compress.data.ports import fixed_length
from compress.data.sources import Split
from compress.errors import CheckError
from compress.exporting.cached_files import open_file
from compress.exporting.comparison import FLOAT16_TOLERANCE
from compress.exporting.verification import Check
from compress.importing.importer import original_file
from compress.tasks.task import Task

_CHECKED_EXAMPLES = 8


def copy_original(model: nn.Module, path: Path, task: Task) -> list[Check]:
    """Copy the user's own ONNX file to `path` as the baseline, and return its check.

    The result is empty if the model is not an unchanged ONNX file.
    """
    if (file := original_file(model)) is None:
        return []
    write_file(path, file.content())
    return [check_baseline(path, model, task)]


def check_baseline(file: Path, original: nn.Module, task: Task) -> Check:
    """Check that the file's outputs match the original model's, and raise if they don't.

    The file gets inputs as the toolkit prepares them, and the original gets them as its user would.
    """
    exported, worst, limit = open_file(file), 0.0, 0.0
    has_float16 = (signature := signature_of(original)) is not None and signature.has_float16
    original = task.measured_part(original)  # type: ignore[assignment]
    for ours, theirs in _inputs_of_both(task):
        found, wanted = _real_parts(task.answer, call(exported, ours), ours), []
        for inputs in theirs:
            with preserve_state(original), torch.no_grad():
                outputs = call(original, cloned(moved(inputs, device_of(original))))
            limit = max(limit, tolerance_for(tensors_in(outputs)), FLOAT16_TOLERANCE if has_float16 else 0)
            wanted.append(_real_parts(task.answer, outputs, inputs))
        joined = [torch.cat(parts) for parts in zip(*wanted, strict=True)]
        worst = max(worst, relative_error(found, joined))
    detail = f"error {worst:.1e} of the largest output, limit {limit:.1e}"
    if not worst <= limit:
        raise CheckError(
            f"the float file does not give the answers of your model ({detail}), so no figure could be trusted. The "
            "usual causes are a model whose answer depends on the rest of its batch or on padding, and settings under "
            f"model.args or data that change it. The file is {file}."
        )
    return Check("the file gives the original model's answers", True, detail)


def _inputs_of_both(task: Task) -> Iterator[tuple[Inputs, list[Inputs]]]:
    """Yield a batch as the toolkit makes it, with the same examples as the user would give them."""
    source = task.data.splits["train"].source if hasattr(task, "data") else None
    if isinstance(source, Batches) and source.is_prepared:
        whole, first = copy.copy(task.data), 0
        whole.splits = {"all": Split(source, torch.arange(len(source)))}
        for given in source.first_batches:
            count = min(batch_size(given), 4 * _CHECKED_EXAMPLES)
            ours = next(whole.load("all", [(torch.arange(first, first + count), None)], task.seed))[0]
            yield moved(ours, "cpu"), [take(given, 0, count)]
            first += batch_size(given)
        return
    ours = moved(task.example(min(_CHECKED_EXAMPLES, 2 * task.answer.evaluation_batch)), "cpu")
    is_one_text = source is not None and task.data.tokenizer is not None and not task.context.decoding
    if not is_one_text or (task.data.signature and fixed_length(task.data.signature)):
        yield ours, [ours]
        return
    # A text by itself has no padding, so it shows whether the toolkit pads as the model expects.
    lengths = ours["attention_mask"].sum(1).tolist()
    yield (
        ours,
        [{name: each[row : row + 1, :length] for name, each in ours.items()} for row, length in enumerate(lengths)],
    )


def _real_parts(answer: Answer, outputs: object, inputs: Inputs) -> list[Tensor]:
    """Return the answer's values without those of padding, flattened."""
    reading: Reading = answer.read(outputs, moved(inputs, tensors_in(outputs)[0].device))
    if answer.context.gives_probabilities:  # Their logits would magnify the rounding near 0 and 1.
        values = answer.select(outputs).float()
        reading = Reading((values,), answer.mask_for(values, moved(inputs, values.device)))
    parts = []
    for part in reading.parts:
        is_padded = reading.mask is not None and part.shape[:2] == reading.mask.shape
        values = (part[reading.mask] if is_padded else part).flatten().cpu()
        parts.append(values[~(values < -1e20)].nan_to_num())  # such values only mask out a choice
    return parts
