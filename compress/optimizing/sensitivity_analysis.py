"""Sensitivity analysis: the validation metric against each layer's or group's sparsity, without retraining."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from compress.core.files import write_csv, write_file
from compress.core.ownership import claim_numbered
from compress.optimizing.probing import Prober
from compress.pipeline.experiment import Experiment
from compress.reporting import plots
from compress.reporting.tables import table

log = logging.getLogger(__name__)


def sensitivity_curves(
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


def write_sensitivity(
    folder: Path, curves: dict[str, list[float]], sparsities: Sequence[float], pattern: str, metric: str
) -> str:
    """Write sensitivity.csv and sensitivity.png, and return the table with a line that names them."""
    rows = [[name, *point] for name, values in curves.items() for point in zip(sparsities, values, strict=True)]
    csv_file, plot_file = claim_numbered(folder, "sensitivity", ".csv", ".png")
    write_csv(csv_file, ["layer", "sparsity", metric], rows)
    lines = {_shortened(name): (sparsities, values) for name, values in curves.items()}
    figure = plots.line_plot(lines, f"{pattern} sparsity", f"validation {metric}", large=True)
    write_file(plot_file, plots.render(figure, "png"))
    header = [f"validation {metric}", *(f"{100 * sparsity:g}%" for sparsity in sparsities)]
    shown = table(header, [[name, *values] for name, (_, values) in lines.items()])
    return f"{shown}\nWrote {csv_file} and {plot_file}"


def _shortened(name: str) -> str:
    first, *coupled = name.split(" + ")
    return f"{first} and {len(coupled)} coupled" if coupled else first
