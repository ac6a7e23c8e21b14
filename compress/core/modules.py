"""Looking at an nn.Module without changing it: its tensors, their names, and its outputs."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from compress.core.devices import random_state, set_random_state
from compress.core.inputs import Inputs, arguments_of, call, cloned, shapes_of, tensors_in
from compress.core.rebinding import rebind_forwards
from compress.errors import InputError, first_line

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_DROP_RATES = ("dropout", "attention_dropout", "dropout_prob", "drop_prob", "layerdrop")


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DataParallel, DDP and torch.compile."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrap(inner)


def broadcast_among_ranks(model: nn.Module) -> Callable[[Tensor], Tensor]:
    """Returns a function that gives each rank of a DDP model the first rank's tensor. Without DDP it does nothing."""
    wrapper = next((each for each in model.modules() if isinstance(each, nn.parallel.DistributedDataParallel)), None)

    def from_first_rank(values: Tensor) -> Tensor:
        if wrapper is None:
            return values
        shared = values.to(wrapper.device, copy=True).contiguous()
        torch.distributed.broadcast(shared, group=wrapper.process_group, group_src=0)
        return shared.to(values.device)

    return from_first_rank


def copy_model(model: nn.Module, shares_weights: bool = False) -> nn.Module:
    """Return a deep copy, also of a model that keeps results of its last forward pass as attributes.

    A copy that `shares_weights` takes no memory for them. Its parameters may be replaced, but not written to.
    """
    computed = [t for module in model.modules() for t in tensors_in(vars(module)) if t.grad_fn is not None]
    known: dict[int, Any] = {id(tensor): tensor.detach().clone() for tensor in computed}
    if shares_weights:
        plain = (each for each in model.parameters() if type(each) is nn.Parameter)
        known |= {id(each): nn.Parameter(each.detach(), each.requires_grad) for each in plain}
    return rebind_forwards(model, copy.deepcopy(model, known))


def load_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Some modules insist on the version numbers that a plain dict doesn't carry."""
    versioned = OrderedDict(state)
    vars(versioned).update(vars(model.state_dict()))
    model.load_state_dict(versioned)


def detection_transform(model: nn.Module) -> nn.Module | None:
    """The module in which one of torchvision's detectors resizes and normalizes its list of images."""
    return next((child for child in model.children() if type(child).__name__ == "GeneralizedRCNNTransform"), None)


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def owner_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def tensor_at(model: nn.Module, name: str) -> Tensor:
    tensor: Tensor = getattr(*owner_of(model, name))
    return tensor


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The live parameters and buffers of the state dict. A tied one appears under each of its names."""
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def preserve_state(model: nn.Module, training: bool = False) -> Iterator[None]:
    """Run the model in one mode, then put back its modes, its buffers and the random state."""
    device = device_of(model)
    buffers = {name: (buffer, buffer.clone()) for name, buffer in model.named_buffers()} if training else {}
    state = random_state(device)
    try:
        with in_mode(model, training):
            yield
    finally:
        set_random_state(state, device)
        for name, (buffer, saved) in buffers.items():
            buffer.data.copy_(saved)
            setattr(*owner_of(model, name), buffer)


def predict(model: nn.Module, inputs: Inputs, training: bool = False) -> list[Tensor]:
    with preserve_state(model, training), torch.no_grad():
        return tensors_in(call(model, cloned(inputs)))


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest difference, as a share of the largest expected value. Infinite where shapes differ or NaN occurs."""
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return float("inf")
    errors = [
        (got.float() - want.float()).abs().max() / want.float().abs().max().clamp_min(1e-20)
        for got, want in zip(actual, expected, strict=True)
        if want.numel()
    ] or [torch.zeros(())]
    return float(torch.stack(errors).detach().max().nan_to_num(nan=float("inf"), posinf=float("inf")))


def tolerance_for(outputs: Sequence[Tensor]) -> float:
    """How far two ways to compute the same may differ, as a share of the largest output."""
    coarse = any(output.dtype in (torch.float16, torch.bfloat16) or output.device.type != "cpu" for output in outputs)
    return 2e-2 if coarse else 1e-3  # GPUs convolve in TF32


@contextmanager
def explaining_refusals(model: nn.Module, inputs: Inputs) -> Iterator[None]:
    """Around the first call of a model with a user's inputs."""
    try:
        args, kwargs = arguments_of(inputs)
        inspect.signature(type(model).forward).bind(model, *args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"{type(model).__name__}.forward can't be called with {shapes_of(inputs)}: {error}. An example is a "
            "tensor, a tuple of arguments or a mapping of them. An item of data is inputs or (inputs, targets), so "
            "several positional inputs are written ((a, b),) or ((a, b), targets)."
        ) from None
    try:
        yield
    except (RuntimeError, IndexError) as error:
        raise InputError(
            f"the model cannot run on an input of shape {shapes_of(inputs)}: {first_line(error)}"
        ) from error


def remove_dropout(model: nn.Module) -> None:
    """Wherever a layer holds its rate: dropout, that of attention and recurrent layers, and stochastic depth."""
    for module in model.modules():
        drops = "Dropout" in type(module).__name__ or type(module).__name__ == "StochasticDepth"
        for name in ("p", *_DROP_RATES) if drops else _DROP_RATES:
            if isinstance(vars(module).get(name), float):
                setattr(module, name, 0.0)


class Bypass(nn.Module):
    """Stands where a block was. Unlike nn.Identity, it takes the masks and options that the block was given."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return x
