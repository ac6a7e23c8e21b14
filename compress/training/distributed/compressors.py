"""Gradient compression on flat buffers. Messages have a fixed size, so nothing has to wait for the device."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from compress.core import devices
from compress.core.devices import seeded

BLOCK = 64
"""Residuals are padded to a multiple of this."""
_CACHED_VALUES = 1 << 16
_WARM_UP_SHARES = (0.25, 0.0625, 0.015625, 0.004)
_VALUES_PER_SCALE = 4 * BLOCK


class Compressor:
    """Encodes a gradient as a message, and decodes the workers' messages. Residuals hold the error feedback."""

    residual_count = 0

    def encode(self, gradient: Tensor, residuals: list[Tensor], step: int) -> Tensor:
        """Return this worker's message. The gradient may be overwritten."""
        raise NotImplementedError

    def decode(self, messages: Tensor, mean: Tensor, step: int) -> None:
        """Write the mean of all workers' messages, one per row, into `mean`, the buffer that was given to `encode`."""
        raise NotImplementedError


class Sparse(Compressor):
    residual_count = 1

    def __init__(self, ratio: float, warmup_steps: int) -> None:
        self.ratio, self.warmup_steps = ratio, warmup_steps

    def count(self, size: int, step: int) -> int:
        early = _WARM_UP_SHARES[len(_WARM_UP_SHARES) * step // self.warmup_steps] if step < self.warmup_steps else 0
        return math.ceil(size * max(self.ratio, early))


class TopK(Sparse):
    """Top-k sparsification with error feedback.

    With momentum, this is "Deep Gradient Compression" (Lin 2018): u ← m·u + g; v ← v + u; send the largest |v|.
    """

    def __init__(self, ratio: float, warmup_steps: int, momentum: float = 0.0, clip: float | None = None) -> None:
        super().__init__(ratio, warmup_steps)
        self.momentum, self.clip = momentum, clip
        self.residual_count = 2 if momentum else 1

    def encode(self, gradient: Tensor, residuals: list[Tensor], step: int) -> Tensor:
        if self.clip:
            gradient.mul_((self.clip / torch.linalg.vector_norm(gradient)).clamp(max=1))
        peaks, waiting = self._accumulate(gradient, residuals), residuals[0]
        chosen = _largest(waiting, peaks, self.count(len(gradient), step))
        message = torch.cat([chosen.clamp(max=len(gradient) - 1).int(), waiting[chosen].view(torch.int32)])
        for residual in residuals:
            residual.index_fill_(0, chosen, 0)
        return message

    def _accumulate(self, gradient: Tensor, residuals: list[Tensor]) -> Tensor:
        """Add the gradient to the residuals, zero it, and return each block's largest magnitude.

        On a CPU this works in pieces that fit in the cache.
        """
        waiting = residuals[0]
        size = _CACHED_VALUES if devices.reads_are_free(gradient.device) else len(waiting)
        peaks, magnitudes = waiting.new_empty(len(waiting) // BLOCK), waiting.new_empty(min(size, len(waiting)))
        for piece, peak, total, *velocity in zip(
            gradient.split(size), peaks.split(size // BLOCK), *(r.split(size) for r in residuals), strict=True
        ):
            update = piece
            if velocity:
                update = velocity[0][: len(piece)]
                torch.add(piece, update, alpha=self.momentum, out=update)
            total[: len(piece)].add_(update)
            torch.amax(torch.abs(total, out=magnitudes[: len(total)]).view(-1, BLOCK), 1, out=peak)
            piece.zero_()
        return peaks

    def decode(self, messages: Tensor, mean: Tensor, step: int) -> None:
        for message in messages:
            positions, values = message.chunk(2)
            mean.index_add_(0, positions, values.view(torch.float32), alpha=1 / len(messages))


def _largest(values: Tensor, peaks: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` largest magnitudes.

    The result is exact, because they all lie in the `count` blocks with the highest peaks.
    """
    if 2 * count > len(peaks):
        return values.abs().topk(count, sorted=False).indices
    blocks = peaks.topk(count, sorted=False).indices
    inside = values.view(-1, BLOCK).index_select(0, blocks).abs_().flatten().topk(count, sorted=False).indices
    return blocks[inside // BLOCK] * BLOCK + inside % BLOCK


class RandomK(Sparse):
    """Random-k sparsification with error feedback.

    All workers draw the same positions, one in each of k segments, so only the values are sent. Unlike in top-k, a
    large value may wait 1 / ratio steps, and training diverges unless `feedback` decays the residual.
    """

    def __init__(self, ratio: float, warmup_steps: int, feedback: float = 1.0) -> None:
        super().__init__(ratio, warmup_steps)
        self.feedback = feedback

    def _positions(self, like: Tensor, step: int) -> Tensor:
        count = self.count(len(like), step)
        edges = torch.arange(count + 1, device=like.device) * len(like) // count
        draws = torch.randint(
            2**31, (count,), device=like.device, generator=seeded("positions", step, device=like.device)
        )
        return edges[:-1] + draws % edges.diff()

    def encode(self, gradient: Tensor, residuals: list[Tensor], step: int) -> Tensor:
        waiting, positions = residuals[0][: len(gradient)].add_(gradient), self._positions(gradient, step)
        message = waiting[positions]
        waiting.index_fill_(0, positions, 0).mul_(self.feedback)
        return message

    def decode(self, messages: Tensor, mean: Tensor, step: int) -> None:
        mean.zero_().index_copy_(0, self._positions(mean, step), messages.mean(0))


class Quantizing(Compressor):
    """The base of quantizing compressors. A message has a float scale for each row, then codes of `bits` bits."""

    bits = 8

    @staticmethod
    def _rows(values: Tensor) -> Tensor:
        return F.pad(values, (0, -len(values) % _VALUES_PER_SCALE)).view(-1, _VALUES_PER_SCALE)

    def _shifts(self, like: Tensor) -> Tensor:
        return torch.arange(0, 8, self.bits, dtype=torch.uint8, device=like.device)[:, None]

    def _message(self, scales: Tensor, codes: Tensor) -> Tensor:
        octets = (codes.to(torch.uint8).view(8 // self.bits, -1) << self._shifts(codes)).sum(0, dtype=torch.uint8)
        return torch.cat([scales.flatten().view(torch.uint8), octets])

    def _values(self, codes: Tensor) -> Tensor:
        raise NotImplementedError

    def decode(self, messages: Tensor, mean: Tensor, step: int) -> None:
        rows = -(-len(mean) // _VALUES_PER_SCALE)
        total = mean.new_zeros(rows, _VALUES_PER_SCALE)
        for message in messages:
            codes = (message[4 * rows :] >> self._shifts(message)) & (2**self.bits - 1)
            total.addcmul_(self._values(codes.view_as(total).float()), message[: 4 * rows].view(torch.float32)[:, None])
        torch.div(total.view(-1)[: len(mean)], len(messages), out=mean)


class Sign(Quantizing):
    """Sends each value's sign and each row's mean magnitude ("Error Feedback Fixes SignSGD", Karimireddy 2019)."""

    bits, residual_count = 1, 1

    def encode(self, gradient: Tensor, residuals: list[Tensor], step: int) -> Tensor:
        waiting = residuals[0][: len(gradient)].add_(gradient)
        rows = self._rows(waiting)
        scales, positive = rows.abs().mean(1, keepdim=True), rows >= 0
        waiting.sub_(torch.where(positive, scales, -scales).view(-1)[: len(waiting)])
        return self._message(scales, positive)

    def _values(self, codes: Tensor) -> Tensor:
        return codes.mul_(2).sub_(1)


class Qsgd(Quantizing):
    """Unbiased stochastic rounding to multiples of the row's norm / `levels` ("QSGD", Alistarh 2017)."""

    def __init__(self, levels: int, rank: int) -> None:
        self.levels, self.rank, self.bits = levels, rank, 4 if levels <= 7 else 8

    def encode(self, gradient: Tensor, residuals: list[Tensor], step: int) -> Tensor:
        rows, generator = self._rows(gradient), seeded("qsgd", self.rank, step, device=gradient.device)
        scales = torch.linalg.vector_norm(rows, dim=1, keepdim=True) / self.levels
        noisy = torch.rand(rows.shape, device=rows.device, generator=generator).addcdiv_(rows, scales.clamp_min(1e-37))
        return self._message(scales, noisy.floor_().clamp_(-self.levels, self.levels).add_(self.levels))

    def _values(self, codes: Tensor) -> Tensor:
        return codes.sub_(self.levels)
