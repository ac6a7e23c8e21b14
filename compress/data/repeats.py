"""Finding validation and test examples that repeat training examples, which makes a model look better than it is."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from compress.core.inputs import tensors_in
from compress.data.folders import ImageFiles
from compress.data.forcing import TeacherForced
from compress.data.sources import Request, Split, Streamed
from compress.data.speech import Recordings
from compress.data.text import Tokens

_NOTABLE_SHARE = 0.01
"""Repeats are reported from this share of a split on. Real data sets have a few by accident, and a smaller share can
move a metric by one point at most."""
_MOST_STREAMED = 2000
"""At most this many examples of each split are compared if the data set is streamed."""


def repeat_warnings(splits: Mapping[str, Split]) -> list[str]:
    seen, warnings = set(_identities(splits["train"])), []
    for name in ("validation", "test"):
        identities = _identities(splits[name])
        repeated = sum(identity in seen for identity in identities)
        if repeated and repeated >= _NOTABLE_SHARE * len(identities):
            warnings.append(
                f"{repeated:,} of {len(identities):,} {name} examples repeat training examples. A model that is "
                "trained or calibrated on those may do better there than on new data. Remove the duplicates."
            )
    return warnings


def _identities(split: Split) -> list[Hashable]:
    """Return a key for each example that is equal for duplicates. A group of examples gets a single key."""
    identities = _of_examples(split)
    if (groups := split.groups) is None or len(identities) < len(groups):
        return identities
    members: dict[int, set[Hashable]] = {}
    for group, identity in zip(groups.tolist(), identities, strict=True):
        members.setdefault(group, set()).add(identity)
    return list(map(frozenset, members.values()))


def _of_examples(split: Split) -> list[Hashable]:
    source, numbers = split.source, split.numbers
    if isinstance(source, TeacherForced):  # Its decoder inputs follow from the others, and take long to generate.
        source = source.encoder_inputs
    if isinstance(source, Recordings):
        return _of_files(source.paths, numbers)
    if isinstance(source, Tokens) and source.names:
        return [" ".join(source.names[number].split()) for number in numbers.tolist()]
    if isinstance(source, Streamed):
        numbers = numbers[:_MOST_STREAMED]
        if isinstance(files := source.dataset, ImageFiles):
            return _of_files(files.paths, numbers)
    identities: list[Hashable] = []
    requests = (Request(piece.numpy()) for piece in numbers.split(256))
    device = next((each.device for each in tensors_in(vars(source))), torch.device("cpu"))
    for pending in source.fetch(requests, device):
        inputs = pending.ready(device).inputs
        real = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
        tensors = [tensor.cpu() for tensor in tensors_in(inputs) if tensor.ndim]
        for row in range(len(tensors[0])):
            digest = hashlib.sha1()
            for tensor in (each for each in tensors if len(each) == len(tensors[0])):
                values = (
                    tensor[row][real[row].cpu() != 0]
                    if real is not None and tensor.shape == real.shape
                    else tensor[row]
                )
                digest.update(values.contiguous().view(-1).view(torch.uint8).numpy().data)
            identities.append(digest.digest())
    return identities


def _of_files(paths: Sequence[str | Path], numbers: Tensor) -> list[Hashable]:
    return [hashlib.sha1(Path(paths[number]).read_bytes()).digest() for number in numbers.tolist()]
