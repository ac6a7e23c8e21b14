"""What each choice of width, sparsity and bits costs, and how much it harms the model.

A part's sensitivity is measured once, as the change of the outputs when half of it is pruned. Other amounts are
scaled from there by their noise-to-signal ratio, which keeps rising where a measurement would saturate.
"""

import logging
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from compress.core.inputs import call, cloned, tensors_in
from compress.core.layers import layer_weights
from compress.core.modules import BATCH_NORMS, preserve_state
from compress.core.padding import real_tokens, without_padding
from compress.errors import InputError
from compress.graph.costs import weight_macs
from compress.optimizing.probing import Part, Prober
from compress.pipeline.experiment import Experiment

log = logging.getLogger(__name__)
Vector = NDArray[np.float64]
FILTER_PRUNING = {"pattern": "filter", "criterion": "reconstruction", "refit": True, "score_batches": 4}
_PROBE = 0.5
_PROBE_INPUTS = 256
_BYTES_PER_CHANNEL = 12  # a weight scale, a bias and a bias scale
_BYTES_PER_LAYER = 300


@dataclass
class Allocation:
    filters: Vector
    """For each channel group, the share that is removed."""
    sparsity: Vector
    """For each layer, the share of its remaining weights that is pruned."""
    bits: Vector


class Landscape:
    def __init__(self, experiment: Experiment, model: nn.Module, sparse: bool) -> None:
        self._task = task = experiment.task
        is_small = isinstance(experiment.example, Tensor) and experiment.example.ndim <= 2
        count = min(task.size_of("validation"), 16 * _PROBE_INPUTS if is_small else _PROBE_INPUTS)
        spread = torch.linspace(0, task.size_of("validation") - 1, count).long()
        self._inputs = [
            batch.inputs for batch in task.load("validation", ((p, None) for p in spread.tensor_split(-(-count // 64))))
        ]
        self._masks = [real_tokens(model, inputs) for inputs in self._inputs]
        self._classifies, self._intact = task.classifies, self._outputs(model)
        weights, macs = layer_weights(model), weight_macs(model, experiment.example)
        self.layers = list(weights)
        self.sizes = np.array([weight.numel() for weight in weights.values()], float)
        self.outputs = np.array([len(weight) for weight in weights.values()], float)
        self.macs_of = np.array([macs[name] for name in weights], float)
        self._energy = [_energy_curve(weight) for weight in weights.values()]
        self.layer_harm = self._measure(Prober(experiment, model)) if sparse else np.zeros(len(weights))
        self.layer_harm /= [max(_ratio(curve, _PROBE), 1e-9) for curve in self._energy]
        self.groups: list[Part] = []
        self.group_harm, self.widths = np.zeros(0), np.zeros(0)
        self._shares = np.zeros((2, len(weights), 0))
        try:
            self._add_channels(Prober(experiment, model, **FILTER_PRUNING))
        except InputError as error:
            log.warning(f"Widths stay as they are: {error.message}")
        self.width_harm = self.group_harm
        """What stands in for `group_harm` where only widths can meet the budget."""

    def _add_channels(self, prober: Prober) -> None:
        assert prober.channels
        self.groups, self.group_harm = prober.parts, self._measure(prober)
        slots = prober.channels.coupling.slots
        self.widths = np.array(
            [min(self.outputs[self.layers.index(name)] for name in part.weights) for part in self.groups]
        )
        self._shares = np.zeros((2, len(self.layers), len(self.groups)))
        for group, part in enumerate(self.groups):
            members = prober.labels_of(part)
            for (name, dim), slot in slots.items():
                if name in self.layers:
                    self._shares[dim, self.layers.index(name), group] = members[slot.labels].mean()

    @torch.no_grad()
    def _outputs(self, model: nn.Module) -> Tensor:
        """Batch norms use each batch's own statistics, as they would adapt within the first steps of fine-tuning."""
        measured = self._task.measured_part(model)
        with preserve_state(model, training=True):
            for module in model.modules():
                module.training = isinstance(module, BATCH_NORMS)
            outputs = [tensors_in(call(measured, cloned(inputs)))[0] for inputs in self._inputs]
        return torch.cat([without_padding(*pair) for pair in zip(outputs, self._masks, strict=True)])

    def _measure(self, prober: Prober) -> Vector:
        harm = []
        for part in prober.parts:
            with prober.pruned(part, _PROBE):
                outputs = self._outputs(prober.model)
            if self._classifies:
                change = (self._intact.softmax(1) * (self._intact.log_softmax(1) - outputs.log_softmax(1))).sum(1)
            else:
                change = (outputs - self._intact).square()
            harm.append(max(float(change.mean()), 1e-12))
        return np.array(harm)

    def views_of_harm(self) -> dict[str, Vector]:
        """Harm in proportion to a group's MACs takes the same share from all, so it anchors the measured kinds."""
        macs, weights = (figures @ self._shares.sum(0) for figures in (self.macs_of, self.sizes))
        return {
            "even widths": macs,
            "widths by sensitivity": (macs**3 * self.group_harm) ** (1 / 4),
            "widths by sensitivity and size": (macs**2 * weights * self.group_harm) ** (1 / 4),
        }

    def untouched(self) -> Allocation:
        return Allocation(np.zeros(len(self.groups)), np.zeros(len(self.layers)), np.full(len(self.layers), 8.0))

    def kept(self, allocation: Allocation) -> tuple[Vector, Vector]:
        """For each layer, the share of its filters and of its weights that thinning leaves."""
        filters, inputs = 1 - self._shares @ allocation.filters
        return filters, filters * inputs

    def macs(self, allocation: Allocation) -> float:
        return float(self.macs_of @ self.kept(allocation)[1])

    def bytes(self, allocation: Allocation) -> float:
        """An estimate of the packed file, which takes the smallest encoding for each tensor."""
        filters, weights = self.kept(allocation)
        value, density = allocation.bits / 8, 1 - allocation.sparsity
        options = [value, 1 / 8 + density * value, density * (1 + value)]
        if (allocation.bits < 8).any():
            options.append(density * (0.5 + value) / (1 - allocation.sparsity**15))
        per_weight = np.minimum.reduce(options)
        values, channels = (self.sizes * weights) @ per_weight, _BYTES_PER_CHANNEL * self.outputs @ filters
        return float(values + channels) + _BYTES_PER_LAYER * len(self.layers)

    def harm_of_group(self, group: int, share: float, sparse: bool) -> float:
        return float((self.group_harm if sparse else self.width_harm)[group] * share / (1 - share))

    def harm_of_layer(self, layer: int, sparsity: float, bits: float) -> float:
        rounding = 3 / 4**bits  # the noise of a uniform quantizer over three deviations each way
        return float(self.layer_harm[layer] * (_ratio(self._energy[layer], sparsity) + rounding))


def _energy_curve(weight: Tensor) -> Vector:
    """The share of a tensor's energy in its smallest weights, at each thousandth of them."""
    energy = np.concatenate([[0], np.sort(weight.detach().cpu().double().flatten().square().numpy()).cumsum()])
    curve: Vector = np.interp(np.linspace(0, 1, 1001), np.linspace(0, 1, len(energy)), energy / max(energy[-1], 1e-30))
    return curve


def _ratio(curve: Vector, sparsity: float) -> float:
    lost = float(np.interp(sparsity * 1000, np.arange(1001), curve))
    return lost / max(1 - lost, 1e-9)
