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
TorchDispatchMode = _python_dispatch.TorchDispatchMode
tree_map_only = _pytree.tree_map_only


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """What an ATen operator changes in place. Batch norm's schemas don't admit to the running statistics."""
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
    """Several times as quick as looking up the module's attributes."""
    return module._parameters


def replace_children(module: nn.Module, children: dict[str, nn.Module | None]) -> None:
    """For a shallow copy, which would otherwise share its table of children with the original."""
    module._modules = children


def remove_ddp_hooks(wrapper: nn.parallel.DistributedDataParallel) -> None:
    """They would otherwise last until the garbage collector finds the wrapper."""
    wrapper._remove_autograd_hooks()


def clear_cublas_workspaces() -> None:
    """Frees the scratch memory that cuBLAS keeps for each stream. Its next call allocates a new one."""
    torch._C._cuda_clearCublasWorkspaces()


def compiler_error() -> type[Exception]:
    """The base of torch.compile's errors. Asking for it imports the compiler."""
    error: type[Exception] = import_module("torch._dynamo.exc").TorchDynamoException
    return error


def version_of(tensor: torch.Tensor) -> int:
    """It rises whenever the tensor, or a view of it, is written to."""
    return tensor._version


def takes_keywords(module: nn.Module, hook: int) -> bool:
    return hook in module._forward_pre_hooks_with_kwargs or hook in module._forward_hooks_with_kwargs
