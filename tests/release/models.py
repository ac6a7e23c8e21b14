"""The models that the release's fixtures name. Their code must stay as it is."""

from torch import nn


class LiteralSize(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.fc = nn.Conv2d(1, 8, 7, 7), nn.BatchNorm2d(8), nn.Linear(128, 10)

    def forward(self, x):
        return self.fc(self.norm(self.conv(x)).relu().view(-1, 128))


class RowTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.fc = nn.Linear(28, 16), nn.Linear(16, 10)
        self.block = nn.TransformerEncoderLayer(16, 4, 16, dropout=0.0, batch_first=True)

    def forward(self, x):
        return self.fc(self.block(self.embed(x.flatten(1, 2))).mean(1))
