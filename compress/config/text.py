"""Decoding a user's text file, and describing the type of a file that is not text."""

import logging
import mimetypes
from pathlib import Path

import chardet

from compress.errors import InputError

log = logging.getLogger(__name__)
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
"""The encodings to detect, which are those that editors and spreadsheets save. Other code pages are left out, because a
single accented letter can't tell them apart."""
_KINDS_BY_MEDIA_TYPE = {
    "spreadsheetml": "an Excel workbook",
    "opendocument.spreadsheet": "an OpenDocument spreadsheet",
    "wordprocessingml": "a Word document",
    "parquet": "a Parquet file",
    "sqlite": "an SQLite database",
    "pdf": "a PDF document",
    "gzip": "a gzip archive",
    "/zip": "a ZIP archive",
    "x-tar": "a tar archive",
    "html": "an HTML page",
    "/xml": "an XML document",
    "image/": "an image",
    "audio/": "an audio file",
    "video/": "a video",
    "text/plain": "a text file",
}
_KINDS_BY_SUFFIX = {
    ".xls": "an Excel 97 workbook",
    ".npy": "a NumPy array",
    ".npz": "a NumPy archive",
    ".onnx": "an ONNX model",
    **dict.fromkeys((".pkl", ".pickle"), "a Python pickle"),
    **dict.fromkeys((".h5", ".hdf5"), "an HDF5 file"),
    **dict.fromkeys((".arrow", ".feather"), "an Arrow file"),
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".safetensors"), "a file of tensors"),
}


def read_bytes(path: Path, count: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None


def read_text(path: Path, max_bytes: int | None = None) -> str:
    content = read_bytes(path, -1 if max_bytes is None else max_bytes + 1)
    if max_bytes is not None and len(content) > max_bytes:
        raise InputError(f"the file is over the limit of {max_bytes:,} bytes. Is it the right one?", place=str(path))
    return decode_text(content, path)


def decode_text(content: bytes, path: Path, encoding: str | None = None, advice: str = "save it as UTF-8") -> str:
    """Decode a file's content. `advice` tells the user what to do about a file in another encoding."""
    # chardet prefers UTF-8 to any code page if the content is valid UTF-8.
    detected = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS, compat_names=False)
    chosen = encoding or detected["encoding"] or "utf-8"
    try:
        text = content.decode(chosen)
    except UnicodeError:
        tried = encoding or "UTF-8, UTF-16 or Windows-1252"
        problem = f"this seems to be {file_kind(path, content)}, and cannot be read as {tried}."
        raise InputError(f"{problem} If it is text, {advice}.", place=str(path)) from None
    if encoding is None and chosen == "cp1252" and not text.isascii():
        log.warning(f"{path} is not Unicode, and is read as Windows-1252. If it has another encoding, {advice}.")
    return text


def file_kind(path: Path, content: bytes | None = None) -> str:
    """Describe a file's type, as in "a ZIP archive". A known data suffix decides, or else its first bytes."""
    start = (read_bytes(path, 65536) if content is None else content)[:65536]
    if not start:
        return "an empty file"
    if path.suffix.lower() in _KINDS_BY_SUFFIX:
        return _KINDS_BY_SUFFIX[path.suffix.lower()]
    media_type = chardet.detect(start)["mime_type"]
    if media_type in (None, "application/octet-stream"):
        return "a binary file"
    if media_type == "text/plain" and (by_suffix := mimetypes.guess_type(path)[0] or "").endswith(("html", "/xml")):
        media_type = by_suffix
    kinds = (kind for part, kind in _KINDS_BY_MEDIA_TYPE.items() if part in str(media_type))
    return next(kinds, f"a file of the type {media_type}")
