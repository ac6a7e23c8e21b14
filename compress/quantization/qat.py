"""Quantization-aware training."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from compress.config.quantization import QuantizeSettings
from compress.config.times import Timeline, Window
from compress.core.plans import Numbers
from compress.core.policy import SideOptimizer
from compress.core.samples import Samples
from compress.core.state import is_quantized, state_of
from compress.errors import InputError
from compress.graph.capture import capture
from compress.quantization.batched import batched
from compress.quantization.fitting import measure_errors
from compress.quantization.ptq import Quantization
from compress.quantization.quantized import quantizers_of
from compress.quantization.rounding import round_recurrent_weights


class QuantizationAwareTraining(Quantization):
    replayable = True

    def __init__(
        self,
        settings: QuantizeSettings,
        window: Window,
        model: nn.Module,
        samples: Samples,
        target: str,
        timeline: Timeline,
    ) -> None:
        super().__init__(settings, window, model, samples, target)
        self.timeline = timeline
        self.ranges_freeze_at = self._freezing_step("freeze_ranges")
        self.norms_freeze_at = self._freezing_step("freeze_norms")
        self.optimizer: SideOptimizer | None = None

    def _freezing_step(self, key: str) -> int:
        time, window = getattr(self.settings, key), self.window
        if time is None:
            return window.start + round(0.8 * (window.end - window.start))
        if (step := self.timeline.steps(time)) > window.end:
            raise InputError(f"{time} is past the end of this policy, at step {window.end}.", (key,))
        return step

    def reached_after(self) -> int:
        return self.window.start

    def update(self, step: int) -> None:
        self.calibrate(self.model)
        self._start(step)
        state_of(self.model).edited()

    def _start(self, step: int) -> None:
        if self.settings.ranges == "learned":
            scales = dict.fromkeys(quantizer.log_scale for quantizer in quantizers_of(self.model))
            self.optimizer = SideOptimizer(scales, self.settings.range_lr)
        self._set_phase(step)

    def _set_phase(self, step: int) -> None:
        self.step = step
        quantizers, moving = quantizers_of(self.model), step < self.ranges_freeze_at
        for quantizer in quantizers:
            quantizer.tracking = moving and self.settings.ranges == "tracked"
            quantizer.log_scale.requires_grad_(moving and self.settings.ranges == "learned")
        for layer in quantizers.layers:
            layer.norm_frozen = step >= self.norms_freeze_at

    def plan_step(self, step: int, ids: np.ndarray | None) -> Numbers:
        if not self.optimizer or step >= self.ranges_freeze_at:
            return {}
        return {"progress": (step - self.window.start) / (self.ranges_freeze_at - self.window.start)}

    def around_pass(self) -> AbstractContextManager[None]:
        return batched(list(quantizers_of(self.model)))

    def after_step(self, step: int) -> None:
        if self.optimizer and self.planned:
            self.optimizer.step(self.planned["progress"])
            self._keep_within_clips()

    def advance(self, steps_done: int) -> None:
        self.step = steps_done
        if self.step in (self.ranges_freeze_at, self.norms_freeze_at):
            self._set_phase(self.step)
            state_of(self.model).edited()

    @torch.no_grad()
    def _keep_within_clips(self) -> None:
        for quantizer in quantizers_of(self.model).activations:
            if quantizer.useful in ((0, 6), (0, 1)):  # ReLU6 and hard-sigmoid fuse only within their own range.
                steps = quantizer.grid.highest - quantizer.zero_point
                quantizer.log_scale.clamp_(max=(quantizer.useful[1] / steps).log())

    def finish(self) -> None:
        if is_quantized(self.model):
            round_recurrent_weights(self.model)
            graph = capture(self.model, self.samples.example(), to_run=True)["eval"]
            measure_errors(self.model, graph, lambda: islice(self.inputs(), 2))

    def state_dict(self) -> dict[str, Any]:
        if not is_quantized(self.model):
            return {}
        return {"step": self.step, "optimizer": self.optimizer and self.optimizer.adam.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:
            self._start(state["step"])
            if self.optimizer:
                self.optimizer.adam.load_state_dict(state["optimizer"])
