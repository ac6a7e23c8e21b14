"""Gradual pruning in a plain PyTorch loop. The marked lines are all that it takes."""

import torch
from torch import nn

import compress

EPOCHS = 20
torch.manual_seed(0)
points = torch.randn(2048, 2)
rings = points.norm(dim=1).mul(1.5).long().clamp(max=2)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(points, rings), batch_size=128, shuffle=True)
model = nn.Sequential(nn.Linear(2, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

scheduler = compress.Scheduler(model, "agp", optimizer, epochs=EPOCHS, steps_per_epoch=len(loader))  # added
for _ in range(EPOCHS):
    for inputs, targets in loader:
        outputs = model(inputs)
        loss = nn.functional.cross_entropy(outputs, targets)
        loss = scheduler.loss(loss, inputs, outputs)  # added; needed only to regularize or distill
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()  # added

compress.export(model, points[:4], "rings.onnx")
print(f"sparsity {scheduler.sparsity:.0%}, training accuracy {(model(points).argmax(1) == rings).float().mean():.0%}")
