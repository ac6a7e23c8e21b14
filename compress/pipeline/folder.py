"""A run's folder. It is claimed before torch is imported, so that even an early crash leaves a run to resume."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from compress.errors import InputError

REPORT_FORMAT = 1
_LOCK = ".lock"
_PRODUCTS = (
    "recipe.yaml",
    "last.ckpt",
    "best.ckpt",
    "baseline.ckpt",
    "model.onnx",
    "baseline.onnx",
    "report.json",
    "metrics.jsonl",
)


def new_folder(name: str) -> Path:
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count(1):
        path = Path("runs") / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError), _creating(path):
            path.mkdir(parents=True)
            return path
    raise AssertionError


@contextmanager
def _creating(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, FileExistsError) and path.is_dir():
            raise
        raise InputError(f"cannot write to {path}: {error.strerror}. Choose another folder with --out.") from None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The operating system releases the lock when a process dies, so a crash never leaves it behind."""
    lock = FileLock(folder / _LOCK, timeout=0)
    with _creating(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"another process is working in {folder}. Wait for it, or choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


def require_no_run(folder: Path) -> None:
    if found := [name for name in _PRODUCTS if (folder / name).exists()]:
        raise InputError(
            f"{folder} already holds a run ({found[0]}), which is never overwritten. "
            f"Continue it with --resume {folder}, or choose another --out."
        )


def discard_claim(folder: Path) -> None:
    """Undo a claim that bad input has made pointless."""
    for name in ("recipe.yaml", _LOCK):
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def read_report(run: Path) -> dict[str, Any]:
    path = run / "report.json" if run.is_dir() else run
    try:
        report: dict[str, Any] = json.loads(path.read_text(encoding="utf-8-sig"))
        version = report["format"]
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Name a finished run; --resume finishes one.") from None
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{path} is not a report of nncompress, or is damaged. Remove it, and --resume writes it again."
        ) from None
    if version > REPORT_FORMAT:
        raise InputError(f"{path} has format {version}, and this nncompress reads up to {REPORT_FORMAT}. Upgrade it.")
    return report


def finished_report(folder: Path) -> dict[str, Any] | None:
    """The report is written last, so one whose checks passed marks a finished run."""
    if not (folder / "report.json").exists():
        return None
    report = read_report(folder)
    if not all(check["passed"] for check in report["checks"]) or not (model := folder / "model.onnx").exists():
        return None
    if model.stat().st_size != report["compressed"]["bytes"]:
        raise InputError(f"{model} is not the file that the run wrote. Move it away, and --resume writes it again.")
    return report
