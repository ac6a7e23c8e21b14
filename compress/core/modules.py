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
    """Return the model inside any DataParallel, DDP and torch.compile wrappers."""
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
    """Load a state dict with the model's own version metadata, which some modules need and a plain dict lacks."""
    versioned = OrderedDict(state)
    vars(versioned).update(vars(model.state_dict()))
    model.load_state_dict(versioned)


def detection_transform(model: nn.Module) -> nn.Module | None:
    """Return the module in which a torchvision detector resizes and normalizes its images, or None."""
    return next((child for child in model.children() if type(child).__name__ == "GeneralizedRCNNTransform"), None)


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def owner_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Return the module that holds the tensor of this dotted name, and the tensor's attribute name there."""
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def tensor_at(model: nn.Module, name: str) -> Tensor:
    tensor: Tensor = getattr(*owner_of(model, name))
    return tensor


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict's parameters and buffers, not detached. A tied one appears under each of its names."""
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Put the model in training or evaluation mode, and restore each module's own mode afterwards."""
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
    """Return the model's output tensors, without gradients. Its state and the inputs stay unchanged."""
    with preserve_state(model, training), torch.no_grad():
        return tensors_in(call(model, cloned(inputs)))


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest max|actual - expected| / max|expected| of any pair, or infinity for NaN or unequal shapes."""
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return float("inf")
    errors = [
        (got.float() - want.float()).abs().max() / want.float().abs().max().clamp_min(1e-20)
        for got, want in zip(actual, expected, strict=True)
        if want.numel()
    ] or [torch.zeros(())]
    return float(torch.stack(errors).detach().max().nan_to_num(nan=float("inf"), posinf=float("inf")))


def tolerance_for(outputs: Sequence[Tensor]) -> float:
    """Return the `relative_error` that is allowed between two ways of computing these outputs."""
    coarse = any(output.dtype in (torch.float16, torch.bfloat16) or output.device.type != "cpu" for output in outputs)
    return 2e-2 if coarse else 1e-3  # GPUs convolve in TF32


@contextmanager
def explaining_refusals(model: nn.Module, inputs: Inputs) -> Iterator[None]:
    """Wrap the first call of a model on a user's inputs, and turn a failure into an InputError that explains it."""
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
    """Set all dropout rates to zero, including those of attention, recurrent layers and stochastic depth."""
    for module in model.modules():
        drops = "Dropout" in type(module).__name__ or type(module).__name__ == "StochasticDepth"
        for name in ("p", *_DROP_RATES) if drops else _DROP_RATES:
            if isinstance(vars(module).get(name), float):
                setattr(module, name, 0.0)


class Bypass(nn.Module):
    """Replaces a removed block, and returns its input. Unlike nn.Identity, it accepts the block's other arguments."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return x
