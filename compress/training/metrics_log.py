"""Logging a stage's training metrics to metrics.jsonl, the progress bar and TensorBoard."""

import json
import logging
import math
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from compress.core import devices
from compress.core.files import write_failure, write_file
from compress.errors import import_extra

log = logging.getLogger(__name__)
_LINES_WHEN_PIPED = 12


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Return the records of a metrics.jsonl. A last line that a crash cut short is dropped."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class LossMeter:
    """Sums losses on their device, and counts how many came before the first that was not finite."""

    def __init__(self, device: torch.device) -> None:
        self.count, dtype = 0, torch.float32 if device.type == "mps" else torch.float64
        self._on_host = devices.reads_are_free(device)
        self._sum: Any = 0.0 if self._on_host else torch.zeros((), dtype=dtype, device=device)
        self._finite: Any = self._sum * 0

    def add(self, loss: Tensor) -> None:
        """Add a loss on its device. The caller increments `count` on the host."""
        self._sum += float(loss) if self._on_host else loss
        self._finite += abs(self._sum) < math.inf

    def mean(self) -> float:
        return float(self._sum) / max(self.count, 1)

    def steps_since_failure(self) -> int:
        return self.count - int(self._finite)

    def reset(self) -> None:
        self.count = 0
        self._sum, self._finite = (0.0, 0) if self._on_host else (self._sum.zero_(), self._finite.zero_())


class MetricsLog:
    def __init__(self, folder: Path | None, stage: str, total: int, tensorboard: bool = False) -> None:
        self.path, self.stage, self.total = folder and folder / "metrics.jsonl", stage, total
        self.board_folder = folder / "tensorboard" if folder and tensorboard else None
        self._board: Any = None
        self._printed = 0
        self.bar = tqdm(disable=True)

    def open(self, step: int, seconds: float) -> None:
        """Begin at `step`, dropping what an interrupted attempt wrote after it."""
        self._started = time.perf_counter() - seconds
        if self.path and self.path.exists():
            kept = [line for line in read_metrics(self.path) if line["stage"] != self.stage or 0 < line["step"] <= step]
            write_file(self.path, "".join(f"{json.dumps(line)}\n" for line in kept))
        if self.board_folder:
            import_extra("tensorboard", "tensorboard")
            self._board = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter(
                self.board_folder / self.stage, purge_step=step + 1
            )
        shown = sys.stderr.isatty() and log.isEnabledFor(logging.INFO) and self.total > 0
        self.bar = tqdm(
            desc=self.stage,
            total=self.total,
            initial=step,
            unit="step",
            disable=not shown,
            leave=False,
            dynamic_ncols=True,
        )

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def record(self, step: int, epoch: float, figures: Mapping[str, float]) -> None:
        figures = {name: value for name, value in figures.items() if math.isfinite(value)}
        if self.path:
            line = {"stage": self.stage, "epoch": epoch, "step": step, "seconds": round(self.seconds, 4), **figures}
            try:
                with self.path.open("a") as file:
                    file.write(f"{json.dumps(line)}\n")
            except OSError as error:
                raise write_failure(self.path, error) from error
        if self._board:
            for name, value in figures.items():
                self._board.add_scalar(name, value, step)
        summary = "  ".join(f"{name} {value:.4g}" for name, value in figures.items() if name != "lr")
        self.bar.set_postfix_str(summary, refresh=False)
        if (due := step * _LINES_WHEN_PIPED // max(self.total, 1)) > self._printed:
            self._printed = due
            log.info(f"{self.stage} epoch {epoch}: {summary}")

    def close(self) -> None:
        self.bar.close()
        if self._board:
            self._board.close()
