"""Layer-wise reconstruction: the least-squares problem of getting a layer's dense outputs from its current inputs."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor, fx, nn

from compress.answers.inference import answer_of
from compress.calibration.engine import Calibration, has_costly_passes
from compress.calibration.hessian import Regression
from compress.calibration.sensitivity import sensitivities
from compress.core.devices import bfloat16_products
from compress.core.heap import release_freed_memory
from compress.core.inputs import batch_size, values_per_input
from compress.core.layers import layer_name
from compress.core.modules import tensor_at
from compress.core.progress import progress
from compress.core.samples import Samples
from compress.errors import InputError
from compress.graph.capture import capture
from compress.graph.first_token import narrow_to_first_token
from compress.graph.folding import gain_of_norm, readers, shortcut_beside, weight_uses
from compress.graph.operation import Operation
from compress.graph.operators import operator_of, shape_of, source_of, tensor_names, weight_name
from compress.pruning.surgeon import LeastSquares

_FEWEST_ROWS, _ROWS_PER_COLUMN = 20_000, 4
_ONE_HELD_OUT_OF = 4
_CACHE_BYTES = 3 << 26
"""Each model keeps this much of its activations in memory, and the rest on the disk."""
_FEWEST_BATCHES, _ENOUGH_INPUTS = 8, 1024


@dataclass
class LayerProblem:
    """One layer's least-squares problem. A wide layer's columns are split into slices that are solved separately."""

    name: str
    """The name of the weight."""
    operation: Operation
    shape: torch.Size
    """The shape of the weight, with the output axis first."""
    slices: list[LeastSquares]
    sensitivity: float
    """The harm to the model's output, such as KL divergence, per unit of squared error in one output of the layer."""
    write: Callable[[list[Tensor]], None]
    """Writes the slices' solutions into the layer's weight, and corrects its bias to match."""
    held_out: list[LeastSquares] = field(default_factory=list)
    """The same slices on held-out inputs. It is empty unless they were requested and there are enough inputs."""

    def sliced(self, tensor: Tensor) -> list[Tensor]:
        """Split a tensor of the weight's stored shape into one matrix per slice."""
        return list(self.operation.matrix(self.operation.outputs_first(tensor)).tensor_split(len(self.slices), dim=2))

    def joined(self, parts: list[Tensor]) -> Tensor:
        return self.operation.outputs_first(torch.cat(parts, 2).reshape(self.shape))


