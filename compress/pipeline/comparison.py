"""Comparing several finished runs in a table and a plot."""

import logging
from pathlib import Path

from compress.config.spelling import resuming
from compress.core.files import write_csv, write_file
from compress.core.ownership import claim_numbered
from compress.errors import InputError
from compress.pipeline.folder import read_report
from compress.pipeline.sweep import COLUMNS, Sweep, is_sweep
from compress.reporting.tables import table

log = logging.getLogger(__name__)


def _runs_in(path: Path) -> list[Path]:
    if not is_sweep(path):
        return [path]
    points = [path / point["name"] for point in Sweep.open(path).points]
    finished = [run for run in points if (run / "report.json").exists() and "compressed" in read_report(run)]
    if not finished:
        raise InputError(f"no run of this sweep has finished. Continue it with {resuming(path)}")
    if len(finished) < len(points):
        log.warning(f"Left out, as they have no result: {', '.join(str(run) for run in points if run not in finished)}")
    return finished


def compare_runs(folders: list[Path], out: Path) -> str:
    """Write compare.csv and compare.png, and return the table with a line that names them."""
    reports = {str(run): read_report(run) for path in folders for run in _runs_in(path)}
    if failed := [name for name, report in reports.items() if "compressed" not in report]:
        raise InputError(f"{failed[0]} failed its checks, so it has no result to compare.")
    if len(metrics := sorted({report["metric"] for report in reports.values()})) > 1:
        raise InputError(f"these runs measure different things ({', '.join(metrics)}). Compare runs of one task.")
    metric = metrics.pop()
    if len(timings := {f"batch {r['latency']['batch_size']} on {r['latency']['cpu']}" for r in reports.values()}) > 1:
        log.warning(f"The latencies can't be compared: they are for {', '.join(sorted(timings))}.")
    if len(sources := {str(report["data"]) for report in reports.values() if "data" in report}) > 1:
        log.warning(f"{metric} was measured on different data: {', '.join(sorted(sources))}.")
    for name, report in reports.items():
        for warning in report.get("warnings", ()):
            log.warning(f"{name}: {warning}")
    header = ["run", f"baseline {metric}", metric, *COLUMNS[1:]]
    rows = [
        [name, report["baseline"]["metric"], *(report["compressed"][key] for key in COLUMNS)]
        for name, report in reports.items()
    ]

    from compress.reporting import plots

    points = [(name, report["compressed"]["bytes"], report["compressed"]["metric"]) for name, report in reports.items()]
    csv_file, plot_file = claim_numbered(out, "compare", ".csv", ".png")
    write_csv(csv_file, header, rows)
    write_file(plot_file, plots.render(plots.size_plot(points, metric), "png"))
    return f"{table(header, rows)}\nWrote {csv_file} and {plot_file}"
