"""The cost model of a generative model. Each layer gets 8 or 4 bits, and MLP units may be pruned.

Attention heads are not pruned, since loaders expect the same KV cache shape in every layer. Single weights are not
pruned either, since the kernels for group-wise quantization gain nothing from zeros.
"""

import glob
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn

from compress.core.generators import is_decoder
from compress.core.layers import layers_of
from compress.core.modules import copy_model
from compress.generation.stepping import DECODER_TOKENS
from compress.optimizing.cost_model import Allocation, CostModel
from compress.optimizing.probing import Part
from compress.pipeline.experiment import Experiment
from compress.pruning.allocation import Vector
from compress.quantization.four_bit_harm import four_bit_harms
from compress.quantization.rotation import can_rotate, rotate

GROUP_SIZE = 64
"""The number of weights that share a scale.

Measured on SmolLM2: groups of 32 decode more slowly, and their scales take bytes that could keep more layers in 8 bits.
"""
_SCALE_BYTES, _LOADED_SCALE_BYTES, _ZERO_POINT_BYTES = 2, 4, 0.5
_MEASURED_INPUTS = 8
_FIXED_SHARE_OF_A_STEP = 0.15
"""Attention and the small operators take about this share of the time in which the 8-bit weights are read."""


class GeneratorCostModel(CostModel):
    has_sparsity = False

    def __init__(self, experiment: Experiment, model: nn.Module, batches: int, in_integers: bool | None) -> None:
        self.bits_save_time = is_decoder(model)
        super().__init__(experiment, model, batches, False, in_integers)
        self.four_bits = {"weight_bits": 4, "group_size": GROUP_SIZE, "symmetric_weights": False}
        if not self.bits_save_time:
            self._steps = experiment.example[DECODER_TOKENS].shape[1]

    def _weights_of(self, model: nn.Module) -> dict[str, Tensor]:
        return {name: layer.weight for name, layer in layers_of(model).items()}

    def _pruning_keys(self, model: nn.Module) -> dict[str, Any]:
        paths = [path for path, module in model.named_modules() if "Attention" in type(module).__name__]
        return {"exclude": [f"{glob.escape(path)}.*" for path in paths]} if paths else {}

    def _width_multiple(self, group: Part, width: int) -> int:
        return GROUP_SIZE if width > 2 * GROUP_SIZE else super()._width_multiple(group, width)

    @cached_property
    def layer_kl(self) -> Vector:
        """For each layer, the KL divergence that 4 bits add. It is infinite for a layer that can't have groups."""
        model = self._model
        if can_rotate(model, self._experiment.example):
            rotate(model := copy_model(model), self._experiment.example)
        harms = four_bit_harms(self._experiment.samples(model), _MEASURED_INPUTS, GROUP_SIZE)
        return np.array([harms.get(name, np.inf) for name in self.layers])

    def kl_of_layer(self, layer: int, sparsity: float, bits: float) -> float:
        return float(self.layer_kl[layer]) if bits < 8 else 0.0

    def _bytes_by_layer(self, allocation: Allocation, scale_bytes: float) -> Vector:
        group_bytes = scale_bytes + _ZERO_POINT_BYTES * (allocation.bits < 8)
        return np.asarray(self.sizes * self.kept(allocation)[1] * (allocation.bits / 8 + group_bytes / GROUP_SIZE))

    def bytes(self, allocation: Allocation) -> float:
        return float(self._bytes_by_layer(allocation, _SCALE_BYTES).sum())

    @cached_property
    def _is_read_whole(self) -> Vector:
        """A flag for each weight that a decoding step reads in full. A step reads one row of an untied embedding."""
        output = self._model.get_output_embeddings().weight  # type: ignore[operator]
        layers = layers_of(self._model).values()
        return np.array([layer.type.kind != "embedding" or layer.weight is output for layer in layers], float)

    def latency_ms(self, allocation: Allocation) -> float:
        """Estimate the latency. A decoder's step is memory-bound, so its result is in bytes read, not milliseconds."""
        if not self.bits_save_time:
            return super().latency_ms(allocation)
        read = self._bytes_by_layer(allocation, _LOADED_SCALE_BYTES) @ self._is_read_whole
        return float(read + _FIXED_SHARE_OF_A_STEP * self.sizes @ self._is_read_whole)