class Reconstruction:
    """Walks a model's layers in order, holding one layer's statistics at a time."""

    def __init__(self, samples: Samples, batches: int | None) -> None:
        self.samples, self.model, self.limit = samples, samples.model, batches
        self.graph = capture(self.model, samples.example(), to_run=True)["eval"]
        narrow_to_first_token(self.graph, self.model)
        self.layers: dict[str, fx.Node] = {}
        """The first node that uses each weight, by the weight's name."""
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        for node in self.graph.nodes:
            if name := weight_name(node, self.model, ("conv", "transposed_conv", "linear")):
                self.layers.setdefault(names[id(tensor_at(self.model, name))], node)

    @cached_property
    def _extent(self) -> tuple[int, float]:
        """Return the number of calibration batches, and their total size as a multiple of the traced batch's."""
        batches = inputs = values = 0
        for batch in self.samples.batches(self.limit):
            if self.limit is None and batches >= _FEWEST_BATCHES and inputs >= _ENOUGH_INPUTS:
                break
            size = batch_size(batch.inputs)
            batches, inputs, values = batches + 1, inputs + size, values + size * values_per_input(batch.inputs)
        return batches, values / (2 * values_per_input(self.samples.example()))

    def problems(
        self, names: Collection[str], dense: nn.Module | None = None, weighted: bool = True, hold_out: bool = False
    ) -> Iterator[LayerProblem]:
        """Yield the problem of each named layer, in graph order.

        Each problem's inputs reflect the changes that the caller has made to earlier layers. Its target is the layer's
        output in the `dense` model if one is given, and otherwise the layer's own output.
        """
        chosen, batches = (
            {name: node for name, node in self.layers.items() if name in names},
            partial(self.samples.inputs, self._extent[0]),
        )
        found = {}
        if weighted and chosen:
            answer = partial(answer_of, self.samples)
            found = sensitivities(dense or self.model, self.graph, chosen.values(), batches(), answer)
        streams = [
            Calibration(model, self.graph, batches, _CACHE_BYTES) for model in (self.model, dense) if model is not None
        ]
        costs = [tensor_at(self.model, name)[0].numel() ** 0.5 for name in chosen]
        is_large = has_costly_passes(self.model)
        for name, node in progress(list(chosen.items()), "Refitting" if dense else "Measuring", costs):
            self.samples.deadline.check()
            release_freed_memory()
            with bfloat16_products() if is_large else nullcontext():
                for stream in streams:
                    stream.advance(node)
            statistics, unseen = self._statistics(name, node, streams, hold_out)
            if statistics.rows:
                problem = self._problem(name, node, statistics, found.get(node))
                problem.held_out = (
                    self._problem(name, node, unseen, found.get(node)).slices if unseen and unseen.rows else []
                )
                yield problem

    @torch.no_grad()
    def _statistics(
        self, name: str, node: fx.Node, streams: list[Calibration], hold_out: bool
    ) -> tuple[Regression, Regression | None]:
        operation = Operation.of_node(node, self.model)
        weight = operation.matrix(operation.outputs_first(tensor_at(streams[-1].model, name).detach().float()))
        rows = self._extent[1] * math.prod(shape_of(node) or ()) / weight.shape[:2].numel()
        statistics = Regression(operation, max(_FEWEST_ROWS, _ROWS_PER_COLUMN * weight.shape[2]) / rows, weight.clone())
        unseen = Regression(operation, statistics.share, weight) if hold_out else None
        shortcut, inverse_gain = self._shortcut(node) if len(streams) > 1 else ([], 1)
        for own, *dense in zip(*(stream.values([source_of(node), *shortcut]) for stream in streams), strict=True):
            if not own[0].sum().isfinite():
                raise InputError(
                    f"the inputs of {layer_name(name)} have NaN or infinite values. Check the data and the weights."
                )
            if dense:
                statistics.compare(own[0], dense[0][0], (dense[0][1] - own[1]) * inverse_gain if shortcut else None)
            elif unseen and (count := len(own[0]) // _ONE_HELD_OUT_OF):
                statistics.see(own[0][count:])
                unseen.see(own[0][:count])
            else:
                statistics.see(own[0])
        return statistics, unseen

    def _norm_after(self, node: fx.Node) -> dict[str, Tensor]:
        users = readers(node, self.model)
        is_norm = len(users) == 1 and operator_of(users[0], self.model).kind == "batch_norm"
        names = (
            (tensor_names(users[0], self.model) or {})
            if is_norm and len(shape_of(node) or ()) == len(Operation.of_node(node, self.model).kernel) + 2
            else {}
        )
        return {role: tensor_at(self.model, name) for role, name in names.items()} if "running_var" in names else {}

    def _shortcut(self, node: fx.Node) -> tuple[list[fx.Node], Tensor | float]:
        """Return the shortcut that is added to the layer's output, as a list of at most one node, and a factor.

        The layer can compensate for the shortcut's error. The factor converts that error to the scale of the layer's
        output, by undoing the gain of any batch norm in between.
        """
        norm = self._norm_after(node)
        if (shortcut := shortcut_beside(node, self.model, readers(node, self.model)[0] if norm else None)) is None:
            return [], 1
        others = [shortcut]
        if not norm:
            return others, 1
        gain = gain_of_norm(readers(node, self.model)[0], self.model)
        # Damp 1/gain where the batch norm's gain is near zero.
        return others, (gain / (gain.square() + 0.01 * gain.square().mean() + 1e-20)).view(
            -1, *[1] * (len(shape_of(node) or ()) - 2)
        )

    def _problem(self, name: str, node: fx.Node, statistics: Regression, sensitivity: float | None) -> LayerProblem:
        operation, stored, rows = statistics.operation, tensor_at(self.model, name), statistics.rows
        bias, running_mean = (
            (tensor_names(node, self.model) or {}).get("bias"),
            self._norm_after(node).get("running_mean"),
        )
        offset, sign = (tensor_at(self.model, bias), 1) if bias else (running_mean, -1)
        # If a bias or a running mean can absorb the means, the weights are fitted to centred inputs.
        centred = offset is not None and weight_uses(self.graph, self.model)[id(stored)] == 1
        means, mean_residual = (
            (statistics.mean * centred).tensor_split(len(statistics.weights), dim=1),
            statistics.residual_sum / rows,
        )
        slices = [
            LeastSquares.of(
                weight,
                hessian / rows,
                moment / rows - mean_residual[..., None] * mean[:, None] / len(means),
                mean,
                rows,
            )
            for weight, hessian, moment, mean in zip(
                statistics.weights, statistics.matrices(), statistics.moments, means, strict=True
            )
        ]
        before = torch.cat(list(statistics.weights), 2)
        if sensitivity is None:  # without an estimate, use the error relative to the energy of the layer's output
            energy = sum(float(part.errors(0 * part.weight).sum()) for part in slices)
            sensitivity = 1 / max(energy, 1e-30)

        @torch.no_grad()
        def write(solutions: list[Tensor]) -> None:
            after = self.samples.broadcast(
                torch.cat([part.unscaled(each) for part, each in zip(slices, solutions, strict=True)], 2)
            )
            stored.copy_(operation.outputs_first(after.reshape(shape)))
            if centred and offset is not None:
                shift = mean_residual - ((after - before) @ torch.cat(list(means), 1)[..., None])[..., 0]
                offset.add_(self.samples.broadcast(shift.flatten()).to(offset), alpha=sign)

        shape = operation.outputs_first(stored).shape
        return LayerProblem(name, operation, shape, slices, sensitivity, write)
