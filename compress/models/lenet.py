"""LeNet-5, in the widths that the pruning literature uses."""

from collections.abc import Sequence

from torch import Tensor, nn


class LeNet5(nn.Module):
    def __init__(
        self,
        num_classes: int = 10,
        in_channels: int = 1,
        input_size: Sequence[int] = (28, 28),
        widths: Sequence[int] = (20, 50, 500),
    ) -> None:
        super().__init__()
        first, second, hidden = widths
        rows, columns = (((size - 4) // 2 - 4) // 2 for size in input_size)
        if min(rows, columns) < 1:
            raise ValueError("it needs images of at least 16×16 pixels")
        self.conv1, self.relu1, self.pool1 = nn.Conv2d(in_channels, first, 5), nn.ReLU(inplace=True), nn.MaxPool2d(2)
        self.conv2, self.relu2, self.pool2 = nn.Conv2d(first, second, 5), nn.ReLU(inplace=True), nn.MaxPool2d(2)
        self.fc1, self.relu3 = nn.Linear(second * rows * columns, hidden), nn.ReLU(inplace=True)
        self.fc2 = nn.Linear(hidden, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.pool1(self.relu1(self.conv1(x)))
        x = self.pool2(self.relu2(self.conv2(x)))
        logits: Tensor = self.fc2(self.relu3(self.fc1(x.flatten(1))))
        return logits
