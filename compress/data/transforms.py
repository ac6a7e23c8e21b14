"""Resizing, augmenting and normalizing whole batches on the device."""

import torch
from torch import Tensor
from torch.nn import functional as F


def conform(images: Tensor, channels: int, size: list[int], interpolation: str) -> Tensor:
    """Images with these channels and this size, still in 0..255."""
    if list(images.shape[2:]) != size:
        images = F.interpolate(images.float(), size, mode=interpolation, antialias=True).clamp_(0, 255)
    if images.shape[1] == 3 and channels == 1:
        luma = torch.tensor([0.299, 0.587, 0.114], device=images.device).view(3, 1, 1)
        return (images * luma).sum(1, keepdim=True)
    return images.expand(-1, channels, -1, -1)


def crop_and_flip(images: Tensor, draws: Tensor, padding: int, flip: bool) -> Tensor:
    """`draws` has three uniform numbers for each image: the two offsets, and whether to mirror it."""
    count, _, height, width = images.shape
    if padding:
        top, left = (draws[:, :2] * (2 * padding + 1)).long().unbind(1)
        windows = F.pad(images, [padding] * 4).unfold(2, height, 1).unfold(3, width, 1)
        images = windows[torch.arange(count, device=images.device), :, top, left]
    return torch.where(draws[:, 2].view(-1, 1, 1, 1) < 0.5, images.flip(3), images) if flip else images
