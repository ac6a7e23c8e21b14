"""Reporting the change in those outputs of a model that the metric does not cover."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import islice

import torch
from torch import Tensor

from compress.answers.evaluation import Evaluation
from compress.answers.values import ALLOWED_ERROR, Values
from compress.core.inputs import named_tensors
from compress.core.padding import masks_among, without_padding
from compress.exporting.runtime import OnnxModel

_BATCHES = 4
_KINDS_THAT_KNOW_THEIR_OUTPUTS = ("span", "boxes", "embedding")
"""The kinds for which other outputs are not reported.

Spans and boxes are read from several outputs, and an encoder's other outputs are other views of its embedding.
"""


def describe_other_outputs(evaluation: Evaluation, baseline: OnnxModel, file: OnnxModel) -> dict[str, str]:
    """Return a sentence about the uncovered output that changes most, or nothing if there is no such output.

    Its key is `findings` if the change is within `ALLOWED_ERROR`, and otherwise `hidden_damage`.
    """
    names, answer = file.output_names, evaluation.answer
    if len(names) < 2 or answer.kind in _KINDS_THAT_KNOW_THEIR_OUTPUTS:
        return {}
    if isinstance(answer, Values) and answer.reads_all_outputs and not (answer.context.output or evaluation.metric):
        return {}
    judged = answer.output_name(names)
    if not (errors := {name: error for name, error in _errors(evaluation, baseline, file).items() if name != judged}):
        return {}
    worst = max(errors, key=errors.__getitem__)
    text = (
        f"The verdict is about the output '{judged}' alone. Of the others, '{worst}' changes most: by "
        f"{100 * errors[worst]:.1f}% of its spread."
    )
    if errors[worst] <= ALLOWED_ERROR:
        return {"findings": text}
    return {"hidden_damage": f"{text} If you use it, check it on your data, or have it judged with answer.output."}


def _errors(evaluation: Evaluation, baseline: OnnxModel, file: OnnxModel) -> dict[str, float]:
    """Return each output's RMS change on the first batches, as a share of its standard deviation."""
    pairs: dict[str, list[Tensor]] = defaultdict(list)
    for examples in islice(evaluation.batches(), _BATCHES):
        inputs = examples.inputs
        masks = list(masks_among(named_tensors(inputs)).values()) if isinstance(inputs, Mapping) else []
        for name, old, new in zip(file.output_names, baseline.outputs(inputs), file.outputs(inputs), strict=False):
            if old.is_floating_point() and old.shape == new.shape and old.numel() > 1:
                pairs[name].append(torch.stack([without_padding(each, masks).flatten() for each in (old, new)]))
    errors = {}
    for name, parts in pairs.items():
        old, new = torch.cat(parts, 1)
        errors[name] = float((new - old).square().mean().sqrt() / old.std().clamp_min(1e-12))
    return errors
