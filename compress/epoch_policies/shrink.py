"""The `shrink` policy: thinning from one side, at the first step of each of its epochs."""

import logging

import torch
from torch import Tensor, nn

from compress.config.epoch_policies import ShrinkSettings
from compress.config.times import Window
from compress.core.layers import layer_weights
from compress.core.modules import device_of
from compress.core.policy import Plan
from compress.core.samples import Samples
from compress.epoch_policies.policy import EpochPolicy
from compress.graph.capture import capture
from compress.pruning.thinning import thin_model

log = logging.getLogger(__name__)


class Shrinker(EpochPolicy):
    idle_between_updates = True

    def __init__(self, settings: ShrinkSettings, window: Window, model: nn.Module, samples: Samples) -> None:
        super().__init__(model, window)
        self.settings, self.samples = settings, samples
        if not samples.has_example and settings.input_shape:
            samples.given_example = self._made_up_example(settings.input_shape)
        capture(model, samples.example())
        self.plan = Plan(
            f"shrink: remove the {' and '.join(settings.remove)} that are zero", list(layer_weights(model))
        )

    def _made_up_example(self, shape: list[int]) -> Tensor:
        return torch.randn(1, *shape, generator=torch.Generator().manual_seed(0)).to(device_of(self.model))

    def reached_after(self) -> int:
        return self.last_update_in_run()

    def begin_batch(self, epoch: int, index: int, count: int) -> None:
        if index > 0:
            return
        cuts = [thin_model(self.model, self.samples.example(), side) for side in self.settings.remove]
        if not any(cuts):
            log.warning(
                f"Thinning found nothing to remove in epoch {epoch}. A channel goes only if it is zero in all coupled "
                "layers, and a pruner of the same epoch must be listed first."
            )
