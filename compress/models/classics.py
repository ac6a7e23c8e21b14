"""Networks without shortcuts, under the parameter names that published schedules use."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor, nn


def _pixels_left(input_size: Sequence[int]) -> int:
    """Return the number of pixels left after two 5×5 convolutions, each followed by 2×2 pooling."""
    rows, columns = (((size - 4) // 2 - 4) // 2 for size in input_size)
    if min(rows, columns) < 1:
        raise ValueError("it needs images of at least 16×16 pixels")
    return rows * columns


class CifarSimpleNet(nn.Module):
    def __init__(self, num_classes: int = 10, in_channels: int = 3, input_size: Sequence[int] = (32, 32)) -> None:
        super().__init__()
        self.conv1, self.relu_conv1, self.pool1 = nn.Conv2d(in_channels, 6, 5), nn.ReLU(), nn.MaxPool2d(2)
        self.conv2, self.relu_conv2, self.pool2 = nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)
        self.fc1, self.relu_fc1 = nn.Linear(16 * _pixels_left(input_size), 120), nn.ReLU()
        self.fc2, self.relu_fc2 = nn.Linear(120, 84), nn.ReLU()
        self.fc3 = nn.Linear(84, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.pool1(self.relu_conv1(self.conv1(x)))
        x = self.pool2(self.relu_conv2(self.conv2(x)))
        logits: Tensor = self.fc3(self.relu_fc2(self.fc2(self.relu_fc1(self.fc1(x.flatten(1))))))
        return logits


class CifarVgg16(nn.Module):
    """Configuration D of "Very Deep Convolutional Networks" (Simonyan 2015), with a single linear layer."""

    def __init__(self, num_classes: int = 10, in_channels: int = 3) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for width, repeats in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
            for _ in range(repeats):
                conv = nn.Conv2d(in_channels, width, 3, padding=1)
                nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
                self.features.append(conv).append(nn.ReLU(inplace=True))
                in_channels = width
            self.features.append(nn.MaxPool2d(2))
        self.classifier = nn.Linear(512, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.features(x).flatten(1))
        return logits


class MobileNet(nn.Module):
    """MobileNet version 1, from "MobileNets" (Howard 2017)."""

    def __init__(self, num_classes: int = 1000, in_channels: int = 3) -> None:
        super().__init__()

        def unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
            conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
            return [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

        self.model, inputs = nn.Sequential(nn.Sequential(*unit(in_channels, 32, 3, 2))), 32
        for block, width in enumerate((64, 128, 128, 256, 256, *[512] * 6, 1024, 1024), start=1):
            stride = 2 if block in (2, 4, 6, 12) else 1
            self.model.append(nn.Sequential(*unit(inputs, inputs, 3, stride, inputs), *unit(inputs, width, 1)))
            inputs = width
        self.model.append(nn.AdaptiveAvgPool2d(1))
        self.fc = nn.Linear(1024, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.fc(self.model(x).flatten(1))
        return logits


class AlexNetBN(nn.Module):
    """AlexNet with batch norms, as in "DoReFa-Net" (Zhou 2016). It takes images of 224×224 pixels."""

    def __init__(self, num_classes: int = 1000, in_channels: int = 3) -> None:
        super().__init__()
        conv, relu = partial(nn.Conv2d, bias=False), partial(nn.ReLU, inplace=True)
        norm, flat_norm = (partial(kind, eps=1e-4, momentum=0.9) for kind in (nn.BatchNorm2d, nn.BatchNorm1d))
        self.features = nn.Sequential(
            *(nn.Conv2d(in_channels, 96, 12, 4), relu()),
            *(conv(96, 256, 5, padding=2, groups=2), norm(256), nn.MaxPool2d(3, 2, ceil_mode=True), relu()),
            *(conv(256, 384, 3, padding=1), norm(384), nn.MaxPool2d(3, 2, padding=1), relu()),
            *(conv(384, 384, 3, padding=1, groups=2), norm(384), relu()),
            *(conv(384, 256, 3, padding=1, groups=2), norm(256), nn.MaxPool2d(3, 2), relu()),
        )
        self.classifier = nn.Sequential(
            *(nn.Linear(9216, 4096, bias=False), flat_norm(4096), relu()),
            *(nn.Linear(4096, 4096, bias=False), flat_norm(4096), relu()),
            nn.Linear(4096, num_classes),
        )

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.features(x).flatten(1))
        return logits


class LeNet5(nn.Module):
    """LeNet-5, by default with the layer widths that the pruning literature uses."""

    def __init__(
        self,
        num_classes: int = 10,
        in_channels: int = 1,
        input_size: Sequence[int] = (28, 28),
        widths: Sequence[int] = (20, 50, 500),
    ) -> None:
        super().__init__()
        first, second, hidden = widths
        self.conv1, self.relu1, self.pool1 = nn.Conv2d(in_channels, first, 5), nn.ReLU(inplace=True), nn.MaxPool2d(2)
        self.conv2, self.relu2, self.pool2 = nn.Conv2d(first, second, 5), nn.ReLU(inplace=True), nn.MaxPool2d(2)
        self.fc1, self.relu3 = nn.Linear(second * _pixels_left(input_size), hidden), nn.ReLU(inplace=True)
        self.fc2 = nn.Linear(hidden, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.pool1(self.relu1(self.conv1(x)))
        x = self.pool2(self.relu2(self.conv2(x)))
        logits: Tensor = self.fc2(self.relu3(self.fc1(x.flatten(1))))
        return logits


def mlp(in_features: int = 16, num_classes: int = 1, widths: Sequence[int] = (128, 128)) -> nn.Sequential:
    layers = OrderedDict[str, nn.Module]()
    for number, pair in enumerate(pairwise((in_features, *widths, num_classes)), 1):
        layers |= {f"fc{number}": nn.Linear(*pair), f"relu{number}": nn.ReLU()}
    layers.popitem()
    return nn.Sequential(layers)
