"""The validation metric against sparsity, for one layer or channel group at a time, without retraining."""

import logging
from collections.abc import Sequence
from typing import Any

from torch import nn

from compress.optimizing.probing import Prober
from compress.pipeline.experiment import Experiment

log = logging.getLogger(__name__)


def sensitivity(
    experiment: Experiment, model: nn.Module, sparsities: Sequence[float], **keys: Any
) -> dict[str, list[float]]:
    prober, metric = Prober(experiment, model, **keys), experiment.task.metric
    intact, curves = experiment.evaluate(model, "validation")[metric], {}
    for number, part in enumerate(prober.parts, 1):
        log.info(f"Measuring {number} of {len(prober.parts)}: {part.name}")
        values = []
        for sparsity in sparsities:
            with prober.pruned(part, sparsity):
                values.append(experiment.evaluate(prober.model, "validation")[metric] if sparsity else intact)
        curves[part.name] = values
    return curves
