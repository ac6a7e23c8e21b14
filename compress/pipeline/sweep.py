"""Sweeps: one run for each combination of some keys' values. Runs share a baseline or teacher where they can."""

import itertools
import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compress.config.document import Overrides, parse_assignment
from compress.config.spelling import resuming
from compress.core.files import write_csv, write_file
from compress.core.ownership import claim
from compress.errors import CompressError, InputError, Interrupted
from compress.pipeline import launch
from compress.pipeline.folder import locked, new_folder, read_versioned, require_no_run
from compress.pipeline.recipes import LoadedRecipe, load_recipe

log = logging.getLogger(__name__)
SWEEP_FORMAT = 1
_MANIFEST = "sweep.json"
COLUMNS = ("metric", "sparsity", "nonzeros", "macs", "bytes", "latency_ms")
SHARED_BY_STAGES = ("task", "seed", "device", "data", "track")
_TRAINED_FROM = {"baseline.ckpt": ("model", "pretrain"), "teacher.ckpt": ("teacher",)}


def parse_sweep(texts: Sequence[str]) -> list[Overrides]:
    """Return the overrides for every combination of the `KEY=a,b,c` arguments."""
    axes = []
    for text in texts:
        address, equals, values = text.partition("=")
        if not equals or not values.strip():
            raise InputError(f"expected KEY=a,b,c, as in seed=0,1,2, but got '{text}'.", place="--sweep")
        axes.append([(address.strip(), value) for value in parse_assignment(f"{address}=[{values}]", "--sweep")[1]])
    return [list(point) for point in itertools.product(*axes)]


def label(point: Overrides) -> str:
    return ", ".join(f"{address}={value}" for address, value in point)


def is_sweep(folder: Path) -> bool:
    return (folder / _MANIFEST).exists()


@dataclass
class Sweep:
    folder: Path
    points: list[dict[str, Any]]
    """Each has `name` (its folder), `values` and the whole `recipe`."""

    @classmethod
    def create(cls, points: list[tuple[Overrides, LoadedRecipe]], out: Path | None) -> "Sweep":
        described = []
        for index, (point, loaded) in enumerate(points):
            name = re.sub(r"[^\w.=-]+", "_", "-".join(f"{key.rpartition('.')[2]}={value}" for key, value in point))[:60]
            described.append({"name": f"{index}-{name}", "values": dict(point), "recipe": loaded.recipe.as_data()})
        sweep = cls(out.expanduser() if out else new_folder(f"{points[0][1].name}-sweep"), described)
        require_no_run(sweep.folder)
        if not is_sweep(sweep.folder):
            claim(sweep.folder, ["sweep.csv"])
            for each in described:  # a recipe.yaml in a point's folder would be taken for a run to resume
                require_no_run(sweep.folder / str(each["name"]))
            write_file(sweep.folder / _MANIFEST, json.dumps({"format": SWEEP_FORMAT, "points": described}, indent=1))
        elif cls.open(sweep.folder).points != described:
            raise InputError(
                f"{out} holds another sweep. Continue it with {resuming(sweep.folder)}, or choose another --out."
            )
        return sweep

    @classmethod
    def open(cls, folder: Path) -> "Sweep":
        repair = "Remove it and repeat the sweep's command with the same --out, which keeps the finished runs."
        return cls(folder, read_versioned(folder / _MANIFEST, SWEEP_FORMAT, repair)["points"])

    def run(self) -> tuple[list[str], list[list[Any]], int]:
        """Run all points. Return the summary table's header and rows, and the number of points that failed."""
        rows, failures = [], 0
        with locked(self.folder):
            for point in self.points:
                try:
                    figures = [self._run_point(point)["compressed"][column] for column in COLUMNS]
                except Interrupted:
                    raise Interrupted(f"Stopped. Continue with {resuming(self.folder)}") from None
                except CompressError as error:
                    log.warning(f"{point['name']} failed: {error}")
                    figures, failures = [None] * len(COLUMNS), failures + 1
                rows.append([*point["values"].values(), *figures, point["name"]])
        header = [*self.points[0]["values"], *COLUMNS, "run"]
        write_csv(self.folder / "sweep.csv", header, rows)
        return header, rows, failures

    def _run_point(self, point: dict[str, Any]) -> dict[str, Any]:
        folder, borrowed = self.folder / point["name"], {}
        if (folder / "recipe.yaml").exists():
            return launch.resume(folder)
        for file, own_keys in _TRAINED_FROM.items():
            for other in self.points:
                agrees = all(other["recipe"][key] == point["recipe"][key] for key in (*SHARED_BY_STAGES, *own_keys))
                if agrees and (trained := self.folder / other["name"] / file).exists():
                    borrowed[file] = trained
        return launch.start(load_recipe(point["recipe"]), folder, borrowed)[1]
