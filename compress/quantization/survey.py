"""A first pass over the calibration data, so that bad data is found while the model is still unchanged."""

from collections import Counter
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, fx, nn

from compress.calibration.engine import Batches, observe
from compress.calibration.hessian import PatchStatistics
from compress.core.placement import Placement
from compress.errors import InputError
from compress.graph.node_facts import key_of
from compress.graph.operation import Operation
from compress.graph.operators import shape_of


class Survey:
    """Runs the calibration data once, to check that values are finite and to collect a few statistics."""

    def __init__(
        self, model: nn.Module, graph: fx.Graph, placement: Placement, batches: Batches, sampled: Iterable[fx.Node] = ()
    ) -> None:
        self.placement = placement
        self.peaks: dict[str, Tensor] = {}
        """The largest magnitude of each channel along axis 1, by the key of the quantized value."""
        self.outputs = Counter[str]()
        """The number of values that each layer has output, by its key."""
        self.samples = {node: PatchStatistics(Operation()) for node in sampled}
        """The statistics of the `sampled` values, whose channels are on the last axis."""
        self._inputs_are_finite = True
        observe(
            model,
            graph,
            batches,
            outputs={node: partial(self._see, node) for node in graph.nodes if self._matters(node)},
        )

    def _matters(self, node: fx.Node) -> bool:
        return node.op == "placeholder" or self._is_quantized(node)

    def _is_quantized(self, node: fx.Node) -> bool:
        """Tell whether the node is a quantized layer, its input or a quantized activation.

        Only these values must be finite. Attention masks are infinite, and a model may fill in missing inputs.
        """
        near_layer = any(key_of(other) in self.placement["layers"] for other in (node, *node.users))
        return near_layer or key_of(node) in self.placement["activations"]

    def _describe_non_finite(self, node: fx.Node) -> str:
        where = "a layer's input" if node.op == "placeholder" else f"the output of {key_of(node).lstrip(':')}"
        if self._inputs_are_finite:
            return f"{where} has NaN or infinite values. Check the data and the float model's weights."
        fix = "Fill them in, either in the data or in the model before its first layer."
        return f"the calibration inputs have NaN or infinite values, and so has {where}. {fix}"

    def _see(self, node: fx.Node, value: Tensor) -> None:
        key = key_of(node)
        if not value.sum().isfinite():
            self._inputs_are_finite &= node.op != "placeholder"
            if self._is_quantized(node):
                raise InputError(self._describe_non_finite(node))
        self.outputs[key] += value.numel()
        if node in self.samples:
            self.samples[node].see(value)
        if key in self.placement["activations"] and value.shape[1:2] == (shape_of(node) or ())[1:2] != ():
            others = [dim for dim in range(value.ndim) if dim != 1]
            largest = torch.maximum(value.amax(others), -value.amin(others))
            self.peaks[key] = torch.maximum(self.peaks.get(key, largest), largest)
