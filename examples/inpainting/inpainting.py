"""A task and a model of your own: filling a hole in an image."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import compress

HOLE = 10


class Inpainting(compress.Task):
    metric = "psnr"
    higher_is_better = True

    def prepare(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Cut a square out of each image. The masks are made on the device, for the whole batch at once."""
        inside = []
        for side in images.shape[2:]:
            start = torch.randint(side - HOLE + 1, (len(images), 1), device=images.device)
            offsets = torch.arange(side, device=images.device) - start
            inside.append((offsets >= 0) & (offsets < HOLE))
        hole = (inside[0][:, None, :, None] & inside[1][:, None, None, :]).float()
        return torch.cat([images * (1 - hole), hole], dim=1), images

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(outputs, targets)

    def measure(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"mse": F.mse_loss(outputs.clamp(0, 1), targets)}

    def summarize(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"psnr": -10 * means["mse"].log10(), **means}


class Filler(nn.Module):
    """`in_channels` is filled in from the task's inputs: the image's channels, and the mask."""

    def __init__(self, in_channels: int, width: int = 24) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(in_channels, width, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=2, dilation=2),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(),
            nn.ConvTranspose2d(width, in_channels - 1, 4, stride=2, padding=1),
        )

    def forward(self, x: Tensor) -> Tensor:
        known, hole = x[:, :-1], x[:, -1:]
        return known + hole * self.layers(x)
