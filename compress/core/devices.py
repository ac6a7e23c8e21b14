"""Choosing a device, and the few things that depend on it."""

import gc
import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from compress.errors import InputError, first_line


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"'{name}' is not available here ({first_line(error)}). Use auto or cpu.") from None


def reads_are_free(device: torch.device) -> bool:
    """Tell whether the host can read a tensor's values without waiting for queued kernels."""
    return device.type == "cpu"


def has_graphs(device: torch.device) -> bool:
    """Tell whether the device supports CUDA graphs."""
    return device.type == "cuda"


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor to the device, asynchronously if it goes from the CPU to CUDA.

    Only a copy from pinned memory to CUDA is safe without blocking. Any other could read freed memory.
    """
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def solve_positive_definite(matrix: torch.Tensor, right: torch.Tensor | None = None) -> torch.Tensor:
    """Returns matrix⁻¹·right, or the inverse if `right` is None, on any device.

    MPS lacks `cholesky_inverse` in torch 2.10 and `cholesky_solve` up to 2.11. Two triangular solves replace them.
    """
    factor = torch.linalg.cholesky(matrix)
    try:
        return torch.cholesky_inverse(factor) if right is None else torch.cholesky_solve(right, factor)
    except NotImplementedError:
        if right is None:
            right = torch.diag_embed(matrix.new_ones(matrix.shape[:-1]))
        halfway = torch.linalg.solve_triangular(factor, right, upper=False)
        solution: torch.Tensor = torch.linalg.solve_triangular(factor.mT.contiguous(), halfway, upper=True)
        return solution


@contextmanager
def frozen_garbage_collector() -> Iterator[None]:
    """Keep Python's garbage collector away from the objects that exist already.

    torch and transformers hold over a million of them, and each full collection would spend a second on those.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def bfloat16_products() -> Iterator[None]:
    """Let a CPU that supports bfloat16 use it for float32 matrix products, which is about 2.5 times as fast.

    This adds an error of 0.3%, so it suits estimates whose own noise is far larger.
    """
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    earlier, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = earlier


def derive_seed(*parts: object) -> int:
    """Hash the parts to a seed. It depends on nothing else, so a resumed run draws the same numbers."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def seeded(*parts: object, device: torch.device | str = "cpu") -> torch.Generator:
    """Return a random generator whose seed is derived from the parts."""
    return torch.Generator(device).manual_seed(derive_seed(*parts))


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def random_state(device: torch.device) -> dict[str, Any]:
    numpy_state: Any = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (numpy_state[0], torch.from_numpy(numpy_state[1].astype(np.int64)), *numpy_state[2:]),
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    kind, keys, *rest = state["numpy"]
    np.random.set_state((kind, keys.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
