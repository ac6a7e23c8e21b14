"""Captures recorded steps as CUDA graphs, and frees all of a trainer's graphs together."""

import warnings
from functools import cache

import torch

from compress.core.internals import clear_cublas_workspaces
from compress.training.recording import Recording


class CudaCaptures:
    """Owns every graph that was captured for one trainer, including those that failed or were rejected.

    From torch 2.12, destroying a graph frees the cuBLAS workspace of the stream that it was captured on, and all
    trainers share one stream. So no graph is left to the garbage collector, and none is destroyed before the others.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._pool_owner: torch.cuda.CUDAGraph | None = None

    def capture(self, recording: Recording) -> torch.cuda.CUDAGraph:
        """Captures the recorded calls, so that no Python of the model runs again."""
        graph, stream = torch.cuda.CUDAGraph(), _side_stream(self.device)
        self._graphs.append(graph)
        # No graph leaves anything in its own memory for later, so all can share one pool.
        pool = None if self._pool_owner is None else self._pool_owner.pool()
        torch.cuda.synchronize(self.device)
        try:
            # The outer context restores the stream, which torch.cuda.graph leaves current if the capture fails.
            with torch.cuda.stream(stream), warnings.catch_warnings(action="ignore"):
                _warm_up(recording)
                # cuBLAS now has to allocate a new workspace in the graph's pool, which lives as long as the graph.
                clear_cublas_workspaces()
                # The mode is thread_local because a data loader's thread may pin memory meanwhile.
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    recording.replay()
        finally:
            torch.cuda.synchronize(self.device)
            clear_cublas_workspaces()  # A later capture must not use a workspace in this graph's pool.
        self._pool_owner = graph
        return graph

    def release(self) -> None:
        if self._graphs:
            torch.cuda.synchronize(self.device)  # A replay may still be running.
        self._pool_owner = None
        while self._graphs:
            self._graphs.pop().reset()


def _warm_up(recording: Recording) -> None:
    """Replay once so that libraries create their handles. A hidden synchronization raises here, before the capture."""
    strictness = torch.cuda.get_sync_debug_mode()
    recording.undo()
    torch.cuda.set_sync_debug_mode("error")
    try:
        recording.replay()
    finally:
        torch.cuda.set_sync_debug_mode(strictness)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
