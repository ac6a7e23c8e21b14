"""The `shrink` policy: it removes zero filters or zero input channels at the first step of each of its epochs."""

import logging

import torch
from torch import nn

from compress.config.epoch_policies import ShrinkSettings
from compress.config.times import Window
from compress.core.samples import Samples
from compress.epoch_policies.policy import EpochPolicy
from compress.pruning.thinning import Thinner

log = logging.getLogger(__name__)


class Shrinker(EpochPolicy, Thinner):
    def __init__(self, settings: ShrinkSettings, window: Window, model: nn.Module, samples: Samples) -> None:
        if not samples.has_example and settings.input_shape:
            samples.given_example = torch.randn(1, *settings.input_shape, generator=torch.Generator().manual_seed(0))
        super().__init__(window, model, samples)
        self.sides = settings.remove
        self.plan.action = f"shrink: remove the {' and '.join(settings.remove)} that are zero"

    def reached_after(self) -> int:
        return self.last_update_in_run()

    def begin_batch(self, epoch: int, index: int, count: int) -> None:
        if index == 0 and not self.thin():
            log.warning(
                f"Thinning found nothing to remove in epoch {epoch}. A channel goes only if it is zero in all coupled "
                "layers, and a pruner of the same epoch must be listed first."
            )
