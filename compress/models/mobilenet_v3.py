"""A small network for small images, with the parts of MobileNetV3 (Howard 2019) that are hard to quantize."""

from torch import Tensor, nn

_BLOCKS = ((16, 48, 24, 2), (24, 72, 24, 1), (24, 96, 40, 2), (40, 120, 40, 1))  # inputs, hidden, outputs, stride


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.Hardswish())


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.expand = _unit(inputs, hidden, 1)
        self.depthwise = _unit(hidden, hidden, 3, stride, groups=hidden)
        squeeze, excite = nn.Conv2d(hidden, hidden // 4, 1), nn.Conv2d(hidden // 4, hidden, 1)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), squeeze, nn.ReLU(), excite, nn.Hardsigmoid())
        self.project = _unit(hidden, outputs, 1)[:2]
        self.is_residual = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.depthwise(self.expand(x))
        y: Tensor = self.project(hidden * self.gate(hidden))
        return x + y if self.is_residual else y


class TinyMobileNetV3(nn.Module):
    def __init__(self, num_classes: int = 10, in_channels: int = 3) -> None:
        super().__init__()
        self.stem = _unit(in_channels, 16, 3, stride=2)
        self.blocks = nn.Sequential(*(InvertedResidual(*sizes) for sizes in _BLOCKS))
        self.head = nn.Sequential(_unit(40, 160, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.fc = nn.Linear(160, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.fc(self.head(self.blocks(self.stem(x))))
        return logits
