"""The base of the policies that count in whole epochs."""

from compress.config.times import EpochWindow
from compress.core.policy import Policy


class EpochPolicy(Policy):
    """A policy that counts in epochs, so a loop can drive it without knowing their number or length beforehand."""

    window: EpochWindow

    def begin_epoch(self, epoch: int) -> None:
        """Act at the start of each of the window's epochs."""

    def begin_batch(self, epoch: int, index: int, count: int) -> None:
        """Act before the forward pass of step `index` of the epoch's `count`."""

    def end_batch(self, epoch: int) -> None:
        """Act after the optimizer."""

    def end_epoch(self, epoch: int) -> None:
        """Act at the end of each of the window's epochs."""

    def update(self, step: int) -> None:
        self.begin_epoch(self.window.epoch_of(step))

    def before_step(self, step: int) -> None:
        self.begin_batch(self.window.epoch_of(step), step % self.window.length, self.window.length)

    def after_step(self, step: int) -> None:
        epoch, index = self.window.epoch_of(step), step % self.window.length
        self.end_batch(epoch)
        if index + 1 == self.window.length:
            self.end_epoch(epoch)

    def last_update_in_run(self) -> int:
        return self.window.last_update if self.window.start < self.window.end else -1
