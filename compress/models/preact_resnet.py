"""The pre-activation CIFAR network of "Identity Mappings in Deep Residual Networks" (He 2016)."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F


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

        def stage(inputs: int, outputs: int, stride: int) -> nn.Sequential:
            rest = (PreactBlock(outputs, outputs, 1, projects) for _ in range(blocks - 1))
            return nn.Sequential(PreactBlock(inputs, outputs, stride, projects), *rest)

        self.conv1 = nn.Conv2d(in_channels, 16, 3, 1, 1, bias=False)
        self.layer1, self.layer2, self.layer3 = stage(16, 16, 1), stage(16, 32, 2), stage(32, 64, 2)
        self.final_bn, self.final_relu = nn.BatchNorm2d(64), nn.ReLU(inplace=True)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(64, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        x = self.final_relu(self.final_bn(self.layer3(self.layer2(self.layer1(self.conv1(x))))))
        logits: Tensor = self.fc(self.avgpool(x).flatten(1))
        return logits


preact_resnet20 = partial(PreactResNet, 3, False)
preact_resnet20_conv_ds = partial(PreactResNet, 3, True)
