"""Counting parameters, non-zeros and multiply-accumulates. It needs no graph, only one forward pass."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from compress.core.inputs import Inputs, resize_batch, tensors_in
from compress.core.layers import layer_name, layer_weights, type_of_function
from compress.core.modules import predict
from compress.core.state import state_of


@dataclass
class LayerCost:
    name: str
    shape: list[int]
    params: int
    weights: int
    nonzeros: int
    macs: int
    """The multiply-accumulates for one input. Zero weights count too, because a dense kernel multiplies them."""

    @property
    def sparsity(self) -> float:
        return 1 - self.nonzeros / self.weights


class _MacCounter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.macs: Counter[int] = Counter()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if (layer := type_of_function(name)) and layer.kind != "embedding":
            weight = args[1] if len(args) > 1 else kwargs["weight"]
            positions = args[0] if layer.output_axis else result
            self.macs[id(getattr(weight, "stands_for", weight))] += positions.numel() * weight[0].numel()
        elif name.removesuffix("_cell") in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            steps = args[0].numel() // args[0].shape[-1]
            self.macs.update({id(w): steps * w.numel() for w in tensors_in(args[1:]) if isinstance(w, nn.Parameter)})
        elif name == "addmm":
            self.macs[id(args[2])] += result.numel() * len(args[2])
        elif name == "multi_head_attention_forward":
            tokens = args[0].numel() // args[0].shape[-1]
            for weight in (args[5], args[11]):
                self.macs[id(weight)] += 0 if weight is None else tokens * weight.numel()
        return result


def weight_macs(model: nn.Module, example: Inputs) -> dict[str, int]:
    """Return the multiply-accumulates for one input, by the name of each layer's weight."""
    with _MacCounter() as counter:
        predict(model, resize_batch(example, 2))
    return {name: counter.macs[id(weight)] // 2 for name, weight in layer_weights(model).items()}


def layer_costs(model: nn.Module, example: Inputs) -> list[LayerCost]:
    macs, parameters = weight_macs(model, example), dict(model.named_parameters())
    costs = []
    for name, weight in layer_weights(model).items():
        bias = parameters.get("bias".join(name.rsplit("weight", 1)))
        params = weight.numel() + (0 if bias is None else bias.numel())
        costs.append(
            LayerCost(
                layer_name(name), list(weight.shape), params, weight.numel(), int(weight.count_nonzero()), macs[name]
            )
        )
    return costs


def model_sparsity(model: nn.Module) -> float:
    """Return the fraction of the original weights that are zero or removed."""
    nonzeros = sum(int(weight.count_nonzero()) for weight in layer_weights(model).values())
    return 1 - nonzeros / max(state_of(model).masks.original_weights, 1)


def total_costs(model: nn.Module, example: Inputs) -> dict[str, int]:
    """Return the model's totals. `params` counts all of the network's parameters, the rest only layers' weights."""
    layers = layer_costs(model, example)
    params = sum(parameter.numel() for name, parameter in model.named_parameters() if not name.endswith(".log_scale"))
    return {"params": params} | {
        key: sum(getattr(layer, key) for layer in layers) for key in ("weights", "nonzeros", "macs")
    }
