"""The one place that uses torch's private names, so that a change in torch shows here."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.utils import _python_dispatch, _pytree

foreach_add_, foreach_copy_, foreach_mul_ = torch._foreach_add_, torch._foreach_copy_, torch._foreach_mul_
foreach_lerp, foreach_lerp_, foreach_sub = torch._foreach_lerp, torch._foreach_lerp_, torch._foreach_sub
foreach_add, fused_adam_ = torch._foreach_add, torch._fused_adam_
fake_quantize_with_mask = torch._fake_quantize_per_tensor_affine_cachemask_tensor_qparams
assume = torch._check
"""Tells torch's exporter a fact about a size that depends on the data."""
TorchDispatchMode = _python_dispatch.TorchDispatchMode
tree_map_only = _pytree.tree_map_only


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the arguments that an ATen operator changes in place.

    Batch norm's running statistics are included by name, since its schemas don't mark them as written.
    """
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(operator._schema.arguments)
        if argument.is_write or argument.name in ("running_mean", "running_var")
    ]


def forward_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    return module._forward_hooks


def forward_pre_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    return module._forward_pre_hooks


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return the module's own parameter dict, which is several times as fast as looking up its attributes."""
    return module._parameters


def replace_children(module: nn.Module, children: dict[str, nn.Module | None]) -> None:
    """Give the module a new dict of children. A shallow copy would otherwise share the original's."""
    module._modules = children


def remove_ddp_hooks(wrapper: nn.parallel.DistributedDataParallel) -> None:
    """Remove DDP's autograd hooks, which would otherwise stay until the wrapper is garbage collected."""
    wrapper._remove_autograd_hooks()


def clear_cublas_workspaces() -> None:
    """Frees the scratch memory that cuBLAS keeps for each stream. Its next call allocates a new one."""
    torch._C._cuda_clearCublasWorkspaces()


def compiler_error() -> type[Exception]:
    """Return the base class of torch.compile's errors. This imports the compiler."""
    error: type[Exception] = import_module("torch._dynamo.exc").TorchDynamoException
    return error


def version_of(tensor: torch.Tensor) -> int:
    """Return the tensor's version counter, which rises whenever the tensor or a view of it is written to."""
    return tensor._version


def takes_keywords(module: nn.Module, hook: int) -> bool:
    """Tell whether the forward hook or pre-hook with this id was registered with `with_kwargs=True`."""
    return hook in module._forward_pre_hooks_with_kwargs or hook in module._forward_hooks_with_kwargs
