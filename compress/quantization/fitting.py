"""Calibrating a model's quantizers: activation ranges, weight rounding and biases, in one pass over the float graph."""

from collections import Counter
from collections.abc import Iterator, Mapping

import torch
from torch import fx, nn

from compress.calibration.engine import Batches, Calibration, observe
from compress.calibration.hessian import WIDEST, Hessian, PatchStatistics
from compress.config.quantization import QuantizeSettings
from compress.core.progress import progress
from compress.graph.folding import by_key
from compress.graph.node_facts import key_of
from compress.quantization.errors import decibels, record_error
from compress.quantization.quantized import Quantizers, quantizers_of
from compress.quantization.quantizers import QuantizedLayer
from compress.quantization.ranges import Histogram
from compress.quantization.rounding import round_compensated, round_recurrent_weights
from compress.quantization.survey import Survey

_BLOCK_BYTES = 1 << 27
_ROWS_PER_COLUMN, _FEWEST_ROWS = 4, 16_384


def fit_quantizers(
    model: nn.Module, graph: fx.Graph, batches: Batches, survey: Survey, settings: QuantizeSettings
) -> None:
    """Calibrate the activation ranges and, for PTQ, round the weights and correct the biases as the settings say.

    Each layer is fitted on its input in the float model. Fitting it through the quantized model instead spreads the
    error of a few clipped outliers over every position, and on ResNet-50 that grows from layer to layer.
    """
    quantizers, nodes, refines = quantizers_of(model), by_key(graph), settings.method == "ptq"
    entries = quantizers.placement["activations"]
    histograms = {nodes[q.name]: Histogram(q) for q in quantizers.activations if "rule" not in entries[q.name]}
    layers = multiplying_layers(quantizers, graph)
    calibration, collector = (
        Calibration(model, graph, batches),
        Hessian if settings.rounding == "compensated" else PatchStatistics,
    )
    for block, stop in progress(
        list(_blocks(graph, layers if refines and collector is Hessian else {})), "Calibrating"
    ):
        statistics: dict[int, PatchStatistics] = {}
        observers = {}
        for node in filter(layers.__contains__, block if refines else ()):
            layer = layers[node]
            share = (
                max(_FEWEST_ROWS, _ROWS_PER_COLUMN * layer.weight[0].numel())
                * len(layer.weight)
                / survey.outputs[key_of(node)]
            )
            observers[node] = statistics.setdefault(id(layer.stored_weight), collector(layer.operation, share)).see
        watched = [node for node in block if node in histograms]
        with quantizers.only():
            calibration.advance(stop, observers, {node: histograms[node].see for node in watched})
        for histogram in map(histograms.pop, watched):
            histogram.quantizer.set_range(*histogram.chosen_range(settings).to(histogram.quantizer.bounds))
        while statistics:
            weight, seen = statistics.popitem()
            _refine([layer for layer in quantizers.layers if id(layer.stored_weight) == weight], seen, settings)
    if refines:
        round_recurrent_weights(model)


def multiplying_layers(quantizers: Quantizers, graph: fx.Graph) -> dict[fx.Node, QuantizedLayer]:
    """Return the layers that are not embeddings, by node, and record the error of each embedding.

    An embedding has no inputs to be fitted to, so its error is that of its weights.
    """
    nodes = by_key(graph)
    layers = {nodes[key]: layer for key, layer in zip(quantizers.placement["layers"], quantizers.layers, strict=True)}
    for node, layer in list(layers.items()):
        if layer.operation.kind == "embedding":
            some = torch.arange(0, len(layer.weight), 1 + len(layer.weight) // 1024, device=layer.weight.device)
            layer.error_db.copy_(decibels(layer.weight[some].detach().float(), layers.pop(node)(some).detach()))
    return layers


def _blocks(
    graph: fx.Graph, layers: Mapping[fx.Node, QuantizedLayer]
) -> Iterator[tuple[list[fx.Node], fx.Node | None]]:
    """Yield blocks of nodes whose Hessians fit in memory together, each with the node that follows it.

    Layers with a tied weight stay in one block.
    """
    block: list[fx.Node] = []
    size, left = 0, Counter(id(layer.stored_weight) for layer in layers.values())
    begun: set[int] = set()
    for node in graph.nodes:
        if layer := layers.get(node):
            if size > _BLOCK_BYTES and not any(left[weight] for weight in begun):
                yield block, node
                block, size = [], 0
            width = layer.weight[0].numel()
            size += 4 * layer.operation.groups * width * min(width, WIDEST)
            left[id(layer.stored_weight)] -= 1
            begun.add(id(layer.stored_weight))
        block.append(node)
    yield block, None


@torch.no_grad()
def _refine(tied: list[QuantizedLayer], seen: PatchStatistics, settings: QuantizeSettings) -> None:
    """Round the weight that these layers share, correct their biases, and record their errors."""
    forms = {layer: layer.float_form() for layer in tied if layer.operation.kind != "embedding"}
    before = {layer: (weight.clone(), bias) for layer, (weight, bias) in forms.items()}
    if isinstance(seen, Hessian) and len(before) == len(tied):  # Compensated rounding would harm a tied embedding.
        round_compensated(tied[0], seen)
    for layer, (weight, bias) in before.items():
        if settings.bias_correction:
            # "Data-Free Quantization" (Nagel 2019): the layer is linear, so the mean input gives the mean shift.
            lost = layer.operation.matrix(weight - layer.integer_form().dequantized()[0])
            layer.shift += (lost @ seen.mean[..., None]).flatten()
        record_error(layer, (weight, bias), seen.sample)


@torch.no_grad()
def measure_errors(model: nn.Module, graph: fx.Graph, batches: Batches) -> None:
    """Record each layer's signal-to-noise ratio after QAT, relative to its underlying float weights."""
    layers = multiplying_layers(quantizers_of(model), graph)
    seen = {node: PatchStatistics(layer.operation) for node, layer in layers.items()}
    with quantizers_of(model).only():
        observe(model, graph, batches, {node: statistics.see for node, statistics in seen.items()})
    for node, layer in layers.items():
        record_error(layer, layer.float_form(), seen[node].sample)
