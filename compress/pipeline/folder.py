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
    """Create and lock the folder. The operating system releases the lock if the process dies.

    After an error, the folder is removed if it holds nothing but the lock and the list of own files.
    """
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
    """Raise if the folder has a deploy/ of the user's. A run writes deploy/ last, so this is checked up front."""
    deploy = folder / DEPLOY
    if deploy.exists() and not (deploy / LEDGER).exists() and (not deploy.is_dir() or _has_files(deploy)):
        raise InputError(
            f"{deploy} would be written to, and nncompress did not make it. Move it away, or choose another "
            f"{option('out')}."
        )


def _has_files(folder: Path) -> bool:
    return any(path.is_file() for path in folder.rglob("*"))


def discard_claim(folder: Path) -> None:
    """Remove the recipe of a run that bad input kept from starting. `locked` then removes an empty folder."""
    (folder / "recipe.yaml").unlink(missing_ok=True)


def read_versioned(path: Path, newest: int, repair: str) -> dict[str, Any]:
    """Read one of the toolkit's JSON files. Raise if it is damaged, or its `format` is above `newest`."""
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
    """Return whether the folder holds a search. A search.json that the list of own files omits is the user's."""
    return (folder / SEARCH_RECORD).is_file() and (SEARCH_RECORD in own_names(folder) or not (folder / LEDGER).exists())


def finished_report(folder: Path) -> dict[str, Any] | None:
    """Return the report of a finished run, or None. It is written last, so passed checks mean the run finished."""
    if not (folder / "report.json").exists():
        return None
    report = read_report(folder)
    if not all(check["passed"] for check in report["checks"]) or not (model := folder / "model.onnx").exists():
        return None
    if bundle_bytes(model) != report["compressed"]["bytes"]:
        raise InputError(f"{model} is not the file that the run wrote. Move it away, and --resume writes it again.")
    return report
