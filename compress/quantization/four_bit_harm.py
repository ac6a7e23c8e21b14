"""Estimating the loss that 4-bit quantization of each weight would cause, without rounding any.

A layer's loss, or harm, is the variance of the noise in its outputs, times the curvature of the imitation loss along
those outputs. With compensated rounding (GPTQ), a weight's error counts only as far as its input can't be predicted
from the inputs whose weights are rounded later.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, fx

from compress.answers.inference import answer_of
from compress.calibration.engine import Calibration
from compress.calibration.hessian import Hessian, outlier_factors
from compress.calibration.sensitivity import watch_gradients
from compress.core.devices import bfloat16_products
from compress.core.generators import is_decoder
from compress.core.modules import tensor_at
from compress.core.progress import progress
from compress.core.samples import Samples
from compress.graph.capture import capture
from compress.graph.operation import Operation
from compress.graph.operators import source_of, weight_name
from compress.quantization.quantizers import in_groups, spread

_STEPS = 15
_DAMPING = 0.02


def four_bit_harms(samples: Samples, inputs: int, group_size: int) -> dict[str, float]:
    """Return the estimated loss per input, by the name of each linear layer's or embedding's weight."""
    model, batches = samples.model, partial(samples.inputs, limit=inputs)
    graph = capture(model, samples.example(), to_run=True)["eval"]
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    weights = {node: name for node in graph.nodes if (name := weight_name(node, model, ("linear", "embedding")))}
    curvatures = _curvatures(samples, graph, list(weights), inputs)
    walk = Calibration(model, graph, batches)
    harms, source, variances = defaultdict[str, float](float), None, torch.zeros(0)
    for node, name in progress([item for item in weights.items() if item[0] in curvatures], "Measuring"):
        samples.deadline.check()
        operation, stored = Operation.of_node(node, model), tensor_at(model, name)
        noise = _rounding_variances(operation.outputs_first(stored.detach().float()), group_size)
        if operation.kind == "embedding":
            harm = curvatures[node] @ noise.mean(0)
        else:
            if source is not source_of(node):
                source, variances = source_of(node), _unpredictable_variances(walk, node, operation)
            harm = curvatures[node] @ noise @ variances if len(variances) else torch.zeros(())
        harms[names[id(stored)]] += float(harm) / 2
    return dict(harms)


def _rounding_variances(weight: Tensor, group_size: int) -> Tensor:
    low, high = in_groups(weight, group_size).aminmax(dim=-1)
    return spread(((high - low) / _STEPS).square() / 12, group_size, weight)


def _curvatures(samples: Samples, graph: fx.Graph, nodes: list[fx.Node], inputs: int) -> dict[fx.Node, Tensor]:
    """Return the squared gradient along each output of each layer, summed over an input's tokens."""
    totals: dict[fx.Node, Tensor] = {}
    skipped = int(is_decoder(samples.model))

    def see(node: fx.Node, gradient: Tensor) -> None:
        gradient = gradient[:, skipped:] if gradient.ndim == 3 else gradient
        totals[node] = totals.get(node, 0) + gradient.flatten(0, -2).square().sum(0)

    def watch(node: fx.Node, _: Tensor) -> Callable[[Tensor], None]:
        return partial(see, node)

    answer = partial(answer_of, samples)
    count = watch_gradients(samples.model, graph, set(nodes), samples.inputs(limit=inputs), answer, watch)
    return {node: total.nan_to_num() / count for node, total in totals.items()}


@torch.no_grad()
def _unpredictable_variances(walk: Calibration, node: fx.Node, operation: Operation) -> Tensor:
    """Return each input's conditional variance given all smaller inputs, which GPTQ rounds after it."""
    seen, parts = Hessian(operation), []
    with bfloat16_products():
        walk.advance(node)
        for (value,) in walk.values([source_of(node)]):
            seen.see(value * outlier_factors(value))
    for (matrix,) in seen.matrices():
        diagonal = matrix.diagonal()
        diagonal += _DAMPING * (diagonal + diagonal.median()) + 1e-20
        order = diagonal.argsort()
        factor, failed = torch.linalg.cholesky_ex(matrix[order][:, order])
        parts.append((diagonal if failed else factor.diagonal().square()[order.argsort()]) / seen.rows)
    return torch.cat(parts) if parts else torch.zeros(0)
