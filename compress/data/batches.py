"""Batches that were passed in Python, as a source of examples. Each row keeps the padding that it came with."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from compress.core.answer import NO_TARGET
from compress.core.inputs import Inputs, batch_size, moved, named_inputs, tensors_in, with_tensors
from compress.core.modules import device_of
from compress.core.padding import masks_among, sequences_among
from compress.core.plans import Numbers, PendingBatch
from compress.core.probes import runs_on
from compress.core.samples import Batch, Samples
from compress.core.signature import signature_of
from compress.data.sources import Request, groups_of
from compress.errors import InputError

_CHECKED_BATCHES = 3


class Batches:
    """A source of examples made from batches that the user passed in Python.

    Rows of different lengths get more padding only when they share a training or calibration batch. It goes on the side
    that the user padded, and uses the model's padding token. Evaluation batches hold rows of equal length, exactly as
    they came.
    """

    repeats_exactly = True

    def __init__(self, given: Iterable[Any], model: nn.Module | None) -> None:
        batches = [_with_targets(batch) for batch in Samples(nn.Identity(), data=lambda: given).batches()]
        if signature := signature_of(model):
            batches = [Batch(signature.as_examples(batch.inputs), batch.targets) for batch in batches]
        self.is_labelled = batches[0].targets is not None
        if any((batch.targets is not None) != self.is_labelled for batch in batches):
            raise InputError("some batches have targets and others have none. Give them to all, or to none.")
        self.first_batches = [batch.inputs for batch in batches[:_CHECKED_BATCHES]]
        """The inputs of the first few batches as the user gave them. They are used to check the baseline."""
        self.is_prepared = model is not None and runs_on(model, moved(batches[0].inputs, device_of(model)))
        """Whether the model runs on the batches as they are. If so, even uint8 images must not be normalized."""
        named = [named_inputs(model or nn.Identity(), batch.inputs) for batch in batches]
        sizes = [batch_size(batch.inputs) for batch in batches]
        self._shared = {name: tensor for name, tensor in named[0].items() if tensor.shape[:1] != (sizes[0],)}
        self._sequences = sequences_among(named[0])
        self._pads_left = any(not real[:, 0].all() for each in named for real in masks_among(each).values())
        self.lengths = self._lengths(named, sizes)
        fills = _padding_values(named, model)
        self.fields = {name: self._joined(name, [each[name] for each in named], fills) for name in named[0]}
        targets = [
            batch.targets if self.is_labelled else torch.zeros(size).long()
            for batch, size in zip(batches, sizes, strict=True)
        ]
        self._has_token_targets = self.lengths is not None and all(
            target.ndim == 2 and target.shape[1] == each[self._sequences[0]].shape[1]
            for target, each in zip(targets, named, strict=True)
        )
        self.targets = self._padded(targets, NO_TARGET) if self._has_token_targets else _stacked(targets, "targets")
        self.groups = _groups(self.fields)

    def _lengths(self, named: list[dict[str, Tensor]], sizes: list[int]) -> Tensor | None:
        """Return each row's length, padding included, or None if all are equally long."""
        widths = [{each[name].shape[1] for name in self._sequences} for each in named]
        if all(each == widths[0] for each in widths):
            return None
        if not masks_among(named[0]) or any(len(each) > 1 for each in widths):
            raise InputError("the inputs differ in shape. Give them one size or, for tokens, an attention_mask.")
        return torch.tensor([each.pop() for each in widths]).repeat_interleave(torch.tensor(sizes))

    def _joined(self, name: str, tensors: list[Tensor], fills: Mapping[str, int]) -> Tensor:
        if name in self._shared:
            return tensors[0]
        is_padded = self.lengths is not None and name in self._sequences
        return self._padded(tensors, fills.get(name, 0)) if is_padded else _stacked(tensors, "inputs")

    def _padded(self, tensors: list[Tensor], fill: int) -> Tensor:
        longest, rows = max(tensor.shape[1] for tensor in tensors), []
        for tensor in tensors:
            missing = longest - tensor.shape[1]
            sides = (missing, 0) if self._pads_left else (0, missing)
            rows.append(F.pad(tensor, (0, 0) * (tensor.ndim - 2) + sides, value=fill))
        return _stacked(rows, "inputs")

    def __len__(self) -> int:
        return len(self.targets)

    def fetch(self, requests: Iterable[Request], device: torch.device) -> Iterator[PendingBatch]:
        self.fields, self.targets = moved((self.fields, self.targets), device)
        for request in requests:
            numbers = {"examples": request.numbers}
            if self.lengths is not None:
                longest, length = int(self.lengths.max()), int(self.lengths[request.numbers].max())
                numbers["places"] = np.arange(longest - length, longest) if self._pads_left else np.arange(length)
            yield PendingBatch.of().then(self._gather, **numbers)

    def _gather(self, numbers: Numbers, _: Batch) -> Batch:
        def rows(tensor: Tensor, is_sequence: bool) -> Tensor:
            chosen = tensor.index_select(0, numbers["examples"])
            return chosen.index_select(1, numbers["places"]) if is_sequence and "places" in numbers else chosen

        fields = (
            each if name in self._shared else rows(each, name in self._sequences) for name, each in self.fields.items()
        )
        return Batch(with_tensors(self.first_batches[0], fields), rows(self.targets, self._has_token_targets))


def _with_targets(batch: Batch) -> Batch:
    """Move any labels out of the inputs, where transformers' batches keep them, and make the targets one tensor."""
    inputs: Inputs = batch.inputs
    targets = batch.targets
    if isinstance(inputs, Mapping):
        inputs = dict(inputs)
        own = [inputs.pop(key) for key in ("labels", "label", "start_positions", "end_positions") if key in inputs]
        if targets is None and own:
            targets = own[0] if len(own) == 1 else own
    if isinstance(targets, list | tuple) and tensors_in(targets) and targets[0].ndim:
        targets = torch.stack(list(targets), 1)
    return Batch(inputs, None if targets is None else torch.as_tensor(targets))


def _stacked(tensors: list[Tensor], what: str) -> Tensor:
    if len({tensor.shape[1:] for tensor in tensors}) > 1:
        raise InputError(f"the {what} differ in shape. Give them one size or, for tokens, an attention_mask.")
    return torch.cat(tensors).detach()


def _padding_values(named: list[dict[str, Tensor]], model: nn.Module | None) -> dict[str, int]:
    """Return each input's padding value, read from the user's padded positions or the model's `pad_token_id`."""
    token = getattr(getattr(model, "config", None), "pad_token_id", None)
    values = {"input_ids": token} if isinstance(token, int) else {}
    for name, real in masks_among(named[0]).items():
        values[name] = int(bool((named[0][name] == 0)[real].any()))
    for each in named:
        for real in masks_among(each).values():
            for name, tensor in each.items():
                if tensor.shape == real.shape and not real.all():
                    values.setdefault(name, int(tensor[~real][0]))
    return values


def _groups(fields: Mapping[str, Tensor]) -> Tensor | None:
    """Group text pairs by their first text if it repeats, as a reranker's query does. Otherwise return None."""
    if not fields.keys() >= {"input_ids", "token_type_ids"} or not fields["token_type_ids"].any():
        return None
    is_first = (fields["token_type_ids"] == 0) & (fields.get("attention_mask", torch.ones(())) != 0)
    groups = groups_of([tuple(row[flags].tolist()) for row, flags in zip(fields["input_ids"], is_first, strict=True)])
    return groups if groups is not None and groups.max() >= 2 else None  # each of three splits needs a query
