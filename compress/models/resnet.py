"""The CIFAR networks of "Deep Residual Learning" and, with pre-activation, of "Identity Mappings" (both He 2016)."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, shortcut: bool = True) -> None:
        super().__init__()
        self.shortcut = shortcut
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.bn1, self.relu1 = nn.BatchNorm2d(width), nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2, self.relu2 = nn.BatchNorm2d(width), nn.ReLU(inplace=True)
        self.downsample = None
        if stride > 1 and shortcut:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.relu1(self.bn1(self.conv1(x)))))
        if self.shortcut:
            y += x if self.downsample is None else self.downsample(x)
        output: Tensor = self.relu2(y)
        return output


def _stages(block: Callable[[int, int, int], nn.Module], count: int, width: int) -> Iterator[nn.Sequential]:
    for inputs, outputs, stride in ((width, width, 1), (width, 2 * width, 2), (2 * width, 4 * width, 2)):
        yield nn.Sequential(block(inputs, outputs, stride), *(block(outputs, outputs, 1) for _ in range(count - 1)))


def _initialize(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")


class CifarResNet(nn.Module):
    def __init__(
        self, blocks: int, num_classes: int = 10, in_channels: int = 3, width: int = 16, shortcuts: bool = True
    ) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, width, 3, 1, 1, bias=False)
        self.bn1, self.relu = nn.BatchNorm2d(width), nn.ReLU(inplace=True)
        self.layer1, self.layer2, self.layer3 = _stages(partial(Block, shortcut=shortcuts), blocks, width)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(4 * width, num_classes)
        _initialize(self)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.relu(self.bn1(self.conv1(x))))))
        logits: Tensor = self.fc(self.avgpool(x).flatten(1))
        return logits


resnet20 = partial(CifarResNet, 3)
resnet32 = partial(CifarResNet, 5)
resnet44 = partial(CifarResNet, 7)
resnet56 = partial(CifarResNet, 9)
plain20 = partial(CifarResNet, 3, shortcuts=False)


class PreactBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, projects: bool) -> None:
        super().__init__()
        self.pre_bn, self.pre_relu = nn.BatchNorm2d(inputs), nn.ReLU(inplace=True)
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.bn, self.relu = nn.BatchNorm2d(width), nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.downsample = nn.Conv2d(inputs, width, 1, stride, bias=False) if projects and stride > 1 else None
        self.added = (width - inputs) // 2

    def forward(self, x: Tensor) -> Tensor:
        activated = self.pre_relu(self.pre_bn(x))
        y: Tensor = self.conv2(self.relu(self.bn(self.conv1(activated))))
        if self.downsample is not None:
            x = self.downsample(activated)
        elif self.added:
            x = F.pad(F.avg_pool2d(x, 2, ceil_mode=True), (0, 0, 0, 0, self.added, self.added))
        return y + x


class PreactResNet(nn.Module):
    def __init__(self, blocks: int, projects: bool, num_classes: int = 10, in_channels: int = 3) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, 16, 3, 1, 1, bias=False)
        self.layer1, self.layer2, self.layer3 = _stages(partial(PreactBlock, projects=projects), blocks, 16)
        self.final_bn, self.final_relu = nn.BatchNorm2d(64), nn.ReLU(inplace=True)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(64, num_classes)
        _initialize(self)

    def forward(self, x: Tensor) -> Tensor:
        x = self.final_relu(self.final_bn(self.layer3(self.layer2(self.layer1(self.conv1(x))))))
        logits: Tensor = self.fc(self.avgpool(x).flatten(1))
        return logits


preact_resnet20 = partial(PreactResNet, 3, False)
preact_resnet20_conv_ds = partial(PreactResNet, 3, True)
