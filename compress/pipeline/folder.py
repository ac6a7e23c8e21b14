"""A run's folder. It is claimed before torch is imported, so that even an early crash leaves a run to resume."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from compress.config.spelling import option, resuming
from compress.core.bundle import bundle_bytes, possible_files
from compress.core.files import unused_paths
from compress.core.ownership import LEDGER, own_names
from compress.errors import InputError

REPORT_FORMAT = 1
SEARCH_RECORD, SEARCH_FORMAT = "search.json", 2
DEPLOY = "deploy"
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
_COMPANIONS = [file.name for name in ("model.onnx", "baseline.onnx") for file in possible_files(Path(name))[1:]]
RUN_FILES = (
    *_PRODUCTS,
    "teacher.ckpt",
    "control.ckpt",
    "report.html",
    "reconstruction.png",
    "tensorboard",
    *_COMPANIONS,
)
"""What a run may write into its folder, apart from a tokenizer's files."""


def new_folder(name: str) -> Path:
    paths = unused_paths(Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S}"))
    while True:
        with _creating(path := next(paths)):
            path.parent.mkdir(exist_ok=True)
            with suppress(FileExistsError):  # another process may be quicker
                path.mkdir()
                return path


@contextmanager
def _creating(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}. Choose another {option('out')}.") from None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The operating system releases the lock when a process dies, so a crash never leaves it behind."""
    lock = FileLock(folder / _LOCK, timeout=0)
    with _creating(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"another process is working in {folder}. Wait for it, or choose another {option('out')}."
            ) from None
    try:
        yield
    except BaseException:
        lock.release()  # first, since Windows can't remove an open file
        with suppress(OSError):
            if not (folder / "recipe.yaml").exists():
                (folder / _LOCK).unlink(missing_ok=True)
                if not any((folder / name).exists() for name in own_names(folder)):
                    (folder / LEDGER).unlink(missing_ok=True)
                folder.rmdir()
        raise
    finally:
        lock.release()


def require_no_run(folder: Path) -> None:
    if found := [name for name in _PRODUCTS if (folder / name).exists()]:
        if not (folder / "recipe.yaml").exists():
            raise InputError(
                f"{folder / found[0]} would be overwritten. Move it away, or choose another {option('out')}."
            )
        raise InputError(
            f"{folder} already holds a run ({found[0]}), which is never overwritten. "
            f"Continue it with {resuming(folder)}, or choose another {option('out')}."
        )


def require_room_to_deploy(folder: Path) -> None:
    """A run writes its deploy/ last, so a folder of that name that is the user's has to show before the work."""
    deploy = folder / DEPLOY
    if deploy.exists() and not (deploy / LEDGER).exists() and (not deploy.is_dir() or _has_files(deploy)):
        raise InputError(
            f"{deploy} would be written to, and nncompress did not make it. Move it away, or choose another "
            f"{option('out')}."
        )


def _has_files(folder: Path) -> bool:
    return any(path.is_file() for path in folder.rglob("*"))


def discard_claim(folder: Path) -> None:
    """Undo a claim that bad input has made pointless. `locked` then removes the folder, if it has nothing else."""
    (folder / "recipe.yaml").unlink(missing_ok=True)


def read_versioned(path: Path, newest: int, repair: str) -> dict[str, Any]:
    """One of our JSON files, which all give their `format`."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        is_newer = content["format"] > newest
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged, or was not written by nncompress. {repair}") from None
    if is_newer:
        raise InputError(
            f"{path} has format {content['format']}, and this nncompress reads up to {newest}. Upgrade it."
        )
    return content


def read_report(run: Path) -> dict[str, Any]:
    if not (path := run / "report.json" if run.is_dir() else run).exists():
        raise InputError(f"{path} does not exist. Name a finished run; --resume finishes one.")
    return read_versioned(path, REPORT_FORMAT, "Remove it, and --resume writes it again.")


def holds_search(folder: Path) -> bool:
    """A user's file may have the record's name. It is then missing from the folder's list of own files."""
    return (folder / SEARCH_RECORD).is_file() and (SEARCH_RECORD in own_names(folder) or not (folder / LEDGER).exists())


def finished_report(folder: Path) -> dict[str, Any] | None:
    """The report is written last, so one whose checks passed marks a finished run."""
    if not (folder / "report.json").exists():
        return None
    report = read_report(folder)
    if not all(check["passed"] for check in report["checks"]) or not (model := folder / "model.onnx").exists():
        return None
    if bundle_bytes(model) != report["compressed"]["bytes"]:
        raise InputError(f"{model} is not the file that the run wrote. Move it away, and --resume writes it again.")
    return report
