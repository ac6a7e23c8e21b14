"""Rounding the layers sequentially, each fitted to that layer's output in the dense (unquantized) model.

Two calibration passes go over the graph side by side. The dense pass runs a layer just before it is rounded, and the
other just after, so no copy of the model is needed. Each layer then also compensates the errors of the layers before
it.
"""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from itertools import groupby

import torch
from torch import Tensor, fx, nn

from compress.calibration.engine import Batches, Calibration, has_costly_passes
from compress.calibration.hessian import Hessian, Regression, outlier_factors
from compress.config.quantization import QuantizeSettings
from compress.core.deadline import Deadline
from compress.core.devices import bfloat16_products
from compress.core.heap import release_freed_memory
from compress.core.progress import progress
from compress.errors import InputError
from compress.graph.folding import shortcut_beside
from compress.graph.operators import source_of
from compress.quantization.errors import record_error
from compress.quantization.quantized import quantizers_of
from compress.quantization.quantizers import QuantizedLayer
from compress.quantization.ranges import calibrate_weights
from compress.quantization.rounding import round_compensated

_STEP_TOWARD_DENSE = 0.5
"""Weights move this share of the way to their least-squares fit. The whole way would overfit the calibration data."""
_RIDGE = 0.02
_TABLE_DAMPING = 0.05
"""The extra damping of a weight that is tied to an embedding, whose look-ups gain nothing from compensation."""


@torch.no_grad()
def round_in_sequence(
    model: nn.Module,
    graph: fx.Graph,
    layers: Mapping[fx.Node, QuantizedLayer],
    batches: Batches,
    settings: QuantizeSettings,
    deadline: Deadline,
) -> None:
    quantizers = quantizers_of(model)
    dense, rounded = (Calibration(model, graph, batches) for _ in range(2))
    is_large = has_costly_passes(model)
    products = bfloat16_products if is_large else nullcontext
    groups = list(_siblings(layers))
    # Rounded weights are written into the model, so both passes can run with the quantizers off.
    with quantizers.only():
        with products():
            dense.advance(groups[0][0])
        for group, following in progress(list(zip(groups, [*groups[1:], None], strict=True)), "Calibrating"):
            deadline.check()
            tied = {node: _sharing_weight(layers[node], quantizers.layers) for node in group}
            with products():
                rounded.advance(group[0])
                seen = _statistics(group, layers, dense, rounded, refits=all(len(each) == 1 for each in tied.values()))
                if following:
                    dense.advance(following[0])
            first = 0
            if seen.rows:
                for node in group:
                    outputs = slice(first, first := first + len(layers[node].weight))
                    _round(layers[node], tied[node], seen, outputs, settings)
            if is_large:
                release_freed_memory()


def _siblings(layers: Mapping[fx.Node, QuantizedLayer]) -> Iterator[list[fx.Node]]:
    """Yield runs of linear layers that read the same value, as q, k and v do. A weight counts at its first use."""
    first_uses: dict[int, fx.Node] = {}
    for node in sorted(layers):
        first_uses.setdefault(id(layers[node].stored_weight), node)
    for _, group in groupby(first_uses.values(), lambda n: n if layers[n].operation.kernel else source_of(n)):
        yield list(group)


def _sharing_weight(layer: QuantizedLayer, layers: list[QuantizedLayer]) -> list[QuantizedLayer]:
    return [other for other in layers if other.stored_weight is layer.stored_weight]


def _statistics(
    group: list[fx.Node],
    layers: Mapping[fx.Node, QuantizedLayer],
    dense: Calibration,
    rounded: Calibration,
    refits: bool,
) -> Hessian:
    first, sources = layers[group[0]], [source_of(group[0])]
    seen = Hessian(first.operation)
    if refits:
        weight = torch.cat([first.operation.matrix(layers[node].weight.float()) for node in group], 1)
        seen = Regression(first.operation, 1, weight)
        # A layer that writes into a residual stream also compensates the error that the stream has accumulated.
        if len(group) == 1 and not first.operation.kernel and (shortcut := shortcut_beside(group[0], dense.model)):
            sources.append(shortcut)
    for (own, *own_stream), (original, *stream) in zip(rounded.values(sources), dense.values(sources), strict=True):
        if not own.sum().isfinite():
            raise InputError(f"the inputs of {first.name} have NaN or infinite values. Check the data and the weights.")
        factors = 1 if first.operation.kernel else outlier_factors(original)
        if isinstance(seen, Regression):
            seen.compare(own * factors, original * factors, _stream_error(own_stream, stream, factors))
        else:
            seen.see(own * factors)
    return seen


def _stream_error(own: list[Tensor], original: list[Tensor], factors: Tensor | float) -> Tensor | None:
    return (original[0] - own[0]) * factors * outlier_factors(original[0]) if own else None


def _round(
    layer: QuantizedLayer, tied: list[QuantizedLayer], seen: Hessian, outputs: slice, settings: QuantizeSettings
) -> None:
    """Refit and round one layer, and correct its bias. `outputs` selects its rows among those of its siblings."""
    weight, bias = layer.float_form()
    before, operation = weight.clone(), layer.operation
    mean_residual = torch.zeros_like(bias)
    if isinstance(seen, Regression) and operation.groups == 1:
        change = operation.outputs_first(_toward_dense(seen, outputs).reshape(weight.shape))
        layer.stored_weight.add_(change * (layer.stored_weight != 0))  # A pruned weight stays zero.
        mean_residual = seen.residual_sum[0, outputs] / seen.rows * layer.folding()[0].flatten()
    calibrate_weights(layer, importance=seen.diagonal() if layer.group_size else None)
    for other in tied:
        if other.log_scale is layer.log_scale:
            other.zero_point.copy_(layer.zero_point)
    is_table = any(other.operation.kind == "embedding" for other in tied)
    round_compensated(layer, seen, _TABLE_DAMPING if is_table else 0)
    if settings.bias_correction and layer.last_bias is not None and len(tied) == 1:
        lost = operation.matrix(before - layer.integer_form().dequantized()[0])
        layer.shift += (lost @ seen.mean[..., None]).flatten() + mean_residual
    record_error(layer, (before, bias), seen.sample)


def _toward_dense(seen: Regression, outputs: slice) -> Tensor:
    """Return the change of the weights that brings their outputs nearer to the dense model's, by ridge regression."""
    changes = []
    for hessian, moment in zip(seen.matrices(), seen.moments, strict=True):
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        damping = _RIDGE * (1 + 4 * hessian.shape[1] / seen.rows)
        diagonal += damping * (diagonal + diagonal.median()) / 2 + 1e-20
        factor, failed = torch.linalg.cholesky_ex(hessian)
        half = torch.linalg.solve_triangular(factor.mT, moment[:, outputs], upper=True, left=False)
        change = torch.linalg.solve_triangular(factor, half, upper=False, left=False)
        changes.append(torch.zeros_like(change) if failed.any() else change)
    return _STEP_TOWARD_DENSE * torch.cat(changes, 2)
