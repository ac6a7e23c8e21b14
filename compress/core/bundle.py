"""A bundle is the set of files that make up one exported model. It is known by the path of its main ONNX file.

Most bundles are that one file. An encoder-decoder's main file is its decoder, and its encoder lies beside it. A file
that would exceed 2 GB keeps its weights in a further file, as external data.
"""

import filecmp
from pathlib import Path

from compress.core.files import copy_file, write_file


def encoder_path(path: Path) -> Path:
    return path.with_suffix(".encoder.onnx")


def weights_path(path: Path) -> Path:
    """Return the path of an ONNX file's external data. transformers.js accepts no other ending."""
    return path.with_name(f"{path.name}_data")


def possible_files(path: Path) -> list[Path]:
    return [path, weights_path(path), encoder_path(path), weights_path(encoder_path(path))]


def bundle_files(path: Path) -> list[Path]:
    return [file for file in possible_files(path) if file.exists()]


def onnx_files(path: Path) -> list[Path]:
    return [file for file in (encoder_path(path), path) if file.exists()]


def bundle_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in bundle_files(path))


def is_same_bundle(one: Path, other: Path) -> bool:
    """Tell whether two bundles have the same content.

    A file with external data contains the name of that data, so only its weights are compared.
    """

    def contents(path: Path) -> list[Path]:
        return [weights_path(file) if weights_path(file).exists() else file for file in onnx_files(path)]

    ours, theirs = contents(one), contents(other)
    return len(ours) == len(theirs) and all(
        filecmp.cmp(*pair, shallow=False) for pair in zip(ours, theirs, strict=True)
    )


def copy_bundle(source: Path, path: Path, may_link: bool = False) -> None:
    """Copy a bundle to `path`, replacing any that the toolkit wrote there. The main file is written last."""
    for old, new in zip(possible_files(source), possible_files(path), strict=True):
        if not old.exists():
            new.unlink(missing_ok=True)
    if encoder_path(source).exists():
        copy_onnx_file(encoder_path(source), encoder_path(path), may_link)
    copy_onnx_file(source, path, may_link)


def copy_onnx_file(source: Path, path: Path, may_link: bool = False) -> None:
    """Copy an ONNX file with its external data, which the copy then refers to by its new name."""
    if not weights_path(source).exists():
        copy_file(source, path, may_link)
        return
    import onnx

    copy_file(weights_path(source), weights_path(path), may_link)
    model = onnx.load(source, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = weights_path(path).name
    write_file(path, model.SerializeToString())
