"""The structural similarity (SSIM) of two 8-bit images."""

import torch
from torch import Tensor
from torch.nn import functional as F

_SSIM_ROWS = 512


def ssim(first: Tensor, second: Tensor) -> float:
    """Return the mean SSIM of two uint8 images of (channels, height, width), with an 11-pixel Gaussian window.

    It follows "Image Quality Assessment" (Wang 2004).
    """
    windows = []
    for extent in first.shape[1:]:
        size = min(11, extent)
        weights = torch.exp(-((torch.arange(size) - (size - 1) / 2) ** 2) / (2 * 1.5**2))
        windows.append((weights / weights.sum()).double())

    def blur(values: Tensor) -> Tensor:
        return F.conv2d(F.conv2d(values, windows[0].view(1, 1, -1, 1)), windows[1].view(1, 1, 1, -1))

    total, count, overlap = 0.0, 0, len(windows[0]) - 1
    for channel in range(len(first)):
        for top in range(0, first.shape[1] - overlap, _SSIM_ROWS):
            x, y = (
                image[channel, top : top + _SSIM_ROWS + overlap].cpu().double()[None] / 255 for image in (first, second)
            )
            mean_x, mean_y = blur(x), blur(y)
            squares, product = mean_x**2 + mean_y**2, mean_x * mean_y
            variances, covariance = blur(x * x + y * y) - squares, blur(x * y) - product
            index = (2 * product + 0.01**2) * (2 * covariance + 0.03**2) / ((squares + 0.01**2) * (variances + 0.03**2))
            total, count = total + float(index.sum()), count + index.numel()
    return total / count
