"""Saving exported graphs as files, which reach their destination only once they have passed their checks."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from compress.core.bundle import copy_onnx_file, encoder_path, onnx_files, weights_path
from compress.core.files import write_failure, write_file

LARGEST_FILE = 2**31 - 2**24
"""A protocol buffer holds 2 GB. Beyond this many bytes of weights, they are stored as external data."""
_LARGEST_IN_MEMORY = 1 << 28
"""A larger file is checked on the disk, so that its bytes take no memory beside the sessions that run it."""
Content = Path | bytes
"""A bundle before it is saved: the bytes of a single small file, or else its path in a scratch folder."""


def weight_bytes(model: ir.Model) -> int:
    return sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)


def as_bytes(model: ir.Model) -> bytes:
    proto = ir.to_proto(model)
    del proto.graph.value_info[:]  # It only repeats the initializers' shapes.
    return bytes(proto.SerializeToString())


@contextmanager
def staged(path: Path, graphs: list[ir.Model]) -> Iterator[Content]:
    """Yield the content of the main graph and, after it, any encoder. The list is emptied, which frees their memory."""
    if len(graphs) == 1 and weight_bytes(graphs[0]) <= _LARGEST_IN_MEMORY:
        yield as_bytes(graphs.pop())
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as folder:
            main = Path(folder, path.name)
            for file in (main, encoder_path(main))[: len(graphs)]:
                _write(graphs.pop(0), file)
            yield main
    except OSError as error:
        raise write_failure(path, error) from error


def _write(model: ir.Model, path: Path) -> None:
    if weight_bytes(model) > LARGEST_FILE:
        ir.save(model, path, external_data=weights_path(path).name)
    else:
        path.write_bytes(as_bytes(model))


def save(content: Content, path: Path) -> None:
    if isinstance(content, bytes):
        write_file(path, content)
        return
    for file in onnx_files(content):
        copy_onnx_file(file, path if file == content else encoder_path(path), may_link=True)
