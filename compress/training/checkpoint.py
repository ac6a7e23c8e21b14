"""The checkpoint format: plain tensors and data that describe a model well enough to rebuild it."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from compress.config.hub import trusting
from compress.config.models import ONNX, PROGRAM, is_onnx_file
from compress.config.spelling import option
from compress.config.usercode import names_code
from compress.core.files import write_file
from compress.core.inputs import Inputs, as_inputs, batch_size, moved, named_inputs, with_tensors
from compress.core.layers import layer_weights
from compress.core.modules import device_of, load_state, owner_of, predict
from compress.core.padding import masks_among
from compress.core.state import state_of
from compress.errors import InputError, first_line
from compress.importing.module import ImportedModel
from compress.models.catalog import build_model
from compress.models.standardize import STANDARDIZE, standardized
from compress.models.weights import head_of, load_weights, read_tensors
from compress.scheduling import structure

FORMAT = "nncompress-checkpoint"
VERSION = 3
_TENSOR = torch.zeros(0)
"""Stands for each tensor in a stored tree of arguments."""
Checkpoint = dict[str, Any]


def describe_model(model: nn.Module, name: str | None = None, args: Mapping[str, Any] | None = None) -> Any:
    """Return the name and arguments that rebuild the model. An imported model stores its graph, not its file."""
    if isinstance(model, ImportedModel):
        return {"name": name if name and is_onnx_file(name) else ONNX, "args": {PROGRAM: model.program}}
    return name and {"name": name, "args": args}


def describe_input(model: nn.Module, example: Inputs) -> dict[str, Any]:
    """Describe the model's inputs, so that `example_for` can generate some.

    The result has the first tensor's `shape` and `dtype`. Unless the input is a single tensor, it also has the whole
    tree as `arguments`, and each tensor's description as `tensors`.
    """
    named = named_inputs(model, example := as_inputs(example))
    masks = masks_among(named)
    leaves = [_describe(tensor, masks.get(name), batch_size(example)) for name, tensor in named.items()]
    return (
        leaves[0]
        if isinstance(example, Tensor)
        else leaves[0] | {"arguments": with_tensors(example, [_TENSOR] * len(leaves)), "tensors": leaves}
    )


def _describe(tensor: Tensor, real: Tensor | None, batch: int) -> dict[str, Any]:
    """Describe one input tensor. Its content is not stored, only what is needed to generate a valid one."""
    described = {"shape": list(tensor.shape[1:]), "dtype": str(tensor.dtype).removeprefix("torch.")}
    if tensor.shape[:1] != (batch,):
        described["whole_shape"] = list(tensor.shape)
    if real is not None and real.any():
        return described | {"range": [int(tensor[real][0])] * 2}
    return described if tensor.is_floating_point() else described | {"range": [int(tensor.min()), int(tensor.max())]}


def example_for(checkpoint: Checkpoint) -> Inputs:
    """Return random inputs that the checkpoint's model accepts."""
    described, generator = checkpoint["input"], torch.Generator().manual_seed(0)

    def made_up(leaf: dict[str, Any]) -> Tensor:
        shape, dtype = leaf.get("whole_shape", (2, *leaf["shape"])), getattr(torch, leaf["dtype"])
        if "range" in leaf:
            return torch.randint(leaf["range"][0], leaf["range"][1] + 1, shape, generator=generator).to(dtype)
        return torch.rand(shape, generator=generator).mul(2).sub(1).to(dtype)

    return with_tensors(described.get("arguments", _TENSOR), map(made_up, described.get("tensors", [described])))


def snapshot_of(model: nn.Module) -> dict[str, Any]:
    state = {
        name: value.cpu().contiguous() if isinstance(value, Tensor) else value
        for name, value in model.state_dict().items()
    }
    return state_of(model).state_dict() | {"state": state}


def write(path: Path, content: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save({**content, "format": FORMAT, "version": VERSION}, buffer)
    write_file(path, buffer.getbuffer())


def is_checkpoint(content: Any) -> bool:
    return isinstance(content, dict) and content.get("format") == FORMAT


def validated(content: Any, path: Path) -> Checkpoint:
    if not is_checkpoint(content):
        raise InputError(
            f"{path} is not an nncompress checkpoint. A plain state dict goes in a recipe's model.weights."
        )
    if content["version"] > VERSION:
        newer = f"format version {content['version']}, and this nncompress reads up to {VERSION}"
        raise InputError(f"{path} has {newer}. Upgrade nncompress.")
    checkpoint: Checkpoint = content
    return checkpoint


def read(path: Path) -> Checkpoint:
    return validated(read_tensors(path), path)


def require_trust(names: list[str | None], trust_code: bool) -> None:
    if not trust_code and (code := [name for name in names if name and names_code(name)]):
        raise InputError(
            f"this checkpoint names the code {code[0]}, and loading would run it. If you trust it, pass "
            f"{option('trust_code')}. In Python you can also pass a model of your own as model=."
        )


def rebuild(checkpoint: Checkpoint, model: nn.Module | None = None, trust_code: bool = False) -> nn.Module:
    if model is None:
        if checkpoint["model"] is None:
            raise InputError("this checkpoint does not name its model. Pass a newly built one as model=.")
        require_trust([checkpoint["model"]["name"]], trust_code)
        with torch.random.fork_rng([]), trusting(trust_code):
            model = build_model(checkpoint["model"]["name"], checkpoint["model"]["args"])
    model = standardized(model, checkpoint["model"] and checkpoint["model"]["args"].get(STANDARDIZE))
    if any(map(is_lazy, model.parameters())):
        predict(model, example_for(checkpoint))
    restore(model, checkpoint)
    return model.eval()


def restore(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Give a model of the right architecture the checkpoint's widths, quantizers, weights and masks."""
    structure.restore(model, checkpoint["structure"], lambda: moved(example_for(checkpoint), device_of(model)))
    try:
        load_state(model, checkpoint["state"])
    except RuntimeError as error:
        details = first_line(RuntimeError(str(error).partition("\n")[2]))[:300]
        raise InputError(f"the checkpoint does not fit {type(model).__name__}. {details}") from None
    state_of(model).masks.load_state_dict(checkpoint["masks"])


def restore_as_start(model: nn.Module, checkpoint: Checkpoint) -> bool:
    """Like `restore`, but keep a new head if the number of classes differs. Return whether it did."""
    weight = layer_weights(model)[head := head_of(model, example_for(checkpoint))]
    saved = checkpoint["structure"]["shapes"].get(head, weight.shape)
    if saved[0] == len(weight):
        restore(model, checkpoint)
        return False
    if checkpoint["structure"]["quantization"]:
        raise InputError(
            f"this quantized checkpoint has {saved[0]} classes, not {len(weight)}. Start from its float version."
        )
    own = {
        name: list(tensor.shape)
        for name, tensor in model.state_dict().items()
        if name.rpartition(".")[0] == head.rpartition(".")[0]
    }
    shapes = checkpoint["structure"]["shapes"] | own | {head: [len(weight), *saved[1:]]}
    structure.restore(model, checkpoint["structure"] | {"shapes": shapes}, lambda: example_for(checkpoint))
    owner_of(model, head)[0].reset_parameters()  # type: ignore[operator]
    load_weights(model, checkpoint["state"], example_for(checkpoint))
    masks = {name: mask for name, mask in checkpoint["masks"]["masks"].items() if name not in own}
    state_of(model).masks.load_state_dict(checkpoint["masks"] | {"masks": masks})
    return True
