"""Translating a trial into ordinary schedule policies."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from compress.config.answer import GENERATED_KINDS
from compress.config.targets import TARGETS
from compress.core.generators import generates, is_decoder
from compress.core.layers import layer_name, layers_of
from compress.optimizing.budget import (
    Policies,
    allocate,
    bypassed_layers,
    layer_glob,
    pruning_policies,
    quantizing_policy,
    sparsity_policies,
)
from compress.optimizing.cost_model import CostModel
from compress.optimizing.generator_costs import GROUP_SIZE, GeneratorCostModel
from compress.optimizing.goal import Goal
from compress.optimizing.recovery import distillation_policies
from compress.optimizing.trial import FLOAT_ARITHMETIC, FLOAT_PRECISIONS, WEIGHTS_ONLY, Trial
from compress.pipeline.experiment import Experiment
from compress.quantization.rotation import can_rotate

_TIME_LIMITS, _SHARES_FOR_CALIBRATING, _PASSES_TO_CALIBRATE = (300, 1200), (0.12, 0.3), 12
"""Refitting gets a share of the time limit that grows with it, and costs this many forward passes per sample.

A short search needs its time for exports. In a long one, more samples gain more than training does: three times as many
lowered pruned DistilBERT's KL divergence by a quarter.
"""
_FEWEST_SAMPLES, _ENOUGH_SAMPLES, _MOST_SAMPLES = 16, 64, 2048
_SHARE_FOR_FOUR_BITS, _PASSES_FOR_FOUR_BITS, _FOUR_BIT_SAMPLES = 0.35, 9, (8, 256)
"""The share of time, passes per sample and range of sample counts for rounding a decoder to 4 bits.

The decoder is also calibrated on as much text again that it generates itself. Measured on SmolLM2.
"""
_GENERATED_TEXT = 0.5
_LARGE_EMBEDDINGS = 0.25
"""Embeddings count as large if they hold this share of all weights."""
_NAMES = {
    "float": "float",
    "float16": "float16",
    "quick": "quick int8",
    "careful": "int8",
    "slow in float": "int8, where it is faster",
    "sensitive in float": "int8, with the most sensitive layers in float",
    "in groups": "int8 in groups",
    "some weights only": "int8 weights, with the most sensitive in float",
    "weights only": "int8 weights, computed in float",
}


@dataclass
class Plan:
    """A trial's policies, in the three stages that make its model."""

    name: str
    structure: Policies = field(default_factory=list)
    """These remove blocks and channels before anything else."""
    training: Policies = field(default_factory=list)
    """These act during training. If the trial does not train, they are applied one-shot."""
    quantization: Policies = field(default_factory=list)
    """These act on the finished model."""
    shares: dict[str, float] = field(default_factory=dict)

    @property
    def policies(self) -> Policies:
        return [*self.structure, *self.training, *self.quantization]


