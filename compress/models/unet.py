"""A small U-Net, after "U-Net: Convolutional Networks for Biomedical Image Segmentation" (Ronneberger 2015)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _block(inputs: int, outputs: int) -> nn.Sequential:
    stages = [
        (nn.Conv2d(n, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()) for n in (inputs, outputs)
    ]
    return nn.Sequential(*stages[0], *stages[1])


class UNet(nn.Module):
    def __init__(self, num_classes: int = 2, in_channels: int = 3, widths: Sequence[int] = (16, 32, 64)) -> None:
        super().__init__()
        self.down = nn.ModuleList(_block(*pair) for pair in pairwise((in_channels, *widths)))
        self.up = nn.ModuleList(_block(wide + narrow, narrow) for wide, narrow in pairwise(reversed(widths)))
        self.head = nn.Conv2d(widths[0], num_classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(x := block(F.max_pool2d(x, 2) if skips else x))
        for block, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            x = block(torch.cat([F.interpolate(x, skip.shape[2:]), skip], 1))
        logits: Tensor = self.head(x)
        return logits
