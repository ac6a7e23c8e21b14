"""Set several finished runs side by side, as a table and a plot of size against the metric."""

import argparse
import logging
from pathlib import Path

from compress.cli import options
from compress.core.files import write_csv, write_file
from compress.errors import InputError
from compress.pipeline.folder import read_report
from compress.pipeline.sweep import COLUMNS, Sweep
from compress.reporting.tables import table

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=options.path, help="folders of runs or sweeps")
    parser.add_argument(
        "-o", "--out", type=options.path, default=Path(), metavar="DIR", help="where compare.csv and compare.png go"
    )


def _runs_in(path: Path) -> list[Path]:
    if not Sweep.manifest(path).exists():
        return [path]
    points = [path / point["name"] for point in Sweep.open(path).points]
    finished = [run for run in points if (run / "report.json").exists() and "compressed" in read_report(run)]
    if not finished:
        raise InputError(f"no run of this sweep has finished. Continue it with --resume {path}")
    if len(finished) < len(points):
        log.warning(f"Left out, as they have no result: {', '.join(str(run) for run in points if run not in finished)}")
    return finished


def main(args: argparse.Namespace) -> None:
    reports = {str(run): read_report(run) for path in args.runs for run in _runs_in(path)}
    if failed := [name for name, report in reports.items() if "compressed" not in report]:
        raise InputError(f"{failed[0]} failed its checks, so it has no result to compare.")
    if len(metrics := {report["metric"] for report in reports.values()}) > 1:
        raise InputError(
            f"these runs measure different things ({', '.join(sorted(metrics))}). Compare runs of one task."
        )
    metric = metrics.pop()
    if len(timings := {f"batch {r['latency']['batch_size']} on {r['latency']['cpu']}" for r in reports.values()}) > 1:
        log.warning(f"The latencies can't be compared: they are for {', '.join(sorted(timings))}.")
    if len(sources := {str(report["data"]) for report in reports.values() if "data" in report}) > 1:
        log.warning(f"{metric} was measured on different data: {', '.join(sorted(sources))}.")
    header = ["run", f"baseline {metric}", metric, *COLUMNS[1:]]
    rows = [
        [name, report["baseline"]["metric"], *(report["compressed"][key] for key in COLUMNS)]
        for name, report in reports.items()
    ]

    from compress.reporting import plots

    points = [(name, report["compressed"]["bytes"], report["compressed"]["metric"]) for name, report in reports.items()]
    write_csv(args.out / "compare.csv", header, rows)
    write_file(args.out / "compare.png", plots.render(plots.size_plot(points, metric), "png"))
    print(f"{table(header, rows)}\nWrote {args.out / 'compare.csv'} and {args.out / 'compare.png'}")