class Planner:
    """Turns trials into plans. It chooses the calibration sizes, and measures the cost model on first use."""

    def __init__(
        self, experiment: Experiment, baseline: nn.Module, goal: Goal, seconds: float, seconds_an_input: float
    ) -> None:
        """`seconds` is the search's time limit, and `seconds_an_input` the baseline's time for one input."""
        self.experiment, self.baseline, self.goal = experiment, baseline, goal
        affordable_inputs = seconds / seconds_an_input
        # A generator's search spends its time on rounding and on generating, and keeps the smaller share.
        share = float(np.interp(0 if generates(baseline) else seconds, _TIME_LIMITS, _SHARES_FOR_CALIBRATING))
        samples = share * affordable_inputs / _PASSES_TO_CALIBRATE
        # Quantizing is quicker than refitting. It gets enough samples unless they are as costly as long passages.
        self.least_samples = int(np.clip(2 * samples, _FEWEST_SAMPLES, _ENOUGH_SAMPLES))
        self.samples = int(np.clip(samples, self.least_samples, _MOST_SAMPLES))
        self.generates = generates(baseline) and experiment.task.answer.kind in GENERATED_KINDS
        self.generates &= TARGETS[experiment.recipe.export.target].is_onnx_runtime
        self.is_decoder = self.generates and is_decoder(baseline)
        self._samples_for_four_bits = int(
            np.clip(_SHARE_FOR_FOUR_BITS * affordable_inputs / _PASSES_FOR_FOUR_BITS, *_FOUR_BIT_SAMPLES)
        )
        allocates_bits = self.is_decoder or (self.generates and "bytes" in goal.limits)
        self.large_embedding = None if allocates_bits else _large_embedding(baseline)
        self.slow_layers: list[str] = []
        """The weights of the layers that compute in float under the precision `slow in float`."""
        self._cost_model: CostModel | None = None

    def plan(self, trial: Trial) -> Plan:
        name = _NAMES[trial.precision]
        if not trial.shares:
            keys = self._quantize_keys(trial)
            if keys and keys.get("weights_only") and trial.precision not in WEIGHTS_ONLY:
                name = name.replace("int8", "int8 weights")
            if trial.small_embeddings:
                name = f"{name}, with 4-bit embeddings" if trial.exports else "4-bit embeddings"
            if trial.merges_padding:
                name = f"{name}, with merged padding"
            return Plan(name, quantization=[] if keys is None else [{"quantize": {"method": "ptq"} | keys}])
        costs, trains = self._costs_for(trial), trial.training_seconds > 0
        allocation, shares = allocate(costs, trial.shares)
        plan = Plan(self._pruned_name(trial, shares), pruning_policies(costs, allocation), shares=shares)
        is_narrow = allocation.bits < 8
        if self.generates and is_narrow.any():
            rounded = f"{costs.sizes @ is_narrow / costs.sizes.sum():.0%} of the weights in 4 bits"
            plan.name = f"{plan.name}, with {rounded}" if plan.structure else rounded
        plan.training = sparsity_policies(costs, allocation, trains)
        if trains:
            plan.training += distillation_policies(self.experiment, self.baseline)
        # A decoder's drop comes mostly from quantization, so it is screened quantized.
        quantized = replace(trial, exports=True) if self.is_decoder else trial
        if (keys := self._quantize_keys(quantized, bypassed_layers(costs, allocation))) is not None:
            if self.generates and is_narrow.any():
                keys = self._four_bit_keys(keys)
            policy = quantizing_policy(costs, allocation, keys, trains)
            (plan.training if policy["quantize"]["method"] == "qat" else plan.quantization).append(policy)
        return plan

    def _four_bit_keys(self, keys: dict[str, Any]) -> dict[str, Any]:
        keys = {key: value for key, value in keys.items() if key not in ("rounding", "bias_correction")}
        if not self.is_decoder:
            return keys | {"calibration_samples": max(self.least_samples, self.samples // 2)}
        return keys | {"calibration_samples": self._samples_for_four_bits, "generated_text": _GENERATED_TEXT}

    @cached_property
    def _can_rotate(self) -> bool:
        return can_rotate(self.baseline, self.experiment.example)

    def measures(self, trial: Trial) -> bool:
        """Return whether planning this trial takes long, because the cost model has yet to be measured."""
        return bool(trial.shares) and self._cost_model is None

    def _costs_for(self, trial: Trial) -> CostModel:
        """Return the cost model. One serves all trials, since the precision is chosen before any pruning."""
        if self._cost_model is None:
            batches = math.ceil(self.samples / self.experiment.task.batch_size)
            in_integers = trial.precision not in FLOAT_ARITHMETIC if self.goal.is_timed else None
            if self.generates:
                self._cost_model = GeneratorCostModel(self.experiment, self.baseline, batches, in_integers)
            else:
                is_sparse = "bytes" in self.goal.limits
                self._cost_model = CostModel(self.experiment, self.baseline, batches, is_sparse, in_integers)
        return self._cost_model.for_retraining if trial.retrains else self._cost_model

    def _quantize_keys(self, trial: Trial, gone: Collection[str] = ()) -> dict[str, Any] | None:
        embeddings: dict[str, Any] = {}
        if trial.small_embeddings:
            embeddings = {"embedding_bits": 4, "overrides": [{"targets": [self.large_embedding], "group_size": 64}]}
        if not trial.exports:  # Screening leaves the layers in float.
            return embeddings | {"targets": [self.large_embedding], "calibration_samples": 2} if embeddings else None
        if trial.precision in FLOAT_PRECISIONS:
            return None
        keys: dict[str, Any] = {"calibration_samples": max(self.least_samples, self.samples // 2)}
        if trial.precision == "quick":
            keys = {"calibration_samples": self.least_samples // 2, "rounding": "nearest"}
        if trial.precision == "in groups":  # With 8-bit groups, error compensation gains too little.
            keys = {"group_size": GROUP_SIZE, "rounding": "nearest", "bias_correction": False, "calibration_samples": 2}
            keys |= {"rotate": True} if self._can_rotate else {}
        if trial.precision in ("sensitive in float", "some weights only"):
            keys["max_drop"] = self.goal.bound / 2
        # Quantized activations save no bytes, and their noise harms outputs that are plain numbers.
        saves_only_bytes = not (self.goal.is_timed or self.experiment.task.answer.has_temperature)
        if saves_only_bytes or trial.precision in WEIGHTS_ONLY:
            keys["weights_only"] = True
        overrides = embeddings.get("overrides", [])
        if trial.precision == "slow in float" and (slow := [name for name in self.slow_layers if name not in gone]):
            overrides = [*overrides, {"targets": list(map(layer_glob, slow)), "weights_only": True}]
        return keys | embeddings | ({"overrides": overrides} if overrides else {})

    def _pruned_name(self, trial: Trial, shares: dict[str, float]) -> str:
        if not self.goal.limits:
            unpruned = (
                {"float16": "float16"}.get(trial.precision, "float") if trial.precision in FLOAT_ARITHMETIC else "int8"
            )
            return f"pruned (predicted: {1 / shares['latency_ms']:.2f}× {unpruned})"
        if any(shares[key] > wanted for key, wanted in trial.shares.items()):
            return "the smallest allocation"
        nouns = {"bytes": "bytes", "macs": "MACs", "latency_ms": "latency"}
        return "pruned to " + " and ".join(f"{share:.1%} of the {nouns[key]}" for key, share in shares.items())


def _large_embedding(model: nn.Module) -> str | None:
    """Return the name of the largest embedding, or None if embeddings are a small share of the weights."""
    layers = layers_of(model)
    tables = {name: layer.weight.numel() for name, layer in layers.items() if layer.type.kind == "embedding"}
    if not tables or sum(tables.values()) < _LARGE_EMBEDDINGS * sum(each.weight.numel() for each in layers.values()):
        return None
    return layer_name(max(tables, key=tables.__getitem__))
