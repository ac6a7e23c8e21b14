"""Reading preprocessed inputs from a NumPy .npz file. Each input is an array with the examples along axis 0."""

import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from compress.config.data import DataSettings
from compress.config.text import file_kind
from compress.core.inputs import as_float32
from compress.core.signature import Port, Signature
from compress.data.batches import Batches
from compress.data.sources import Collection
from compress.errors import InputError, first_line, under

TARGET = "target"


def array_data(settings: DataSettings, signature: Signature | None) -> Collection:
    with under("path"):
        arrays = _read(path := Path(str(settings.path)))
        is_input = signature is not None and any(port.name == TARGET for port in signature.inputs)
        targets = None if is_input else arrays.pop(TARGET, None)
        if not any(each.ndim for each in arrays.values()):
            raise InputError(f"{path} has no inputs. Save an array for each, as in np.savez(path, input=x, target=y).")
        inputs = _for_file(arrays, signature, path) if signature else arrays
        counts = {
            name: len(each) for name, each in (inputs | {TARGET: targets}).items() if each is not None and each.ndim
        }
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
            raise InputError(
                f"the arrays of {path} must have one example in each row of their first axis, but {listed}."
            )
    if targets is not None and not targets.is_floating_point():
        targets = targets.long()
    source = Batches([(inputs if len(inputs) > 1 else next(iter(inputs.values())), targets)], None)
    source.is_prepared = True
    return Collection({"train": source}, None, targets is not None)


def _read(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
            arrays = {name: torch.from_numpy(np.array(file[name])) for name in file.files}
    except (zipfile.BadZipFile, OSError, EOFError):
        raise InputError(
            f"{path} is not a whole .npz file. It seems to be {file_kind(path)}. Save it with np.savez."
        ) from None
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} must hold arrays of numbers, each of one shape ({first_line(error)}).") from None
    converted: dict[str, Tensor] = as_float32(arrays)
    return converted


def _for_file(arrays: dict[str, Tensor], signature: Signature, path: Path) -> dict[str, Tensor]:
    """Fit the arrays to the ONNX file's inputs in order, type and shape. A lone input's array may have any name."""
    names = [port.name for port in signature.inputs]
    if len(arrays) == len(names) == 1:
        arrays = {names[0]: next(iter(arrays.values()))}
    if arrays.keys() != set(names):
        raise InputError(
            f"{path} has the arrays {', '.join(arrays)}, but the model takes {', '.join(names)}. Save each input "
            f"under its name, and any targets as '{TARGET}'."
        )
    ports = {port.name: port for port in signature.inputs}
    arrays = {
        name: arrays[name] if port.dtype.is_floating_point else _whole(arrays[name], port)
        for name, port in ports.items()
    }
    arrays = {name: each.float() if ports[name].dtype.is_floating_point else each for name, each in arrays.items()}
    if signature.is_batch_first and all(port.shape or not arrays[name].ndim for name, port in ports.items()):
        batched = {name: _as_batch(arrays[name], port) for name, port in ports.items()}
        if all(port.fits((*port.shape[:1], *batched[name].shape[1:])) for name, port in ports.items()):
            return batched
    count = next(len(each) for each in arrays.values() if each.ndim)
    return {name: _stacked(arrays[name], port, count, path) for name, port in ports.items()}


def _whole(array: Tensor, port: Port) -> Tensor:
    converted = array.to(port.dtype)
    if not torch.equal(converted.to(array.dtype), array):
        raise InputError(f"the model takes {port.name} as {port.type}, which can't hold the array's values.")
    return converted


def _as_batch(array: Tensor, port: Port) -> Tensor:
    """Remove the batch axis of size 1 that examples still have if they were saved one call at a time."""
    return array[:, 0] if array.ndim == len(port.shape) + 1 > 1 and array.shape[1] == 1 else array


def _stacked(array: Tensor, port: Port, count: int, path: Path) -> Tensor:
    """Return the array with the input of one whole model call in each row. Add the call's batch axis if missing."""
    options = [array, array.expand(count, *array.shape)]
    batch_axes = [axis for axis, size in enumerate(port.shape) if not isinstance(size, int) or size == 1]
    if array.ndim == len(port.shape) and batch_axes:
        options = [each.unsqueeze(1 + batch_axes[0]) for each in (array, array.movedim(batch_axes[0], 0))] + options
    for option in options:
        if option.shape[:1] == (count,) and port.fits(option.shape[1:]):
            return option
    raise InputError(
        f"the model takes {port.describe()}, but {path} has it with the shape {list(array.shape)}. Put the examples "
        "along the first axis."
    )
