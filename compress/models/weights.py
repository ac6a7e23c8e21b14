"""Loading state dicts from the various layouts in which they are commonly saved."""

import logging
import pickle
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from compress.core.inputs import Inputs, call, cloned, moved, tensors_in
from compress.core.layers import layer_name, layer_weights
from compress.core.modules import copy_model, device_of, load_state, owner_of
from compress.core.state import untie_where_different
from compress.errors import InputError, first_line

log = logging.getLogger(__name__)
_NESTINGS = ("state_dict", "model_state_dict", "model", "net", "weights")
_WRAPPERS = ("module", "_orig_mod")


class Inert:
    """A placeholder for a pickled class or function, which ignores its arguments and state."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _verify_checksums(path: Path) -> None:
    """Check the CRCs in a torch ZIP file. torch writes one per tensor, or 0 if told not to, but never checks them."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for entry in filter(lambda entry: entry.CRC, archive.infolist()):
                with archive.open(entry) as file:
                    while file.read(1 << 20):  # zipfile raises at the end of an entry if its CRC is wrong
                        pass


def _load_torch(path: Path, inert: tuple[str, ...] | None) -> Any:
    # The globals in a file of torch's older format can't be listed, so each failed attempt reveals one more.
    names: list[str] = []
    while True:
        try:
            with path.open("rb") as file, torch.serialization.safe_globals([(Inert, name) for name in names]):
                content = torch.load(file, map_location="cpu", weights_only=True)
            break
        except pickle.UnpicklingError as error:
            found = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
            if not found or inert is None or found[1] in names:
                raise
            names.append(found[1])
    if isinstance(content, Inert):
        raise pickle.UnpicklingError("Unsupported global: the whole content")
    if skipped := [name for name in names if not name.startswith(inert or ())]:
        log.warning(f"{path} also holds pickled objects, which are skipped and not run: {_some(skipped)}.")
    return content


def read_tensors(path: Path, inert: tuple[str, ...] | None = None) -> Any:
    """Return the content of a `.safetensors` or torch file. Pickled code is never run.

    If `inert` is given, pickled objects become placeholders instead of causing an error. A warning lists them, except
    those from the packages that `inert` names.
    """
    if not path.is_file():
        raise InputError(f"{path} {'is a folder, not a file' if path.is_dir() else 'does not exist'}.")
    if path.suffix.lower() == ".onnx":
        raise InputError(
            f"{path} is an ONNX file, which is a whole model and not weights for one. Name it as the model."
        )
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        _verify_checksums(path)
        return _load_torch(path, inert)
    except Exception as error:  # a damaged file can fail in many ways
        if "Unsupported global" in str(error):
            reason = "it holds pickled objects, which could run code. Save model.state_dict() alone"
        else:
            reason = f"it is truncated, damaged or of another kind ({first_line(error)[:80]}). Use another copy"
        raise InputError(f"cannot load {path}: {reason}.") from None


def find_state_dict(content: Any) -> dict[str, Tensor]:
    """Return the state dict in a checkpoint, searching nested mappings but skipping the optimizer's state."""
    if not isinstance(content, Mapping):
        return {}
    for key in (*_NESTINGS, *content):
        if "optim" not in str(key) and (found := find_state_dict(content.get(key))):
            return found
    return {name: value for name, value in content.items() if isinstance(value, Tensor) and isinstance(name, str)}


def without_wrappers(state: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Remove the parts of names that DataParallel, torch.compile or a module around the model have added."""
    state = {
        name if name in wanted else ".".join(part for part in name.split(".") if part not in _WRAPPERS): value
        for name, value in state.items()
    }
    prefixes = {name.removesuffix(key) for key in list(wanted)[:1] for name in state if name.endswith(f".{key}")}
    prefix = max(["", *sorted(prefixes)], key=lambda prefix: sum(prefix + name in state for name in wanted))
    return {name.removeprefix(prefix): value for name, value in state.items()}


def load_weights(model: nn.Module, content: Any, example: Inputs | None = None) -> bool:
    """Load a state dict. Returns whether the model had to keep a new head."""
    wanted = model.state_dict()
    state = without_wrappers(find_state_dict(content), wanted)
    missing = [name for name in wanted if name not in state and not name.endswith("num_batches_tracked")]
    # An unknown top-level module, such as a loss, is skipped. An unknown layer inside a known module is an error.
    parts = {name.partition(".")[0] for name in wanted}
    extra = [
        name for name in state if (part := name.partition(".")[0]) not in parts and not part.isdigit() and not missing
    ]
    unexpected = [name for name in state if name not in wanted and name not in extra]
    misfits = [name for name in wanted if name in state and state[name].shape != wanted[name].shape]
    last = head_of(model, example) if misfits else ""
    head = [name for name in misfits if _is_head(name, last, model, state)]
    shapes = [f"{n} {list(state[n].shape)} for {list(wanted[n].shape)}" for n in misfits if n not in head]
    problems = {"missing": missing, "not in the model": unexpected, "of another shape": shapes}
    if any(problems.values()):
        listed = "; ".join(f"{kind}: {_some(names)}" for kind, names in problems.items() if names)
        raise InputError(f"these weights don't fit the model. Check model.name and model.args. Keys {listed}.")
    if extra:
        log.warning(f"These weights are not part of the model, and are skipped: {_some(extra)}.")
    if head:
        before, after = len(state[head[0]]), len(wanted[head[0]])
        log.warning(f"The weights have {before} classes and the model {after}, so {layer_name(head[0])} is a new head.")
    taken = {name: value for name, value in state.items() if name not in (*head, *extra)}
    untie_where_different(model, taken)
    load_state(model, dict(wanted) | taken)
    return bool(head)


def head_of(model: nn.Module, example: Inputs | None) -> str:
    """Return the name of the head's weight. The head is the last layer to run that the first output depends on."""
    probe, called = copy_model(model).eval().requires_grad_(), list[str]()
    weights = layer_weights(probe)
    for name in weights:
        owner_of(probe, name)[0].register_forward_hook(lambda *_, name=name: called.append(name))
    if example is not None:
        with torch.enable_grad(), suppress(RuntimeError, IndexError):  # the model check reports such errors
            tensors_in(call(probe, cloned(moved(example, device_of(probe)))))[0].sum().backward()
    return next((name for name in reversed(called) if weights[name].grad is not None), next(reversed(weights), ""))


def _is_head(name: str, last: str, model: nn.Module, state: Mapping[str, Tensor]) -> bool:
    """Tell whether a tensor belongs to a head whose number of outputs may differ between the model and the file.

    Its layer must have as many outputs as `last`, both in the model and in the file, and the same inputs in both.
    """
    weights, own = layer_weights(model), f"{name.rpartition('.')[0]}.weight"
    if last not in state or own not in weights or own not in state:
        return False
    same_outputs = (len(state[own]), len(weights[own])) == (len(state[last]), len(weights[last]))
    return same_outputs and state[own].shape[1:] == weights[own].shape[1:]


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
