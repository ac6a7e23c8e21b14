"""The cost model: the size, MACs, latency and estimated KL divergence of each choice of width, sparsity and bits.

The KL estimates come from the statistics of one-shot pruning, so no choice has to be built to be scored.
"""

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn

from compress.core.inputs import batch_size
from compress.core.layers import layer_weights
from compress.core.modules import tensor_at
from compress.errors import InputError
from compress.graph.costs import weight_macs
from compress.optimizing.probing import Part, Prober
from compress.optimizing.timing import INT8_DEPTHWISE_WIDTH, KERNEL_WIDTH, LatencyTable
from compress.pipeline.experiment import Experiment
from compress.pipeline.latency import latency_inputs
from compress.pruning.allocation import Curve, Vector
from compress.pruning.blocks import residual_blocks
from compress.pruning.reconstruction import Reconstruction

log = logging.getLogger(__name__)
_NARROW = 0.97
"""Each allowed width of a group is at most this fraction of the next wider one."""
_FEWEST_FILTERS = 2
_EVENNESS_AFTER_RETRAINING = 0.75
"""The exponent e in the score KL^(1 - e) * MACs^e, which keeps the widths more even for retraining."""
_BLOCK_PENALTY = 2
"""A removed block's score is multiplied by this. Per MAC, it then counts as much as removing half its channels."""
_BYTES_PER_CHANNEL = 12  # a weight scale, a bias and a bias scale
_BYTES_PER_LAYER = 300


@dataclass
class Allocation:
    """A choice of how much to compress each channel group, layer and residual block."""

    filters: Vector
    """For each channel group, the share that is removed."""
    sparsity: Vector
    """For each layer, the share of its remaining weights that is pruned."""
    bits: Vector
    bypassed: Vector
    """For each block, 1 if it is removed."""


