"""Finding the biases and batch norms that can make a zeroed filter's output nonzero."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from torch import fx, nn

from compress.core.layers import type_of
from compress.core.modules import BATCH_NORMS, owner_of, tensor_at
from compress.core.samples import Samples
from compress.errors import InputError
from compress.graph.capture import capture, trace_without_example
from compress.graph.folding import readers
from compress.graph.operators import module_of, operator_of


class Companions:
    """Finds the batch norm and the per-channel parameters that belong to each of the named weights."""

    def __init__(self, samples: Samples, weights: Iterable[str]) -> None:
        self.model = samples.model
        chains = _chains(samples)
        self._chains = {name: chains.get(name.rpartition(".")[0], []) for name in weights}

    def norm(self, weight: str) -> nn.Module | None:
        """Return the batch norm that reads the layer's output, if there is one."""
        modules = [self.model.get_submodule(path) for path in self._chains[weight][:1]]
        return next((module for module in modules if isinstance(module, BATCH_NORMS)), None)

    def shifts(self, weight: str) -> list[str]:
        """Return the names of the parameters that have one entry per filter and must be zeroed with the filter."""
        layer, attribute = owner_of(self.model, weight)
        if attribute != "weight" or not ((found := type_of(layer)) and not found.output_axis):
            return []
        names = []
        for path in (weight.rpartition(".")[0], *self._chains[weight]):
            for role, parameter in self.model.get_submodule(path).named_parameters(recurse=False):
                if role in ("weight", "bias") and parameter.shape == (len(tensor_at(self.model, weight)),):
                    names.append(f"{path}.{role}".lstrip("."))
        return names


def _chains(samples: Samples) -> dict[str, list[str]]:
    """Map each layer to the chain of channel-wise modules after it, each the sole consumer of the value before it.

    If the model can't be traced, pair each batch norm with the module that is registered before it.
    """
    model = samples.model
    try:
        graph = capture(model, samples.example())["eval"] if samples.has_example else trace_without_example(model)
    except InputError:
        pairs = pairwise(model.named_modules())
        return {path: [after] for (path, _), (after, module) in pairs if isinstance(module, BATCH_NORMS)}
    return {str(node.target): _follow(node, model) for node in graph.nodes if node.op == "call_module"}


def _follow(node: fx.Node, model: nn.Module) -> list[str]:
    chain = []
    while len(users := readers(node, model)) == 1:
        node = users[0]
        module: Any = module_of(node, model) if node.op == "call_module" else None
        is_conv = module is not None and operator_of(node, model).kind == "conv"
        depthwise = is_conv and 1 < module.groups == module.in_channels == module.out_channels
        if not depthwise and operator_of(node, model).kind not in ("batch_norm", "pointwise", "spatial"):
            break
        if module is not None:
            chain.append(str(node.target))
    return chain
