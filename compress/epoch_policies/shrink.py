"""The `shrink` policy: thinning from one side, at the first step of each of its epochs."""

import logging

import torch
from torch import Tensor

from compress.config.epoch_policies import ShrinkSettings
from compress.config.times import Window
from compress.core.modules import device_of, layer_weights
from compress.core.policy import Context, Plan
from compress.epoch_policies.policy import EpochPolicy
from compress.graph.capture import capture
from compress.pruning.thinning import removed_summary, thin_model

log = logging.getLogger(__name__)


class Shrinker(EpochPolicy):
    idle_between_updates = True

    def __init__(self, settings: ShrinkSettings, context: Context, window: Window) -> None:
        super().__init__(context, window)
        self.settings = settings
        if context.example is None and context.data is None and settings.input_shape:
            context.example = self._made_up_example(settings.input_shape)
        capture(context.model, context.example_input())
        self.plan = Plan(
            f"shrink: remove the {' and '.join(settings.remove)} that are zero", list(layer_weights(context.model))
        )

    def _made_up_example(self, shape: list[int]) -> Tensor:
        return torch.randn(1, *shape, generator=torch.Generator().manual_seed(0)).to(device_of(self.context.model))

    def reached_after(self) -> int:
        return self.last_update_in_run()

    def begin_batch(self, epoch: int, index: int, count: int) -> None:
        if index > 0:
            return
        removed = False
        for side in self.settings.remove:
            if cuts := thin_model(self.context.model, self.context.example_input(), side):
                log.info(removed_summary(cuts))
                self.context.restructured(cuts)
                removed = True
        if not removed:
            log.warning(
                f"Thinning found nothing to remove in epoch {epoch}. A channel goes only if it is zero in all coupled "
                "layers, and a pruner of the same epoch must be listed first."
            )
