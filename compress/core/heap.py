"""Keeping the process's memory near what its tensors need. Most of this applies to glibc's allocator only."""

import ctypes
import gc
import mmap
import os
import platform
import time
from pathlib import Path

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_SECONDS_BETWEEN_LOOKS, _TOLERATED_GROWTH = 2.0, 200_000_000
"""Both are guesses. A trim costs the time to fault the loop's working memory in again."""


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks. By default it unmaps them, and every step then faults in fresh pages."""
    if _HAS_GLIBC:
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 1 << 28)
        libc.mallopt(trim_threshold, 1 << 30)


def limit_kernel_caches() -> None:
    """Make oneDNN and torch cache fewer compiled kernels. They read these variables at their first use.

    Each new length of a text compiles kernels that are rarely used again. The default of 1,024 held 0.9 GB while
    distilling DistilBERT in bfloat16, and was no faster.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")


def release_freed_memory() -> None:
    """Return freed heap memory to the system.

    This helps when blocks of one size have been freed, and the next ones have another size and can't reuse the gaps.
    """
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def collect_garbage() -> None:
    """Free unused traced, quantized and trained copies of a model, which reference cycles keep alive."""
    gc.collect()
    release_freed_memory()


class HeapTrimmer:
    """Returns freed memory to the system whenever a loop has grown the process.

    Batches of varying shapes leave gaps in the heap that later ones don't fit. Without trimming, distilling DistilBERT
    grew by a gigabyte a minute, and judging SmolLM2 by 200 MB a batch.
    """

    def __init__(self) -> None:
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        self._needed: int | None = None
        """The resident bytes at the first look, before gaps have built up."""

    def after_batch(self) -> None:
        if not _HAS_GLIBC or time.monotonic() < self._next_look:
            return
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        if self._needed is None:
            self._needed = resident
        elif resident > self._needed + _TOLERATED_GROWTH:
            release_freed_memory()
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