class CostModel:
    """Estimates an allocation's bytes, MACs, latency and KL divergence.

    `in_integers` selects whether int8 or float kernels are timed. It is None if latency is not part of the goal.
    """

    has_sparsity, bits_save_time = True, False
    four_bits: dict[str, Any] = {"weight_bits": 4}
    """These are the keys of the `quantize` override for the layers that get 4 bits."""
    _steps = 0
    """A layer that is traced with this many tokens belongs to a decoder, and is timed one token at a time."""

    def __init__(
        self, experiment: Experiment, model: nn.Module, batches: int, sparse: bool, in_integers: bool | None
    ) -> None:
        self._experiment, self._model, self._batches, self._in_integers = experiment, model, batches, in_integers
        self.pruning: dict[str, Any] = {"criterion": "reconstruction", "refit": True, "score_batches": batches}
        self.pruning |= self._pruning_keys(model)
        weights, macs = self._weights_of(model), weight_macs(model, experiment.example)
        self.layers = list(weights)
        self.sizes = np.array([weight.numel() for weight in weights.values()], float)
        self.outputs = np.array([len(weight) for weight in weights.values()], float)
        self.macs_of = np.array([macs.get(name, 0) for name in weights], float)
        self._energy = [_energy_curve(weight) for weight in weights.values()] if sparse else []
        self.groups: list[Part] = []
        self.curves: list[Curve] = []
        """For each group, the estimated KL divergence at each share of its channels that may be removed."""
        self._shares = np.zeros((2, len(weights), 0))
        try:
            self._add_channels(Prober(experiment, model, pattern="filter", **self.pruning))
        except InputError as error:
            log.warning(f"Widths stay as they are: {error.message}")
        self.blocks: list[str] = []
        self._members = np.zeros((len(self.layers), 0))
        self.expects_retraining = False

    def _weights_of(self, model: nn.Module) -> Mapping[str, Tensor]:
        return layer_weights(model)

    def _pruning_keys(self, model: nn.Module) -> dict[str, Any]:
        return {}

    @cached_property
    def for_retraining(self) -> "CostModel":
        """A copy of this cost model for a model that will be retrained. It may also remove residual blocks.

        After long training, even widths beat those with the lowest initial KL divergence. Training also recovers from
        removing a whole block, which refitting alone does not.
        """
        other = copy.copy(self)
        other.expects_retraining, other.blocks = True, residual_blocks(self._model, self._experiment.example)
        members = [[name.startswith(f"{path}.") for path in other.blocks] for name in self.layers]
        other._members = np.array(members, float)
        return other

    def _add_channels(self, prober: Prober) -> None:
        assert prober.channels
        coupling, self.groups = prober.channels.coupling, prober.parts
        self._shares = np.zeros((2, len(self.layers), len(self.groups)))
        bundles, filters = coupling.bundles(prober.scores), coupling.with_role("filter")
        written = np.concatenate([slot.labels for slot in filters])
        harm = np.bincount(bundles[written], prober.scores[written], coupling.count)
        for group, part in enumerate(self.groups):
            members = prober.labels_of(part)
            for (name, dim), slot in coupling.slots.items():
                if name in self.layers:
                    self._shares[dim, self.layers.index(name), group] = members[slot.labels].mean()
            labels = min((slot.labels for slot in filters if slot.tensor in part.weights), key=len)
            units, sizes = np.unique(bundles[labels[members[labels]]], return_counts=True)
            order = np.argsort(harm[units] / sizes)
            multiple = self._width_multiple(part, len(labels))
            self.curves.append(self._levels(len(labels), multiple, sizes[order].cumsum(), harm[units][order].cumsum()))

    def _width_multiple(self, group: Part, width: int) -> int:
        """Return the number that the group's width should stay a multiple of, for the runtime's kernels."""
        if self._in_integers is None or width <= KERNEL_WIDTH:
            return 1
        weights = [tensor_at(self._model, name) for name in group.weights]
        has_depthwise = any(weight.ndim > 2 and weight.shape[1] == 1 for weight in weights)
        return INT8_DEPTHWISE_WIDTH if has_depthwise and self._in_integers else KERNEL_WIDTH

    def _levels(self, width: int, multiple: int, removed: Vector, harm: Vector) -> Curve:
        """Return the shares of a group that may be removed, with the estimated KL divergence at each."""
        levels = [(0, 0.0)]
        for count, total in zip(removed, harm, strict=True):
            kept, is_first = width - count, len(levels) == 1
            # If the width is not a multiple, the first step may be of any size, since it helps the kernels.
            widest = width if is_first and width % multiple else _NARROW * (width - levels[-1][0])
            if _FEWEST_FILTERS <= kept <= widest and kept % multiple == 0:
                levels.append((count, total))
        counts, totals = np.array(levels, float).T
        return Curve(counts / width, totals)

    @cached_property
    def _walk(self) -> Reconstruction | None:
        try:
            return Reconstruction(self._experiment.samples(self._model), self._batches)
        except InputError:  # the model has no graph
            return None

    @cached_property
    def layer_kl(self) -> Vector:
        """For each layer, the KL divergence caused by noise that has the same energy as the layer's output."""
        found = {}
        if self._walk:
            for problem in self._walk.problems(self.layers):
                found[problem.name] = problem.sensitivity * sum(
                    float(part.errors(0 * part.weight).sum()) for part in problem.slices
                )
        return np.array([found.get(name, np.median([*found.values()] or [1])) for name in self.layers])

    @cached_property
    def _table(self) -> tuple[LatencyTable, list[int]]:
        nodes = self._walk.layers if self._walk else {}
        timed = {name: node for name, node in nodes.items() if name in self.layers}
        batch = batch_size(latency_inputs(self._experiment))
        table = LatencyTable(self._model, timed, batch, bool(self._in_integers), self._steps)
        return table, [self.layers.index(name) for name in timed]

    def untouched(self) -> Allocation:
        zeros = np.zeros(len(self.layers))
        return Allocation(np.zeros(len(self.groups)), zeros, zeros + 8, np.zeros(len(self.blocks)))

    def present(self, allocation: Allocation) -> Vector:
        """Return 0 for each layer whose block is bypassed, and 1 for the others."""
        return np.asarray(1 - self._members @ allocation.bypassed)

    def kept(self, allocation: Allocation) -> tuple[Vector, Vector]:
        """Return the share of each layer's filters, and of its weights, that remains after thinning."""
        filters, inputs = 1 - self._shares @ allocation.filters
        filters = filters * self.present(allocation)
        return filters, filters * inputs

    def macs(self, allocation: Allocation) -> float:
        return float(self.macs_of @ self.kept(allocation)[1])

    def latency_ms(self, allocation: Allocation) -> float:
        """Return the summed latency of the layers. A tiny term in MACs keeps equal timings from stalling `descend`."""
        table, timed = self._table
        times = table.milliseconds(*(1 - self._shares @ allocation.filters)[:, timed])
        return float(times @ self.present(allocation)[timed]) + 1e-9 * self.macs(allocation)

    def bytes(self, allocation: Allocation) -> float:
        """Estimate the size of the packed file, which uses the smallest encoding for each tensor."""
        filters, weights = self.kept(allocation)
        value, density = allocation.bits / 8, 1 - allocation.sparsity
        options = [value, 1 / 8 + density * value, density * (1 + value)]
        if (allocation.bits < 8).any():
            options.append(density * (0.5 + value) / (1 - allocation.sparsity**15))
        per_weight = np.minimum.reduce(options)
        values, channels = (self.sizes * weights) @ per_weight, _BYTES_PER_CHANNEL * self.outputs @ filters
        return float(values + channels) + _BYTES_PER_LAYER * len(self.layers)

    def kl_of_group(self, group: int, share: float) -> float:
        """Estimate the KL divergence from removing this share of a group's channels.

        The curve holds for small changes only, so it is divided by 1 - share to grow without bound near the end.
        """
        curve, macs = self.curves[group], self.macs_of @ self._shares[..., group].sum(0)
        harm = float(np.interp(share, curve.removed, curve.harm))
        return self._lasting(harm, macs * share) / (1 - share)

    def kl_of_block(self, block: int, allocation: Allocation) -> float:
        """Estimate the KL divergence that removing a block adds.

        The groups inside it count as fully pruned, less what the allocation already charges for them. The result is
        infinite if no group lies wholly inside the block.
        """
        inside = self._members[:, block]
        groups = np.flatnonzero(((1 - inside) @ self._shares.sum(0) == 0) & (inside @ self._shares.sum(0) > 0)).tolist()
        if not groups:
            return np.inf
        harm, macs = sum(self.curves[group].harm[-1] for group in groups), self.macs_of @ inside
        whole = _BLOCK_PENALTY * self._lasting(harm, macs)
        return float(max(whole - sum(self.kl_of_group(group, allocation.filters[group]) for group in groups), 0))

    def _lasting(self, harm: float, macs: float) -> float:
        """Return the KL divergence itself or, if the model will be retrained, its blend with the removed MACs."""
        evenness = _EVENNESS_AFTER_RETRAINING if self.expects_retraining else 0
        return float(harm ** (1 - evenness) * macs**evenness)

    def kl_of_layer(self, layer: int, sparsity: float, bits: float) -> float:
        rounding = 3 / 4**bits  # the noise-to-signal ratio of a uniform quantizer over ±3 standard deviations
        return float(self.layer_kl[layer] * (_ratio(self._energy[layer], sparsity) + rounding))


def _energy_curve(weight: Tensor) -> Vector:
    """Return the share of the sum of squares that the smallest weights hold, at sparsities 0, 0.001, ..., 1."""
    energy = np.concatenate([[0], np.sort(weight.detach().cpu().double().flatten().square().numpy()).cumsum()])
    curve: Vector = np.interp(np.linspace(0, 1, 1001), np.linspace(0, 1, len(energy)), energy / max(energy[-1], 1e-30))
    return curve


def _ratio(curve: Vector, sparsity: float) -> float:
    """Return the energy that this sparsity removes, divided by the energy that it keeps."""
    lost = float(np.interp(sparsity * 1000, np.arange(1001), curve))
    return lost / max(1 - lost, 1e-9)
