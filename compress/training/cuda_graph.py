"""Replaying a forward and backward pass as one CUDA graph, which removes the cost of launching its kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from compress.core.inputs import cloned, shapes_of, tensors_in
from compress.core.internals import foreach_copy_
from compress.core.modules import preserve_state
from compress.core.samples import Batch

Pass = Callable[[Batch, float], tuple[Tensor, Any]]
_WARM_UP_PASSES = 3


class CapturedPass:
    def __init__(self, run: Pass, model: nn.Module, batch: Batch) -> None:
        # Without ids, nothing inside decides on the host what to compute.
        self.batch = Batch(cloned(batch.inputs), cloned(batch.targets))
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with preserve_state(model, training=True):
            with torch.cuda.stream(stream):
                for _ in range(_WARM_UP_PASSES):
                    run(self.batch, 1.0)
            torch.cuda.current_stream().wait_stream(stream)
        model.zero_grad()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.loss, self.outputs = run(self.batch, 1.0)
        self.gradients = [(parameter, parameter.grad) for parameter in model.parameters()]

    def fits(self, batch: Batch) -> bool:
        return shapes_of(batch[:2]) == shapes_of(self.batch[:2])

    def replay(self, batch: Batch) -> tuple[Tensor, Any]:
        foreach_copy_(tensors_in(self.batch), tensors_in(batch[:2]))
        self.graph.replay()
        for parameter, gradient in self.gradients:
            parameter.grad = gradient
        return self.loss.clone(), self.outputs
