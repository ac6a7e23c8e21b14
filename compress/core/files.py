"""Writing files so that a crash never leaves half of one."""

import csv
import io
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from compress.errors import CompressError, InputError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file atomically: yield a temporary path, then sync it to the disk and rename it to `path`."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    scratch = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise write_failure(path, error) from error
    finally:
        if scratch.exists():
            scratch.unlink()


def write_failure(path: Path, error: OSError) -> CompressError:
    return CompressError(
        f"cannot write {path}: {error.strerror or error}. Earlier files are intact. "
        "Free some space or fix the permissions, then try again; a recipe's run continues with --resume."
    )


def write_file(path: Path, content: bytes | memoryview | str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def copy_file(source: Path, path: Path, may_link: bool = False) -> None:
    """Copy a file atomically. With `may_link`, make a hard link if possible, which saves time and disk space."""
    with replacing(path) as scratch:
        if may_link:
            with suppress(OSError):
                scratch.hardlink_to(source)
                return
        scratch.unlink(missing_ok=True)  # A crash may have left a link here, and writing through it would do harm.
        shutil.copyfile(source, scratch)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([_inert(cell) for cell in row] for row in (header, *rows))
    write_file(path, text.getvalue())


def _inert(cell: object) -> object:
    """Keep a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "nncompress"
    return Path(os.environ.get("NNCOMPRESS_CACHE", default)).expanduser()


def require_destination(out: Path, *inputs: Path | None) -> None:
    """Raise an InputError if `out` is an input, is a folder or lies below a file. Call this before the work starts."""
    if any(out.resolve() == given.resolve() for given in inputs if given):
        raise InputError(f"{out} is the input itself. Name another file to write, with -o.")
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give the name of a file to write.")
    if not (folder := next(parent for parent in out.absolute().parents if parent.exists())).is_dir():
        raise InputError(f"{folder} is not a folder. Name another file to write, with -o.")


def unused_paths(first: Path) -> Iterator[Path]:
    """Yield those of the paths `first`, `first-2`, `first-3`, ... that don't exist."""
    numbered = (first.with_name(f"{first.name}-{number}") for number in count(2))
    return (path for path in chain([first], numbered) if not path.exists())
