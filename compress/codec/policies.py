"""The two policies that bring a network to a size in bytes: a feedback-controlled L1 penalty, and gradual rounding."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compress.codec.container import boundary, estimate_bytes
from compress.codec.model import CodecSiren
from compress.config.times import Window
from compress.core.policy import Policy
from compress.core.samples import Batch

_FINEST, _COARSEST = 1 / 8, 8.0


class _Occasional(Policy):
    """A policy that calls `act` every 20 optimizer steps, or every 0.4% of the run if that is more often."""

    model: CodecSiren

    def __init__(self, model: CodecSiren, budget: int, window: Window) -> None:
        super().__init__(model, window)
        self.budget = budget
        self._waited, self._acted_at = 0, -math.inf

    def update(self, step: int) -> None:
        self._waited += 1
        if self._waited >= 20 or step - self._acted_at >= 0.004 * self.window.end:
            self.act(step)
            self._waited, self._acted_at = 0, step

    def act(self, step: int) -> None:
        raise NotImplementedError


class GradualRounding(_Occasional):
    """Rounds and freezes a growing share of the weights, while the others train on to make up for the error.

    The weights nearest to a grid point go first. It follows "Incremental Network Quantization" (Zhou 2017).
    """

    def __init__(self, model: CodecSiren, budget: int, window: Window) -> None:
        super().__init__(model, budget, window)
        self.begun = False
        self.fixed = torch.zeros(model.layout.parameters, dtype=torch.bool)
        self._unrounded, self._rounded, self._steps = torch.zeros(3, len(self.fixed))

    def unrounded(self) -> Tensor:
        """Return the weights, with the frozen ones as they were before rounding.

        Those values show which weights were near a rounding boundary.
        """
        return torch.where(self.fixed, self._unrounded, self.model.weights().detach())

    def _begin(self) -> None:
        """Rescale the quantization steps to meet the budget, and start masking the gradients of frozen weights.

        The rescaling corrects a size that the L1 penalty has left above or below the budget.
        """
        model, weights = self.model, self.unrounded()
        model.scale_steps(
            boundary(lambda factor: estimate_bytes(model.coded(weights, factor)) <= self.budget, _COARSEST, _FINEST, 12)
        )
        self.begun, self._steps = True, model.spread(model.steps)
        for tensor, fixed in zip(model.trained, self.fixed.split(model.sizes), strict=True):
            tensor.register_hook(partial(torch.masked_fill, mask=fixed.view_as(tensor), value=0))

    def act(self, step: int) -> None:
        if not self.begun:
            self._begin()
        self._unrounded = self.unrounded()
        exact = self._unrounded / self._steps
        self._rounded = exact.round() * self._steps
        distances = (exact - exact.round()).abs_().masked_fill_(self.fixed, -1)
        share = math.sqrt(min(1, 1.03 * self.window.progress(step)))
        self.fixed |= distances <= distances.kthvalue(max(1, round(share * len(distances)))).values
        self.after_step(step)

    def after_step(self, step: int) -> None:
        self.model.assign(torch.where(self.fixed, self._rounded, self.model.weights().detach()))


class RateControl(_Occasional):
    """An L1 penalty on weight / quantization step, which brings the file's size gradually down to the budget.

    A PI controller sets its strength.
    """

    def __init__(self, rounding: GradualRounding, window: Window) -> None:
        super().__init__(rounding.model, rounding.budget, window)
        self.rounding = rounding
        self.bytes = 0.0
        self._integral, self._progress = 0.0, 0.0
        self._strengths = torch.zeros(self.model.layout.parameters)
        self._header = estimate_bytes(self.model.coded(torch.zeros(self.model.layout.parameters)))

    def act(self, step: int) -> None:
        weights, progress = self.model.weights().detach(), self.window.progress(step)
        self.bytes = estimate_bytes(self.model.coded(weights))
        excess = self.bytes / self.budget - 0.999 - 0.08 * max(0, 1 - progress / 0.55)
        if progress > 0.1:
            self._integral = min(3, max(-1.5, self._integral + 200 * excess * (progress - self._progress)))
        self._progress = progress
        # The proportional gain is higher once rounding has begun, because ever fewer weights can still move.
        push = min(3, max(-3, 150 * excess)) if self.rounding.begun else min(1.5, max(-1, 25 * excess))
        steps = self.model.spread(self.model.steps)
        # Under a Laplace prior, increasing a magnitude by one quantization step costs 1 / (mean magnitude) nats.
        magnitude = float((weights / steps).round().abs().mean()) + 0.1
        strength = 0.9 * math.exp(self._integral + push) / (8 * self.budget * math.log(2) * magnitude)
        # Fade the penalty far below the budget. Otherwise it would zero a network that is slow to start learning.
        filled = max(0, self.bytes - self._header) / max(1, self.budget - self._header)
        self._strengths = strength * min(1, filled / 0.7) ** 8 / steps

    def adjust_loss(self, loss: Tensor, batch: Batch | None, outputs: Any) -> Tensor:
        return loss + (self.model.weights().abs() * self._strengths).sum()
