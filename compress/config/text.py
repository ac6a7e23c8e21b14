"""From the bytes of a user's file to its text."""

from pathlib import Path

from charset_normalizer import from_bytes

from compress.errors import InputError

_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
"""What editors and spreadsheets save. Among all code pages, a single accented letter would be anyone's guess."""


def read_text(path: Path, max_bytes: int | None = None) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(-1 if max_bytes is None else max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    if max_bytes is not None and len(content) > max_bytes:
        raise InputError(f"the file is over the limit of {max_bytes:,} bytes. Is it the right one?", place=str(path))
    # No threshold, since settings and tables look like noise beside prose.
    best = from_bytes(content, threshold=float("inf"), cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if best is None:
        raise InputError("this is not a text file. Save it as UTF-8.", place=str(path))
    return str(best)
