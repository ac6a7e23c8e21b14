"""Measuring models and files against the float file, on the validation split."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from compress.answers.evaluation import Drop
from compress.core.bundle import bundle_bytes
from compress.core.inputs import moved
from compress.exporting.cached_files import open_file
from compress.exporting.exporter import deployable, write_checked
from compress.exporting.latency import latencies_ms
from compress.graph.costs import total_costs
from compress.pipeline.baseline_check import check_baseline, copy_original
from compress.pipeline.experiment import Experiment
from compress.pipeline.latency import latency_inputs
from compress.quantization.quantized import without_rounding

_SECONDS_TO_TIME_A_FILE = 0.75
_CLEARLY_LOST = 3
"""Screening stops early once the drop on a part of the data exceeds this multiple of the bound."""


class Judge:
    """Exports candidates, and measures their drop and latency."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.example = experiment, moved(experiment.task.example(8), "cpu")
        self.seconds_an_input = 0.0
        """The time that the float file takes for one validation example, with all threads."""
        self._exports_whole = False

    def export(
        self, model: nn.Module, path: Path, is_baseline: bool = False, merges_padding: bool = False
    ) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Write a checked file. Return its figures, apart from the latency, and its checks."""
        settings, task = self.experiment.export_settings, self.experiment.task
        settings = settings.model_copy(update={"merge_padding": True}) if merges_padding else settings
        settings, model = settings.for_baseline() if is_baseline else settings, deployable(model, self.example)
        checks = (is_baseline and copy_original(model, path, task)) or write_checked(
            model, self.example, path, settings, task.metadata(), self._exports_whole, task.calibration_inputs()
        )
        with without_rounding(model):
            macs = total_costs(model, self.example)["macs"]
        return {"bytes": bundle_bytes(path), "macs": macs}, [asdict(check) for check in checks]

    def check_float_file(self, path: Path, baseline: nn.Module, was_trained_here: bool) -> dict[str, Any]:
        """Check that the file's outputs match the user's own model. Return the check, or raise if it fails."""
        load_original = None if was_trained_here else self.experiment.initial.original
        return asdict(check_baseline(path, load_original() if load_original else baseline, self.experiment.task))

    def adopt_float_file(self, path: Path, was_trained_here: bool) -> Drop:
        """Make this file's outputs the reference for all later drops, and return its own drop."""
        experiment, task, file = self.experiment, self.experiment.task, open_file(path)
        started, self._evaluation = time.monotonic(), task.comparison(file, "validation")
        rows, self._exports_whole = self._evaluation.baseline, not file.metadata("ends_after")
        self.seconds_an_input = (time.monotonic() - started) / task.size_of("validation")
        consequence = " Files are judged against the baseline's answers instead."
        if not was_trained_here and experiment.warn_of_misfit(self._evaluation, rows, consequence):
            experiment.leave_targets_aside()
            return self.adopt_float_file(path, was_trained_here)
        file.unload()  # Its outputs are cached, so it is loaded again only if they are too large to keep.
        return self._evaluation.compare(rows, rows)

    def screen(self, model: nn.Module, bound: float) -> Drop:
        """Return a torch model's drop. Evaluation stops early if the drop is clearly above the bound."""

        def is_lost(drop: Drop) -> bool:
            return drop.low is not None and (
                drop.low > bound or min(drop.points, drop.suspected) > _CLEARLY_LOST * bound
            )

        return self._evaluation.drop_of(model, is_lost)

    def glance_at(self, model: nn.Module) -> Drop:
        """Return the drop on the first part of the data, which is enough to tell how far the outputs have moved."""
        return self._evaluation.drop_of(model, is_lost=lambda drop: True)

    def drop_of_file(self, path: Path) -> Drop:
        return self._evaluation.drop_of(open_file(path))

    def latencies_ms(self, *paths: Path) -> list[float]:
        settings = self.experiment.recipe.export
        return latencies_ms(
            paths,
            latency_inputs(self.experiment, self.experiment.export_settings),
            _SECONDS_TO_TIME_A_FILE * len(paths),
            settings,
        )
